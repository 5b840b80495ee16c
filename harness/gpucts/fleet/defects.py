"""What a run says of each known defect: whether it reproduced, is fixed, or was not tried."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from gpucts.known import recorded
from gpucts.known.entries import within
from gpucts.record import Advice, CaseResult, Outcome, RunRecord

_NAMED_DEVICES = 3


class Status(Enum):
    """A known defect's status on one device, from the most to the least worrying."""

    REPRODUCES = "reproduces"
    FAILS = "its reproducer failed"
    NOT_TRIED = "not tried"
    FIXED = "fixed or absent"
    NOT_AFFECTED = "not affected"


class Release(Enum):
    """Where the tested release lies, relative to those that a known defect's entry lists."""

    BEFORE = "before"
    LISTED = "listed"
    AFTER = "after"
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class Standing:
    status: Status
    release: Release
    why_not_tried: str = ""

    @property
    def is_present(self) -> bool:
        return self.status in (Status.REPRODUCES, Status.FAILS)

    @property
    def is_absent(self) -> bool:
        """Whether its reproducer passed, or else the entry does not list this release."""
        if self.status is Status.NOT_TRIED:
            return self.release is Release.AFTER
        return not self.is_present

    def __str__(self) -> str:
        if self.status is Status.NOT_TRIED and self.release is Release.AFTER:
            return "not tried, but listed as fixed"
        if self.status is Status.NOT_AFFECTED and self.why_not_tried:
            return "not affected (by its release; not tried)"
        if self.status is Status.NOT_AFFECTED and self.release is Release.AFTER:
            return "no longer affected"
        return self.status.value


def standing(advice: Advice, case: CaseResult | None, record: RunRecord) -> Standing:
    """`case` is the result of the defect's reproducer, or None if the record has none."""
    release = _release(advice, record)
    if case is None or case.outcome in (Outcome.SKIPPED, Outcome.NOT_RUN):
        status = Status.NOT_AFFECTED if release is Release.BEFORE else Status.NOT_TRIED
        return Standing(status, release, _why_not_tried(case))
    if case.outcome is Outcome.KNOWN:
        return Standing(Status.REPRODUCES, release)
    if case.outcome.red:
        return Standing(Status.FAILS, release)
    # Older records say "fixed" also for a release from before the defect.
    is_fixed = case.outcome is Outcome.FIXED and release is not Release.BEFORE
    return Standing(Status.FIXED if is_fixed else Status.NOT_AFFECTED, release)


def _why_not_tried(case: CaseResult | None) -> str:
    if case is None:
        return "the run has no such case"
    return "the run ended first" if case.outcome is Outcome.NOT_RUN else case.message or "no reason given"


def _release(advice: Advice, record: RunRecord) -> Release:
    places = {_place(record.environment.get(key, ""), allowed) for key, allowed in advice.versions.items()}
    return next(filter(places.__contains__, (Release.BEFORE, Release.AFTER, Release.UNKNOWN)), Release.LISTED)


@lru_cache(maxsize=4096)
def _place(version: str, allowed: str) -> Release:
    try:
        tested, bounds = Version(version), SpecifierSet(allowed)
    except (InvalidVersion, InvalidSpecifier):  # a JUnit file has no version, and merged shards may have two
        return Release.UNKNOWN
    broken = [bound for bound in bounds if not within(tested, SpecifierSet(str(bound)))]
    if not broken:
        return Release.LISTED
    return Release.AFTER if all(bound.operator in ("<", "<=") for bound in broken) else Release.BEFORE


def in_records(*records: RunRecord) -> dict[str, Advice]:
    """Returns, by case id, the known defects that have a case in these records. The last text wins."""
    found = ((case.id, recorded.advice_of(case)) for record in records for case in record.cases)
    return {case_id: advice for case_id, advice in found if advice}


def shipped_for(record: RunRecord) -> dict[str, Advice]:
    """Returns, by case id, the shipped defects that a whole run on this device would have tried."""
    backend = record.device.partition("-")[0] if record.environment else None
    return {case_id: advice for case_id, advice in recorded.shipped().items() if backend in advice.backends}


def some_devices(names: Sequence[str]) -> str:
    """Names a few devices, and counts the rest."""
    rest = f" and {len(names) - _NAMED_DEVICES:,} more" if len(names) > _NAMED_DEVICES else ""
    return ", ".join(names[:_NAMED_DEVICES]) + rest
