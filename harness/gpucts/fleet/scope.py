"""Collects the caveats on a summary of several runs, such as that only some cases were selected."""

from datetime import datetime

from gpucts.fleet.changes import Change, Kind
from gpucts.fleet.nights import ONE_NIGHT
from gpucts.record import Outcome, RunRecord
from gpucts.reports.loading import start_time

_DIFFERENCES = {
    "tested different builds": {"torch", "torch_commit", "torch_toolkit"},
    "tested different drivers": {"driver", "runtime", "rocm"},
    "tested different GPUs": {"card", "architecture"},
    "had different allocator settings": {"allocator_settings"},
    "ran on different nights": {"started"},
}
"""Each way in which the parts of a merged run can differ, with the keys of the environment that show it."""


class Scope:
    def __init__(self) -> None:
        self._caveats: dict[str, list[str]] = {}
        self._starts: dict[str, datetime] = {}
        self._repeated: set[str] = set()

    def add(self, record: RunRecord, earlier: RunRecord | None = None) -> None:
        """`earlier` is the run that this one is compared with."""
        ran = [case for case in record.cases if case.outcome is not Outcome.SKIPPED]
        found = {
            "only selected cases": record.filtered,
            "only one shard": record.shard and record.shard[1] > 1,
            "a device showed only known defects": {case.outcome for case in ran} == {Outcome.KNOWN},
            "on a stand-in": any(case.stand_in for case in ran),
            "some inputs could not be run": any(case.unrun for case in ran),
            "shards that do not record their selection": "selection" in record.environment,
        }
        mixed = {key for key, value in record.environment.items() if " | " in value}
        found |= {f"one device's parts {what}": bool(mixed & keys) for what, keys in _DIFFERENCES.items()}
        self._caveats[record.name] = sorted(filter(found.get, found))
        if started := start_time(record.started):
            self._starts[record.name] = started
        if earlier and earlier.started == record.started:
            self._repeated.add(record.name)

    def caveats(self) -> list[str]:
        caveats = sorted({caveat for own in self._caveats.values() for caveat in own})
        if self._outdated():
            caveats.append("some runs are from an earlier night")
        return caveats

    def caveats_of(self, device: str) -> list[str]:
        outdated = ["from an earlier night"] if device in self._outdated() else []
        return self._caveats[device] + outdated

    def leftovers(self) -> list[Change]:
        """Returns a change for each device whose "new" report is just its old one."""
        names = sorted(self._outdated() & self._repeated)
        return [
            Change(Kind.DEVICE_VANISHED, name, "no new report: the old one is still there") for name in names
        ]

    def _outdated(self) -> set[str]:
        latest = max(self._starts.values(), default=datetime.min)
        return {name for name, started in self._starts.items() if latest - started > ONE_NIGHT}
