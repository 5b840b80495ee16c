"""The coverage goals of a full run. Each step's `goals` says which of them it reaches."""

from collections.abc import Iterator

from gpucts_cases.vmm.steps import VmmStep
from gpucts_cases.vmm.steps.base import AtAddress
from gpucts_reference.vmm.model import Model

BY_FEATURE = {
    "mappings": (
        *("granularity", "reserve", "address_free", "create", "release", "properties", "get_access"),
        *("map", "unmap", "read by copy", "write by copy", "set none", "set read", "set read-write"),
        *("aligned reservation", "reservation after another", "growth", "adjacent unequal sizes", "remap"),
        *("alias", "unmap leaving a hole", "release while mapped", "access over several mappings"),
        *("access over part of a run", "transfer across mappings", "beyond 4 GiB"),
    ),
    "threads": ("call from another thread",),
    "large models": ("hundreds of adjacent mappings",),
    "revisits": ("hint inside a reservation",),
    "refused copies": ("expect_access_denied", "access denied to an import", "access denied to a hole"),
    "retain": ("retain", "retain at an interior address", "retain after release"),
    "fd sharing": (
        *("export", "import", "close", "send to the first process", "send to the second process", "exit"),
        *("imported twice", "import after release", "import after the exporter's exit", "map after close"),
    ),
    "kernels": ("read by kernel", "write by kernel"),
    "peer access": ("peer access",),
}


def goals_of(step: VmmStep, model: Model, chunk: int) -> Iterator[str]:
    """The model is as it was before the step."""
    yield from step.goals(model)
    if step.thread:
        yield "call from another thread"
    if isinstance(step, AtAddress) and step.at * chunk >= 2**32:
        yield "beyond 4 GiB"
