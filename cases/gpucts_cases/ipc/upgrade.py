"""Reads the calls and known defects of shared tensors from files of version 1."""

from typing import Any

from gpucts.host import Call
from gpucts.upgrades import Upgrade
from gpucts_cases.ipc.saved import share_each
from gpucts_cases.kits.shapes import without
from gpucts_cases.kits.steps.step import to_data

_FIELDS = {
    "as": "name",
    "side": "process",
    "untouched": "unwritten",
    "late_write": "queued_write",
    "elsewhere": "other_stream",
    "company": "small_tensors",
    "signal": "waiter",
    "borrowed": "waiters_event",
    "short": "by_oom",
}
_PHRASES = {
    "the last import goes": "the last import is dropped",
    "with class =": "with class_name =",
    "empty companion": "empty_tensor",
    "with company": "with small_tensors",
    "on its card": "on_its_gpu",
    "storage bytes": "storage_bytes",
    "can be sent on": "can_be_sent_on",
    "card and stream as before": "keeps_current_stream",
}


def _upgrade_call(property_name: str, call: Call) -> Call:
    if property_name == "handles":
        return call
    if property_name == "rounds":
        steps = to_data(share_each(call["words"], call["owner"]))
        call = without(call, "words", "owner")
    else:
        steps = [{_FIELDS.get(key, key): value for key, value in step.items()} for step in call["steps"]]
    if call.get("pooling"):
        steps = [*map(_with_pool, steps)]
    return without(call, "pooling") | {"steps": steps}


def _with_pool(step: dict[str, Any]) -> dict[str, Any]:
    """With the option "pooling", an odd name used to put a tensor in a pool of its own."""
    return step | {"own_pool": True} if step["op"] == "allocate" and step["tensor"] % 2 else step


UPGRADE = Upgrade(_upgrade_call, phrases=_PHRASES)
