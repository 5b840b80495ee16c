"""Deals cases out by their measured durations."""

import json
import statistics
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from gpucts.engine.registry import cases_folder, subsystem_named
from gpucts.session.caseid import CaseId
from gpucts.subsystem import COMMON, WHOLE_CARD

DURATIONS_FILE = "durations.json"
_LEAST_SECONDS = 0.01
_FIRST_DIVISOR = 1 / 5
"""Below one, so that a short lane begins early: in the end others would join it, each with new workers."""


class Lane(NamedTuple):
    device: str
    subsystem: str
    name: str


def duration_key(profile: str, device_slug: str) -> str:
    return f"{profile} {'cpu' if device_slug == 'cpu' else 'gpu'}"


def longest_first(cases: Sequence[CaseId], profile: str) -> dict[CaseId, float]:
    """Expected seconds. A case that was never measured counts as a typical one."""
    path = cases_folder() / DURATIONS_FILE
    tables: dict[str, dict[str, float]] = json.loads(path.read_text()) if path.exists() else {}
    typical = {key: statistics.median(table.values()) for key, table in tables.items()}

    def seconds(case: CaseId) -> float:
        key = duration_key(profile, case.device)
        return tables.get(key, {}).get(case.case, typical.get(key, 1))

    return {case: seconds(case) for case in sorted(cases, key=lambda case: (-seconds(case), case.case, case))}


class Dealer:
    """A process keeps to one lane, whose workers then serve case after case, and takes its longest case next.

    Lanes run side by side, so that those which wait for the driver overlap with those which compute.
    """

    def __init__(self, cases: Sequence[CaseId], profile: str) -> None:
        self._seconds = longest_first(cases, profile)
        self._lanes = {case: _lane(case, profile) for case in cases}
        self._taken: dict[Hashable, Lane] = {}

    def choose(self, process: Hashable, waiting: Iterable[CaseId]) -> CaseId:
        left: dict[Lane, list[CaseId]] = {}
        for case in waiting:
            left.setdefault(self._lanes[case], []).append(case)
        if (lane := self._taken.pop(process, None)) not in left:
            busy = Counter(self._taken.values())

            def claim(lane: Lane) -> tuple[bool, float]:
                seconds = sum(self._seconds[case] + _LEAST_SECONDS for case in left[lane])
                return lane.name != WHOLE_CARD, seconds / (busy[lane] + _FIRST_DIVISOR)

            lane = max(left, key=claim)
        self._taken[process] = lane
        return max(left[lane], key=self._seconds.__getitem__)


def _lane(case: CaseId, profile: str) -> Lane:
    name = subsystem_named(case.subsystem).lane(case.case.partition(".")[2], profile)
    return Lane(case.device, "" if name == COMMON else case.subsystem, name)


def shard(cases: Sequence[CaseId], profile: str, number: int, total: int) -> set[CaseId]:
    """Slice `number` of `total`. Each device is dealt alone, so machines with other cards agree on it."""
    loads = {case.device: [0.0] * total for case in cases}
    chosen = set()
    for case, seconds in longest_first(cases, profile).items():
        load = loads[case.device]
        lightest = load.index(min(load))
        load[lightest] += max(seconds, _LEAST_SECONDS)
        if lightest == number - 1:
            chosen.add(case)
    return chosen
