"""Threads that really run at once, each with many live blocks. Nothing waits for the GPU until the end."""

import random
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from gpucts.host import Call, Host, Observation
from gpucts_cases.allocator.worker.snapshots import restart_trace
from gpucts_cases.kits.worker.counters import ADDRESS_SPACE, process_counters
from gpucts_cases.kits.worker.descriptors import allow_most_descriptors
from gpucts_cases.kits.worker.gpu import all_segments, select_gpu
from gpucts_reference.allocator.observation import ChurnObservation

_STREAMS = 8


class Churn:
    """The first and the last word of a block hold the number of its request. They are read as it is freed."""

    def __init__(self, call: Call) -> None:
        self.call, self.shared_stream = call, torch.cuda.Stream()
        self.ends = torch.zeros(2 * call["threads"] * call["requests"], dtype=torch.int64, device="cuda")
        self.events: list[tuple[int, int]] = []
        """Address and size; 0 for a free. Noted after the request and before the free."""
        self.left: list[tuple[torch.cuda.Stream, list[tuple[int, torch.Tensor]]]] = []
        torch.cuda.synchronize()

    def run_thread(self, thread: int) -> None:
        call, live = self.call, list[tuple[int, torch.Tensor]]()
        draw = random.Random(call["seed"] + thread)
        shared = 0 if call.get("unshared") else 0.2
        self.left.append((stream := torch.cuda.Stream(), live))
        with torch.cuda.stream(stream):
            for number in range(thread * call["requests"], (thread + 1) * call["requests"]):
                most = draw.choice([call["largest"]] * 3 + [2048]) // 8
                live.append(
                    (number, torch.empty(draw.randint(most // 2, most), dtype=torch.int64, device="cuda"))
                )
                self._mark(*live[-1])
                if len(live) > call["live"]:
                    self._free(*live.pop(draw.randrange(len(live))), elsewhere=draw.random() < shared)
                if draw.random() < 0.005:
                    torch.cuda.empty_cache()

    def free_the_rest(self) -> None:
        for stream, live in self.left:
            with torch.cuda.stream(stream):
                while live:
                    self._free(*live.pop(), elsewhere=False)

    def _mark(self, number: int, block: torch.Tensor) -> None:
        self.events.append((block.data_ptr(), block.nbytes))
        block[:1].fill_(number + 1)
        block[-1:].fill_(-number - 1)

    def _free(self, number: int, block: torch.Tensor, elsewhere: bool) -> None:
        stream = self.shared_stream if elsewhere else torch.cuda.current_stream()
        if elsewhere:
            stream.wait_stream(torch.cuda.current_stream())
            block.record_stream(stream)
        with torch.cuda.stream(stream):
            self.ends[2 * number : 2 * number + 1].copy_(block[:1])
            self.ends[2 * number + 1 : 2 * number + 2].copy_(block[-1:])
        self.events.append((block.data_ptr(), 0))


def _end_of_history() -> dict[str, Any]:
    for size in 8, 16, 24:  # the first collects the frees that are pending
        torch.empty(size, dtype=torch.uint8, device="cuda")
    trace = torch.cuda.memory._snapshot()["device_traces"][torch.cuda.current_device()]
    torch.cuda.memory._record_memory_history(None)
    events = [[event["action"], event["size"]] for event in trace if event["action"] != "snapshot"]
    return {"entries": len(trace), "last": events[-6:]}


def _is_granted(size: int, spare: int | None) -> bool:
    """With so many bytes to `spare` under the memory limit, or without one."""
    capacity = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_allocated() + spare) / capacity if spare else 1.0
    )
    try:
        return len(torch.empty(size, dtype=torch.uint8, device="cuda")) == size
    except torch.cuda.OutOfMemoryError:
        if not spare or spare > size:
            raise  # the harness finds out whether the GPU is full
        return False


def _snapshot_until_done(threads: list[Future[None]]) -> tuple[int, list[bool]]:
    """Returns how many segments their blocks did not fill, and the kinds of segment."""
    untiled, kinds = 0, set[bool]()
    while True:
        finished, started = all(each.done() for each in threads), time.monotonic()
        for segment in all_segments():
            untiled += sum(block["size"] for block in segment["blocks"]) != segment["total_size"]
            kinds.add(segment["is_expandable"])
        if finished:
            return untiled, sorted(kinds)
        time.sleep(10 * (time.monotonic() - started))


def churn(call: Call, host: Host) -> Observation:
    if not (native := "backend" not in call):
        host.need("async backend")
    select_gpu(call, host)
    allow_most_descriptors()  # some HIP releases hold one for each chunk
    if "history" in call:
        host.need("programs")
        restart_trace(max_entries=call["history"])
    work = Churn(call)
    with ThreadPoolExecutor(
        call["threads"], initializer=torch.cuda.set_device, initargs=(host.index,)
    ) as pool:
        threads = [pool.submit(work.run_thread, thread) for thread in range(call["threads"])]
        untiled, kinds = _snapshot_until_done(threads) if native else (0, [])
    for each in threads:
        each.result()
    torch.cuda.synchronize()
    live = sum(block.nbytes for _, blocks in work.left for _, block in blocks)
    allocated = torch.cuda.memory_allocated()
    history = _end_of_history() if "history" in call else None
    # The sequences do more of this on the other backend.
    granted = None if native else [_is_granted(2**27, spare) for spare in (2**26, 2**28, 2**26, None)]
    work.free_the_rest()
    torch.cuda.synchronize()
    ends = work.ends.cpu()
    del work.ends
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    left = [torch.cuda.memory_allocated(), torch.cuda.memory_reserved()]
    backend = torch.cuda.get_allocator_backend()
    seen = ChurnObservation(backend, kinds, live, allocated, history, granted, work.events, untiled, left)
    return {"churn": seen, "ends": ends}


def use_streams(call: Call, host: Host) -> Observation:
    """How much address space a small and a large block on each of several streams take."""
    select_gpu(call, host)
    streams, blocks = [torch.cuda.Stream() for _ in range(_STREAMS)], []
    before = process_counters()[ADDRESS_SPACE]
    for stream in streams:
        with torch.cuda.stream(stream):
            blocks += [torch.empty(size, dtype=torch.uint8, device="cuda") for size in (512, 2**21)]
    return {
        "cards for each stream": (process_counters()[ADDRESS_SPACE] - before)
        / _STREAMS
        / torch.cuda.mem_get_info()[1]
    }
