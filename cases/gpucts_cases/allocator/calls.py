"""The shape of each kind of call, and how it is shown."""

from collections.abc import Callable
from itertools import zip_longest
from typing import Annotated, Any, Literal

from msgspec import Meta

from gpucts.engine.machine import ALLOCATOR_VARIABLES
from gpucts.host import Call
from gpucts_cases.allocator.worker.transfer_lines import HOMES, WAITS
from gpucts_cases.allocator.worker.trap import REFUSABLE
from gpucts_cases.kits.segments import OPTION_KEYS, SETTINGS, settings_of
from gpucts_cases.kits.sequences import show_fields, show_steps
from gpucts_cases.kits.shapes import Keys, Positive, Whole, list_of, one_of, require, shape, step_shape
from gpucts_reference.allocator import Step, checkpoints, first_objection
from gpucts_reference.allocator.transfers import possible_steps

POOL_KINDS = ("use_on_oom", "no_split", "pluggable")
MANNERS = {
    "crowded": "each cap made by filling the card",
    "untouched": "with one word of each block written, and none read",
    "other_card": "while another card is current",
    "exit": "then exit",
}
CAPTURE_MODES = ("thread_local", "relaxed", "global")
_ON_STREAM = {"block": Whole, "stream": Literal[0, 1, 2]}
_COUNT = Annotated[int, Meta(ge=1, le=10**6)]
_REQUEST = _ON_STREAM | {"size": Positive, "pool?": Whole | None}
_FAILURE = one_of(["exception", "synchronize"]) | None
_PINNED_ON_STREAM = {"pinned": Whole, "stream": Literal[0, 1, 2]}
_STEPS: dict[str, Keys] = {
    **{op: {"block": Whole} for op in ("write", "read", "free")},
    "replay": {"graph": Whole},
    "drop_graph": {"graph": Whole, "reset?": bool, "again?": bool, "replaying?": bool},
    "record_stream": _ON_STREAM,
    "free_busy": _ON_STREAM,
    "allocate": _REQUEST | {"raw?": bool},
    "capture": _REQUEST | {"graph": Whole, "extra": Whole, "failure?": _FAILURE, "pool_of?": Whole},
    "drop_pool": {"pool": Whole},
    "new_pool": {"pool": Whole, "kind": one_of(POOL_KINDS), "no_split?": bool},
    "enter_pool": {"pool": Whole},
    "begin_capture": {
        "graph": Whole,
        "streams": list_of(Literal[1, 2]),
        "mode": one_of(CAPTURE_MODES),
        "pool?": Whole | None,
    },
    "end_capture": {"abandon?": bool},
    "pin": {"pinned": Whole, "size": Annotated[int, Meta(ge=8, le=2**30)]},
    "upload": _PINNED_ON_STREAM,
    "unpin": {"pinned": Whole},
    "unpin_busy": _PINNED_ON_STREAM | {"copy": one_of(["upload", "download"])},
    "cap": {"limit?": Positive | None, "spare?": Whole},
    "refuse": {"function?": one_of(REFUSABLE), "nth?": Positive, "error?": Positive, "lasting?": bool},
    "configure": {"settings": shape({f"{key.rstrip('?')}?": kind for key, kind in OPTION_KEYS.items()})},
    "reset": {"statistics": one_of(["peak", "accumulated", "peak_host", "accumulated_host"])},
    "leave_pool": {"raising?": bool},
    "empty_cache": {"host?": bool},
    "fork": {"orderly?": bool},
}
_CYCLE_ENTRY = {"size": Positive, "span": Whole | one_of(["kept"]), "stream": Literal[0, 1], "recorded": bool}


def _check_steps(call: Call) -> None:
    for step in call["steps"]:
        given = step.keys() & {"function", "nth", "error", "lasting"}
        require(not (call.get("crowded") and step.get("limit")), "a crowded card takes a cap as `spare`")
        require(step["op"] != "read" or not call.get("untouched"), "an untouched block cannot be read")
        require("pool_of" not in step or step.get("pool") is None, "a capture takes pool or pool_of")
        require(len(given) in (0, 4), "a refusal takes function, nth, error and lasting, or none of them")
    require(not (objection := first_objection(call["steps"], call.get("exit", False))), str(objection))


_STEP = step_shape(
    {op: {**keys, "thread?": Literal[0, 1, 2], "current?": Literal[0, 1, 2]} for op, keys in _STEPS.items()}
)
_SEQUENCE = SETTINGS | {"steps": list_of(_STEP, 0), **{f"{name}?": bool for name in MANNERS}}
SEQUENCE = shape(_SEQUENCE | {"variable?": one_of(ALLOCATOR_VARIABLES)}, _check_steps)
REPEATS = shape({key: kind for key, kind in _SEQUENCE.items() if key != "exit?"}, _check_steps)
CYCLE = shape(SETTINGS | {"cycle": list_of(shape(_CYCLE_ENTRY)), "rounds": Positive})
RELEASE = shape(SETTINGS | {"sizes": list_of(Positive), "rounds": Positive, "thread?": Literal[0, 1]})
STREAMS = shape(SETTINGS)
IDLE_FUNCTIONS = (
    *("empty_cache", "memory_stats", "memory_stats_as_nested_dict", "host_memory_stats"),
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
)
"""Of torch.cuda: those which torch keeps from starting the card."""
FIRST_USE = shape(SETTINGS | {"functions": list_of(one_of(IDLE_FUNCTIONS)), "word": _COUNT})
_CHURN = {"threads": Literal[1, 2, 3, 4], "requests": _COUNT, "live": _COUNT, "seed": Whole}
_CHURN |= {
    "largest": Annotated[int, Meta(ge=32)],
    "history?": Annotated[int, Meta(ge=16)],
    "unshared?": bool,
}
_BACKEND = {"backend?": one_of(["cudaMallocAsync"])}


