"""Steps that concern the whole process."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from gpucts_cases.allocator.steps.base import AllocatorStep
from gpucts_cases.kits.steps.step import Positive, Whole
from gpucts_reference.allocator.model import Effects, Model

DriverFunction = Literal[
    "cuMemAddressReserve", "cuMemCreate", "cuMemMap", "cuMemSetAccess", "cudaMalloc",
    "cuMemAddressFree", "cuMemRelease", "cuMemUnmap", "cudaFree", "cudaHostAlloc",
]  # fmt: skip
DRIVER_FUNCTIONS: tuple[DriverFunction, ...] = get_args(DriverFunction)
"""Those that can be made to fail. They have CUDA's names on ROCm too, so that a reproducer runs on both."""
Statistics = Literal["peak", "accumulated", "peak_host", "accumulated_host"]


@dataclass(frozen=True, kw_only=True)
class Cap(AllocatorStep):
    """Sets the memory limit to `limit` bytes or to `spare` bytes above what is reserved, or lifts it."""

    feature = None
    allowed_in_capture = works_from_any_gpu = True

    limit: Positive | None = None
    spare: Whole | None = None

    def apply(self, model: Model) -> Effects:
        model.limit = self.limit if self.spare is None else self.spare  # the history adds what is reserved
        return Effects(spare_memory=self.spare)

    def code(self, model: Model) -> Iterator[str]:
        yield f"memory_limit.set({self.limit})" if self.spare is None else f"memory_limit.leave({self.spare})"


@dataclass(frozen=True, kw_only=True)
class Refuse(AllocatorStep):
    """Injects `error` into the `nth` call of a driver function, or with no function ends the injection."""

    allowed_in_capture = True

    function: DriverFunction | None = None
    nth: Positive = 1
    error: Positive = 2
    """The driver's code. 2 is out of memory."""
    lasting: bool = False
    """All later calls fail too."""

    def apply(self, model: Model) -> Effects:
        model.injection = None if self.function is None else "lasting" if self.lasting else "once"
        return Effects()

    def code(self, model: Model) -> Iterator[str]:
        if self.function:
            how = f"nth={self.nth}, error={self.error}, lasting={self.lasting}"
            yield f"injector.fail({self.function!r}, {how})"
        else:
            yield "injector.fail(None)" if model.injection else "pass"

    def needs(self, settings: Mapping[str, Any]) -> Iterator[str]:
        yield "refusals"
        yield from super().needs(settings)


@dataclass(frozen=True, kw_only=True)
class Configure(AllocatorStep):
    """Changes some of the allocator's options at run time."""

    settings: dict[str, Any]

    def apply(self, model: Model) -> Effects:
        return Effects(options=self.settings)

    def code(self, model: Model) -> Iterator[str]:
        text = ",".join(f"{name}:{value}" for name, value in self.settings.items() if value is not None)
        yield f"torch.cuda.memory._set_allocator_settings({text!r})"

    def needs(self, settings: Mapping[str, Any]) -> Iterator[str]:
        yield from self.settings
        yield from super().needs(settings)


@dataclass(frozen=True, kw_only=True)
class Reset(AllocatorStep):
    """Resets the peaks or the running totals, of GPU memory or of pinned memory."""

    works_from_any_gpu = True

    statistics: Statistics
    api: Literal["cuda", "accelerator"] = "cuda"
    """That of pinned memory is always cuda."""

    def apply(self, model: Model) -> Effects:
        return Effects(resets=self.statistics)

    def code(self, model: Model) -> Iterator[str]:
        api, gpu = ("cuda", "") if self._of_host else (self.api, "gpu")
        yield f"torch.{api}.reset_{self.statistics}_memory_stats({gpu})"

    def needs(self, settings: Mapping[str, Any]) -> Iterator[str]:
        if self._of_host:
            yield "pinned statistics"
        yield from super().needs(settings)

    @property
    def _of_host(self) -> bool:
        return self.statistics in ("peak_host", "accumulated_host")


@dataclass(frozen=True, kw_only=True)
class Fork(AllocatorStep):
    """Forks a child that empties the cache and drops the tensors it has inherited, as a data loader's may."""

    orderly: bool = False
    """The child ends as a script does, and not by os._exit."""

    def apply(self, model: Model) -> Effects:
        return Effects(forks=True)

    def code(self, model: Model) -> Iterator[str]:
        yield f"results.child_status = fork_and_drop([blocks, pinned], orderly={self.orderly})"

    def objection(self, model: Model) -> str | None:
        if self.orderly and self.thread:
            return "only the main thread's child can end as a script does"
        return super().objection(model)

    def needs(self, settings: Mapping[str, Any]) -> Iterator[str]:
        if self.orderly:
            yield "orderly exits"
        yield from super().needs(settings)
