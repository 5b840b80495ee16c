"""Runs experiments, and empties the allocator after each."""

import warnings

from gpucts.host import Call, Host, Observation
from gpucts_cases.allocator.steps.experiments import Experiment
from gpucts_cases.allocator.steps.experiments.base import note, setup_of
from gpucts_cases.allocator.steps.needs import experiment_needs
from gpucts_cases.allocator.worker import readings
from gpucts_cases.kits.steps.executor import Executor
from gpucts_reference.allocator.experiments import Readings


class ExperimentExecutor(Executor[Experiment]):
    helpers = readings.__name__

    def __init__(self, call: Call, host: Host) -> None:
        super().__init__(Experiment.parse(call["steps"]), call, host)
        host.need(*experiment_needs(call))
        warnings.simplefilter("ignore")  # some functions are deprecated
        self.model, self.seen = setup_of(call), list[Readings]()
        self.set_up(
            [
                'os.environ["TORCH_SYMBOLIZE_MODE"] = "dladdr"  # addr2line would take many seconds',
                f"torch.cuda.set_device(gpu := {host.index})",
                "side, *other_streams = (torch.cuda.Stream() for _ in range(3))",
            ]
        )

    def take(self, step: Experiment) -> None:
        self.run(
            ["found = {}", *step.code(self.model), "torch.cuda.synchronize()", "torch.cuda.empty_cache()"]
        )
        step.take(self.model)
        if self.model.has_pinned:
            patience = 5 if self.model.settings.pinned_use_background_threads else 0
            self.run([f"empty_host_cache({patience=})"])
        self.run(
            note(f"bytes left {each}", f"torch.cuda.memory_{each}()") for each in ("allocated", "reserved")
        )
        self.seen.append({name: int(value) for name, value in self.observe("found").items()})
        self.stopped = bool(self.seen[-1]["bytes left reserved"])  # later readings would be off too


def run_experiments(call: Call, host: Host) -> Observation:
    host.retire()  # options and the history stay as the experiments have set them
    (executor := ExperimentExecutor(call, host)).play()
    return {"readings": executor.seen}
