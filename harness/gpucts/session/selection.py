"""Reads the case ids on a command line, in every form in which gpucts or pytest prints them."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import pytest

from gpucts.devices import SLUG
from gpucts.errors import BadInput
from gpucts.session import caseid
from gpucts.session.caseid import CaseId
from gpucts.util.text import did_you_mean

_DEVICE = rf"(?:[\w.-]+-)?(?P<device>{SLUG}|(?:cuda|rocm):\d+)"  # a label may come first
_IN_A_LIST = re.compile(rf"(?P<id>[^\s,]+)(?:\s+on\s+{_DEVICE}\b)?")
_IN_JUNIT = re.compile(rf"(?:gpucts\.)?{_DEVICE}\.(?P<subsystem>\w+)(?:\.|::)(?P<case>(?P=subsystem)\..+)")
_OF_A_NODE = re.compile(rf"(?P<function>.*)\[(?P<device>{SLUG})(?P<rest>-.*)?\]")


@dataclass(frozen=True)
class Wanted:
    typed: str
    name: str
    """A case id, its first parts, or a part of pytest's node id without the device."""
    device: str | None = None
    """The slug of the device that the id names, if it names one."""

    @property
    def subsystem(self) -> str:
        return re.split("[./]", self.name)[0]


def take_ids(config: pytest.Config) -> None:
    """Moves the arguments that follow the cases' package to the option `wanted_cases`."""
    option, words = config.option, config.args[1:] if config.option.ids_as_arguments else []
    option.wanted_cases = wanted = parse(words)
    if words:
        del config.args[1:]
        if not option.device and all(each.device for each in wanted):
            option.device = list(dict.fromkeys(each.device for each in wanted))


def parse(words: Sequence[str]) -> list[Wanted]:
    """Commas and line ends separate ids too. An empty word must not select the whole suite."""
    wanted = [_wanted(match["id"], match["device"]) for match in _IN_A_LIST.finditer(" ".join(words))]
    return [Wanted('""', "")] if words and not wanted else wanted


def _wanted(typed: str, place: str | None) -> Wanted:
    name, device = typed.rpartition("gpucts_cases/")[2], None
    if case := caseid.from_node_id(name):
        device, name = case
    elif match := _OF_A_NODE.fullmatch(name):
        device, name = match["device"], _without_device(name)
    elif match := _IN_JUNIT.fullmatch(name):
        device, name = match["device"], match["case"]
    device = place or device
    return Wanted(typed, name.lower(), device and device.replace(":", "-"))


def _without_device(node: str) -> str:
    return _OF_A_NODE.sub(r"\g<function>[\g<rest>]", node)


class Index:
    """Finds cases by any of their names."""

    def __init__(self, node_ids: Iterable[str]) -> None:
        self._exact: dict[str, set[CaseId]] = {}
        self._groups: dict[str, set[CaseId]] = {}
        for node in node_ids:
            if case := caseid.from_node_id(node):
                self._add(case, node.rpartition("gpucts_cases/")[2].lower())

    def _add(self, case: CaseId, node: str) -> None:
        self._exact.setdefault(case.case.lower(), set()).add(case)
        parts, (file, _, function) = case.case.lower().split("."), node.partition("::")
        groups = [".".join(parts[:count]) for count in range(1, len(parts))]
        for name in *groups, file, node.partition("[")[0], _without_device(function):
            self._groups.setdefault(name, set()).add(case)

    def cases(self, wanted: Wanted, devices: Collection[str]) -> set[CaseId]:
        """Returns the cases with this name. If the run lacks the id's own device, its devices are used."""
        found = self._exact.get(wanted.name) or self._groups.get(wanted.name, set())
        return {case for case in found if case.device == wanted.device} if wanted.device in devices else found

    def require_all(self, wanted: Iterable[Wanted]) -> None:
        unknown = [each for each in wanted if not self.cases(each, ())]
        lines = [
            f"there is no case {each.typed:.200}. {did_you_mean(each.name, self._exact)}"
            for each in unknown[:5]
        ]
        if lines:
            hint = "`gpucts list` prints the ids. Your own cases need --cases, as in the run that named them"
            raise BadInput("\n".join([*lines, hint]))
