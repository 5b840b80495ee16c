"""The features that a call of the allocator cannot run without. Planners leave out what a device lacks."""

from collections.abc import Iterator
from typing import Any

from gpucts.host import Call
from gpucts_cases.kits.worker.options import pools_for

_PLAIN_STEPS = {"allocate", "write", "read", "free", "record_stream", "free_busy", "empty_cache", "cap"}
_PLAIN_STEPS |= {"capture", "replay", "drop_graph", "drop_pool"}


def sequence_needs(call: Call) -> Iterator[str]:
    if call.get("crowded"):
        yield "exhaustion"
    if call.get("other_card"):
        yield "second card"
    if call.get("exit") or any(step.get("orderly") for step in call["steps"]):
        yield "orderly exits"
    if "variable" in call:
        yield call["variable"]
    capture: dict[str, Any] = {}
    for step in call["steps"]:
        yield from _step_needs(step, call["settings"])
        disturbs = capture.get("mode") == "global" and step.get("thread", 0) != capture.get("thread", 0)
        if disturbs or step.get("failure") == "synchronize":
            yield "invalid captures"
        if step["op"] in ("begin_capture", "end_capture"):
            capture = step


def _step_needs(step: dict[str, Any], settings: dict[str, Any]) -> Iterator[str]:
    if "kind" in step:
        yield step["kind"]
    if step.get("no_split"):
        yield "no_split"
    yield from step.get("settings", ())
    if step.get("statistics", "").endswith("_host"):
        yield "pinned statistics"
    if step.get("pool") is not None:
        yield pools_for(settings)
    if step["op"] == "refuse":
        yield "refusals"
    if step["op"] not in _PLAIN_STEPS or step.keys() & {"raw", "reset", "host", "replaying"}:
        yield "programs"


def transfer_needs(call: Call) -> Iterator[str]:
    if any(step.get("home") == "peer" for step in call["steps"]):
        yield "peer access"
    if "backend" in call:
        yield "async backend"
