"""The tools with which a property's `judge` compares results, taking known defects into account."""

import math
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from gpucts.errormap import Plot
from gpucts.figures import Figure, merge_figures
from gpucts.record import WorstError, merge_maps
from gpucts.regions import Ceiling, Facts, LazyFacts, Region, problem_facts
from gpucts.tally import Tally
from gpucts.util.text import sized
from gpucts_reference.interval import Bools, Interval
from gpucts_reference.problems import Problem

Path = tuple[str | int, ...]
"""The keys that lead to a value in the observation."""

_SHORT = reprlib.Repr()
_SHORT.maxlist = _SHORT.maxtuple = _SHORT.maxdict = 16
_SHORT.maxstring = _SHORT.maxother = 200


@dataclass(frozen=True)
class Mismatch:
    """One thing that was wrong in a call."""

    quantity: str
    message: str
    at: Path = ()
    index: tuple[int, ...] = ()
    """The wrong element that the message shows."""
    got: object = None
    still_wrong: str | None = None
    """A Python expression in `got` that is true while the result is wrong. The full script evaluates it."""
    allowed: Interval | None = None
    """The interval that a script asserts for that element. It allows for known defects at the same input."""
    known: frozenset[str] = frozenset()
    """The known defects that cover this input, but do not allow this result."""
    problem: Problem | None = None
    """What a checker returned, if the mismatch comes from one."""
    brief: str = ""
    """A shorter form of the message, if there is one."""

    @property
    def headline(self) -> str:
        """The mismatch in one line, for titles."""
        return self.brief or self.message.partition("\n")[0]

    @property
    def severity(self) -> float:
        """How wrong a number is: its relative error, at most 2, or 100 for a false infinity or NaN."""
        return 0 if self.allowed is None else float(_severity(self.got, self.allowed.value))


class _KnownDefect(Protocol):
    """The parts of gpucts.known.entries.KnownDefect that a verdict needs."""

    @property
    def id(self) -> str: ...
    @property
    def region(self) -> Region: ...
    @property
    def ceiling(self) -> Ceiling: ...


