"""Plans workloads: training and graphs, among observers, changes of options, and failures."""

from collections.abc import Collection, Sequence
from typing import Any, get_args

from gpucts.host import Call
from gpucts_cases.allocator.steps.workloads import (
    CaptureModel,
    DropModelGraph,
    FailBackward,
    FailCapture,
    FailRequest,
    FitBatch,
    Inspect,
    Rand,
    RecordHistory,
    ReplayModel,
    RunCompiled,
    Scribble,
    SetOptions,
    StartProfiler,
    StopProfiler,
    Train,
    WorkloadStep,
)
from gpucts_cases.kits.steps.planner import Moves, StepPlanner
from gpucts_cases.kits.steps.step import field_types, to_data
from gpucts_reference.allocator.workloads import Workload

THEMES = ("observers", "options", "failures")
_OPTIONS: dict[str, list[Any]] = {
    "expandable_segments": [False, True],
    "max_split_size_mb": [24, 128],
    "roundup_power2_divisions": [2, 16],
    "garbage_collection_threshold": [0.1, 0.9],
}


class Workloads(StepPlanner[WorkloadStep]):
    def __init__(
        self, seed: int, settings: dict[str, Any], theme: str, lacking: Collection[str], native: bool = True
    ) -> None:
        """`native` says that the allocator is torch's own, and not cudaMallocAsync."""
        super().__init__(seed, settings)
        self.model, self.lacking, self.native = Workload(), lacking, native
        self.themes = {name for name in THEMES if name == theme or self.chance(0.3)}
        self.seed = seed % 2**32

    def plan(self, length: int) -> Call:
        """What a neutral step has spoilt shows in the work after it, so some comes last."""
        super().plan(length)
        for step in *(ReplayModel(graph=name) for name in self.model.graphs), Rand(), Train():
            self.take(step)
        return self.call() | {"seed": self.seed}

    def take(self, step: WorkloadStep) -> None:
        if step.can_run(self.model) and (self.native or not step.needs_native_backend):
            self.steps.append(step)
            step.take(self.model)

    def any_of(self, kind: type[WorkloadStep], **given: Any) -> None:
        """Takes a step with each of its flags and choices drawn at random."""
        drawn = {
            name: self.pick(choices)
            for name, hint in field_types(kind).items()
            if name not in given and (choices := _choices(hint))
        }
        self.take(kind(**drawn | given))

    def moves(self) -> Moves:
        moves: Moves = [
            *[self.train] * 4,
            lambda: self.take(Rand()),
            self.capture,
            lambda: self.any_of(Scribble),
        ]
        if self.model.graphs:
            moves += [
                self.replay,
                self.replay,
                lambda: self.take(DropModelGraph(graph=self.pick(self.model.graphs))),
            ]
        if "observers" in self.themes:
            moves += [self.record_history] * 3 + [lambda: self.any_of(Inspect)] * 2
            moves.append(lambda: self.any_of(StopProfiler if self.model.profiling else StartProfiler))
        if "options" in self.themes:
            moves += [self.set_options] * 3
        if "failures" in self.themes:
            moves += [self.fail_request] * 2 + [
                lambda: self.take(FailBackward()),
                self.fail_capture,
            ]
            moves.append(lambda: self.take(FitBatch(spare_mb=self.random.randint(64, 256))))
        return moves

    def train(self) -> None:
        self.any_of(Train, batch=self.pick([1, 17, 512, 5000]), layers=self.random.randint(1, 5))

    def capture(self) -> None:
        if names := {0, 1, 2} - self.model.graphs.keys():
            # Without the wait, a first replay could meet the known defect first-replay-races-with-capture.
            output_mb = self.pick([1, 3, 30, 256])
            self.any_of(CaptureModel, graph=min(names), output_mb=output_mb, late=False, waits=True)

    def replay(self) -> None:
        if self.chance(0.5):
            self.any_of(Scribble)
        self.take(ReplayModel(graph=self.pick(self.model.graphs)))

    def record_history(self) -> None:
        self.any_of(RecordHistory, max_entries=self.pick([1, 16, 2**20]))

    def set_options(self) -> None:
        known = [
            name for name in _OPTIONS if name != "expandable_segments" or "expandable" not in self.lacking
        ]
        names = self.random.sample(known, self.pick([1, 2, 3]))
        self.take(SetOptions(settings={name: self.pick(_OPTIONS[name]) for name in names}))

    def fail_request(self) -> None:
        """Two of the ways end the workload on a known defect."""
        self.any_of(
            FailRequest, **({} if self.chance(0.3) else {"way": self.pick(["empty", "resize_storage"])})
        )

    def fail_capture(self) -> None:
        self.take(FailCapture(invalid="invalid captures" not in self.lacking and self.chance(0.3)))


def _choices(hint: Any) -> Sequence[Any]:
    """The values of a flag, or of a Literal that may be optional."""
    if hint is bool:
        return False, True
    values = [value for part in get_args(hint) for value in get_args(part) or [part]]
    return (
        [None if value is type(None) else value for value in values]
        if any(type(v) is str for v in values)
        else ()
    )


def graph_trees(settings: dict[str, Any]) -> Call:
    """Two shapes take turns, each often enough to be replayed, while the memory around them is spoilt."""
    steps: list[WorkloadStep] = [RecordHistory()]
    for batch in 8, 8, 8, 3000, 3000, 8, 3000:
        steps += [RunCompiled(batch=batch), Scribble(empty_cache=batch > 8)]
    return {"settings": settings, "seed": 0, "steps": to_data([*steps, Inspect(), Train()])}
