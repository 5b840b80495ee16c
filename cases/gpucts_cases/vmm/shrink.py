"""Simpler sequences. Leaving out a step also leaves out all that depended on it."""

from collections.abc import Iterator

from gpucts.host import Call
from gpucts.verdict import Mismatch
from gpucts_cases.kits.sequences import distinct, simpler_steps
from gpucts_cases.vmm.calls import GRANULE
from gpucts_reference.vmm import Step
from gpucts_reference.vmm.contract import allowed_steps

_LONGEST_CUT = 5


def simpler_sequences(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    if misuse := call.get("misuse"):  # each needs the state that the steps leave
        yield from (call | {"misuse": [step]} for step in misuse if len(misuse) > 1)
        return
    if "rivals" in call:
        yield {key: value for key, value in call.items() if key != "rivals"}
    candidates = map(allowed_steps, _candidates(call, mismatch))
    yield from (call | {"steps": steps} for steps in distinct(candidates, call["steps"]))
    if call["least_chunk"] != GRANULE and "gauges" not in call:
        yield call | {"least_chunk": GRANULE}


def _candidates(call: Call, mismatch: Mismatch) -> Iterator[list[Step]]:
    steps = call["steps"]
    yield _in_one_process(steps)
    yield from simpler_steps(call, mismatch, _narrowed)
    yield [step | {"by": "copy"} if "by" in step and "card" not in step else step for step in steps]
    for extras in ("alignment", "after", "back"), ("thread",), ("cut",):
        yield [{key: step[key] for key in step if key not in extras} for step in steps]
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