class Verdict:
    """Collects what was checked and what was wrong in one call."""

    def __init__(
        self, call_facts: Facts | None = None, known: Sequence[Any] = (), active: Callable[[Any], bool] = bool
    ) -> None:
        self.mismatches: list[Mismatch] = []
        self.tally = Tally(examples=1)
        self._call_facts = call_facts or {}
        self._known: Sequence[_KnownDefect] = known
        self._active = active
        self._aside = False
        self.inactive: set[str] = set()
        """The known defects that a mismatch looks like, but whose own reproducers pass here."""
        self.beyond_ceiling: set[str] = set()
        """The known defects that cover a wrong result's input, but do not allow that result."""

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
        in_bytes: bool = False,
    ) -> Bools:
        """Checks that each element of `got` lies in `allowed`.

        Returns a mask of the elements that count as checked. That leaves out expected failures, and weak
        elements, whose tolerance is too wide to say much. `inputs` are shown with a wrong element. `unit` is
        the total in the report that the elements add to, if any.
        """
        with np.errstate(invalid="ignore"):
            results = np.asarray(got, dtype=np.float64)
        if results.shape != allowed.value.shape:
            self.equal(f"shape of {quantity}", results.shape, allowed.value.shape, facts)
            return np.zeros(allowed.value.shape, dtype=bool)
        admitted = allowed.admits(results)
        wrong = np.array(~admitted)
        lazy = self._facts(quantity, facts)
        excused = self._remove_expected(wrong, results, allowed, lazy) if wrong.any() else {}
        errors, strong = allowed.error(results), ~allowed.weak
        judged = np.asarray(strong & (admitted | wrong))
        self.tally.weak += int(np.count_nonzero(allowed.weak))
        self.count(int(np.count_nonzero(judged)), unit)
        for plot in plots:
            merge_maps(self.tally.maps, {plot.name: plot.draw(errors, strong | ~admitted, excused, wrong)})
        elements = _Elements(quantity, results, allowed, inputs or {}, in_bytes)
        # At zero the tolerance is the floor for underflow, which any error fills.
        at_zero = ((results == 0) | (allowed.value == 0)) & (errors > 0)
        self._note_worst(elements, np.where(admitted & strong & ~at_zero, errors, -1))
        if wrong.any():
            self.mismatches.append(self._worst_wrong(elements, wrong, errors, lazy, at or (quantity,)))
        return judged

    def _worst_wrong(
        self, elements: "_Elements", wrong: Bools, errors: Any, facts: LazyFacts, at: Path
    ) -> Mismatch:
        """Prefers an element that no known defect covers, so that its script passes on a healthy torch."""
        regions, outside = [*self._regions(facts, wrong)], wrong
        for defect, inside in regions:
            self.beyond_ceiling.add(defect.id)
            outside = np.asarray(outside & ~inside)
        # Where only one number is allowed, every error is infinitely many tolerances.
        errors = np.where(
            np.isinf(errors), 1e300 * (1 + _severity(elements.got, elements.allowed.value)), errors
        )
        index = _index_of_largest(np.where(outside if outside.any() else wrong, errors, -1))
        got, one = elements.got[index], elements.allowed[index]
        known = [defect for defect, inside in regions if inside[index]]
        for defect in known:
            for ceiling in defect.ceiling.intervals(elements.allowed, facts, index):
                wider = one.widened(ceiling, np.ones((), dtype=bool))
                one = one if wider.admits(got) else wider
        message = f"{elements.show(index)} ({np.count_nonzero(wrong)} of {wrong.size} elements wrong)"
        or_nan = " or got != got" if one.nan else ""
        test = f"not ({float(one.low)!r} <= got <= {float(one.high)!r}{or_nan})"
        ids, brief = frozenset(defect.id for defect in known), elements.show(index, _decimal)
        return Mismatch(elements.quantity, message, at, index, got, test, one, ids, brief=brief)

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
        """Checks that plain data is equal. Returns False if not, even for an expected failure."""
        if got == expected:
            self.count(1, "checks")
            return True
        message = f"{quantity} = {_SHORT.repr(got)}, expected {_SHORT.repr(expected)}"
        message = f"{context}: {message}" if context else message
        mismatch = Mismatch(quantity, message, at or (quantity,), (), got, f"got != {expected!r}")
        self.count(self.fail(mismatch, facts), "checks")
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
        """Checks any other condition. `at` and `got` locate the wrong value, for the full script."""
        mismatch = Mismatch(quantity, f"{quantity}: {message}", at, (), got, f"got == {got!r}")
        self.count(bool(holds) or self.fail(mismatch, facts), "checks")
        return holds

    def fail(self, mismatch: Mismatch, facts: Facts | None = None) -> bool:
        """Records a mismatch. Returns False if a known defect covers it, making it an expected failure."""
        lazy = self._facts(mismatch.quantity, {**(facts or {}), **problem_facts(mismatch.problem)})
        for defect in self._known:
            described = defect.ceiling.describes(mismatch.message, mismatch.problem)
            if described and defect.region.holds(lazy).all() and self._is_present(defect):
                self._note_expected(defect, mismatch.quantity, 1)
                return False
        known = frozenset(defect.id for defect, _ in self._regions(lazy, np.ones((), dtype=bool)))
        self.beyond_ceiling |= known
        self.mismatches.append(replace(mismatch, known=known))
        return True

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Checks in this block can fail a case, but do not count towards a pass. Use it for set-up."""
        before, self._aside = self._aside, True
        try:
            yield
        finally:
            self._aside = before

    def granted(self, quantity: str, allowed: Interval, facts: Facts | None = None) -> Interval:
        """Widens `allowed` by what the known defects allow, for a check that is derived from this result."""
        lazy, widened = self._facts(quantity, facts), allowed
        for defect, inside in self._regions(lazy, np.ones(allowed.value.shape, dtype=bool)):
            ceilings = defect.ceiling.intervals(allowed, lazy)
            for ceiling in ceilings if ceilings and self._active(defect) else ():
                widened = widened.widened(ceiling, inside)
        return widened

    def count(self, amount: int, unit: str | None) -> None:
        """Adds checked results to the total for `unit`. Leave out weak results and expected failures."""
        if amount and unit:
            self.tally.judged[unit] += int(amount)
        if amount and not self._aside:
            self.tally.results += int(amount)
            self.tally.calls_judged = 1

    def cover(self, *features: str) -> None:
        """Notes that the call exercised these of the subsystem's features, for --require NAME:FEATURE."""
        self.tally.features.update(features)

    def reach(self, regime: str, times: int = 1) -> None:
        """Notes that the call reached a coverage goal from `Support.regimes`, with a result that counts."""
        if times:
            self.tally.regimes[regime] += int(times)

    def record(self, question: str, answer: str) -> None:
        """Records unspecified behaviour, so that `compare` shows a change. It must not vary with the seed."""
        self.tally.behaviour.setdefault(question, set()).add(answer)
        self.count(1, None)

    def cost(self, name: str, figure: Figure) -> None:
        """Records a cost, for `compare` to check against an earlier run. It must not vary with the seed."""
        merge_figures(self.tally.costs, {name: figure})
        if not figure.too_noisy:
            self.count(1, "costs")

    def _is_present(self, defect: _KnownDefect) -> bool:
        if not self._active(defect):
            self.inactive.add(defect.id)
        return defect.id not in self.inactive

    def _note_expected(self, defect: _KnownDefect, quantity: str, results: int) -> None:
        self.tally.excused[defect.id] += results
        self.tally.excused_quantities.add((defect.id, quantity))

    def _facts(self, quantity: str, facts: Facts | None) -> LazyFacts:
        return LazyFacts(self._call_facts, {"quantity": quantity}, facts or {})

    def _regions(self, facts: LazyFacts, among: Bools) -> Iterator[tuple[_KnownDefect, Bools]]:
        for defect in self._known:
            if not defect.ceiling.steer and among.any():
                inside = np.asarray(among & defect.region.holds(facts))
                if inside.any():
                    yield defect, inside

    def _remove_expected(
        self, wrong: Bools, got: Any, allowed: Interval, facts: LazyFacts
    ) -> dict[str, Bools]:
        """Clears the expected failures from `wrong`, and returns them as a mask for each known defect."""
        excused = {}
        for defect, inside in self._regions(facts, wrong):
            under = np.zeros(wrong.shape, dtype=bool)
            for ceiling in defect.ceiling.intervals(allowed, facts, inside):
                under[inside] |= ceiling.admits(got[inside])
            if under.any() and self._is_present(defect):
                wrong &= ~under
                excused[defect.id] = under
                self._note_expected(defect, facts.get("quantity"), int(np.count_nonzero(under)))
        return excused

    def _note_worst(self, elements: "_Elements", errors: Any) -> None:
        if errors.size:
            index = _index_of_largest(errors)
            if errors[index] > (self.tally.worst.share if self.tally.worst else -1):
                self.tally.worst = WorstError(float(errors[index]), elements.show(index))


