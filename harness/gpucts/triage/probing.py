"""Samples the inputs around a failure, to learn which give wrong results and which give right ones."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpucts.engine.results import Failure
from gpucts.errors import BadInput
from gpucts.host import Call
from gpucts.regions import Fact, Facts
from gpucts.repro import codec, reproducer
from gpucts.subsystem import Property
from gpucts.verdict import Mismatch, Verdict
from gpucts_reference.interval import Bools, Interval

_ROWS_OF_A_RESULT = 4000
_NEIGHBOURS = 300
_MOST_FAILURES = 25
"""The most failures without numbers to sample, since each may cost a new worker."""

Columns = dict[str, NDArray[Any]]
"""Samples as one column for each fact.

Wrong samples also have ".got", ".value", ".low" and ".high", or ".mismatch" if they have no numbers.
"""


@dataclass
class Samples:
    vocabulary: Mapping[str, Fact]
    quantity: str
    """The failure's quantity. Other quantities count only in calls where this one is wrong too."""
    verdicts: list["Sampling"] = field(default_factory=list)

    def verdict_type(self) -> type[Verdict]:
        return type("Sampling", (Sampling,), {"samples": self})

    def tables(self) -> tuple[Columns, Columns]:
        """Returns the wrong samples and the right ones."""
        alike = [v for v in self.verdicts if any(self.quantity in rows["quantity"] for rows in v.wrong)]
        wrong = _joined([rows for verdict in alike for rows in verdict.wrong])
        if ".mismatch" in wrong:
            return wrong, _joined([v.of_call for v in self.verdicts if not v.wrong])
        right = [rows for verdict in self.verdicts for rows in verdict.right]
        return wrong, _joined([rows for rows in right if rows["quantity"][0] in wrong.get("quantity", ())])


class Sampling(Verdict):
    """A verdict that records wrong results instead of failing, so that the search goes on."""

    samples: ClassVar[Samples]

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.wrong: list[Columns] = []
        self.right: list[Columns] = []
        self.of_call = self._rows("", None, (), np.zeros(1, int))
        self.samples.verdicts.append(self)

    def within(
        self, quantity: str, got: ArrayLike, allowed: Interval, facts: Facts | None = None, **more: Any
    ) -> Bools:
        earlier = len(self.mismatches)
        judged = super().within(quantity, got, allowed, facts, **more)
        if (results := np.asarray(got, np.float64)).shape != judged.shape:
            return judged
        admitted = allowed.admits(results)
        wrong = np.array(judged & ~admitted)
        for mismatch in self.mismatches[earlier:]:
            wrong[mismatch.index] = True
        del self.mismatches[earlier:]
        numbers = {".got": results, ".value": allowed.value, ".low": allowed.low, ".high": allowed.high}
        for kept, where, extra in (self.wrong, wrong, numbers), (self.right, judged & admitted, {}):
            places = np.flatnonzero(where)
            if (places := places[:: places.size // _ROWS_OF_A_RESULT + 1]).size:
                columns = {name: np.ravel(values)[places] for name, values in extra.items()}
                kept.append(self._rows(quantity, facts, judged.shape, places) | columns)
        return judged

    def fail(self, mismatch: Mismatch, facts: Facts | None = None) -> bool:
        stands = super().fail(mismatch, facts)
        # A problem can recur at later steps, whose facts the region must cover too. Of plain messages only
        # the first is kept, since later ones would leave no common words for the ceiling.
        if stands and mismatch.quantity == self.samples.quantity and (mismatch.problem or not self.wrong):
            rows = self._rows(mismatch.quantity, facts, (), np.zeros(1, int))
            self.wrong.append(rows | {".mismatch": np.array([mismatch], object)})
            if sum(bool(verdict.wrong) for verdict in self.samples.verdicts) < _MOST_FAILURES:
                self.mismatches.pop()
            if mismatch.problem:
                return False  # as with the entry in place, so that the later steps are checked too
        return stands

    @np.errstate(all="ignore")
    def _rows(
        self, quantity: str, facts: Facts | None, shape: tuple[int, ...], places: NDArray[Any]
    ) -> Columns:
        lazy, rows = self._facts(quantity, facts), {"quantity": np.full(places.size, quantity, object)}
        for name, fact in self.samples.vocabulary.items():
            if fact.kind is not Interval and (value := lazy.get(name)) is not None:
                with suppress(ValueError):  # a fact of each element, where the whole is compared
                    rows[name] = (
                        np.broadcast_to(value, shape)
                        .flat[places]
                        .astype(object if fact.kind is str else float)
                    )
        return rows


def _joined(tables: list[Columns]) -> Columns:
    """Concatenates tables, with NaN where a row lacks a fact."""
    names = dict.fromkeys(name for rows in tables for name in rows)
    return {
        name: np.concatenate([rows.get(name, np.full(rows["quantity"].size, np.nan)) for rows in tables])
        for name in names
    }


def neighbours(checked: Property, failure: Failure) -> Iterator[Call]:
    """Yields simpler calls, and calls whose numbers are scaled by a tiny or by a large factor."""
    yield failure.call
    if failure.kind == "hang":
        return
    yield from islice(checked.simpler(failure.call, failure.mismatches[0]), _MOST_FAILURES // 2)
    arrays = {
        name: one
        for name, one in failure.call.items()
        if isinstance(one, np.ndarray) and one.dtype.kind == "f"
    }
    size, rng = sum(one.size for one in arrays.values()), np.random.default_rng(0)
    for _ in range(min(_NEIGHBOURS, 10**6 // size) if size and failure.mismatches[0].allowed else 0):
        with np.errstate(all="ignore"), suppress(BadInput):
            factors = {name: np.exp(rng.normal() * 10 ** rng.uniform(-4, 0.7)) for name in arrays}
            moved = {name: np.asarray(one * factors[name], one.dtype) for name, one in arrays.items()}
            yield reproducer.read_call(checked, codec.encode(failure.call | moved))
