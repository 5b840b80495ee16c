"""A judge's tools: compare, count and record, with known defects taken into account."""

import math
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from gpucts.errormap import Plot
from gpucts.record import WorstError, merge_maps
from gpucts.regions import Ceiling, Facts, LazyFacts, Region
from gpucts.tally import Tally
from gpucts_reference.interval import Bools, Interval

Path = tuple[str | int, ...]
"""The keys that lead to a value in the observation."""

_SHORT = reprlib.Repr()
_SHORT.maxlist = _SHORT.maxtuple = _SHORT.maxdict = 16
_SHORT.maxstring = _SHORT.maxother = 200


@dataclass(frozen=True)
class Mismatch:
    quantity: str
    message: str
    at: Path = ()
    index: tuple[int, ...] = ()
    """The wrong element that the message shows."""
    got: object = None
    still_wrong: str | None = None
    """The test, as Python over `got`, that the reproducer script applies."""


class Excuse(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def region(self) -> Region: ...
    @property
    def ceiling(self) -> Ceiling: ...


class Verdict:
    """The findings on one call."""

    def __init__(
        self, call_facts: Facts | None = None, known: Sequence[Any] = (), active: Callable[[Any], bool] = bool
    ) -> None:
        self.mismatches: list[Mismatch] = []
        self.tally = Tally(examples=1)
        self._call_facts = call_facts or {}
        self._known: Sequence[Excuse] = known
        self._active = active

    def within(
        self,
        quantity: str,
        got: ArrayLike,
        allowed: Interval,
        facts: Facts | None = None,
        *,
        at: Path | None = None,
        inputs: Mapping[str, ArrayLike] | None = None,
        plots: Sequence[Plot] = (),
        unit: str | None = "elements",
    ) -> None:
        """Each element of `got` must be allowed. `inputs` say where one lies; `unit=None` counts nothing."""
        with np.errstate(invalid="ignore"):
            results = np.asarray(got, dtype=np.float64)
        if results.shape != allowed.value.shape:
            self.equal(f"shape of {quantity}", results.shape, allowed.value.shape, facts)
            return
        admitted = allowed.admits(results)
        wrong = np.array(~admitted)
        excused = self._excuse(wrong, results, allowed, self._facts(quantity, facts)) if wrong.any() else {}
        errors, strong = allowed.error(results), ~allowed.weak
        weak_count = int(np.count_nonzero(allowed.weak))
        self.tally.weak += weak_count
        if unit:
            self.count(results.size - weak_count, unit)
        for plot in plots:
            merge_maps(self.tally.maps, {plot.name: plot.draw(errors, strong | ~admitted, excused, wrong)})
        self._note_worst(
            _Elements(quantity, results, allowed, inputs or {}), np.where(admitted & strong, errors, -1)
        )
        if wrong.any():
            elements = _Elements(quantity, results, allowed, inputs or {})
            index = _index_of_largest(np.where(wrong, errors, -1))
            message = f"{elements.show(index)} ({np.count_nonzero(wrong)} of {wrong.size} elements wrong)"
            one = allowed[index]
            test = f"not ({float(one.low)!r} <= got <= {float(one.high)!r}{' or got != got' * bool(one.nan)})"
            self.mismatches.append(
                Mismatch(quantity, message, at or (quantity,), index, results[index], test)
            )

    def equal(
        self,
        quantity: str,
        got: object,
        expected: object,
        facts: Facts | None = None,
        *,
        at: Path | None = None,
        context: str = "",
    ) -> bool:
        """Plain data must match. Returns whether it did, even if a known defect excuses the difference."""
        self.count(1, "checks")
        if got == expected:
            return True
        message = f"{quantity} = {_SHORT.repr(got)}, expected {_SHORT.repr(expected)}"
        message = f"{context}: {message}" if context else message
        self.fail(Mismatch(quantity, message, at or (quantity,), (), got, f"got != {expected!r}"), facts)
        return False

    def expect(
        self,
        quantity: str,
        holds: bool,
        message: str,
        facts: Facts | None = None,
        *,
        at: Path = (),
        got: object = None,
    ) -> bool:
        """Any other condition. `at` and `got` name the offending value, for the reproducer script."""
        self.count(1, "checks")
        if not holds:
            self.fail(Mismatch(quantity, f"{quantity}: {message}", at, (), got, f"got == {got!r}"), facts)
        return holds

    def fail(self, mismatch: Mismatch, facts: Facts | None = None) -> None:
        lazy = self._facts(mismatch.quantity, facts)
        for defect in self._known:
            text = defect.ceiling.message
            if text and text in mismatch.message and defect.region.holds(lazy).all() and self._active(defect):
                self.tally.excused[defect.id] += 1
                return
        self.mismatches.append(mismatch)

    def granted(self, quantity: str, allowed: Interval, facts: Facts | None = None) -> Interval:
        """`allowed` with the active ceilings included: the basis for a law or a finite difference."""
        lazy, widened = self._facts(quantity, facts), allowed
        for defect, inside in self._regions(lazy, np.ones(allowed.value.shape, dtype=bool)):
            ceilings = defect.ceiling.intervals(allowed, lazy)
            for ceiling in ceilings if ceilings and self._active(defect) else ():
                widened = widened.widened(ceiling, inside)
        return widened

    def count(self, amount: int, unit: str) -> None:
        if amount:
            self.tally.judged[unit] += int(amount)

    def reach(self, regime: str, times: int = 1) -> None:
        """Notes that a named regime was judged, and not just weakly."""
        if times:
            self.tally.regimes[regime] += int(times)

    def record(self, question: str, answer: str) -> None:
        """Keeps behaviour that nothing specifies, so that a change shows. It must not vary with the seed."""
        self.tally.behaviour.setdefault(question, set()).add(answer)

    def _facts(self, quantity: str, facts: Facts | None) -> LazyFacts:
        return LazyFacts(self._call_facts, {"quantity": quantity}, facts or {})

    def _regions(self, facts: LazyFacts, among: Bools) -> Iterator[tuple[Excuse, Bools]]:
        for defect in self._known:
            if not defect.ceiling.steer and among.any():
                inside = np.asarray(among & defect.region.holds(facts))
                if inside.any():
                    yield defect, inside

    def _excuse(self, wrong: Bools, got: Any, allowed: Interval, facts: LazyFacts) -> dict[str, Bools]:
        """Clears from `wrong` the elements that lie in a region and under its ceiling."""
        excused = {}
        for defect, inside in self._regions(facts, wrong):
            under = np.zeros(wrong.shape, dtype=bool)
            for ceiling in defect.ceiling.intervals(allowed, facts, inside):
                under[inside] |= ceiling.admits(got[inside])
            if under.any() and self._active(defect):
                wrong &= ~under
                excused[defect.id] = under
                self.tally.excused[defect.id] += int(np.count_nonzero(under))
        return excused

    def _note_worst(self, elements: "_Elements", errors: Any) -> None:
        if errors.size:
            index = _index_of_largest(errors)
            if errors[index] > (self.tally.worst.share if self.tally.worst else -1):
                self.tally.worst = WorstError(float(errors[index]), elements.show(index))


def _index_of_largest(values: Any) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(np.argmax(values), values.shape))


