"""Deals cases out by their measured durations."""

import json
import statistics
from collections.abc import Sequence

from gpucts.engine.registry import cases_folder
from gpucts.session.caseid import CaseId

DURATIONS_FILE = "durations.json"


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


def running_order(cases: Sequence[CaseId], profile: str) -> list[CaseId]:
    """Longest first, but with each subsystem kept together, so that its workers serve case after case."""
    ranked = longest_first(cases, profile)
    subsystems = list(dict.fromkeys(case.subsystem for case in ranked))
    return sorted(ranked, key=lambda case: subsystems.index(case.subsystem))


def shard(cases: Sequence[CaseId], profile: str, number: int, total: int) -> set[CaseId]:
    """Slice `number` of `total`. Each device is dealt alone, so machines with other cards agree on it."""
    loads = {case.device: [0.0] * total for case in cases}
    chosen = set()
    for case, seconds in longest_first(cases, profile).items():
        load = loads[case.device]
        lightest = load.index(min(load))
        load[lightest] += max(seconds, 0.01)
        if lightest == number - 1:
            chosen.add(case)
    return chosen
