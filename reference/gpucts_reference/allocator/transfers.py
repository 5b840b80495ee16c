"""Copies between buffers. Ordered as they are, they must give what they give one after another."""

import numpy as np
from numpy.typing import NDArray

from gpucts_reference.allocator import Step

PERIOD = 251
"""Byte i of the buffer that step n makes is (n + i) mod PERIOD."""


def possible_steps(steps: list[Step]) -> list[Step]:
    """Without those that name a buffer which is not there, or leave it."""
    sizes: dict[int, int] = {}
    kept = []
    for step in steps:
        if step["op"] == "copy":
            ends = (step["source"], step["start"]), (step["target"], step["at"])
            inside = all(start + step["count"] <= sizes.get(name, 0) for name, start in ends)
            kept += [step] * (inside and step["source"] != step["target"])
        elif step["buffer"] not in sizes if step["op"] == "new" else sizes.get(step["buffer"]):
            kept.append(step)
            if step["op"] != "read":
                sizes[step["buffer"]] = step.get("size", 0)  # a name is used once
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
        elif step["op"] == "read":
            readings[number] = buffers[step["buffer"]].copy()
    return readings
