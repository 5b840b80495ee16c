"""What a subsystem declares."""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpucts.devices import Device
from gpucts.errors import BadInput
from gpucts.host import Call, Implementation, Observation
from gpucts.listing import Listing
from gpucts.regions import Fact, Facts
from gpucts.upgrades import Upgrade
from gpucts.verdict import Mismatch, Verdict
from gpucts.workers import Run, WorkerSpec
from gpucts_reference.problems import Problem

if TYPE_CHECKING:
    Array = NDArray[Any]
else:
    Array = np.ndarray

WHOLE_CARD = "whole card"
"""The worker group for cases that need the GPU to themselves. They run last, when they need not wait long."""
TORCH_ONLY = "torch_only"
"""The pytest mark for a case that checks torch's own conventions, and so is left out under --impl."""
COMMON = "common"
"""The worker group that all subsystems share, for cases whose `WorkerSpec` is `common`."""


class Shape(msgspec.Struct, forbid_unknown_fields=True):
    """Subclasses declare the keys of a call, or of a table in it. `Array` is the type of an array.

    `__post_init__` may raise ValueError for values that do not go together.
    """


@dataclass(frozen=True)
class Property:
    """One kind of input, with the functions that run, check, describe and shrink it."""

    name: str
    run: Run
    """Runs a call in a worker. A failure's full script embeds this function's module."""
    judge: Callable[[Call, Observation, Verdict], None]
    """Compares the observation with the reference, and writes what it finds to the verdict."""
    describe: Callable[[Call], str]
    """Returns a title line, followed by the input in a few short lines."""
    simpler: Callable[[Call, Mismatch], Iterable[Call]] = lambda call, mismatch: ()
    """Yields valid calls that are strictly simpler, for shrinking, with the largest reductions first."""
    facts: Callable[[Call], Facts] = lambda call: {}
    """Returns the facts about the whole call that are known before it runs."""
    worker: Callable[[Call], WorkerSpec] = lambda call: WorkerSpec()
    stateful: bool = False
    """A failed call may leave its worker in a bad state, so the next call gets a new one."""
    ask_cpu: bool = False
    """After a failure on a GPU, see whether torch on the CPU is wrong too."""
    on_crash: Callable[[Call, str, Verdict], None] | None = None
    """If set, a crash is not a failure. This function gets its message, so that it can record it."""
    marks: Sequence[str] = ()
    """pytest marks for the cases that run the reproducers of this property's known defects."""
    shape: type[Shape] | None = None
    """A call from a file is rejected unless it has this shape."""
    in_eager: Callable[[Call], Call | None] = lambda call: None
    """For a call in a mode such as torch.compile: returns the plain eager call, to try after a failure."""
    script: Callable[[Listing], None] | None = None
    """Writes a failing call as a short script."""
    slow: Callable[[Call], str] = lambda call: ""
    """If this call is too slow for smoke as a known defect's reproducer: returns the reason to skip it."""
    faulting: Callable[[Call, str], bool] = lambda call, backend: False
    """Picks out the calls that may fault a GPU on purpose. If all may, add "faults_gpu" to `marks`."""
    shrink_draws: bool = True
    """Whether Hypothesis shrinks its draws before `simpler` begins. That is futile if it drew only a seed."""
    keeps_severity: bool = False
    """Whether shrinking must keep the result about as wrong as it was. See `Mismatch.severity`."""
    for_implementation: Callable[[Call, Collection[str]], Call] | None = None
    """Fits a call to the user's functions with these names. If unset, the property concerns torch alone."""
    parts: Callable[[Call], Iterable[Call]] = lambda call: ()
    """Yields the calls to try if the user's function declines this one, such as the forward pass alone."""
    substitutes: Callable[[Call], Iterable[Call]] = lambda call: ()
    """Yields the same input in other forms. The first that the user's function accepts replaces a declined
    fixed call, which no random draw would make up for.
    """
    operation: Callable[[Call], str] = lambda call: ""
    """If an input is one quick use of an operator: returns which, such as "sum". Each has its own causes."""

    def faults_gpu(self, call: Call, backend: str) -> bool:
        return "faults_gpu" in self.marks or self.faulting(call, backend)


@dataclass(frozen=True)
class Support:
    """What a subsystem can check on one device."""

    unavailable: str | None = None
    """If nothing can be checked here: the reason, with which every case is skipped."""
    can: Sequence[str] = ()
    """The features that can be checked. By default, those of the subsystem that are not in `cannot`."""
    cannot: Mapping[str, str] = field(default_factory=dict)
    """Features that are not covered here, each with its reason."""
    stand_in: str | None = None
    findings: Mapping[str, str] = field(default_factory=dict)
    """Recorded in the report's environment, and given to calls as `host.findings`."""
    regimes: Sequence[str] = ()
    """The coverage goals that a full run must reach on this device. See `Verdict.reach`."""
    missing: Mapping[str, str] = field(default_factory=dict)
    """Features that this release should have and does not. Each is an error, and is added to `cannot`."""


class Prober(Protocol):
    """Runs a function in a throwaway worker. Raises WorkerFailure if that gives no observation."""

    def __call__(self, run: Run, call: Call, spec: WorkerSpec = ..., /) -> Observation: ...


@dataclass(frozen=True)
class Subsystem:
    """One subject under test. Its subsystem.py assigns this to the name SUBSYSTEM."""

    name: str
    properties: Sequence[Property]
    survey: Callable[[Device, Prober], Support]
    """The feature probe, which finds out what can be checked on a device before any case runs."""
    facts: Mapping[str, Fact] = field(default_factory=dict)
    """The facts that the regions and ceilings of its known defects can name."""
    needs_torch: bool = True
    features: Sequence[str] = ()
    """What a device may lack, and what --require can name. See `check.needs` and `verdict.cover`."""
    quantities: Sequence[str] = ()
    """The names of the quantities that it compares, for `doctor --facts`."""
    lane: Callable[[str, str], str] = lambda case, profile: ""
    """Returns the worker group of a case, given its id without the subsystem's name, and the profile.

    A group's cases can reuse the same workers, so under -n they go to as few processes as possible.
    """
    problems: Sequence[type[Problem]] = ()
    """What its checkers can return, and so what the key `problem` of a known defect can name."""
    upgrade: Upgrade = field(default_factory=Upgrade)
    read_trace: Callable[[Path], Mapping[str, object]] | None = None
    """Reads a file of --trace, or raises BadInput. Returns, by mode, what a case gets as `job_trace`."""
    replaceable: Sequence[str] = ()
    """The functions that --impl can name. Worker code finds the user's in `Host.implementations`.

    Its observation then has the names that it called under "implementations", or a reason under "declined".
    """
    implementations: Mapping[str, Implementation] = field(default_factory=dict)
    """The user's functions that it checks even without --impl."""

    @property
    def folder(self) -> Path:
        """The folder of the subsystem.py that defines this subsystem."""
        for name, module in list(sys.modules.items()):
            defined = getattr(module, "SUBSYSTEM", None) if name.endswith(".subsystem") else None
            if isinstance(defined, Subsystem) and defined.name == self.name:
                return Path(str(module.__file__)).parent
        raise BadInput(f"no subsystem.py defines a subsystem {self.name!r}")

    def property_named(self, name: object) -> Property:
        for candidate in self.properties:
            if candidate.name == name:
                return candidate
        raise BadInput(
            f"unknown property {name!r}; {self.name} has {', '.join(p.name for p in self.properties)}"
        )
