"""What a worker does with each kind of sequence."""

import itertools
import time
from typing import Any

from gpucts.host import Call, Host, Observation
from gpucts_cases.vmm.pair import Pair

REPEATS = (2, 3, 5, 8, 13)
"""The rounds of a search for leaks."""

_CALLS_PER_WORKER = 50
"""So that a driver which leaks fails the cases about leaks, and does not starve the others."""
_calls = itertools.count(1)


def run_sequence(call: Call, host: Host) -> Observation:
    """With "reuse", it then runs that many times more, at full speed, in the address space that it freed."""
    pair = Pair(call, host)
    observation = _observe(pair, call["steps"])
    if not _completed(observation):
        return _finish(pair, observation, host, reusable=False)
    observation["tidying"] = pair.tidy() or _repeat(pair, call["steps"], call.get("reuse", 0))
    unfenced = "reuse" in call and host.backend == "rocm"
    return _finish(pair, observation, host, reusable=not observation["tidying"] and not unfenced)


def run_outside_contract(call: Call, host: Host) -> Observation:
    """After the sequence, the second process takes a last step that it may not survive."""
    pair, step = Pair(call, host), call["last"]
    observation = _observe(pair, call["steps"])
    if not _completed(observation):
        return _finish(pair, observation, host, reusable=False)
    last = observation["last"] = {}
    try:
        last |= pair.take(step)
        # The state is of no interest after a fault, and unsafe to read after most misuse that was accepted.
        if step["op"] == "unmap" or (last["refused"] and step["op"] not in ("read", "write")):
            last["state"] = pair.state()
    except (EOFError, OSError):
        last["died"] = True
    pair.end_second()
    observation["bystander"] = pair.state()
    observation["tidying"] = pair.tidy()
    return _finish(pair, observation, host, reusable=not observation["tidying"])


def run_repeatedly(call: Call, host: Host) -> Observation:
    """Once to fill the driver's caches, then in ever longer rounds for as long as some gauge keeps rising."""
    pair = Pair(call, host)
    observation = _observe(pair, call["steps"])
    if not _completed(observation):
        return _finish(pair, observation, host, reusable=False)
    observation |= {"tidying": pair.tidy(), "growth": {gauge: [] for gauge in call["gauges"]}}
    rising = set(call["gauges"])
    for repeats in REPEATS:
        if observation["tidying"] or not rising:
            break
        before, started = _gauges(pair), time.monotonic()
        observation["tidying"] = _repeat(pair, call["steps"], repeats)
        after = _gauges(pair)
        growth = {gauge: after[gauge] - before[gauge] for gauge in rising}
        if growth.get("device memory", 0) > 0:
            # What rises as fast while we rest is another tenant's.
            time.sleep(time.monotonic() - started)
            growth["device memory"] -= max(_gauges(pair)["device memory"] - after["device memory"], 0)
        for gauge, amount in growth.items():
            observation["growth"][gauge].append(amount)
        rising = {gauge for gauge in rising if growth[gauge] > 0}
    return _finish(pair, observation, host, reusable=not rising and not observation["tidying"])


def _observe(pair: Pair, steps: list[dict[str, Any]]) -> Observation:
    """Each step's outcome and the state after it, up to the first refusal."""
    outcomes = []
    for step in steps:
        outcomes.append(outcome := pair.take(step))
        if outcome["refused"]:
            break
        outcome["state"] = pair.state()
    return {"chunk": pair.first.chunk, "steps": outcomes}


def _completed(observation: Observation) -> bool:
    return not any(outcome["refused"] for outcome in observation["steps"])


def _repeat(pair: Pair, steps: list[dict[str, Any]], times: int) -> str | None:
    for _ in range(times):
        for step in steps:
            if refused := pair.take(step)["refused"]:
                return f"{step['op']}, on being repeated: {refused}"
        if refused := pair.tidy():
            return refused
    return None


def _gauges(pair: Pair) -> dict[str, int]:
    first, *others = [pair.ask(process, "gauges") for process in pair.living]
    own = {gauge: sum(reading[gauge] for reading in (first, *others)) for gauge in ("fds", "address space")}
    return own | {"device memory": first["device memory"]}


def _finish(pair: Pair, observation: Observation, host: Host, reusable: bool) -> Observation:
    pair.end_second()
    if not reusable or next(_calls) == _CALLS_PER_WORKER:
        host.retire()
    return observation
