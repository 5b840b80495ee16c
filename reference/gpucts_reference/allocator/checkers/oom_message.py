"""The figures and the advice in an out-of-memory message are true."""

from collections.abc import Iterator

from gpucts_reference.allocator.history import History
from gpucts_reference.allocator.oom_messages import advises_expandable_segments, figures_in
from gpucts_reference.allocator.problems.memory import UselessOomAdvice, WrongOomFigure
from gpucts_reference.problems import Problem


def figures_and_advice(history: History) -> Iterator[Problem]:
    message, request = history.seen.ending.oom_message, history.effects.request
    if not message or not request or history.outcome != "out of memory":
        return
    rows = [
        (segment.pool is not None, size, state)
        for segment in history.segments
        for _, size, _, state in segment.blocks
    ]
    allocated = sum(size for _, size, state in rows if state == "active_allocated")
    in_pools = sum(size for pooled, size, state in rows if pooled and state == "active_allocated")
    idle_in_pools = sum(size for pooled, size, state in rows if pooled and state == "inactive")
    unallocated = history.ledger.reserved - allocated
    right = {"allocated": allocated, "in_private_pools": in_pools, "unallocated": unallocated}
    mistaken = {
        "allocated": allocated + idle_in_pools,
        "in_private_pools": idle_in_pools,
        "unallocated": unallocated - idle_in_pools,
    }
    ranges = {name: (value, value) for name, value in right.items()}
    ranges["requested"] = request.size, history.settings.footprint(request.size)
    if history.seen.limit is not None:
        ranges["allowed"] = history.seen.limit, history.seen.limit
    for name, figure in figures_in(message).items():
        if name in ranges and not figure.could_be(*ranges[name]):
            yield WrongOomFigure(
                figure=name,
                got=figure.bytes,
                least=ranges[name][0],
                most=ranges[name][1],
                takes_idle_for_allocated=name in mistaken and figure.could_be(mistaken[name], mistaken[name]),
            )
    if history.settings.expandable_segments and advises_expandable_segments(message):
        yield UselessOomAdvice()
