"""Runs a workload twice, first without its neutral steps, and compares the two passes."""

import warnings
from collections.abc import Iterator

from gpucts.host import Call, Host, Observation
from gpucts_cases.allocator.steps.needs import workload_needs
from gpucts_cases.allocator.steps.workloads import SetOptions, StopProfiler, WorkloadStep
from gpucts_cases.allocator.worker import training
from gpucts_cases.allocator.worker.snapshots import current_options
from gpucts_cases.kits.steps.executor import Executor
from gpucts_reference.allocator.workloads import Leftovers, Workload, WorkloadObservation, WorkObservation


class WorkloadExecutor(Executor[WorkloadStep]):
    helpers = training.__name__

    def __init__(self, call: Call, host: Host) -> None:
        super().__init__(WorkloadStep.parse(call["steps"]), call, host)
        host.need(*workload_needs(call))
        self.seen = WorkloadObservation([], None)
        warnings.simplefilter("ignore")
        self.set_up(self._setup_lines())

    def start(self) -> None:
        model, lines = Workload(), [*self._start_lines()]
        for step in self.steps:
            if not step.neutral:
                lines += step.code(model)
            step.take(model)
        self.compute("expected", [*lines, *self._cleanup_lines(model), "expected = results"])
        self.model = Workload()
        self.run(self._start_lines())

    def take(self, step: WorkloadStep) -> None:
        before = self.observe("read_state(buffer)") if step.neutral else None
        self.run(step.code(self.model))
        work = step.take(self.model)
        after = self.observe("read_state(buffer)") if step.neutral else None
        same = self.observe("is_as_expected(results, expected)") if work.has_result else None
        self.seen.steps.append(
            WorkObservation(same, before, after, self.observe("torch.cuda.memory_reserved()"))
        )
        # A tensor whose shape exceeds its storage must not be touched again.
        self.stopped = bool(before and after and before.buffer != after.buffer)

    def clean_up(self) -> None:
        if self.model.profiling:
            self.run(StopProfiler().code(self.model))
        if "backend" not in self.call:
            self.run(["torch.cuda.memory._record_memory_history(None)"])
        self.run(self._cleanup_lines(self.model))
        self.seen.left = self.observe("read_leftovers()")

    def _setup_lines(self) -> Iterator[str]:
        yield 'os.environ["TORCH_SYMBOLIZE_MODE"] = "dladdr"  # addr2line would take many seconds'
        yield 'os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"'
        # The public switch imports Dynamo, which takes a second.
        yield "torch._C._set_deterministic_algorithms(True, warn_only=True)"
        yield "torch.utils.deterministic.fill_uninitialized_memory = False"
        yield f"torch.cuda.set_device({self.host.index})"
        yield "side, capturing = torch.cuda.Stream(), torch.cuda.Stream()"

    def _start_lines(self) -> Iterator[str]:
        yield f"torch.manual_seed({self.call['seed']})"
        yield 'model, buffer = small_model(), torch.zeros(128, device="cuda")'
        yield "graphs, inputs, outputs, results = {}, {}, {}, {}"
        yield "warm_up(model, capturing)"

    def _cleanup_lines(self, model: Workload) -> Iterator[str]:
        if "compiles" in model.situations:
            yield "del compiled"
            yield "torch._dynamo.reset()"
        yield "del model, buffer, outputs, inputs, graphs"
        yield "gc.collect()"
        yield "torch._C._cuda_clearCublasWorkspaces()"
        yield "torch.cuda.synchronize()"
        yield "torch.cuda.empty_cache()"


def run_workload(call: Call, host: Host) -> Observation:
    host.retire()  # unless all goes well
    executor, native = WorkloadExecutor(call, host), "backend" not in call
    options = current_options() if native else None
    executor.play()
    if native:  # a new worker would cost a context, and often an import of Dynamo
        executor.run(SetOptions(settings=call["settings"]).code(executor.model))
    is_clean = executor.seen.left == Leftovers(0, 0, 0) and "invalid_capture" not in executor.model.situations
    host.retired = not is_clean or (native and current_options() != options)
    return {"workload": executor.seen}