def _check_churn(call: Call) -> None:
    require(not {"history", "backend"} <= call.keys(), "that backend keeps no history")
    require(call.get("history", 0) <= call["requests"], "the requests must fill the history")


CHURN = shape(SETTINGS | _CHURN | _BACKEND, _check_churn)
_KEPT = shape({"size": Positive, "keep": bool})
PEER = shape(SETTINGS | {"blocks": list_of(_KEPT), "before?": list_of(_KEPT, 0)})
_DELAY = bool | Annotated[int, Meta(ge=0, le=200)]
_ORDERED = {"stream": Literal[0, 1, 2], "wait": one_of(WAITS), "late?": _DELAY, "thread?": Literal[0, 1, 2]}
_ENDS = {"source": Whole, "start": Whole, "target": Whole, "at": Whole, "count": Positive}
_TRANSFER: dict[str, Keys] = {
    "new": _ORDERED | {"buffer": Whole, "home": one_of(HOMES), "size": Annotated[int, Meta(ge=1, le=2**28)]},
    "copy": _ORDERED | _ENDS | {"graph": bool, "slow?": _DELAY, "afar?": Literal[0, 1, 2]},
    "read": _ORDERED | {"buffer": Whole},
    "grow": _ORDERED | {"buffer": Whole, "by": Annotated[int, Meta(ge=1, le=2**28)]},
    "record_idle": {
        "buffer": Whole,
        "streams": Annotated[int, Meta(ge=1, le=64)],
        "priority": Literal[0, -1],
    },
    "free": {"buffer": Whole, "thread?": Literal[0, 1, 2]},
    "pause": {"late": _DELAY},
    "empty_cache": {},
}
_BRANCH: dict[str, Keys] = {
    "allocate": {"block": Whole, "size": Annotated[int, Meta(ge=1, le=2**28)]},
    "free": {"block": Whole},
    **{op: {"checkpoint": Whole} for op in ("checkpoint", "restore")},
    "empty_cache": {},
}


def _sequence_of(
    ops: dict[str, Keys], possible: Callable[[list[Step]], list[Step]], objection: str, keys: Keys = SETTINGS
) -> Any:
    def check(call: Call) -> None:
        for number, (step, kept) in enumerate(zip_longest(call["steps"], possible(call["steps"])), 1):
            require(step is kept, f"step {number} {objection}")

    return shape({**keys, "steps": list_of(step_shape(ops))}, check)


TRANSFERS = _sequence_of(
    _TRANSFER, possible_steps, "needs other buffers than those that are there", SETTINGS | _BACKEND
)
CHECKPOINTS = _sequence_of(
    _BRANCH, checkpoints.possible_steps, "comes before any request, reuses a name or lacks one"
)


def describe_checkpoints(call: Call) -> str:
    return show_steps(f"allocator, checkpoints of a pool with {settings_of(call)}", call)


def describe_transfers(call: Call) -> str:
    return show_steps(f"allocator, copies on several streams with {environment_of(call)}", call)


def describe_sequence(call: Call) -> str:
    manner = "".join(f", {MANNERS[name]}" for name in MANNERS if call.get(name))
    manner += f", in {call['variable']} alone" if "variable" in call else ""
    return show_steps(f"allocator steps with {settings_of(call)}{manner}", call)


def describe_repeats(call: Call) -> str:
    return describe_sequence(call).replace("steps", "steps, round after round,", 1)


def describe_cycle(call: Call) -> str:
    def show(entry: dict[str, Any]) -> str:
        life = "keep it" if entry["span"] == "kept" else f"free it after {entry['span']} more"
        streams = f"on stream {entry['stream']}" + ", record the other" * entry["recorded"]
        return f"allocate {entry['size']} bytes {streams}, {life}"

    title = f"allocator, {call['rounds']} rounds with {settings_of(call)}"
    return "\n".join([title, *map(show, call["cycle"])])


def describe_release(call: Call) -> str:
    title = f"allocator, at least {call['rounds']} rounds with {settings_of(call)}"
    elsewhere = " on another thread" if call.get("thread") else ""
    return f"{title}\nallocate {call['sizes']}, free, empty_cache{elsewhere}"


def describe_churn(call: Call) -> str:
    title = f"allocator, {call['threads']} threads at once with {environment_of(call)}"
    title += ", each block on one stream only" if call.get("unshared") else ""
    title += f", and a history of {call['history']} entries" if "history" in call else ""
    return title + "\neach makes {requests} requests of up to {largest} bytes, and keeps {live}".format(
        **call
    )


def environment_of(call: Call) -> str:
    return f"backend:{call['backend']}" if "backend" in call else str(settings_of(call))


def describe_peer(call: Call) -> str:
    before = [f"before the first access: {show_fields(entry)}" for entry in call.get("before", ())]
    title = f"allocator, peer access with {settings_of(call)}"
    return "\n".join([title, *before, *map(show_fields, call["blocks"])])
