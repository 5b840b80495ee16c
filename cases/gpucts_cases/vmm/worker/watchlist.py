"""Chooses the chunks that are inspected after a step."""

from collections import defaultdict

from gpucts_cases.vmm.steps.base import AtAddress
from gpucts_reference.vmm.model import Model, Reservation
from gpucts_reference.vmm.observation import FEW_MAPPINGS

_AT_EACH_END = 4
"""Counting the chunk beside the range."""
_STEPS_BETWEEN_FULL_INSPECTIONS = 150

Wanted = dict[str, tuple[list[int], list[int]]]
"""For each reservation, chunks that should be mapped and chunks that should not."""


class Watchlist:
    """The chunks in and beside the ranges that steps have named.

    A reservation with many mappings is inspected in full only now and then, and else around the latest range.
    """

    def __init__(self) -> None:
        self._watched: defaultdict[Reservation, set[int]] = defaultdict(set)
        self._latest: set[int] = set()
        self._inspections = 0

    def add(self, step: AtAddress, model: Model) -> None:
        reservation = step.reserved(model)
        around = range(max(int(step.at) - 1, 0), min(int(step.at + step.length) + 1, reservation.chunks))
        self._latest = {*around[:_AT_EACH_END], *around[-_AT_EACH_END:]}
        self._watched[reservation] |= self._latest

    def next_inspection(self, model: Model, in_full: bool) -> tuple[Wanted, Wanted]:
        """Returns what each of the two processes should inspect."""
        self._inspections += 1
        in_full = in_full or self._inspections % _STEPS_BETWEEN_FULL_INSPECTIONS == 0
        wanted: tuple[Wanted, Wanted] = {}, {}
        for name, reservation in model.reservations.items():
            chunks = self._watched[reservation]
            if not in_full and len(reservation.mappings) > FEW_MAPPINGS:
                chunks = chunks & self._latest
            mapped, holes = wanted[reservation.process][name] = [], []
            for at in sorted(chunks):
                (mapped if reservation.mapping_at(at) else holes).append(at)
        self._latest = set()
        return wanted