@np.errstate(all="ignore")
def _severity(got: Any, right: Any) -> Any:
    scale = np.maximum(np.abs(got), np.abs(right))
    relative = np.nan_to_num(np.abs(got / scale - right / scale), nan=1)
    return np.where(np.isfinite(right) & ~np.isfinite(got), 100, relative)


def _index_of_largest(values: Any) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(np.argmax(values), values.shape))


def show_number(value: Any) -> str:
    """Formats a number in decimal, and also as a hex float unless the decimal is short and exact."""
    number = float(value)
    if _is_short(number):
        return _decimal(number)
    digits, exponent = number.hex().split("p")
    return f"{number!r} ({digits.rstrip('0').rstrip('.')}p{exponent})"


def _decimal(value: Any) -> str:
    number = float(value)
    return f"{number:.12g}" if _is_short(number) else repr(number)


def _is_short(number: float) -> bool:
    return not math.isfinite(number) or (abs(number) < 1e6 and (number * 64).is_integer())


@dataclass(frozen=True)
class _Elements:
    quantity: str
    got: Any
    allowed: Interval
    inputs: Mapping[str, ArrayLike]
    in_bytes: bool

    def show(self, index: tuple[int, ...], number: Callable[[Any], str] = show_number) -> str:
        one, name = self.allowed[index], f"{self.quantity}{list(index) if index else ''}"
        if self.in_bytes:
            got, low, high = (sized(float(amount)) for amount in (self.got[index], one.low, one.high))
            return f"{name} = {got}, allowed {low} to {high}"
        choices = []
        if one.low == one.high:
            choices.append(number(one.low))
        elif one.low < one.high:
            choices.append(f"{number(one.value)} within [{float(one.low)!r}, {float(one.high)!r}]")
        if one.nan:
            choices.append("nan")
        where = ", ".join(
            f"{name} = {number(np.broadcast_to(values, self.got.shape)[index])}"
            for name, values in self.inputs.items()
        )
        allowed = " or ".join(choices) or "nothing: the reference has no answer"
        text = f"{name} = {number(self.got[index])}, allowed {allowed}"
        return f"{text}, at {where}" if where else text
