"""Programs that are only repeated: cycles, whose reserved memory must level off, and releases."""

from contextlib import closing
from dataclasses import replace

from gpucts.host import Call, Host, Observation
from gpucts_cases.allocator.steps import AllocatorStep
from gpucts_cases.allocator.steps.blocks import Allocate
from gpucts_cases.allocator.worker.executor import AllocatorExecutor
from gpucts_cases.kits.steps.journal import Part
from gpucts_cases.kits.steps.lines import for_the_checks
from gpucts_cases.kits.worker.leaks import find_leaks
from gpucts_reference.allocator.observation import CycleObservation, ReleaseObservation


class CycleExecutor(AllocatorExecutor):
    """The blocks that a round does not free are kept for good."""

    def __init__(self, call: Call, host: Host) -> None:
        super().__init__(call, host)
        self.set_up([self.kernels_line(reads_contents=False), "kept = []"])

    def clean_up(self) -> None:
        self.run(["kept += blocks.values()", "blocks.clear()", "torch.cuda.synchronize()"])


def repeat_cycle(call: Call, host: Host) -> Observation:
    executor, seen = CycleExecutor(call, host), CycleObservation([], [], [])
    for _ in range(call["rounds"]):
        executor.run_round()
        seen.reserved.append(executor.observe("torch.cuda.memory_reserved()"))
        rows = (row for segment in executor.observe("read_segments()") for row in segment.blocks)
        seen.free_blocks.append([size for _, size, _, state in rows if state == "inactive"])
    seen.segment_kinds = executor.observe("segment_kinds()")
    executor.run(["kept.clear()", "torch.cuda.empty_cache()"])
    return {"cycle": seen}


class ReleaseExecutor(AllocatorExecutor):
    """Each time that a round stops allocating, the process's fds are counted."""

    def __init__(self, call: Call, host: Host) -> None:
        super().__init__(call, host)
        self.set_up([self.kernels_line(reads_contents=False)])
        self.segment_kinds: set[bool] = set()
        self._allocating = False

    def run_doubled_round(self) -> None:
        self.play_round(Part.DOUBLED_ROUND)

    def start(self) -> None:
        super().start()
        self.run(["addresses.clear()", for_the_checks("fd_counts.append([count_fds()])")])

    def take(self, step: AllocatorStep) -> None:
        if self._allocating and not isinstance(step, Allocate):
            self.run([for_the_checks("fd_counts[-1].append(count_fds())")])
            self.segment_kinds.update(self.observe("segment_kinds()"))
        self._allocating = isinstance(step, Allocate)
        if isinstance(step, Allocate) and self.part is Part.DOUBLED_ROUND:
            step = replace(step, size=2 * step.size)
        super().take(step)

    def clean_up(self) -> None:
        self.run(["torch.cuda.synchronize()"])


def fill_and_release(call: Call, host: Host) -> Observation:
    with closing(ReleaseExecutor(call, host)) as executor:
        leaks = find_leaks(executor, call, host)
    returned, fd_counts = executor.observe("returns_beside_a_live_block(), fd_counts")
    return {
        "release": ReleaseObservation(fd_counts, returned, sorted(executor.segment_kinds)),
        "leaks": leaks,
    }
