"""The coverage goals: situations that a run's programs should reach. Some are just the name of a step."""

from collections.abc import Iterator

from gpucts_reference.allocator import LARGE_CHUNK
from gpucts_reference.ipc.history import History, required

GOALS = (
    *("allocate", "add", "export", "receive", "share", "drop", "collect"),
    *("import into process 0", "import into process 1", "importer has never allocated"),
    *("view at an offset", "strided view", "several chunks", "growth after export", "repeated export"),
    *("import after the owner's free", "export under a queued write", "owner writes", "importer writes"),
    *("import into process 2", "several readers", "discard", "exit", "kill", "write before an event"),
)


def goals_reached(history: History) -> Iterator[str]:
    effects, model = history.effects, history.model
    if effects.allocated is not None:
        owner = model.holder(effects.allocated)
        if any(view.memory.owner == owner and not view.is_own for view in model.views.values()):
            yield "growth after export"
    if effects.event:
        yield "write before an event"
    if effects.added_to is not None:
        view = model.views[effects.added_to]
        if any(other.process not in (None, view.process) for other in model.views_of(view.memory).values()):
            yield "owner writes" if view.is_own else "importer writes"
    if effects.received is not None:
        view = model.views[effects.received]
        others = [other for other in model.views_of(view.memory).values() if other is not view]
        reached = {
            f"import into process {view.process}": True,
            "importer has never allocated": required(history.seen.imported).earlier_allocations == 0,
            "view at an offset": view.indices.start > 0,
            "strided view": view.indices.step > 1,
            "several chunks": 8 * view.memory.words > LARGE_CHUNK,
            "repeated export": any(not other.is_own for other in others),
            "import after the owner's free": not any(other.is_own for other in others),
            "several readers": any(not o.is_own and o.process not in (None, view.process) for o in others),
            "export under a queued write": effects.write_queued_in is not None,
        }
        yield from (name for name, holds in reached.items() if holds)
