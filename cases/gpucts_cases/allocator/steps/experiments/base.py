"""What all experiments share."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, TypeVar

from gpucts.host import Call
from gpucts_cases.kits.steps.step import Between, Step
from gpucts_reference.allocator import Settings, rounder_sizes
from gpucts_reference.allocator.experiments import Expectations, Setup

Self = TypeVar("Self", bound="Experiment")
LARGEST = 2**30
Size = Annotated[int, Between(1, LARGEST)]


@dataclass(frozen=True, kw_only=True)
class Experiment(Step[Setup, Expectations]):
    """`apply` says what each reading of `code` may be."""

    features: ClassVar[tuple[str, ...]] = ()
    """What the device must have."""
    on_any_backend: ClassVar[bool] = False

    def needs(self) -> Iterator[str]:
        yield from self.features

    def objection(self, model: Setup) -> str | None:
        if self.thread:
            return "experiments have one thread"
        return None if model.native or self.on_any_backend else "it needs torch's own allocator"

    def simpler(self: Self) -> Iterator[Self]:
        yield from super().simpler()
        for size in rounder_sizes(getattr(self, "size", 0)):
            yield replace(self, size=size)  # type: ignore[call-arg]


def setup_of(call: Call) -> Setup:
    return Setup(Settings(**call["settings"]), native="backend" not in call)


def note(reading: str, expression: str) -> str:
    return f"found[{reading!r}] = {expression}"
