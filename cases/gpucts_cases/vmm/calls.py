"""A sequence as data: checked, shown and made smaller."""

from collections.abc import Iterator

from gpucts.host import Call
from gpucts.verdict import Mismatch
from gpucts_cases.vmm.script import GRANULE
from gpucts_reference.vmm import Model, Step
from gpucts_reference.vmm_contract import Kind, Objection, allowed_steps, objection

_SHOWN_STEPS = 40
_LONGEST_CUT = 5


def show_step(step: Step) -> str:
    rest = dict(step)
    words = [rest.pop("op")]
    if "at" in rest:
        at, chunks = rest.pop("at"), rest.pop("chunks", None)
        words.append(
            f"{rest.pop('reservation')}[{at:.12g}" + ("]" if chunks is None else f":{at + chunks:.12g}]")
        )
    words += [rest.pop(key) for key in ("reservation", "handle", "fd", "access") if key in rest]
    second = rest.pop("process")
    return " ".join(
        [*words, *(f"{key}={value}" for key, value in rest.items()), *["(second process)"] * second]
    )


def describe(call: Call) -> str:
    """Raises ValueError for a sequence that the contract does not allow."""
    model, steps = Model(), call["steps"]
    for number, step in enumerate(steps, 1):
        if objected := objection(model, step):
            raise ValueError(f"step {number}, {show_step(step)}: {objected.reason}")
        model.apply(step)
    chunk = "one granule" if call["least_chunk"] == GRANULE else f"at least {call['least_chunk']} bytes"
    repeated = f", repeated while {' and '.join(call['gauges'])} grow" if "gauges" in call else ""
    repeated += f", repeated {call['reuse']} times in the address space it frees" if "reuse" in call else ""
    lines = [f"vmm, {len(steps)} steps{repeated}; a chunk is {chunk}"]
    lines += [f"{number}. {show_step(step)}" for number, step in enumerate(steps[:_SHOWN_STEPS], 1)]
    lines += ["…"] * (len(steps) > _SHOWN_STEPS)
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


def simpler(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    """Leaving out a step also leaves out all that depended on it."""
    steps, tried = call["steps"], [call["steps"]]
    for candidate in _simpler_steps(steps, mismatch):
        kept = allowed_steps(candidate)
        if kept and kept not in tried:
            tried.append(kept)
            yield call | {"steps": kept}
    if call["least_chunk"] != GRANULE and "gauges" not in call:
        yield call | {"least_chunk": GRANULE}


def _simpler_steps(steps: list[Step], mismatch: Mismatch) -> Iterator[list[Step]]:
    if mismatch.at[:1] == ("steps",):
        yield steps[: int(mismatch.at[1]) + 1]
    yield _in_one_process(steps)
    length = len(steps) // 2
    while length:
        for start in range(0, len(steps), length):
            yield steps[:start] + steps[start + length :]
        length //= 2
    for start in range(len(steps) - 1):  # a map and its unmap, say, which go together or not at all
        yield steps[:start] + steps[start + 2 :]
    for number, step in enumerate(steps):
        yield from ([*steps[:number], narrower, *steps[number + 1 :]] for narrower in _narrowed(step))
    yield [step | {"by": "copy"} if "by" in step and "card" not in step else step for step in steps]
    yield [{key: step[key] for key in step if key not in ("alignment", "after")} for step in steps]
    yield [
        step | {"chunks": 1} if "chunks" in step and step["op"] not in ("reserve", "address_free") else step
        for step in steps
    ]


def _narrowed(step: Step) -> Iterator[Step]:
    """A range that no longer covers some mapping lets that mapping go next."""
    if step["op"] in ("set_access", "read", "write"):
        for cut in range(min(step["chunks"] - 1, _LONGEST_CUT), 0, -1):
            yield step | {"chunks": step["chunks"] - cut}
            yield step | {"chunks": step["chunks"] - cut, "at": step["at"] + cut}


def _in_one_process(steps: list[Step]) -> list[Step]:
    sent = {step["copy"]: step["fd"] for step in steps if step["op"] == "send"}
    return [
        step | {"process": 0} | ({"fd": sent[step["fd"]]} if step.get("fd") in sent else {})
        for step in steps
        if step["op"] not in ("send", "exit") and (step["op"] != "close" or not sent)
    ]
