"""Runs each known defect's reproducer once. A defect covers failures only while it is still present."""

import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from gpucts.engine.results import CallResult
from gpucts.host import Call, Unsupported
from gpucts.known.entries import KnownDefect
from gpucts.regions import LazyFacts
from gpucts.subsystem import Property, Subsystem
from gpucts.util.files import write_atomically
from gpucts.verdict import Verdict
from gpucts.workers import WorkerFailure


def hiding(defect: KnownDefect, result: CallResult) -> list[str]:
    """Returns the other known defects that kept the reproducer from running, or covered its failure."""
    tally = result.tally
    covering = [
        other
        for other, quantity in sorted(tally.excused_quantities)
        if quantity in WorkerFailure.KINDS or defect.region.concerns(quantity)
    ]
    return [other for other in dict.fromkeys([*tally.steered, *covering]) if other != defect.id]


def met_by_workaround(
    defect: KnownDefect, result: CallResult, known: Sequence[KnownDefect], backend: str
) -> tuple[list[str], list[str]]:
    """Returns the known defects that a workaround's call ran into: those that undo it, and unrelated ones.

    Advice cannot allow for a defect that was only suspected on this backend, such as that of a MIG slice.
    """
    undoing: list[str] = []
    unrelated: list[str] = []
    for other in known:
        if other.id not in result.tally.steered | result.tally.excused:
            continue
        if other.id == defect.id:
            undoing.append(other.id)
        elif other.advice.impact != "cosmetic":
            is_alike = other.id in hiding(defect, result) and backend not in other.unobserved
            (undoing if is_alike else unrelated).append(other.id)
    return undoing, unrelated


def refuted(defect: KnownDefect, result: CallResult) -> bool:
    """Returns whether the reproducer is wrong in the defect's quantity, but only outside its region.

    Inside the region, a second fault may lie on top of the defect. That fails the reproducer's own case, but
    must not turn every other case that the defect covers red.
    """
    if result.failure is None or result.failure.kind != "wrong":
        return False
    if defect.id in result.tally.excused or defect.id in result.failure.beyond_ceiling:
        return False
    return any(defect.region.concerns(mismatch.quantity) for mismatch in result.failure.mismatches)


class DefectReproducers:
    def __init__(
        self,
        subsystem: Subsystem,
        known: Sequence[KnownDefect],
        judge: Callable[[Property, Call, Callable[[], Verdict]], CallResult],
        retire_worker: Callable[[Property, Call], None],
        folder: Path | None,
        present_elsewhere: Callable[[KnownDefect], bool],
    ) -> None:
        """The run's processes share results through `folder`, since many reproducers need a new context."""
        self._subsystem, self._known, self._folder = subsystem, known, folder
        self._judge, self._retire_worker, self._present_elsewhere = judge, retire_worker, present_elsewhere
        self._results: dict[str, CallResult | Unsupported] = {}
        self._running: set[str] = set()

    def is_present(self, defect: KnownDefect) -> bool:
        """True unless the reproducer shows that the defect is gone. Unrelated failures and skips do not."""
        if defect.subsystem != self._subsystem.name:
            return self._present_elsewhere(defect)
        if defect.id in self._running:
            return False  # so that two defects cannot each cover the other's reproducer
        try:
            result = self.result(defect)
        except Unsupported:
            return True
        if result.failure:
            return not refuted(defect, result)
        undecided = hiding(defect, result) or not (result.tally.judged or result.tally.results)
        return defect.id in result.tally.excused or bool(undecided)

    def result(self, defect: KnownDefect) -> CallResult:
        """Returns the reproducer's result. If the defect showed as described, it is in `tally.excused`."""
        if defect.id not in self._results:
            self._running.add(defect.id)
            try:
                self._results[defect.id] = self._shared_or_own(defect)
            except Unsupported as reason:
                self._results[defect.id] = reason
            finally:
                self._running.remove(defect.id)
        if isinstance(found := self._results[defect.id], Unsupported):
            raise found
        return found

    def _shared_or_own(self, defect: KnownDefect) -> CallResult:
        """Uses another process's result if there is one. A lock could deadlock: two may need each other."""
        path = self._folder and self._folder / defect.id
        if path and path.exists():
            shared: CallResult = pickle.loads(path.read_bytes())
            return shared
        result, checked = self._try(defect), self._subsystem.property_named(defect.witness_property)
        seems_fixed = not result.failure and defect.id not in result.tally.excused
        if seems_fixed and (defect.ceiling.steer or checked.stateful):
            # Earlier calls may have hidden it, by what they left in the heap or the driver.
            self._retire_worker(checked, defect.witness)
            result = self._try(defect)
        if path:
            with suppress(OSError):  # on a full disk, each runs its own
                write_atomically(path, pickle.dumps(result))
        return result

    def _try(self, defect: KnownDefect) -> CallResult:
        checked = self._subsystem.property_named(defect.witness_property)
        facts = checked.facts(defect.witness)
        own_first = sorted(self._known, key=lambda other: other is not defect)
        verdict = partial(Verdict, facts, own_first, lambda other: other is defect or self.is_present(other))
        result = self._judge(checked, defect.witness, verdict)
        as_described = result.failure and result.failure.kind in defect.ceiling.steer
        if as_described and defect.region.holds(LazyFacts(facts)).any():
            result.tally.excused[defect.id] += 1
            return CallResult(result.tally)
        return result
