"""A checker reads the history after each step, and yields the problems that it finds in that step."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from gpucts_reference.allocator.spans import overlap
from gpucts_reference.ipc import problems
from gpucts_reference.ipc.goals import goals_reached
from gpucts_reference.ipc.history import History, required
from gpucts_reference.ipc.model import ELEMENTS_PER_WORD, Effects, Memory, View
from gpucts_reference.ipc.observation import SAMPLE_STRIDE, Arrival, Reading, StepObservation
from gpucts_reference.problems import Findings, Problem


def exit_status(history: History) -> Iterator[Problem]:
    process = history.effects.exit_status_from
    if process is not None and (status := required(history.seen.exit_status)):
        yield problems.ExitFailed(process=process, status=status)


def unmapping(history: History) -> Iterator[Problem]:
    if (process := history.effects.dropped_last_import_in) is not None:
        before, after = required(history.seen.mapped)
        if after or not before:
            yield problems.WrongMapping(process=process, mapped_before=before, mapped_after=after)


def _allocation(memory: Memory) -> problems.Allocation:
    return memory.step, memory.size


def placement(history: History) -> Iterator[Problem]:
    if (tensor := history.effects.allocated) is None:
        return
    new = history.model.views[tensor].memory
    others = history.model.must_keep(new.owner) - {new}
    if in_use := [_allocation(other) for other in others if overlap(history.span(new), history.span(other))]:
        yield problems.ReusedInUse(process=new.owner, tensor=tensor, new=_allocation(new), in_use=min(in_use))


def handles(history: History) -> Iterator[Problem]:
    if (tensor := history.effects.exported) is None:
        return
    *earlier, (step, handle) = history.handles[history.model.views[tensor].memory]
    if earlier and earlier[-1][1] != handle:
        yield problems.HandleChanged(tensor=tensor, step=step, earlier_step=earlier[-1][0])


def right_arrival(view: View, with_empty_tensor: bool) -> Arrival:
    packing = view.packing
    per_word = ELEMENTS_PER_WORD[packing.dtype]
    rows = [(len(view.indices), view.indices.step * per_word), (per_word, 1)]
    axes = {"rows": rows, "columns": rows[::-1], "expanded": [(2, 0), *rows]}[packing.layout]
    return Arrival(
        dtype=packing.dtype,
        shape=[size for size, _ in axes],
        strides=[stride for size, stride in axes if size > 1],
        offset=view.indices.start * per_word,
        class_name="Parameter" if packing.is_parameter else "Tensor",
        requires_grad=packing.requires_grad,
        empty_tensor=(packing.dtype, [0, per_word], True) if with_empty_tensor else None,
        small_tensors=[*range(packing.small_tensors)],
        on_its_gpu=True,
        storage_bytes=view.memory.size,
        can_be_sent_on=False,
        keeps_current_stream=True,
    )


def arrival(history: History) -> Iterator[Problem]:
    if (tensor := history.effects.received) is None:
        return
    model, seen = history.model, required(history.seen.imported).arrival
    for name, right in vars(right_arrival(model.views[tensor], model.options.sends_empty_tensors)).items():
        if (got := getattr(seen, name)) != right:
            yield problems.WrongView(
                process=model.holder(tensor), tensor=tensor, attribute=name, got=got, expected=right
            )


def single_mapping(history: History) -> Iterator[Problem]:
    if (tensor := history.effects.received) is None:
        return
    addresses, model = history.import_addresses, history.model
    if others := [other for other in history.others_beside(tensor) if addresses[other] != addresses[tensor]]:
        changed = len({handle for _, handle in history.handles[model.views[tensor].memory]}) > 1
        kind = problems.MappedAgainForNewHandle if changed else problems.MappedTwice
        yield kind(process=model.holder(tensor), tensor=tensor, other=others[0])


def right_reading(view: View) -> Reading:
    memory, indices = view.memory, view.indices
    return Reading(
        first=memory.word(indices[0]),
        last=memory.word(indices[-1]),
        samples=[memory.word(index) for index in indices[::SAMPLE_STRIDE]],
        sum=memory.total(indices),
    )


def contents(history: History) -> Iterator[Problem]:
    for process, state in history.states():
        for tensor in history.model.readable_in(process):
            if (got := state.readings[tensor]) != (right := right_reading(history.model.views[tensor])):
                yield from _differences(history, tensor, got, right)


def _differences(history: History, tensor: int, got: Reading, right: Reading) -> Iterator[Problem]:
    effects, view, process = history.effects, history.model.views[tensor], history.model.holder(tensor)
    amount, earlier = 1, right
    sent_under_a_write = effects.exported is not None and effects.write_queued_in is not None
    if sent_under_a_write and not view.is_own and view.memory.additions:
        *additions, (_, amount) = view.memory.additions
        earlier = right_reading(replace(view, memory=replace(view.memory, additions=additions)))

    def lacks_some_additions(got: int, before: int, after: int) -> bool:
        missing = (after - got) % 2**64
        return missing % amount == 0 and missing <= (after - before) % 2**64

    wrong = partial(
        problems.WrongContents,
        process=process,
        tensor=tensor,
        imported=not view.is_own,
        read_after=None if process in (effects.waiter, effects.write_queued_in) else effects.write_queued_in,
    )
    if got.first != right.first:
        stale = lacks_some_additions(got.first, earlier.first, right.first)
        yield wrong(reading="first", got=got.first, expected=right.first, lacks_queued_write=stale)
    if got.last != right.last:
        stale = lacks_some_additions(got.last, earlier.last, right.last)
        yield wrong(reading="last", got=got.last, expected=right.last, lacks_queued_write=stale)
    samples = [*zip(got.samples, earlier.samples, right.samples, strict=False)]
    same_length = len(got.samples) == len(right.samples)
    if places := [place for place, (word, _, after) in enumerate(samples) if word != after]:
        stale = same_length and all(word in (before, after) for word, before, after in samples)
        word, _, expected = samples[places[0]]
        yield wrong(
            reading="samples", sample=places[0], got=word, expected=expected, lacks_queued_write=stale
        )
    elif not same_length:
        yield problems.WrongLength(
            process=process,
            tensor=tensor,
            imported=not view.is_own,
            samples=len(got.samples),
            expected=len(right.samples),
        )
    if got.sum != right.sum:
        stale = lacks_some_additions(got.sum, earlier.sum, right.sum)
        yield wrong(reading="sum", got=got.sum, expected=right.sum, lacks_queued_write=stale)


def settings(history: History) -> Iterator[Problem]:
    for process, state in history.states():
        if any(kind != history.expandable for kind in state.allocator.segment_kinds):
            yield problems.WrongSegmentKind(process=process, expected=history.expandable)


def statistics(history: History) -> Iterator[Problem]:
    for process, state in history.states():
        if state.allocator.uncounted:
            yield problems.BlocksNotCounted(process=process, uncounted=state.allocator.uncounted)


def nothing_reserved(history: History) -> Iterator[Problem]:
    for process, state in history.states() if history.effects.ends_program else ():
        if state.allocator.reserved and not history.model.may_keep(process):
            yield problems.StillReserved(process=process, reserved=state.allocator.reserved)


def lifetimes(history: History) -> Iterator[Problem]:
    for process, state in history.states():
        live = {(address, address + size) for address, size in state.allocator.live}
        for memory in sorted(history.model.must_keep(process), key=history.span):
            if (span := history.span(memory)) not in live:
                yield problems.FreedInUse(process=process, span=span, allocation=_allocation(memory))
        if process in history.effects.collected_in:
            allowed = history.model.may_keep(process)
            for span in sorted(live - {*map(history.span, allowed)}):
                yield problems.NotCollected(
                    process=process, span=span, may_keep=sorted(map(_allocation, allowed))
                )


CHECKERS: list[Callable[[History], Iterator[Problem]]] = [
    exit_status,
    unmapping,
    placement,
    handles,
    arrival,
    single_mapping,
    contents,
    settings,
    statistics,
    nothing_reserved,
    lifetimes,
]
"""In the order in which their problems are reported: causes before their consequences."""


def run_checkers(history: History, moments: Iterable[tuple[str, Effects, StepObservation]]) -> Findings:
    """Each moment begins with the step's name. `moments` must take a step on the model only when asked."""
    findings = Findings()
    for number, (op, effects, seen) in enumerate(moments, 1):
        history.advance(effects, seen)
        findings.problems += [(number, problem) for checker in CHECKERS for problem in checker(history)]
        if not effects.ends_program:
            again = effects.new_message is not None and bool(history.others_beside(effects.new_message))
            findings.facts[number] = {"op": op, "imported_before": again}
            findings.goals_reached.update([op, *goals_reached(history)])
            findings.steps_checked += 1
    return findings
