"""What the executors of all programs of allocator steps share."""

import warnings
from collections.abc import Iterable, Iterator

from gpucts.host import Call, Host
from gpucts_cases.allocator.steps import AllocatorStep
from gpucts_cases.allocator.steps.needs import program_needs
from gpucts_cases.allocator.worker import helpers
from gpucts_cases.kits.steps.executor import Executor
from gpucts_cases.kits.steps.lines import for_the_checks, on_thread, within
from gpucts_cases.kits.worker.gpu import other_gpu_of
from gpucts_reference.allocator.model import Model

# An exit frees these in this order, and torch requires a pool's graphs to go first.
TABLES = {
    "blocks": "{}",
    "pinned": "{}",
    "graphs": "{}",
    "reset_graphs": "[]",
    "reusable_graphs": "[]",
    "entered": "([], [], [])",
    "checkpoints": "{}",
    "pools": "{}",
}


class AllocatorExecutor(Executor[AllocatorStep]):
    """It runs the steps' lines one after another, with no wait and no check between them."""

    helpers = helpers.__name__
    counters = "resources_in_use()"

    def __init__(self, call: Call, host: Host) -> None:
        super().__init__(AllocatorStep.parse(call["steps"]), call, host)
        host.need(*program_needs(call))
        warnings.filterwarnings("ignore", ".*Graph is empty")
        self.model, self.other_gpu = Model(), other_gpu_of(call, host)
        self.set_up(self._setup_lines())

    def start(self) -> None:
        self.model = Model()

    def take(self, step: AllocatorStep) -> None:
        if step.can_run(self.model):
            self.run(self.lines_of(step, step.code(self.model)))
        step.take(self.model)

    def close(self) -> None:
        if self.has_threads:
            self.run(["threads.close()"])

    @property
    def has_threads(self) -> bool:
        return any(step.thread for step in self.steps)

    def lines_of(self, step: AllocatorStep, code: Iterable[str]) -> Iterator[str]:
        """On the step's thread, and with the stream and the GPU current that it asks for."""
        contexts = []
        if step.current and not self.model.capture:
            contexts.append(f"torch.cuda.stream(streams[{step.current}])")
        if self.other_gpu >= 0 and step.works_from_any_gpu and not self.model.capture:
            contexts.append("torch.cuda.device(other_gpu)")
        return on_thread(step.thread, within(contexts, code))

    def kernels_line(self, reads_contents: bool) -> str:
        if not reads_contents:
            return for_the_checks("kernels, host_kernels = OneWordKernels(), OneWordKernels()")
        if "kernels" in self.host.cannot:
            return for_the_checks(f"kernels, host_kernels = Copies({self.host.library!r}), Kernels()")
        return for_the_checks("kernels, host_kernels = Kernels(), Kernels()")

    def _setup_lines(self) -> Iterator[str]:
        yield f"gpu, other_gpu = {self.host.index}, {self.other_gpu}"
        yield "torch.cuda.set_device(gpu)"
        yield "torch.cuda.empty_cache()"  # whatever this worker's last program left
        yield "streams = streams_of(gpu)"
        yield for_the_checks("threads = Threads(torch.cuda.set_device, gpu)")
        yield from (for_the_checks(f"{name} = {value}") for name, value in TABLES.items())
