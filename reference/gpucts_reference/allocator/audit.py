"""Replay the model over what was seen after each step of a sequence, and name everything that is wrong."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from gpucts_reference.allocator import (
    EDGES,
    LARGE_CHUNK,
    PROGRAM_STEP_KINDS,
    QUANTUM,
    SMALL_CHUNK,
    STEP_KINDS,
    STREAMS,
    Block,
    Effects,
    Model,
    Settings,
    Step,
    contents,
)
from gpucts_reference.allocator.free_memory import idle_chunks, places_for, releasable
from gpucts_reference.allocator.history import compare_history, compare_pinned_history
from gpucts_reference.allocator.ledger import (
    GROWS,
    SHRINKS,
    Findings,
    Ledger,
    Problem,
    compare_driver,
    compare_listings,
    covers,
    extent,
    overlap,
    show,
)

REGIMES = (
    *(kind for kind in STEP_KINDS if kind != "drop_pool"),
    *(f"size near {name}" for name in EDGES),
    *("small block", "large block", "capture failed"),
    *("out of memory", "allocation after out of memory", "cache released under a cap"),
    *("allocate under queued work", "empty_cache under queued work"),
)
POOL_REGIMES = ("block in a pool", "drop_pool")
EXPANDABLE_REGIMES = ("hole made", "hole refilled")
PROGRAM_REGIMES = (
    *PROGRAM_STEP_KINDS,
    *("block in an entered pool", "block in a capture", "step of another thread", "step beside a capture"),
)
_MAY_RELEASE = ("empty_cache", "finish", "allocate", "capture", "drop_pool", "leave_pool")

READINGS = {
    "checksum": "the checksum",
    "end": "the end, by copy,",
    "copy": "word {}, by copy,",
    "item": "word {}, by item(),",
}

Seen = dict[str, Any]


def hexadecimal(value: int | list[int]) -> str:
    return f"{value:#x}" if isinstance(value, int) else bytes(value).hex(" ")


def span(block: Block) -> tuple[int, int]:
    return block.address, block.address + block.size


class Audit(Findings):
    def __init__(self, settings: Settings, steps: list[Step], observation: Seen) -> None:
        super().__init__()
        self.settings, self.model, self.ledger = settings, Model(), Ledger()
        self.queued: list[tuple[Block, int | None]] = []
        """Blocks that were freed under queued work, with the checksum that the work must find."""
        self.read_elsewhere: set[Block] = set()  # by another stream than their own
        self.waited: set[int] = set()  # freed blocks whose streams have since been idle
        self.under_capture: set[int] = set()  # freed blocks for which no event could be recorded at once
        self.in_graph: list[Block] = []  # freed in this capture, and recorded on a stream of it
        self.torchs_own: set[int] = set()  # a capture allocates state for the random number generator
        self.mem_pools: set[int] = set()
        self.unpooled: list[tuple[int, int]] = []  # the segments outside private pools, before the step
        self.unserved: set[tuple[int, int | None, bool]] = set()
        """Stream, pool and size class of failed requests, whose segments may have address space alone."""
        self.miscounts: set[str] = set()
        self.pinned_history: list[int] = []
        self.history: Seen = {}
        self.invalidated = self.may_fail = False
        self.pools_of_invalid_captures: set[int | None] = set()
        self.unmapped: list[tuple[int, int]] = []
        self.reader = Block(observation["opening"]["size"], STREAMS, None, 0, 0)
        self._judge(0, {"op": "allocate"}, Effects([self.reader]), observation["opening"])
        for number, (step, seen) in enumerate(zip(steps, observation["steps"], strict=False), 1):
            step = step if self.model.is_possible(step) else {"op": "skipped"}
            self._judge(number, step, self._apply(step, seen), seen)
            self.judged += step["op"] != "skipped"
        if "closing" in observation:
            self.may_fail = bool(self.model.capture and self.model.capture.disturbed)
            if self.model.capture and observation["closing"]["outcome"] == "capture failed":
                self.pools_of_invalid_captures.add(self.model.capture.graph.pool)
            effects = self.model.finish()
            effects.freed.append(self.reader)
            self._judge(len(steps) + 1, {"op": "finish"}, effects, observation["closing"])
        self.tainted = bool(self.invalidated and self.problems)

    def _apply(self, step: Step, seen: Seen) -> Effects:
        model, outcome = self.model, seen["outcome"]
        if step["op"] == "unpin_busy":
            block = model.pinned[step["pinned"]]
            last_word = contents.word(block.pattern, block.size // 8 - 1)
            self.queued.append((block, last_word if step["copy"] == "upload" else None))
        capture = model.capture
        if step["op"] == "end_capture" and outcome == "capture failed":
            step = step | {"abandon": True}
        effects = model.apply(step, out_of_memory=outcome != "done" and not step.get("failure"))
        self.may_fail = bool(capture and capture.disturbed)
        if outcome == "capture failed":
            effects.freed += model.end_capture(keep=False).freed
            if capture:
                self.pools_of_invalid_captures.add(capture.graph.pool)
            elif step.get("failure") == "synchronize":
                self.pools_of_invalid_captures.update(block.pool for block in effects.allocated)
        if step["op"] == "allocate" and not effects.allocated:
            self.unserved.add((step["stream"], model.destination(step), self.settings.is_large(step["size"])))
        if step.get("statistics") == "peak":
            self.ledger.peak = self.ledger.reserved
        elif step.get("statistics") == "accumulated":
            self.ledger.events.clear()
        if "spare" in step:
            model.limit = self.ledger.reserved + step["spare"]
        return effects

    def _judge(self, number: int, step: Step, effects: Effects, seen: Seen) -> None:
        for block, address in zip(effects.allocated, seen["addresses"], strict=False):
            block.address = address
        model, before = self.model, self.ledger.reserved
        if seen["outcome"] in ("refused", "capture failed"):
            seen = self._without_a_failed_free(seen)
        self.mem_pools.update(model.pools.values())
        self.invalidated |= seen["outcome"] == "capture failed" and step.get("failure") != "exception"
        self.facts[number] = {
            "op": step["op"],
            "pool_entered": bool(model.entered_pools())
            or (step["op"] == "allocate" and step.get("pool") is not None),
            "frees_pending": bool(self.ledger.draining),
            "unmapped": any(action == "segment_unmap" for action, _, _ in seen["trace"]),
            "capturing": model.capture is not None,
            "beside_capture": self._is_beside_a_capture(step),
            "holds_recorded": any(b.recorded for b in (*model.blocks.values(), *model.pinned.values())),
        }
        checks = (
            self._outcome(step, seen),
            self._trace(step, effects, seen),
            self.ledger.compare_snapshot(seen["segments"]),
            compare_listings(seen["segments"], seen.get("listed", [])),
            self.ledger.compare_statistics(seen["segments"], seen["statistics"]),
            compare_history(self.history, seen["history"], seen["trace"], step.get("statistics")),
            compare_driver(seen["segments"], seen["access"]),
            self._holdings(step, seen),
            self._settings(step, seen),
            self._placement(effects, seen),
            self._contents(step, seen),
            self._pinned(step, seen),
            self._queued_work(step, effects, seen),
            self._growth(step, effects, seen, before),
            self._reuse(step, effects, seen),
            self._out_of_memory(step, seen, before),
            self._release(step, seen),
        )
        self.problems += [(number, problem) for check in checks for problem in check]
        self.regimes.update(self._regimes(step, effects, seen))
        self.history = seen["history"]
        self.unpooled = [extent(each) for each in seen["segments"] if each["pool"] is None]

    def _without_a_failed_free(self, seen: Seen) -> Seen:
        """The trace and the count hold it. Only the blocks of a ruined capture can go after it."""
        trace = seen["trace"]
        at = max(
            (n for n, (action, _, _) in enumerate(trace) if not action.startswith("free_")), default=None
        )
        if at is None or trace[at] not in [
            ["segment_free", s["address"], s["size"]] for s in seen["segments"]
        ]:
            return seen
        self.ledger.events["segment_free"] += 1
        return seen | {"trace": trace[:at] + trace[at + 1 :]}

    def _is_beside_a_capture(self, step: Step) -> bool:
        capture = self.model.capture
        return bool(capture and step.get("thread", 0) != capture.step.get("thread", 0))

    def _since(self) -> str:
        return "; nothing is released since the invalid capture" * self.invalidated

    def _owner(self, segment: Seen) -> str:
        if segment["pool"] is None:
            return ""
        owner = " of a dropped MemPool" if segment["pool"] in self.mem_pools else " of a dropped graph's pool"
        if segment["pool"] in self.pools_of_invalid_captures:
            return f"{owner} that an invalid capture used"
        return owner

    def _outcome(self, step: Step, seen: Seen) -> Iterator[Problem]:
        ending = "capture failed" if step.get("failure") else "done"
        expected = "skipped" if step["op"] == "skipped" else ending
        allowed = [expected, "out of memory", "refused", *["capture failed"] * self.may_fail]
        if seen["outcome"] not in allowed:
            text = f"the outcome is '{seen['outcome']}', not '{expected}'"
            yield Problem("outcome", text, ("outcome",), f"got not in {allowed}")
        if "side effect" in seen:
            yield Problem("outcome", seen["side effect"], ("side effect",), "got")
        if "refusal" in seen:
            what = "a refusal ended in" if seen["outcome"] == "refused" else "the cap was enforced by"
            yield Problem("refusal", f"{what} another error: {seen['refusal']}", ("refusal",), "got")
        for key, who in ("exit status", "a forked child"), ("final exit status", "the program"):
            if seen.get(key, 0):
                text = f"the process that was to exit with status 0 ended with {seen[key]} ({who})"
                yield Problem("exit", text, (key,), "got")
        right = sum(action == "oom" for action, _, _ in seen["trace"])
        if seen.get("observed", right) != right:
            text = f"the out-of-memory observer was called {seen['observed']} times, not {right}"
            yield Problem("observer", text, ("observed",), f"got != {right}")

    def _holdings(self, step: Step, seen: Seen) -> Iterator[Problem]:
        """What torch has taken from the driver, or from a pluggable allocator, and not given back."""
        sizes = Counter[bool]()
        for segment in seen["segments"]:
            sizes[self.model.kinds.get(segment["pool"]) == "pluggable"] += segment["size"]
        right = {"the driver's memory": sizes[False], "the pluggable allocator's memory": sizes[True]}
        for what, amount in (holds := seen.get("holds", {})).items():
            if amount != right.get(what, amount):
                text = f"torch holds {amount} bytes of {what}, and knows of {right[what]}"
                yield Problem("holdings", text, ("holds", what), f"got != {right[what]}")
        reusable = sum(pool is None for _, pool, _ in self.unserved)
        if step["op"] == "finish" and not sizes and (count := holds.get("reservations", 0)) > reusable:
            text = f"torch holds {count} reservations of address space, and can use {reusable}"
            text += "; requests that failed in pools have left the rest" * (count <= len(self.unserved))
            yield Problem("holdings", text, ("holds", "reservations"), f"got > {reusable}")

    def _settings(self, step: Step, seen: Seen) -> Iterator[Problem]:
        if (limit := self.model.limit) and abs(seen.get("cap", limit) - limit) > SMALL_CHUNK:
            yield Problem("cap", f"the cap reads as {seen['cap']} bytes, not {limit}", ("cap",))
        if step["op"] == "configure":
            self.settings = replace(self.settings, **step["settings"])
            for name, got in seen.get("settings", {}).items():
                if got != (right := getattr(self.settings, name)):
                    lost = ", although the step does not name it" * (
                        got is None and name not in step["settings"]
                    )
                    text = f"{name} is {got}, not {right}{lost}"
                    yield Problem("settings", text, ("settings", name), f"got != {right}")
            self.settings = replace(self.settings, **seen.get("settings", {}))
        grown = [(start, start + size) for action, start, size in seen["trace"] if action in GROWS]
        for segment in seen["segments"]:
            right = self.settings.expandable_segments and self.model.kinds.get(segment["pool"]) != "pluggable"
            if segment["expandable"] != right and any(overlap(extent(segment), each) for each in grown):
                where = " in a private pool" * (segment["pool"] is not None)
                yield Problem("settings", f"expandable_segments:{right} is not in effect{where}")

    def _trace(self, step: Step, effects: Effects, seen: Seen) -> Iterator[Problem]:
        expected = Counter(("alloc", block.address, block.size) for block in effects.allocated)
        expected.update(("free_requested", block.address, block.size) for block in effects.freed)
        if seen["outcome"] == "out of memory" and "refusal" not in seen:
            expected["oom", 0, self.settings.rounded(step["size"])] = 1
        for action, address, size in seen["trace"]:
            yield from self.ledger.enter(action, address, size)
            if expected[action, address, size]:
                expected[action, address, size] -= 1
            elif seen["outcome"] == "capture failed" and address in seen["addresses"]:
                continue  # granted, but it could not be written
            elif action == "alloc" and step["op"] in ("capture", "begin_capture") and size <= QUANTUM:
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

    def _placement(self, effects: Effects, seen: Seen) -> Iterator[Problem]:
        homes = {
            address: (size, segment)
            for segment in seen["segments"]
            for address, size, _, state in segment["blocks"]
            if state == "active_allocated"
        }
        for name, block in self.model.blocks.items():
            if block.address not in homes:
                yield Problem("placement", f"block {name} at {block.address:#x} is not live in the snapshot")
                continue
            size, segment = homes.pop(block.address)
            right: dict[str, Any] = {"stream": block.stream, "pool": block.pool}
            if block in effects.allocated:  # the settings may change later
                if segment["expandable"]:
                    self.unserved.discard((segment["stream"], segment["pool"], segment["large"]))
                kind = self.model.kinds.get(segment["pool"])
                if kind == "use_on_oom" and block.pool is None and self._is_short():
                    right["pool"] = block.pool = segment["pool"]
                right["large"] = self.settings.is_large(block.size)
                sizes = replace(self.settings, expandable_segments=segment["expandable"]).block_sizes(
                    block.size
                )
                if segment["pool"] in self.model.unsplit:
                    sizes = range(
                        sizes.start if segment["expandable"] else segment["size"], segment["size"] + 1
                    )
                if size not in sizes or block.address % QUANTUM:
                    yield Problem("placement", f"block {name} of {show(span(block))} takes {size} bytes")
            for key, value in right.items():
                if (got := segment[key]) != value:
                    yield Problem("placement", f"block {name}'s segment has {key} {got}, not {value}")
        for name, graph in self.model.graphs.items():
            runs = [extent(each) for each in seen["segments"] if each["pool"] == graph.pool]
            for lost in (span(block) for block in graph.touches if not covers(runs, span(block))):
                yield Problem("placement", f"graph {name} writes {show(lost)}, which left its pool")

    def _contents(self, step: Step, seen: Seen) -> Iterator[Problem]:
        for place, read in enumerate(seen.get("contents", ())):
            name, block = read["block"], self.model.blocks[read["block"]]
            for key, right in contents.right_reading(block.size, block.pattern, read.get("index", 0)).items():
                if read.get(key, right) != right:
                    what = READINGS[key].format(read.get("index"))
                    text = f"block {name}: {what} is {hexadecimal(read[key])}, not {hexadecimal(right)}"
                    yield Problem("contents", text, ("contents", place, key), f"got != {right}")
        if step["op"] == "read":
            block = self.model.blocks[step["block"]]
            if seen["stretches"] != (right := contents.right_stretches(block.size, block.pattern)):
                found = ", then ".join(f"{count} words of {base:#x} + i" for base, count in seen["stretches"])
                text = f"block {step['block']}: a whole copy holds {found}, not pattern {block.pattern}"
                yield Problem("contents", text, ("stretches",), f"got != {right}")

    def _pinned(self, step: Step, seen: Seen) -> Iterator[Problem]:
        for name, got in seen.get("pinned", {}).items():
            block = self.model.pinned[name]
            if got != (right := contents.checksum(block.size, block.pattern)):
                text = f"pinned block {name}: the checksum is {got:#x}, not {right:#x}"
                yield Problem("contents", text, ("pinned", name), f"got != {right}")
        if "pinned bytes" in seen:
            live = sum(block.size for block in self.model.pinned.values())
            in_use, held = seen["pinned bytes"]
            wrong = {
                "too few in use or held": min(in_use, held) < live,
                "memory is held at the end": step["op"] == "finish" and held,
                "too many in use": in_use > held,
            }
            for what in [what for what in wrong if wrong[what] and what not in self.miscounts]:
                self.miscounts.add(what)  # which would show after every later step too
                text = f"{what}: {live} pinned bytes are live, and the statistics have {in_use} of {held}"
                yield Problem("pinned statistics", text, ("pinned bytes",), f"got == {[in_use, held]}")
        if seen.get("still pinned") and not seen.get("pinned bytes", [0, 1])[1]:
            text = f"torch holds no pinned memory, and the driver has {seen['still pinned']} of its blocks"
            yield Problem("holdings", text, ("still pinned",), "got")
        if self.pinned_history and "pinned history" in seen:
            reset = {"peak_host": "peak", "accumulated_host": "accumulated"}.get(step.get("statistics", ""))
            yield from compare_pinned_history(self.pinned_history, seen["pinned history"], reset)
        self.pinned_history = seen.get("pinned history", [])

    def _queued_work(self, step: Step, effects: Effects, seen: Seen) -> Iterator[Problem]:
        for block in effects.freed if step["op"] == "free_busy" else ():
            self.queued.append((block, contents.checksum(block.size, block.pattern)))
            self.read_elsewhere |= {block} if step["stream"] != block.stream else set()
            if block.recorded and block.address not in self.ledger.draining:
                yield Problem("early", f"{show(span(block))} are free while another stream has work on them")
        capturing = {*self.model.capture.step["streams"]} if self.model.capture else set()
        self.in_graph = [block for block in (*self.in_graph, *effects.freed) if block.recorded & capturing]
        for block in [block for block in self.in_graph if block.address not in self.ledger.draining]:
            self.in_graph.remove(block)
            yield Problem("early", f"{show(span(block))} are free while a capturing stream may use them")
        if "queued" not in seen:
            return
        for place, ((block, right), read) in enumerate(zip(self.queued, seen["queued"], strict=True)):
            completed = ["free_completed", block.address, block.size] in seen["trace"]
            waits_first = step["op"] in ("begin_capture", "finish")
            if completed and read["still busy"] and block in self.read_elsewhere and not waits_first:
                yield Problem("early", f"{show(span(block))} are free although another stream is not done")
            if right is not None and read.get("checksum", right) != right:
                text = f"work queued before the free of the block from step {block.born} read other contents"
                yield Problem("early", text, ("queued", place, "checksum"), f"got != {right}")
            if read["busy"] and step["op"] in ("allocate", "empty_cache", "pin"):
                self.regimes[f"{step['op']} under queued work"] += 1
        self.queued = []

    def _is_short(self) -> bool:
        return self.model.limit is not None or self.model.refusal is not None

    def _reuse(self, step: Step, effects: Effects, seen: Seen) -> Iterator[Problem]:
        """A request first takes back the freed blocks whose streams are done, unless a capture forbids it."""
        draining, ends = self.ledger.draining, ("end_capture", "capture", "leave_pool")
        if self.model.capture or step["op"] in ends or seen["outcome"] == "capture failed":
            self.under_capture |= draining
        elif step["op"] == "allocate" and effects.allocated:
            for address in sorted(self.waited & draining)[:1]:
                yield Problem(
                    "reuse", f"the freed block at {address:#x} still awaits idle streams{self._since()}"
                )
        self.under_capture &= draining
        self.waited = (draining if "queued" in seen else self.waited & draining) - self.under_capture

    def _out_of_memory(self, step: Step, seen: Seen, before: int) -> Iterator[Problem]:
        """It is legitimate only if not enough can be freed, which in a capture nothing can."""
        model = self.model
        if seen["outcome"] != "out of memory" or model.capture:
            return
        request = Block(step["size"], step["stream"], model.destination(step), 0, 0)
        idle, footprint = (
            releasable(seen["segments"], model.open_pools()),
            self.settings.footprint(request.size),
        )
        lenders = [pool for pool in model.pools.values() if model.kinds.get(pool) == "use_on_oom"]
        kind = "expandable" if self.settings.expandable_segments else "classic"
        of_lender = f"a use_on_oom pool's {kind} segment"
        causes = [
            f"{show(place)} are free in {'its own pool' if pool == request.pool else of_lender}"
            for pool in (*lenders * (request.pool is None), request.pool)
            for place in places_for(replace(request, pool=pool), seen["segments"], self.settings)
        ]
        # If the cap may have stopped the first try, a single refusal has met the second.
        capped = model.limit is not None and before + footprint >= model.limit
        lasting = seen.get("refusals") and model.refusal and (model.refusal["lasting"] or capped)
        # Strictly below, because the cap is set as a fraction, and may so come out a byte lower.
        if not lasting and (model.limit is None or self.ledger.reserved - idle + footprint < model.limit):
            holders = [each for each in seen["segments"] if releasable([each], model.open_pools())]
            owners = {self._owner(each) for each in holders}
            where = min(owners, key=len, default="")  # the plainest, which the fewest defects explain
            causes.append(f"a second try, after giving back {idle} idle bytes{where}, would succeed")
        for cause in causes[-1:]:
            text = f"a request for {request.size} bytes is refused, although {cause}{self._since()}"
            yield Problem("out of memory", text, ("outcome",), "got == 'out of memory'")

    def _growth(self, step: Step, effects: Effects, seen: Seen, before: int) -> Iterator[Problem]:
        limit, reserved = self.model.limit, self.ledger.reserved
        grown = sum(size for action, _, size in seen["trace"] if action in GROWS)
        allowed = sum(self.settings.footprint(block.size) for block in effects.allocated)
        if step["op"] in ("capture", "begin_capture"):
            own = sum(action == "alloc" for action, _, _ in seen["trace"]) - len(effects.allocated)
            allowed += own * self.settings.footprint(QUANTUM)
        if seen["outcome"] != "done" and step["op"] == "allocate":
            allowed = self.settings.footprint(step["size"])
        if grown > allowed:
            yield Problem("growth", f"{grown} bytes were reserved where {allowed} suffice")
        # The cap is applied to the request before it is rounded up to whole chunks.
        slack = LARGE_CHUNK if self.settings.expandable_segments else 0
        if grown and limit is not None and reserved > limit + slack:
            text = f"reserved memory went from {before} to {reserved} bytes under a cap of {limit}"
            yield Problem("cap", text)

    def _release(self, step: Step, seen: Seen) -> Iterator[Problem]:
        released = [(start, start + size) for action, start, size in seen["trace"] if action in SHRINKS]
        if released and step["op"] not in _MAY_RELEASE:
            yield Problem("release", f"this step has no cause to release {show(released[0])}")
        # Outside pools, a request gives up only after it has emptied the cache.
        gave_up = seen["outcome"] == "out of memory" and not self.facts[self.model.number]["pool_entered"]
        if self.model.capture or seen["outcome"] in ("refused", "capture failed"):
            return
        if step["op"] not in ("empty_cache", "finish") and not gave_up:
            return
        # A dropped pool's memory goes by another path than the rest of the cache, once no free is pending.
        freed = any(overlap(each, run) for each in self._emptied(step, seen) for run in self.unpooled)
        since = since_for_the_cache = "" if freed else self._since()
        if self.model.entered_pools() and not freed:
            since_for_the_cache += "; nothing is released while a pool is entered"
        draining = self.ledger.draining
        kept = [f"the freed block at {at:#x}, whose streams are idle{since_for_the_cache}" for at in draining]
        if step["op"] == "finish" and self.torchs_own:
            kept.append(f"what a capture allocated for itself{since}")
        for segment in (each for each in seen["segments"] if each["pool"] not in self.model.open_pools()):
            pending = any(block[0] in draining for block in segment["blocks"])
            why = since_for_the_cache if segment["pool"] is None or pending else since
            for chunk in idle_chunks(segment)[:1]:
                kept.append(f"{show(chunk)}{self._owner(segment)}, which hold no live block{why}")
        at, test = ("statistics", "reserved_bytes.all.current"), f"got >= {self.ledger.reserved}"
        yield from (Problem("kept", f"not given back: {what}", at, test) for what in kept)

    def _emptied(self, step: Step, seen: Seen) -> Iterator[tuple[int, int]]:
        """The releases that show the cache being emptied. Two options let a request free segments besides."""
        for action, start, size in seen["trace"]:
            by_option = size >= self.settings.oversize or self.settings.garbage_collection_threshold
            if action in SHRINKS and not (by_option and (step["op"], action) == ("allocate", "segment_free")):
                yield start, start + size

    def _regimes(self, step: Step, effects: Effects, seen: Seen) -> Iterator[str]:
        if step.get("thread"):
            yield "step of another thread"
        capture = self.model.capture
        if self._is_beside_a_capture(step):
            yield "step beside a capture"
        if step["op"] in (*STEP_KINDS, *PROGRAM_STEP_KINDS):
            yield step["op"] if seen["outcome"] == "done" else seen["outcome"]
        edges = {edge for run in self.ledger.mapped for edge in run}
        for action, address, size in seen["trace"]:
            changed = address, address + size
            if action == "segment_unmap" and {*changed} <= edges:
                self.unmapped.append(changed)
                yield "hole made"
            elif action == "segment_map" and any(overlap(changed, hole) for hole in self.unmapped):
                yield "hole refilled"
        if seen["outcome"] == "done" and step["op"] == "allocate" and "size" in step:
            yield "large block" if self.settings.is_large(step["size"]) else "small block"
            yield from (f"size near {name}" for name in EDGES if abs(step["size"] - EDGES[name]) <= QUANTUM)
            if step.get("pool") is not None:
                yield "block in a pool"
            elif effects.allocated[0].pool is not None:
                yield "block in a capture" if capture else "block in an entered pool"
            if self.regimes["out of memory"]:
                yield "allocation after out of memory"
            if self.model.limit is not None and any(action in SHRINKS for action, _, _ in seen["trace"]):
                yield "cache released under a cap"
