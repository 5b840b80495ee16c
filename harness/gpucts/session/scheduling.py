"""Assigns cases to processes and shards, using their measured durations."""

import json
import statistics
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from gpucts.registry import cases_folder, subsystem_named
from gpucts.session.caseid import CaseId
from gpucts.subsystem import COMMON, WHOLE_CARD

DURATIONS_FILE = "durations.json"
_LEAST_SECONDS = 0.01
_SECONDS_WORTH_A_PROCESS = 3
"""About what it costs to start a process and its first worker."""
_FIRST_DIVISOR = 1 / 5
"""Below 1, so that a small group starts early. Left to the end, several processes would start its workers."""


class WorkerGroup(NamedTuple):
    """Cases that can use the same workers."""

    device: str
    subsystem: str
    name: str


def duration_key(profile: str, device_slug: str) -> str:
    return f"{profile} {'cpu' if device_slug == 'cpu' else 'gpu'}"


def longest_first(cases: Sequence[CaseId], profile: str) -> dict[CaseId, float]:
    """Returns each case's expected seconds, longest first. An unmeasured case gets the median."""
    path = cases_folder() / DURATIONS_FILE
    tables: dict[str, dict[str, float]] = json.loads(path.read_text()) if path.exists() else {}
    typical = {key: statistics.median(table.values()) for key, table in tables.items()}

    def seconds(case: CaseId) -> float:
        key = duration_key(profile, case.device)
        return tables.get(key, {}).get(case.case, typical.get(key, 1))

    return {case: seconds(case) for case in sorted(cases, key=lambda case: (-seconds(case), case.case, case))}


def useful_processes(cases: Sequence[CaseId], profile: str, scale: float) -> int:
    """Returns how many processes are worth starting. The longest case keeps one of them busy."""
    _, *others = [*longest_first(cases, profile).values()] or [0]
    return 1 + min(len(others), int(sum(others) * scale / _SECONDS_WORTH_A_PROCESS))


class Dispatcher:
    """Keeps each process on one worker group, so that it reuses its workers, and runs long cases first.

    Groups run in parallel, so that those which wait for the driver overlap with those which compute.
    """

    def __init__(self, cases: Sequence[CaseId], profile: str) -> None:
        self._seconds = longest_first(cases, profile)
        self._groups = {case: _group_of(case, profile) for case in cases}
        self._taken: dict[Hashable, WorkerGroup] = {}

    def choose(self, process: Hashable, waiting: Iterable[CaseId]) -> CaseId:
        left: dict[WorkerGroup, list[CaseId]] = {}
        for case in waiting:
            left.setdefault(self._groups[case], []).append(case)
        if (group := self._taken.pop(process, None)) not in left:
            busy = Counter(self._taken.values())

            def priority(group: WorkerGroup) -> tuple[bool, float]:
                seconds = sum(self._seconds[case] + _LEAST_SECONDS for case in left[group])
                return group.name != WHOLE_CARD, seconds / (busy[group] + _FIRST_DIVISOR)

            group = max(left, key=priority)
        self._taken[process] = group
        return max(left[group], key=self._seconds.__getitem__)


def _group_of(case: CaseId, profile: str) -> WorkerGroup:
    name = subsystem_named(case.subsystem).lane(case.case.partition(".")[2], profile)
    return WorkerGroup(case.device, "" if name == COMMON else case.subsystem, name)


def shard(cases: Sequence[CaseId], profile: str, number: int, total: int) -> set[CaseId]:
    """Returns one shard's cases. Each device is split on its own, so machines with other GPUs agree."""
    loads = {case.device: [0.0] * total for case in cases}
    chosen = set()
    for case, seconds in longest_first(cases, profile).items():
        load = loads[case.device]
        lightest = load.index(min(load))
        load[lightest] += max(seconds, _LEAST_SECONDS)
        if lightest == number - 1:
            chosen.add(case)
    return chosen
