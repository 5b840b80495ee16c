"""The shape of each kind of call, and its description. The contract says whether its steps go together."""

from typing import Annotated, Literal

from msgspec import Meta

from gpucts.host import Call
from gpucts_cases.kits.shapes import Keys, list_of, one_of, require, shape, step_shape
from gpucts_cases.vmm.worker.patterns import PATTERNS
from gpucts_reference.vmm import Model, Step
from gpucts_reference.vmm.contract import Kind, Objection, allowed_steps, objection

GRANULE, TORCH_CHUNK = 1, 2**21
"""Least sizes of a chunk. The worker rounds them up to the granularity."""

_SHOWN_STEPS = 40
Count = Annotated[int, Meta(ge=0, le=2**24)]
Chunks = Annotated[float, Meta(ge=0, le=2**24)]
"""A fraction is an address inside a chunk, or a misuse."""
_PLACE = {"reservation": str, "at": Chunks}
_RANGE, _CARD = _PLACE | {"chunks": Chunks}, {"card?": Literal[0, 1]}
_TRANSFER = {"reservation": str, "at": Count, "chunks": Count, "by": one_of(["copy", "kernel"]), **_CARD}
_TRANSFER["cut?"] = Annotated[int, Meta(ge=1, le=4095)]
_ALIGNMENT = Annotated[int, Meta(ge=0, le=2**40)]
_KEYS: dict[str, Keys] = {
    "granularity": {"shareable": bool},
    "reserve": {"reservation": str, "chunks": Count, "alignment?": _ALIGNMENT, "after?": str, "back?": Count},
    "address_free": {"reservation": str, "chunks": Count},
    "create": {"handle": str, "chunks": Chunks, "shareable": bool},
    "release": {"handle": str},
    "properties": {"handle": str},
    "map": _RANGE | {"handle": str, "offset?": Count},
    "unmap": _RANGE,
    "set_access": _RANGE | _CARD | {"access": one_of(["none", "read", "read-write"])},
    "get_access": _PLACE,
    "retain": _PLACE | {"handle?": str},
    "read": _TRANSFER,
    "write": _TRANSFER | {"pattern": Count},
    "trespass": {"reservation": str, "at": Count, "to": one_of(["read", "write"])},
    "export": {"handle": str, "fd": str},
    "import": {"handle": str, "fd?": str, "instead?": one_of(["closed", "ordinary"])},
    "send": {"fd": str, "copy": str},
    "close": {"fd": str},
    "turn_over": {"times": Annotated[int, Meta(ge=1, le=10**5)]},
    "exit": {},
}


def _check(step: Step) -> None:
    require(step["op"] != "import" or ("fd" in step) != ("instead" in step), "give either fd or instead")
    require("by" not in step or 0 < step["chunks"] <= 256, "a read or write takes 1 to 256 chunks")
    require("cut" not in step or step["by"] == "copy", "only a copy can be cut")
    require("pattern" not in step or step["pattern"] + step["chunks"] <= PATTERNS, "too high a pattern")


_STEP = step_shape(
    {op: {"process": Literal[0, 1], "thread?": Literal[0, 1, 2, 3], **keys} for op, keys in _KEYS.items()},
    _check,
)
_STEPS = {"least_chunk": Annotated[int, Meta(ge=1, le=2**26)], "steps": list_of(_STEP, 0)}
_STEPS["first_fd?"] = Annotated[int, Meta(ge=0, le=2**17)]
_GAUGES = list_of(one_of(["fds", "address space", "device memory"]))


def _check_rivals(call: Call) -> None:
    alone = not any(step["process"] or step["op"] == "send" for step in call["steps"])
    require(alone or "rivals" not in call, "only the steps of one process can have rivals")


SEQUENCE_CALL = shape(_STEPS | {"reuse?": Count, "rivals?": Literal[1, 2, 3]}, _check_rivals)
LEAKS_CALL = shape(
    _STEPS | {"gauges": _GAUGES, "rounds?": Count, "misuse?": list_of(_STEP), "keeps_reservations?": bool}
)
LAST_STEP_CALL = shape(_STEPS | {"last": _STEP})


def show_step(step: Step) -> str:
    rest = dict(step)
    words = [rest.pop("op")]
    if "at" in rest:
        at, chunks = rest.pop("at"), rest.pop("chunks", None)
        end = "" if chunks is None else f":{at + chunks:.12g}"
        words.append(f"{rest.pop('reservation')}[{at:.12g}{end}]")
    words += [rest.pop(key) for key in ("reservation", "handle", "fd", "access") if key in rest]
    second = ["(second process)"] * rest.pop("process")
    return " ".join([*words, *(f"{key}={value}" for key, value in rest.items()), *second])


def describe(call: Call) -> str:
    """Raises ValueError for a sequence that the contract does not allow."""
    model, steps = Model(), call["steps"]
    for number, step in enumerate(steps, 1):
        if objected := objection(model, step):
            raise ValueError(f"step {number}, {show_step(step)}: {objected.reason}")
        model.apply(step)
    chunk = "one granule" if call["least_chunk"] == GRANULE else f"at least {call['least_chunk']} bytes"
    repeated = f", repeated to see a leak of {' or '.join(call['gauges'])}" if "gauges" in call else ""
    repeated += f", repeated {call['reuse']} times in the address space it frees" if "reuse" in call else ""
    repeated += ", while every range stays reserved" if call.get("keeps_reservations") else ""
    repeated += f", with descriptors from {call['first_fd']} up" if "first_fd" in call else ""
    repeated += f", while {call['rivals']} other threads repeat them" if "rivals" in call else ""
    lines = [f"vmm, {len(steps)} steps{repeated}; a chunk is {chunk}"]
    lines += [f"{number}. {show_step(step)}" for number, step in enumerate(steps[:_SHOWN_STEPS], 1)]
    lines += ["…"] * (len(steps) > _SHOWN_STEPS)
    for step in call.get("misuse", ()):
        if (
            (objected := objection(model, step)) is None
            or objected.kind is not Kind.MISUSE
            or not step["process"]
        ):
            raise ValueError(f"{show_step(step)} is no misuse by the second process")
        lines.append(f"then, if the driver refuses it, {show_step(step)}")
    if "last" in call:
        lines.append(f"then {show_step(call['last'])}: {last_objection(call).kind.value}")
    return "\n".join(lines)


def last_objection(call: Call) -> Objection:
    """What the contract says of a call's last step, which must lie outside it."""
    allowed_steps(call["steps"], model := Model())
    step = call["last"]
    objected = objection(model, step)
    if objected is None or objected.kind is Kind.MEANINGLESS or step["process"] != 1:
        raise ValueError("the last step must be one of the second process that the contract does not allow")
    if objected.kind is Kind.FORBIDDEN and _aim(step) not in map(_aim, call["steps"]):
        raise ValueError("a forbidden step needs a control: the same step, taken while it was allowed")
    return objected


def _aim(step: Step) -> Step:
    return {key: value for key, value in step.items() if key != "pattern"}
