"""A checker reads the history after a step, and yields the problems that it finds in that step."""

from collections.abc import Iterator

from gpucts_reference.problems import Problem
from gpucts_reference.vmm import problems
from gpucts_reference.vmm.history import History
from gpucts_reference.vmm.model import Reservation
from gpucts_reference.vmm.observation import FEW_MAPPINGS, ChunkState

_PINNED = _ON_DEVICE = _POSIX_FD = 1
_NOT_SHAREABLE = 0


def granularities(history: History) -> Iterator[Problem]:
    if history.effects.gives_granularities:
        minimum, recommended = history.seen.result_as(tuple)
        if not 0 < minimum <= recommended or recommended % minimum:
            yield problems.BadGranularity(process=history.process, minimum=minimum, recommended=recommended)


def new_reservation(history: History) -> Iterator[Problem]:
    if (name := history.effects.new_reservation) is None:
        return
    process, start, alignment = history.process, history.addresses[name], history.effects.alignment
    if start % alignment:
        yield problems.Misaligned(process=process, reservation=name, address=start, alignment=alignment)
    chunks = history.model.reservations[name].chunks
    for other_name, other in history.model.reservations.items():
        distance = start - history.addresses[other_name]
        overlaps = -chunks * history.chunk < distance < other.chunks * history.chunk
        if overlaps and other_name != name and other.process == process:
            yield problems.ReservationsOverlap(
                process=process, reservation=name, chunks=chunks, other=other_name, other_chunks=other.chunks
            )


def new_values(history: History) -> Iterator[Problem]:
    """Two imports of one memory may give one handle, but no other value may repeat while it is in use."""
    model, process = history.model, history.process
    if (name := history.effects.new_handle) is not None:
        value, memory = history.handles[name], model.handles[name].memory
        for other in model.handles.values():
            if (
                history.handles[other.origin] == value
                and other.process == process
                and other.memory is not memory
            ):
                yield problems.ValueInUse(process=process, table="handles", name=name, other=other.origin)
    if (name := history.effects.new_fd) is not None:
        for other_name, fd in model.fds.items():
            if (
                history.fds.get(other_name) == history.fds[name]
                and fd.process == process
                and other_name != name
            ):
                yield problems.ValueInUse(process=process, table="fds", name=name, other=other_name)
    if history.effects.reports_clash and (clash := history.seen.result_as(str)):
        yield problems.ValueInUseAfterChurn(process=process, value=clash)


def retained_handle(history: History) -> Iterator[Problem]:
    if handle := history.effects.retained:
        got, expected = history.seen.result_as(int), history.handles[handle.origin]
        if got != expected:
            yield problems.WrongRetainedHandle(
                process=history.process,
                handle=history.effects.retained_as,
                mapped_handle=handle.origin,
                got=got,
                expected=expected,
            )


def handle_properties(history: History) -> Iterator[Problem]:
    if not (handle := history.effects.properties_of):
        return
    expected: dict[type[problems.WrongProperty], int] = {
        problems.WrongAllocationType: _PINNED,
        problems.WrongLocationType: _ON_DEVICE,
        problems.WrongGpu: 0,
    }
    if not handle.imported:
        expected[problems.WrongHandleTypes] = _POSIX_FD if handle.memory.shareable else _NOT_SHAREABLE
    for kind, right in expected.items():
        if (got := history.seen.result_as(dict)[kind.key]) != right:
            yield kind(process=history.process, got=got, expected=right)


def answers(history: History) -> Iterator[Problem]:
    effects, seen, process = history.effects, history.seen, history.process
    if effects.access is not None and (access := seen.result_as(str)) != effects.access:
        yield problems.WrongAccessReturned(process=process, got=access, expected=effects.access)
    if effects.must_be_denied and not seen.result_as(bool):
        yield problems.CopyNotDenied(process=process)
    if effects.patterns is not None:
        for index, (got, right) in enumerate(zip(seen.result_as(list), effects.patterns, strict=True)):
            if right is not None and got != right:
                yield problems.WrongDataRead(process=process, index=index, got=got, expected=right)


def state(history: History) -> Iterator[Problem]:
    """Every inspected chunk must be as the model says. A reading that should be there and is not raises."""
    if (seen := history.seen.state) is None:
        raise TypeError("the worker did not read the state after a step")
    for name, reservation in history.model.reservations.items():
        few = reservation.mappings if len(reservation.mappings) <= FEW_MAPPINGS else ()
        ends = {end for mapping in few for end in (mapping.at, mapping.end - 1)}
        for chunk in sorted(ends | seen[name].keys()):
            if problem := _problem_of_chunk(name, reservation, chunk, seen[name][chunk]):
                yield problem


def _problem_of_chunk(name: str, reservation: Reservation, at: int, seen: ChunkState) -> Problem | None:
    process, mapping = reservation.process, reservation.mapping_at(at)
    if mapping is None:
        return problems.StillMapped(process=process, reservation=name, at=at) if seen.mapped else None
    if seen.error:
        return problems.InspectionFailed(
            process=process, reservation=name, at=at, error=seen.error, in_copy=bool(seen.access)
        )
    access = mapping.access[: max(len(seen.access), 1)]
    if [*seen.access] != access:
        return problems.WrongAccess(
            process=process, reservation=name, at=at, got=[*seen.access], expected=access
        )
    pattern = mapping.handle.memory.patterns.get(at - mapping.at)
    if access[0] != "none" and pattern is not None:
        for got in seen.head, seen.tail:
            if got != pattern:
                return problems.WrongContents(
                    process=process, reservation=name, at=at, got=got, expected=pattern
                )
    return None


CHECKERS = (granularities, new_reservation, new_values, retained_handle, handle_properties, answers, state)
"""In the order in which their problems are reported: a step's result, and then what it left."""


def problems_of_step(history: History) -> list[Problem]:
    return [problem for checker in CHECKERS for problem in checker(history)]
