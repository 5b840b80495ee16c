"""Restoring a pool's checkpoint brings back the blocks that were live when it was taken, and no others."""

from collections.abc import Iterator
from typing import Any

from gpucts_reference.allocator import Settings, Step
from gpucts_reference.allocator.ledger import Findings, Problem, first_overlap, show


def history(steps: list[Step]) -> Iterator[tuple[Step, dict[int, int]]]:
    """Each possible step, and the sizes of the blocks that are live after it.

    The first is a request, and a name is used once.
    """
    live: dict[int, int] = {}
    named, checkpoints = set[int](), dict[int, dict[int, int]]()
    for step in steps:
        match step:
            case {"op": "allocate", "block": name} if name not in named:
                named.add(name)
                live = live | {name: step["size"]}
            case {"op": "free", "block": name} if name in live:
                live = {other: size for other, size in live.items() if other != name}
            case {"op": "checkpoint", "checkpoint": name} if named and name not in checkpoints:
                checkpoints[name] = live
            case {"op": "restore", "checkpoint": name} if name in checkpoints:
                live = checkpoints[name]
            case {"op": "empty_cache"} if named:
                pass
            case _:
                continue
        yield step, live


def possible_steps(steps: list[Step]) -> list[Step]:
    return [step for step, _ in history(steps)]


def audit(settings: Settings, observation: dict[str, Any]) -> Findings:
    found = Findings()
    for number, seen in enumerate(observation["steps"], 1):
        found.problems += [(number, problem) for problem in _problems(settings, seen)]
    found.judged = len(observation["steps"])
    if any(left := observation["left"]):
        found.problems.append((found.judged + 1, Problem("left", f"{left} bytes are allocated and reserved")))
    return found


def _problems(settings: Settings, seen: dict[str, Any]) -> Iterator[Problem]:
    active: dict[int, int] = {}
    for start, size, blocks in seen["segments"]:
        address = start
        for length, state in blocks:
            active |= {address: length} if state != "inactive" else {}
            address += length
        if address != start + size:
            yield Problem("snapshot", f"the blocks of {show((start, start + size))} do not fill it")
    if twice := first_overlap(seen["live"]):
        yield Problem("overlap", " and ".join(map(show, twice)) + " are live at once")
    for address, size in seen["live"]:
        if (got := active.get(address, 0)) not in settings.block_sizes(size):
            yield Problem(
                "placement", f"the live {show((address, address + size))} has a block of {got} bytes"
            )
    if stray := active.keys() - {address for address, _ in seen["live"]}:
        yield Problem("snapshot", f"the block at {min(stray):#x} is in use, and nothing owns it")
    if seen["totals"] != (right := [sum(active.values()), sum(size for _, size, _ in seen["segments"])]):
        yield Problem("statistics", f"{seen['totals']} bytes are allocated and reserved, not {right}")
