"""Assigns cases to processes and shards, using their measured durations."""

import json
import statistics
from collections import Counter, deque
from collections.abc import Hashable, Sequence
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
        self._waiting: dict[WorkerGroup, deque[CaseId]] = {}
        self._seconds_left: dict[WorkerGroup, float] = {}
        self._taken: dict[Hashable, WorkerGroup] = {}
        for case, seconds in self._seconds.items():
            group = _group_of(case, profile)
            self._waiting.setdefault(group, deque()).append(case)
            self._seconds_left[group] = self._seconds_left.get(group, 0) + seconds + _LEAST_SECONDS

    def __len__(self) -> int:
        return sum(map(len, self._waiting.values()))

    def take(self, process: Hashable) -> CaseId:
        if (group := self._taken.pop(process, None)) is None or group not in self._waiting:
            busy = Counter(self._taken.values())

            def priority(group: WorkerGroup) -> tuple[bool, float]:
                return group.name != WHOLE_CARD, self._seconds_left[group] / (busy[group] + _FIRST_DIVISOR)

            group = max(self._waiting, key=priority)
        self._taken[process] = group
        case = self._waiting[group].popleft()
        self._seconds_left[group] -= self._seconds[case] + _LEAST_SECONDS
        if not self._waiting[group]:
            del self._waiting[group]
        return case


def _group_of(case: CaseId, profile: str) -> WorkerGroup:
    name = subsystem_named(case.subsystem).lane(case.case.partition(".")[2], profile)
    return WorkerGroup(case.device, "" if name == COMMON else case.subsystem, name)


def needing_a_whole_gpu(cases: Sequence[CaseId], profile: str) -> set[CaseId]:
    return {case for case in cases if case.device != "cpu" and _group_of(case, profile).name == WHOLE_CARD}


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
