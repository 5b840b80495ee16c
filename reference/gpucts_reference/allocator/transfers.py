"""Copies between buffers. Ordered as they are, they must give what they give one after another."""

import numpy as np
from numpy.typing import NDArray

from gpucts_reference.allocator import Step

PERIOD = 251
"""Byte i of the buffer that step n makes is (n + i) mod PERIOD."""


def possible_steps(steps: list[Step]) -> list[Step]:
    """Without those that name a buffer which is not there, leave it, or resize a pinned one."""
    sizes: dict[int, int] = {}  # 0 once freed, since a name is used once
    kept, pinned = [], set()
    for step in steps:
        op, name = step["op"], step.get("buffer", -1)
        if op == "copy":
            ends = (step["source"], step["start"]), (step["target"], step["at"])
            inside = all(start + step["count"] <= sizes.get(name, 0) for name, start in ends)
            kept += [step] * (inside and step["source"] != step["target"])
        elif op == "new" and name not in sizes:
            kept.append(step)
            sizes[name] = step["size"]
            pinned |= {name} if step["home"] == "pinned" else set()
        elif op != "new" and sizes.get(name) and not (op == "grow" and name in pinned):
            kept.append(step)
            sizes[name] = 0 if op == "free" else sizes[name] + step.get("by", 0)
        elif op in ("empty_cache", "pause"):
            kept.append(step)
    return kept


def right_readings(steps: list[Step]) -> dict[int, NDArray[np.uint8]]:
    """By the number of each step that reads, from 1."""
    buffers, readings = {}, {}
    for number, step in enumerate(steps, 1):
        if step["op"] == "new":
            period = np.roll(np.arange(PERIOD, dtype=np.uint8), -number)
            buffers[step["buffer"]] = np.tile(period, step["size"] // PERIOD + 1)[: step["size"]]
        elif step["op"] == "copy":
            count, source = step["count"], buffers[step["source"]]
            buffers[step["target"]][step["at"] :][:count] = source[step["start"] :][:count]
        elif step["op"] == "grow":
            buffers[step["buffer"]] = np.pad(buffers[step["buffer"]], (0, step["by"]))
        elif step["op"] == "read":
            readings[number] = buffers[step["buffer"]].copy()
    return readings
