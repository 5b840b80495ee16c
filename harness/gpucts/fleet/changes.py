"""What changed on a device between two runs."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum

from gpucts.devices import SLUG
from gpucts.fleet import costs, defects
from gpucts.fleet.sources import Report, diagnosis
from gpucts.known import recorded
from gpucts.record import CaseResult, Outcome, RunRecord
from gpucts.reports.causes import cause_of
from gpucts.reports.coverage import RUN

_GOOD = (Outcome.PASSED, Outcome.FIXED)
# A worst error has grown markedly if it rose by both this factor and this share of its tolerance.
_GROWTH_ON_SAME_INPUTS = 2, 0.1
_GROWTH_ON_OTHER_INPUTS = 3, 0.3
BUILD_KEYS = ("torch", "torch_commit", "torch_toolkit", "card", "architecture", "driver", "runtime")


class Kind(Enum):
    """A kind of change: its title and, if it is red, how it is counted. A device or case is lost coverage."""

    NEWLY_FAILING = "Newly failing", "regression"
    CAME_BACK = "A fixed defect came back", "regression"
    ARRIVED = "Known defects that the old release did not have", "regression"
    COST_GREW = "Costs that grew", "regression"
    RUN_ERROR = "Errors of the run", "run error"
    DEVICE_VANISHED = "Devices that vanished", "device"
    VANISHED = "Cases that vanished", "case"
    NOT_RUN = "Did not run", "case"
    BEGAN_TO_SKIP = "Began to skip", "case"
    ONLY_EXPECTED_FAILURES = "Now only expected failures", "case"
    STAND_IN = "Now on a stand-in", "case"
    STILL_FAILING = "Still failing"
    FIXED = "Fixed"
    ABSENT = "Known defects that the new release does not have"
    NEWLY_KNOWN = "Newly listed as known defects"
    ERROR_GREW = "Worst errors that grew inside their tolerance"
    COST_CHANGED = "Other changes in cost"
    COST_NOT_COMPARED = "Costs that were not compared"
    BEHAVIOUR = "Recorded behaviour that changed"
    ENVIRONMENT = "Environment"
    GAINED = "New coverage"

    def __init__(self, title: str, counts_as: str | None = None) -> None:
        self.title, self.counts_as = title, counts_as


_COST_KINDS = {
    costs.Shift.REGRESSED: Kind.COST_GREW,
    costs.Shift.CHANGED: Kind.COST_CHANGED,
    costs.Shift.NOT_COMPARED: Kind.COST_NOT_COMPARED,
}


@dataclass(frozen=True, slots=True)
class Change:
    kind: Kind
    device: str
    heading: str
    """Changes of one kind and heading are shown as a group."""
    item: str = ""
    detail: str = ""
    replay: str | None = None


def between(name: str, old: Report | None, new: Report | None) -> Iterator[Change]:
    if new is None:
        yield Change(Kind.DEVICE_VANISHED, name, "no report")
    elif old is None:
        yield Change(Kind.GAINED, name, "new device")
        yield from (_red(name, new, None, case) for case in new.record.cases if case.outcome.red)
    else:
        yield from _Pair(name, old, new).changes()


def _failure(kind: Kind, name: str, report: Report, case: CaseResult) -> Change:
    return Change(kind, name, cause_of(case), case.id, diagnosis(case), report.replay(case))


def _red(name: str, report: Report, before: CaseResult | None, now: CaseResult) -> Change:
    """Classifies a red result. Unfinished cases and errors of the run are red even if they are not new."""
    if now.outcome is Outcome.NOT_RUN:
        return Change(Kind.NOT_RUN, name, "the run ended first", now.id)
    if now.subsystem == RUN:
        return _failure(Kind.RUN_ERROR, name, report, now)
    still = before and _same_failure(before, now)
    return _failure(Kind.STILL_FAILING if still else Kind.NEWLY_FAILING, name, report, now)


def _same_failure(before: CaseResult, now: CaseResult) -> bool:
    outcomes = {before.outcome, now.outcome}
    if not (before.cause and now.cause):  # a JUnit file keeps only the message
        before, now = (replace(case, cause=None) for case in (before, now))
    alike = (before.cause, cause_of(before)) == (now.cause, cause_of(now))
    return before.outcome.red and alike and (len(outcomes) == 1 or Outcome.FLAKY in outcomes)


def judged_nothing(case: CaseResult) -> bool:
    only_expected_failures = case.outcome is Outcome.KNOWN and not case.defect
    return only_expected_failures or case.outcome in (Outcome.SKIPPED, Outcome.NOT_RUN)


def _settings(record: RunRecord) -> dict[str, str]:
    asked = {"label": record.label or "", "profile": record.profile, "scale": f"{record.scale:g}"}
    return asked | {"required": " ".join(sorted(record.required))} | record.environment


def release_numbers(record: RunRecord) -> list[list[int]]:
    """Returns the major and minor version of torch, and then of the runtime."""
    versions = (record.environment.get(key, "") for key in ("torch", "runtime"))
    return [[*map(int, re.findall(r"\d{1,9}", version)[:2])] for version in versions]


class _Pair:
    def __init__(self, name: str, old: Report, new: Report) -> None:
        self._name, self._old, self._new = name, old, new
        inputs = {(record.seed, record.profile, record.scale) for record in (old.record, new.record)}
        self._same_inputs = len(inputs) == 1
        builds = {tuple(map(record.environment.get, BUILD_KEYS)) for record in (old.record, new.record)}
        self._same_build = len(builds) == 1
        self._is_upgrade = release_numbers(old.record) < release_numbers(new.record)
        self._is_downgrade = release_numbers(old.record) > release_numbers(new.record)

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
            if before.subsystem == RUN and before.outcome.red:  # once fixed, such an error is simply absent
                if ran:
                    yield Change(Kind.FIXED, self._name, cause_of(before), before.id)
            elif before.outcome is not Outcome.SKIPPED:
                yield Change(Kind.VANISHED, self._name, "not in the new report", before.id)
        yield from self._environment()

    def _outcome(self, before: CaseResult | None, now: CaseResult) -> Change | None:
        name, was = self._name, before.outcome if before else None
        if now.defect and now.outcome is Outcome.KNOWN and self._never_had(before, now):
            return _failure(Kind.ARRIVED, name, self._new, now)
        if was is Outcome.FIXED and now.defect and now.outcome not in _GOOD and not judged_nothing(now):
            return _failure(Kind.CAME_BACK, name, self._new, now)
        if now.outcome.red:
            return _red(name, self._new, before, now)
        if before is None and now.defect and now.outcome is Outcome.KNOWN:
            return _failure(Kind.NEWLY_KNOWN, name, self._new, now)
        if before is None or judged_nothing(before):
            gain = Change(Kind.GAINED, name, "not checked before" if before else "new case", now.id)
            return None if judged_nothing(now) else gain
        if now.outcome is Outcome.SKIPPED and costs.is_too_noisy(now):
            return None  # it is listed among the costs that were not compared
        if now.outcome is Outcome.SKIPPED:
            return Change(Kind.BEGAN_TO_SKIP, name, now.message or "no reason given", now.id)
        if now.stand_in and not before.stand_in:
            return Change(Kind.STAND_IN, name, now.stand_in, now.id)
        if now.outcome is Outcome.KNOWN:
            kind = Kind.ONLY_EXPECTED_FAILURES if was in _GOOD else Kind.NEWLY_KNOWN
            return None if was is Outcome.KNOWN else _failure(kind, name, self._new, now)
        return None if was in _GOOD else self._recovery(before, now)

    def _never_had(self, before: CaseResult | None, now: CaseResult) -> bool:
        """Returns whether the old build lacked the known defect that `now` reproduces."""
        if before and before.outcome not in (Outcome.SKIPPED, Outcome.NOT_RUN):
            # "Fixed" on an older release only means that the defect had not been introduced yet.
            return before.outcome is Outcome.PASSED or (before.outcome is Outcome.FIXED and self._is_upgrade)
        advice = None if self._same_build else recorded.advice_of(now)
        return bool(advice and defects.standing(advice, before, self._old.record).is_absent)

    def _recovery(self, before: CaseResult, now: CaseResult) -> Change:
        """Classifies a case that was a failure or a known defect, and now passes."""
        if now.defect and before.outcome is Outcome.KNOWN and self._is_downgrade:
            return Change(Kind.ABSENT, self._name, cause_of(before), now.id)
        listed = {case.defect for case in self._old.record.cases if case.outcome is Outcome.KNOWN}
        if not now.defect and (covering := sorted({*now.excused, *now.steered} - {*listed, *before.excused})):
            heading = f"{now.subsystem}: known defect {', '.join(covering)}"
            return Change(Kind.NEWLY_KNOWN, self._name, heading, now.id)
        doubt = ""
        if before.outcome is Outcome.FLAKY:
            doubt = "it was flaky; replay the old input to be sure"
        elif before.reproducer and not before.defect and not self._same_inputs:
            doubt = "it passed on other inputs; replay the old one to be sure"
        device = self._new.record.device
        options = [*self._new.replay_options]
        if device != self._old.record.device and re.fullmatch(SLUG, device):
            options.append(f"--device={device}")
        replay = self._old.replay(before, options)
        return Change(Kind.FIXED, self._name, cause_of(before), now.id, doubt, replay)

    def _measurements(self, before: CaseResult, now: CaseResult) -> Iterator[Change]:
        # A failure ends the search early. On the same build, a change can only come from different inputs.
        comparable = (
            before.outcome in _GOOD and now.outcome in _GOOD and (self._same_inputs or not self._same_build)
        )
        if before.worst and now.worst and comparable and not now.worst_at_zero:
            factor, step = _GROWTH_ON_SAME_INPUTS if self._same_inputs else _GROWTH_ON_OTHER_INPUTS
            old, new = before.worst.share, now.worst.share
            if new >= max(old * factor, old + step):
                item = f"{now.id}: {old:.0%} → {new:.0%} of its tolerance"
                yield Change(Kind.ERROR_GREW, self._name, now.subsystem, item, now.worst.where)
        for shift, heading, item in costs.between(self._old.record, before, self._new.record, now):
            yield Change(_COST_KINDS[shift], self._name, heading, item)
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