def show_number(value: Any) -> str:
    """Decimal, with the hex float beside it unless the decimal is short and exact."""
    number = float(value)
    if not math.isfinite(number) or (abs(number) < 1e6 and (number * 64).is_integer()):
        return f"{number:.12g}"
    digits, exponent = number.hex().split("p")
    return f"{number!r} ({digits.rstrip('0').rstrip('.')}p{exponent})"


@dataclass(frozen=True)
class _Elements:
    quantity: str
    got: Any
    allowed: Interval
    inputs: Mapping[str, ArrayLike]

    def show(self, index: tuple[int, ...]) -> str:
        one = self.allowed[index]
        choices = []
        if one.low == one.high:
            choices.append(show_number(one.low))
        elif one.low < one.high:
            choices.append(f"{show_number(one.value)} within [{float(one.low)!r}, {float(one.high)!r}]")
        choices += ["nan"] if one.nan else []
        where = ", ".join(
            f"{name} = {show_number(np.broadcast_to(values, self.got.shape)[index])}"
            for name, values in self.inputs.items()
        )
        name = f"{self.quantity}{list(index) if index else ''}"
        allowed = " or ".join(choices) or "nothing: the reference has no answer"
        return f"{name} = {show_number(self.got[index])}, allowed {allowed}" + (
            f", at {where}" if where else ""
        )
