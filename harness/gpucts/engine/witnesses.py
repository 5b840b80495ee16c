"""Runs each entry's witness once, and decides from it whether the entry grants its ceiling."""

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


def hiding(defect: KnownDefect, result: CallResult) -> list[str]:
    """The other entries that steered the witness away, or excused what it was to show."""
    tally = result.tally
    excusing = [
        other
        for other, quantity in sorted(tally.excused_quantities)
        if quantity in ("exception", "crash", "hang") or defect.region.concerns(quantity)
    ]
    return [other for other in dict.fromkeys([*tally.steered, *excusing]) if other != defect.id]


def refuted(defect: KnownDefect, result: CallResult) -> bool:
    """Whether the witness is wrong in what the entry is about, and only outside its region.

    Inside it, another fault may lie on top of the defect. That is the witness's one red, and no more.
    """
    if result.failure is None or result.failure.kind != "wrong":
        return False
    if defect.id in result.tally.excused or defect.id in result.failure.beyond_ceiling:
        return False
    return any(defect.region.concerns(mismatch.quantity) for mismatch in result.failure.mismatches)


class Witnesses:
    def __init__(
        self,
        subsystem: Subsystem,
        known: Sequence[KnownDefect],
        judge: Callable[[Property, Call, Callable[[], Verdict]], CallResult],
        retire_worker: Callable[[Property, Call], None],
        folder: Path | None,
        granted_elsewhere: Callable[[KnownDefect], bool],
    ) -> None:
        """Through `folder`, a run's processes share their results, since many a witness costs a context."""
        self._subsystem, self._known, self._folder = subsystem, known, folder
        self._judge, self._retire_worker, self._granted_elsewhere = judge, retire_worker, granted_elsewhere
        self._results: dict[str, CallResult | Unsupported] = {}
        self._running: set[str] = set()

    def grants(self, defect: KnownDefect) -> bool:
        """Unless the witness shows that the defect is gone. An unrelated fault or lack does not show that."""
        if defect.subsystem != self._subsystem.name:
            return self._granted_elsewhere(defect)
        if defect.id in self._running:
            return False  # so that two witnesses cannot vouch for each other
        try:
            result = self.result(defect)
        except Unsupported:
            return True
        if result.failure:
            return not refuted(defect, result)
        undecided = hiding(defect, result) or not (result.tally.judged or result.tally.results)
        return defect.id in result.tally.excused or bool(undecided)

    def result(self, defect: KnownDefect) -> CallResult:
        """It counts `defect` as excused if the witness reproduced under its ceiling."""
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
        """Without a lock, because two witnesses may each need the other."""
        path = self._folder and self._folder / defect.id
        if path and path.exists():
            shared: CallResult = pickle.loads(path.read_bytes())
            return shared
        result = self._try(defect)
        if defect.ceiling.steer and not result.failure and defect.id not in result.tally.excused:
            # What a stray access does depends on the heap, and this worker's has a history.
            self._retire_worker(self._subsystem.property_named(defect.witness_property), defect.witness)
            result = self._try(defect)
        if path:
            with suppress(OSError):  # on a full disk, each runs its own
                write_atomically(path, pickle.dumps(result))
        return result

    def _try(self, defect: KnownDefect) -> CallResult:
        checked = self._subsystem.property_named(defect.witness_property)
        facts = checked.facts(defect.witness)
        own_first = sorted(self._known, key=lambda other: other is not defect)
        verdict = partial(Verdict, facts, own_first, lambda other: other is defect or self.grants(other))
        result = self._judge(checked, defect.witness, verdict)
        steered = result.failure and result.failure.kind in defect.ceiling.steer
        if steered and defect.region.holds(LazyFacts(facts)).any():
            result.tally.excused[defect.id] += 1
            return CallResult(result.tally)
        return result
