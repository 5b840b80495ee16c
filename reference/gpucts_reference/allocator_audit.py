"""Replay the model over what was seen after each step of a sequence, and name everything that is wrong."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from gpucts_reference import allocator_contents as contents
from gpucts_reference.allocator import (
    EDGES,
    LARGE_CHUNK,
    MIB,
    QUANTUM,
    STEP_KINDS,
    STREAMS,
    Block,
    Effects,
    Model,
    Settings,
    Step,
)
from gpucts_reference.allocator_books import (
    GROWS,
    SHRINKS,
    Ledger,
    Problem,
    chunks,
    compare_driver,
    covers,
    overlap,
    show,
)

REGIMES = (
    *STEP_KINDS,
    *(f"size near {name}" for name in EDGES),
    *("small block", "large block", "block in a pool", "capture failed"),
    *("out of memory", "allocation after out of memory", "cache released under a cap"),
    *("allocate under queued work", "empty_cache under queued work"),
)
EXPANDABLE_REGIMES = ("hole made", "hole refilled")

CROWDED = 4096 * MIB
"""With less than this free beyond a request, running out of memory is put down to other tenants."""

READINGS = {
    "checksum": "the checksum, by kernel,",
    "end": "the end, by copy,",
    "copy": "word {}, by copy,",
    "item": "word {}, by item(),",
}

Seen = dict[str, Any]


def hexadecimal(value: int | list[int]) -> str:
    return f"{value:#x}" if isinstance(value, int) else bytes(value).hex(" ")


def span(block: Block) -> tuple[int, int]:
    return block.address, block.address + block.size


class Audit:
    """`problems` pairs a step's number with what was wrong after it. The opening is 0, the closing last."""

    def __init__(self, settings: Settings, steps: list[Step], observation: Seen) -> None:
        self.settings, self.model, self.ledger = settings, Model(), Ledger()
        self.problems: list[tuple[int, Problem]] = []
        self.regimes: Counter[str] = Counter()
        self.judged = 0
        self.queued: list[Block] = []
        self.torchs_own: set[int] = set()  # a capture allocates state for the random number generator
        self.unmapped: list[tuple[int, int]] = []
        self.reader = Block(observation["opening"]["size"], STREAMS, None, 0, 0)
        self._judge(0, {"op": "allocate"}, Effects([self.reader]), observation["opening"])
        for number, (step, seen) in enumerate(zip(steps, observation["steps"], strict=True), 1):
            possible = self.model.is_possible(step)
            effects = self.model.apply(step, seen["outcome"] == "out of memory")
            self._judge(number, step if possible else {"op": "skipped"}, effects, seen)
            self.judged += possible
        effects = self.model.finish()
        effects.freed.append(self.reader)
        self._judge(len(steps) + 1, {"op": "finish"}, effects, observation["closing"])

    def _judge(self, number: int, step: Step, effects: Effects, seen: Seen) -> None:
        for block, address in zip(effects.allocated, seen["addresses"], strict=False):
            block.address = address
        before = self.ledger.reserved
        checks = (
            self._outcome(step, seen),
            self._trace(step, effects, seen),
            self.ledger.compare_snapshot(seen["segments"]),
            self.ledger.compare_statistics(seen["segments"], seen["statistics"]),
            compare_driver(seen["segments"], seen["access"]),
            self._placement(seen),
            self._contents(step, seen),
            self._queued_work(step, effects, seen),
            self._growth(step, effects, seen, before),
            self._release(step, seen),
        )
        self.problems += [(number, problem) for check in checks for problem in check]
        self.regimes.update(self._regimes(step, effects, seen))

    def _outcome(self, step: Step, seen: Seen) -> Iterator[Problem]:
        expected = (
            "skipped" if step["op"] == "skipped" else "capture failed" if step.get("failure") else "done"
        )
        if seen["outcome"] not in (expected, "out of memory"):
            yield Problem("outcome", f"the outcome is '{seen['outcome']}', not '{expected}'")

    def _trace(self, step: Step, effects: Effects, seen: Seen) -> Iterator[Problem]:
        expected = Counter(("alloc", block.address, block.size) for block in effects.allocated)
        expected.update(("free_requested", block.address, block.size) for block in effects.freed)
        if seen["outcome"] == "out of memory":
            expected["oom", 0, self.settings.rounded(step["size"])] = 1
        for action, address, size in seen["trace"]:
            yield from self.ledger.enter(action, address, size)
            if expected[action, address, size]:
                expected[action, address, size] -= 1
            elif action == "alloc" and step["op"] == "capture" and size <= QUANTUM:
                self.torchs_own.add(address)
            elif action == "free_requested" and address in self.torchs_own:
                self.torchs_own.remove(address)
            elif action in ("alloc", "free_requested", "oom"):
                yield Problem("trace", f"the trace has a stray {action} of {size} bytes at {address:#x}")
        for action, address, size in +expected:
            yield Problem("trace", f"the trace lacks the {action} of {size} bytes at {address:#x}")
        for block in effects.freed:
            if not block.recorded and block.address in self.ledger.draining:
                yield Problem("trace", f"no other stream used {show(span(block))}, yet the free is put off")

    def _placement(self, seen: Seen) -> Iterator[Problem]:
        homes = {
            address: (size, segment)
            for segment in seen["segments"]
            for address, size, _, state in segment["blocks"]
            if state == "active_allocated"
        }
        if any(each["expandable"] != self.settings.expandable_segments for each in seen["segments"]):
            yield Problem(
                "settings", f"expandable_segments:{self.settings.expandable_segments} is not in effect"
            )
        for name, block in self.model.blocks.items():
            if block.address not in homes:
                yield Problem("placement", f"block {name} at {block.address:#x} is not live in the snapshot")
                continue
            size, segment = homes.pop(block.address)
            if size not in self.settings.block_sizes(block.size) or block.address % QUANTUM:
                yield Problem("placement", f"block {name} of {show(span(block))} takes {size} bytes")
            right = {"stream": block.stream, "pool": block.pool, "large": self.settings.is_large(block.size)}
            for key, value in right.items():
                if segment[key] != value:
                    yield Problem(
                        "placement", f"block {name}'s segment has {key} {segment[key]}, not {value}"
                    )
        for name, graph in self.model.graphs.items():
            pool = [each for each in seen["segments"] if each["pool"] == graph.pool]
            runs = [(each["address"], each["address"] + each["size"]) for each in pool]
            for block in graph.touches:
                if not covers(runs, span(block)):
                    yield Problem(
                        "placement", f"graph {name} writes {show(span(block))}, which left its pool"
                    )

    def _contents(self, step: Step, seen: Seen) -> Iterator[Problem]:
        for place, read in enumerate(seen.get("contents", ())):
            name, block = read["block"], self.model.blocks[read["block"]]
            for key, right in contents.right_reading(block.size, block.pattern, read.get("index", 0)).items():
                if read[key] != right:
                    what = READINGS[key].format(read.get("index"))
                    text = f"block {name}: {what} is {hexadecimal(read[key])}, not {hexadecimal(right)}"
                    yield Problem("contents", text, ("contents", place, key), f"got != {right}")
        if step["op"] == "read":
            block = self.model.blocks[step["block"]]
            if seen["stretches"] != (right := contents.right_stretches(block.size, block.pattern)):
                found = ", then ".join(f"{count} words of {base:#x} + i" for base, count in seen["stretches"])
                text = f"block {step['block']}: a whole copy holds {found}, not pattern {block.pattern}"
                yield Problem("contents", text, ("stretches",), f"got != {right}")

    def _queued_work(self, step: Step, effects: Effects, seen: Seen) -> Iterator[Problem]:
        if step["op"] == "free_busy":
            self.queued += effects.freed
            for block in effects.freed:
                if block.recorded and block.address not in self.ledger.draining:
                    yield Problem(
                        "early", f"{show(span(block))} are free while another stream has work on them"
                    )
        if "queued" not in seen:
            return
        for place, (block, read) in enumerate(zip(self.queued, seen["queued"], strict=True)):
            if read["checksum"] != (right := contents.checksum(block.size, block.pattern)):
                text = f"work queued before the free of {show(span(block))} read other contents"
                yield Problem("early", text, ("queued", place, "checksum"), f"got != {right}")
            if read["busy"] and step["op"] in ("allocate", "empty_cache"):
                self.regimes[f"{step['op']} under queued work"] += 1
        self.queued = []

    def _growth(self, step: Step, effects: Effects, seen: Seen, before: int) -> Iterator[Problem]:
        limit, reserved = self.model.limit, self.ledger.reserved
        grown = sum(size for action, _, size in seen["trace"] if action in GROWS)
        allowed = sum(self.settings.footprint(block.size) for block in effects.allocated)
        if step["op"] == "capture":
            allowed += self.settings.footprint(QUANTUM)
        if seen["outcome"] == "out of memory":
            allowed = self.settings.footprint(step["size"])
            crowded = seen["card_free"] < allowed + CROWDED
            if not crowded and (limit is None or reserved + allowed < limit):
                yield Problem("oom", f"out of memory with {reserved} bytes reserved and a cap of {limit}")
        if grown > allowed:
            yield Problem("growth", f"{grown} bytes were reserved where {allowed} suffice")
        # The cap is applied to the request before it is rounded up to whole chunks.
        slack = LARGE_CHUNK if self.settings.expandable_segments else 0
        if grown and limit is not None and reserved > limit + slack:
            yield Problem(
                "cap", f"reserved memory went from {before} to {reserved} bytes under a cap of {limit}"
            )

    def _release(self, step: Step, seen: Seen) -> Iterator[Problem]:
        released = [(start, start + size) for action, start, size in seen["trace"] if action in SHRINKS]
        if released and step["op"] not in ("empty_cache", "finish", "allocate", "capture", "drop_pool"):
            yield Problem("release", f"this step has no cause to release {show(released[0])}")
        gave_up = seen["outcome"] == "out of memory" and step.get("pool") is None  # after emptying the cache
        if step["op"] not in ("empty_cache", "finish") and not gave_up:
            return
        kept = [
            f"the freed block at {address:#x}, whose streams are idle" for address in self.ledger.draining
        ]
        if step["op"] == "finish" and self.torchs_own:
            kept.append("what a capture allocated for itself")
        for segment in seen["segments"]:
            if segment["pool"] not in self.model.open_pools():
                used = [
                    (start, start + size)
                    for start, size, _, state in segment["blocks"]
                    if state != "inactive"
                ]
                idle = [chunk for chunk in chunks(segment) if not any(overlap(chunk, each) for each in used)]
                kept += [f"{show(chunk)}, which hold no live block" for chunk in idle[:1]]
        for what in kept:
            test = f"got >= {self.ledger.reserved}"
            yield Problem(
                "kept", f"not given back: {what}", ("statistics", "reserved_bytes.all.current"), test
            )

    def _regimes(self, step: Step, effects: Effects, seen: Seen) -> Iterator[str]:
        if step["op"] in STEP_KINDS:
            yield step["op"] if seen["outcome"] == "done" else seen["outcome"]
        for action, address, size in seen["trace"]:
            if action == "segment_unmap":
                edges = {edge for run in self.ledger.mapped for edge in run}
                if {address, address + size} <= edges:
                    self.unmapped.append((address, address + size))
                    yield "hole made"
            elif action == "segment_map" and any(
                overlap((address, address + size), h) for h in self.unmapped
            ):
                yield "hole refilled"
        if seen["outcome"] == "done" and step["op"] == "allocate" and "size" in step:
            yield "large block" if self.settings.is_large(step["size"]) else "small block"
            yield from (
                f"size near {name}" for name, edge in EDGES.items() if abs(step["size"] - edge) <= QUANTUM
            )
            if step.get("pool") is not None:
                yield "block in a pool"
            if self.ledger.events["oom"]:
                yield "allocation after out of memory"
            if self.model.limit is not None and any(action in SHRINKS for action, _, _ in seen["trace"]):
                yield "cache released under a cap"
