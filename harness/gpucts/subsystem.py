"""What a subsystem declares."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpucts.devices import Device
from gpucts.errors import BadInput
from gpucts.host import Call, Observation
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
"""The lane of cases whose calls are exclusive. It goes last, when no long call is left to wait for."""
COMMON = "common"
"""The one lane of all subsystems, for cases whose workers are `common`."""


class Shape(msgspec.Struct, forbid_unknown_fields=True):
    """Subclasses declare the keys of a call, or of a table in it. `Array` is the type of an array.

    `__post_init__` may raise ValueError for values that do not go together.
    """


@dataclass(frozen=True)
class Property:
    """One kind of call: how to run it, judge it, show it and shrink it."""

    name: str
    run: Run
    """Its module, with those of ours that it imports, becomes the script where there is no short one."""
    judge: Callable[[Call, Observation, Verdict], None]
    describe: Callable[[Call], str]
    """A title line, then the input in a few short lines."""
    simpler: Callable[[Call, Mismatch], Iterable[Call]] = lambda call, mismatch: ()
    """Strictly simpler valid calls, boldest first."""
    facts: Callable[[Call], Facts] = lambda call: {}
    """What regions can ask of the whole call, before it has run."""
    worker: Callable[[Call], WorkerSpec] = lambda call: WorkerSpec()
    stateful: bool = False
    """A failed call may leave its worker in a bad state, so the next call gets a new one."""
    ask_cpu: bool = False
    """After a failure on a GPU, see whether torch on the CPU is wrong too."""
    on_crash: Callable[[Call, str, Verdict], None] | None = None
    """For calls whose outcome is recorded, not required: takes the message of a crash, which then passes."""
    marks: Sequence[str] = ()
    """For the cases of this property's witnesses, which have no function to mark."""
    shape: type[Shape] | None = None
    """A call from a file is refused unless it has this shape."""
    in_eager: Callable[[Call], Call | None] = lambda call: None
    """For a call that is compiled, mapped or the like: the plain one, which a failure is compared with."""
    script: Callable[[Listing], None] | None = None
    """Writes a failing call as a short script."""
    slow: Callable[[Call], str] = lambda call: ""
    """Why the smoke profile leaves out a witness with this call, if it does."""
    faulting: Callable[[Call, str], bool] = lambda call, backend: False
    """Picks out the calls that may fault a GPU on purpose. If all may, add "faults_gpu" to `marks`."""
    shrink_draws: bool = True
    """Whether Hypothesis shrinks its draws before `simpler` begins. That is futile if it drew only a seed."""

    def faults_gpu(self, call: Call, backend: str) -> bool:
        return "faults_gpu" in self.marks or self.faulting(call, backend)


@dataclass(frozen=True)
class Support:
    """What a subsystem can check on one device."""

    unavailable: str | None = None
    """Why nothing can be checked; every case is then skipped."""
    can: Sequence[str] = ()
    """By default, the subsystem's features that are not in `cannot`."""
    cannot: Mapping[str, str] = field(default_factory=dict)
    """Features that are not covered here, each with its reason."""
    stand_in: str | None = None
    findings: Mapping[str, str] = field(default_factory=dict)
    """Recorded in the report's environment, and given to calls as `host.findings`."""
    regimes: Sequence[str] = ()
    """The regimes that a full run must reach on this device."""
    missing: Mapping[str, str] = field(default_factory=dict)
    """Features that this release should have and does not. Each is one error, and counts as in `cannot`."""


class Prober(Protocol):
    """Runs a function in a throwaway worker. Raises WorkerFailure if that gives no observation."""

    def __call__(self, run: Run, call: Call, spec: WorkerSpec = ..., /) -> Observation: ...


@dataclass(frozen=True)
class Subsystem:
    name: str
    properties: Sequence[Property]
    survey: Callable[[Device, Prober], Support]
    facts: Mapping[str, Fact] = field(default_factory=dict)
    """The vocabulary of this subsystem's regions and ceilings."""
    needs_torch: bool = True
    features: Sequence[str] = ()
    """What --require can name: what its surveys list. See `check.needs` and `verdict.cover`."""
    quantities: Sequence[str] = ()
    """The names of what its judges compare, for `doctor --facts`."""
    lane: Callable[[str, str], str] = lambda case, profile: ""
    """Takes an id less the subsystem's name. Under -n, a lane's cases go to as few processes as can be."""
    problems: Sequence[type[Problem]] = ()
    """What its checkers can return, and so what the key `problem` of a known defect can name."""
    upgrade: Upgrade = field(default_factory=Upgrade)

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
