"""What changed on a device between two runs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum

from gpucts.coverage import RUN
from gpucts.fleet.causes import cause_of
from gpucts.fleet.grouping import group, largest_first
from gpucts.fleet.sources import REPLAY_LINE, Report
from gpucts.record import CaseResult, Outcome, RunRecord

_GOOD = (Outcome.PASSED, Outcome.FIXED)
_WRONG = {Outcome.FAILED, Outcome.FLAKY}
# A worst error has grown markedly if it rose by both this factor and this share of its tolerance.
_GROWTH_ON_SAME_INPUTS = 2, 0.1
_GROWTH_ON_OTHER_INPUTS = 3, 0.3


class Kind(Enum):
    NEWLY_FAILING = "Newly failing"
    CAME_BACK = "A fixed defect came back"
    DEVICE_VANISHED = "Devices that vanished"
    VANISHED = "Cases that vanished"
    NOT_RUN = "Did not run"
    BEGAN_TO_SKIP = "Began to skip"
    STAND_IN = "Now on a stand-in"
    STILL_FAILING = "Still failing"
    FIXED = "Fixed"
    NEWLY_KNOWN = "Newly listed as known defects"
    ERROR_GREW = "Worst errors that grew inside their tolerance"
    BEHAVIOUR = "Recorded behaviour that changed"
    ENVIRONMENT = "Environment"
    GAINED = "New coverage"


REGRESSIONS = (Kind.NEWLY_FAILING, Kind.CAME_BACK)
LOSSES = (Kind.DEVICE_VANISHED, Kind.VANISHED, Kind.NOT_RUN, Kind.BEGAN_TO_SKIP, Kind.STAND_IN)


@dataclass(frozen=True, slots=True)
class Change:
    kind: Kind
    device: str
    heading: str
    """Changes of one kind and heading are shown as a group."""
    item: str = ""
    detail: str = ""
    replay: str | None = None


def grouped(changes: Iterable[Change]) -> dict[Kind, dict[str, list[Change]]]:
    """The kinds that occur, gravest first, and in each the largest group first."""
    kinds = group((change.kind, change) for change in changes)
    return {kind: largest_first(group((c.heading, c) for c in kinds[kind])) for kind in Kind if kind in kinds}


def between(name: str, old: Report | None, new: Report | None) -> Iterator[Change]:
    if new is None:
        yield Change(Kind.DEVICE_VANISHED, name, "no report")
    elif old is None:
        yield Change(Kind.GAINED, name, "new device")
        for case in new.record.cases:
            if case.outcome.red:
                yield _failure(Kind.NEWLY_FAILING, name, new, case)
    else:
        yield from _Pair(name, old, new).changes()


def _failure(kind: Kind, name: str, report: Report, case: CaseResult) -> Change:
    message = REPLAY_LINE.sub("", case.message)
    return Change(kind, name, cause_of(case), case.id, message, report.replay(case))


def _settings(record: RunRecord) -> dict[str, str]:
    own = {
        "profile": record.profile,
        "scale": f"{record.scale:g}",
        "required": " ".join(sorted(record.required)),
    }
    return own | record.environment


class _Pair:
    def __init__(self, name: str, old: Report, new: Report) -> None:
        self._name, self._old, self._new = name, old, new
        inputs = {(record.seed, record.profile, record.scale) for record in (old.record, new.record)}
        self._same_inputs = len(inputs) == 1

    def changes(self) -> Iterator[Change]:
        earlier = {case.id: case for case in self._old.record.cases}
        for now in self._new.record.cases:
            before = earlier.pop(now.id, None)
            if change := self._outcome(before, now):
                yield change
            if before:
                yield from self._measurements(before, now)
        ran = any(case.subsystem != RUN and not case.outcome.red for case in self._new.record.cases)
        for before in earlier.values():
            if before.subsystem != RUN or not before.outcome.red:
                yield Change(Kind.VANISHED, self._name, "not in the new report", before.id)
            elif ran:  # an error of the whole run has no passing form
                yield Change(Kind.FIXED, self._name, cause_of(before), before.id)
        yield from self._environment()

    def _outcome(self, before: CaseResult | None, now: CaseResult) -> Change | None:
        name, was = self._name, before.outcome if before else None
        if was in _GOOD and (now.outcome is Outcome.KNOWN or (now.outcome.red and now.defect)):
            return _failure(Kind.CAME_BACK, name, self._new, now)
        if now.outcome is Outcome.NOT_RUN and was is not Outcome.NOT_RUN:
            return Change(Kind.NOT_RUN, name, "the run ended first", now.id)
        if now.outcome.red:
            # A crash where a wrong result was, or a failure where nothing had run, is news.
            still = was is now.outcome or {was, now.outcome} == _WRONG
            return _failure(Kind.STILL_FAILING if still else Kind.NEWLY_FAILING, name, self._new, now)
        if now.outcome is Outcome.SKIPPED:
            if was in (None, Outcome.SKIPPED, Outcome.NOT_RUN):
                return None
            return Change(Kind.BEGAN_TO_SKIP, name, now.message or "no reason given", now.id)
        if before is None or was in (Outcome.SKIPPED, Outcome.NOT_RUN):
            if now.outcome is Outcome.KNOWN and before is None:
                return _failure(Kind.NEWLY_KNOWN, name, self._new, now)
            return Change(Kind.GAINED, name, "not run before" if before else "new case", now.id)
        if now.stand_in and not before.stand_in and self._old.record.profile:
            return Change(Kind.STAND_IN, name, now.stand_in, now.id)
        if now.outcome is Outcome.KNOWN:
            return None if was is Outcome.KNOWN else _failure(Kind.NEWLY_KNOWN, name, self._new, now)
        if was not in _GOOD:
            doubt = before.reproducer and not before.defect and not self._same_inputs
            detail = "it passed on other inputs; replay the old one to be sure" if doubt else ""
            return Change(Kind.FIXED, name, cause_of(before), now.id, detail, self._old.replay(before))
        return None

    def _measurements(self, before: CaseResult, now: CaseResult) -> Iterator[Change]:
        # A failure ends the search early, so its worst error says little.
        if before.worst and now.worst and before.outcome in _GOOD and now.outcome in _GOOD:
            factor, step = _GROWTH_ON_SAME_INPUTS if self._same_inputs else _GROWTH_ON_OTHER_INPUTS
            old, new = before.worst.share, now.worst.share
            if new >= max(old * factor, old + step):
                item = f"{now.id}: {old:.0%} → {new:.0%} of its tolerance"
                yield Change(Kind.ERROR_GREW, self._name, now.subsystem, item, now.worst.where)
        for question, answer in now.behaviour.items():
            if before.behaviour.get(question, answer) != answer:
                heading = f"{question}: {before.behaviour[question]} → {answer}"
                yield Change(Kind.BEHAVIOUR, self._name, heading, now.id)

    def _environment(self) -> Iterator[Change]:
        if self._old.record.environment and self._new.record.environment:
            old, new = _settings(self._old.record), _settings(self._new.record)
            for key in old | new:
                if key != "seed" and old.get(key) != new.get(key):
                    heading = f"{key}: {old.get(key) or '(none)'} → {new.get(key) or '(none)'}"
                    yield Change(Kind.ENVIRONMENT, self._name, heading)
