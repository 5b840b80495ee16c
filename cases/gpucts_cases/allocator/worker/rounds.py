"""Worker side: the same few steps, round after round."""

import gc
from collections.abc import Callable
from contextlib import closing
from typing import Any

import torch

from gpucts.host import Call, Host, Observation
from gpucts_cases.allocator.worker.pools import Threads, streams_of
from gpucts_cases.allocator.worker.sequence import Observer, play
from gpucts_cases.kits.worker.card import all_segments, card_gauge, segment_kinds, select_card
from gpucts_cases.kits.worker.gauges import ADDRESS_SPACE, DEVICE_MEMORY, held
from gpucts_cases.kits.worker.leaks import find_leaks, follow_up, gives_back

BESIDE_A_LIVE_BLOCK = 200 << 20


def repeat_cycle(call: Call, host: Host) -> Observation:
    """Each entry of the cycle allocates a block that lives for `span` more entries, or is "kept"."""
    select_card(call, host)
    streams = streams_of(host.index)
    kept, reserved, free = [], [], []
    for _ in range(call["rounds"]):
        passing: list[tuple[int, torch.Tensor]] = []
        for position, entry in enumerate(call["cycle"]):
            passing = [(last, block) for last, block in passing if last >= position]
            with torch.cuda.stream(streams[entry["stream"]]):
                block = torch.empty(entry["size"], dtype=torch.uint8, device="cuda")
            if entry["recorded"]:
                block.record_stream(streams[1 - entry["stream"]])
            if entry["span"] == "kept":
                kept.append(block)
            else:
                passing.append((position + entry["span"], block))
            del block
        passing.clear()
        torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
        blocks = (each for segment in all_segments() for each in segment["blocks"])
        free.append([each["size"] for each in blocks if each["state"] == "inactive"])
    expandable = segment_kinds()
    kept.clear()
    torch.cuda.empty_cache()
    return {"reserved": reserved, "free": free, "expandable": expandable}


class ReleaseRounds:
    """Each allocates the blocks, on two streams in turn, and gives them back to the driver."""

    def __init__(self, call: Call, host: Host) -> None:
        select_card(call, host)
        self._sizes, self._streams = call["sizes"], streams_of(host.index)
        self._host, self._threads, self._freeing_thread = host, Threads(host), call.get("thread", 0)
        self.moments: list[dict[str, Any]] = []
        self.expandable: set[bool] = set()

    def run_doubled_round(self) -> None:
        self.run_round(scale=2)

    def run_round(self, scale: int = 1) -> None:
        before = held()
        blocks: list[torch.Tensor] = []

        def allocate() -> None:
            with torch.cuda.stream(self._streams[len(self.moments) % 2]):
                blocks.extend(torch.ones(scale * n, dtype=torch.uint8, device="cuda") for n in self._sizes)

        with closing(Threads(self._host)) as makers:  # so the maker has ended when another thread frees
            makers.run(self._freeing_thread, allocate)
        self.moments.append({"before": before, "holding": held()})
        self.expandable.update(segment_kinds())
        for action in blocks.clear, torch.cuda.synchronize, torch.cuda.empty_cache:
            self._threads.run(self._freeing_thread, action)

    def read_gauges(self) -> dict[str, int]:
        return held() | card_gauge()

    def close(self) -> None:
        self._threads.close()


def _returns_beside_a_live_block() -> bool:
    """An expandable segment then keeps its address range, which no round does."""
    live = torch.ones(2**21, dtype=torch.uint8, device="cuda")

    def fill_the_cache() -> Callable[[], None]:
        live.new_empty(BESIDE_A_LIVE_BLOCK)[-1:].fill_(1)
        torch.cuda.synchronize()
        return torch.cuda.empty_cache

    return gives_back(fill_the_cache, lambda: card_gauge()[DEVICE_MEMORY], BESIDE_A_LIVE_BLOCK // 2)


def fill_and_release(call: Call, host: Host) -> Observation:
    with closing(ReleaseRounds(call, host)) as rounds:
        seen: Observation = {"leaks": find_leaks(rounds, call, host)}
    seen["returned"] = _returns_beside_a_live_block()
    return seen | {"process": rounds.moments, "expandable": sorted(rounds.expandable)}


class SequenceRounds:
    """Each takes the steps, with nothing looked at, and gives everything back."""

    def __init__(self, call: Call, host: Host) -> None:
        self._call, self._host = call, host

    def run_round(self) -> None:
        observer = Observer(self._call, self._host, brief=True)
        for step in (step for step in self._call["steps"] if step["op"] != "read"):
            if step["op"] in ("replay", "end_capture") or step.get("replaying"):
                observer.program.snapshots.read(totals=False)  # a graph is not replayed without its memory
            observer.attempt(step)
            effect = observer.program.seen.get("side effect")
            if effect and effect not in self._call["judged side effects"]:
                raise RuntimeError(effect)
            if observer.may_wait(step):
                torch.cuda.synchronize()
        observer.finish()
        del observer
        gc.collect()  # or our own garbage would make the address space creep

    def read_gauges(self) -> dict[str, int]:
        return held() | card_gauge()

    def close(self) -> None:
        pass


def _for_rounds(call: Call, first_pass: Observation) -> Call:
    """A side effect of the first pass has been judged there, where a known defect may excuse it."""
    return call | {"judged side effects": [after.get("side effect") for after in first_pass["steps"]]}


def repeat_sequence(call: Call, host: Host) -> Observation:
    """What torch itself knows to be left is for the first pass to report."""
    seen = play(call, host)
    call = _for_rounds(call, seen)
    return seen | {"leaks": {} if host.retired else find_leaks(SequenceRounds(call, host), call, host)}


class FollowingRounds(SequenceRounds):
    """Address space counts in whole cards: a segment takes more, and the heaps of threads far less."""

    def read_gauges(self) -> dict[str, int]:
        gauges, card = super().read_gauges(), torch.cuda.get_device_properties(self._host.index).total_memory
        return gauges | {ADDRESS_SPACE: gauges[ADDRESS_SPACE] // card * card}


def play_and_follow_up(call: Call, host: Host) -> Observation:
    """The driver may lose what torch has given back."""
    if call.get("exit") or call.get("crowded"):
        return play(call, host)
    select_card(call, host)
    before = FollowingRounds(call, host).read_gauges()
    seen = play(call, host)
    if _may_fail_in_a_pool(call, seen):
        del before[ADDRESS_SPACE]
    traces = (event for after in (seen["opening"], *seen["steps"]) for event in after["trace"])
    taken = sum(size for action, _, size in traces if action in ("segment_alloc", "segment_map"))
    if not host.retired:
        host.retire()  # unless all goes well
        call = _for_rounds(call, seen)
        seen["leaks"] = follow_up(FollowingRounds(call, host), before, taken, call, host)
        host.retired = bool(seen["leaks"])
    return seen


def _may_fail_in_a_pool(call: Call, seen: Observation) -> bool:
    """See the entry failed-request-keeps-address-space."""
    pooled = any(step.get("pool") is not None or "graph" in step for step in call["steps"])
    return pooled and any(after["outcome"] in ("out of memory", "refused") for after in seen["steps"])
