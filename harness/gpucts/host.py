"""What worker code knows about the machine. Scripts embed this file, so it uses only the standard library."""

import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, TypedDict

Call = dict[str, Any]
"""One input as plain data: an operator's arguments, or a whole sequence of steps."""
Observation = dict[str, Any]
"""What a worker saw when it ran a call, as plain data."""


class Unsupported(Exception):
    """This host cannot run the call. The report counts it as not run, and skips a case if none can run."""


class _Importable(TypedDict):
    label: str
    """MODULE:FUNCTION as the user wrote it, for reports."""
    module: str
    function: str
    folder: str
    """Where to look for the module first, unless it is empty."""


class Implementation(_Importable, total=False):
    """A user's own function, from --impl or --cases FILE.py."""

    file: str
    """The module's path, if the user gave that."""
    source: str
    """The part of that file to run as the module, if not all of it."""
    settings: dict[str, Any]
    """Whatever else the subsystem's worker code needs in order to call it."""


@dataclass
class Peer:
    """A second process that has not touched the device yet."""

    connection: Connection
    """One end of a Unix socket, so it can also carry file descriptors."""
    pid: int
    join: Callable[[], object]
    """Waits for the process to end, and returns its exit status."""
    kill: Callable[[], object]


@dataclass
class Host:
    """The device that a call runs on, and what the call may ask of the harness."""

    backend: str
    index: int = 0
    library: str | None = None
    """The CUDA driver or HIP runtime under test."""
    findings: dict[str, str] = field(default_factory=dict)
    """What the subsystem's feature probe found out about this device."""
    retired: bool = False
    cannot: dict[str, str] = field(default_factory=dict)
    """The features that the device lacks, each with the reason."""
    peer: int | None = None
    """The index of the second GPU, for a call whose `WorkerSpec` has `uses_peer`."""
    known: tuple[str, ...] = ()
    """The ids of the known defects that this device may have, for a worker that must work around one."""
    implementations: dict[str, Implementation] = field(default_factory=dict)
    """The user's functions to call in place of torch's, by the name of torch's."""

    @property
    def torch_device(self) -> str:
        # A ROCm torch also calls its GPUs "cuda".
        return "cpu" if self.backend == "cpu" else f"cuda:{self.index}"

    def need(self, *features: str) -> None:
        """Raises Unsupported if the device lacks one of these features."""
        for feature in features:
            if feature in self.cannot:
                raise Unsupported(f"{feature}: {self.cannot[feature]}")

    def retire(self) -> None:
        """Has this worker replaced after the call, for example because it faulted the GPU on purpose."""
        self.retired = True

    def take_card(self) -> None:
        """Waits until no other call uses the GPU. It is for an exclusive call with `shares_at_first`."""

    def spawn(self, function: Callable[..., object], *arguments: object) -> Peer:
        """Runs the module-level `function(connection, host, *arguments)` in a new process."""
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(
            target=function, args=(theirs, self, *arguments), daemon=True
        )
        process.start()
        theirs.close()

        def join() -> int | None:
            process.join()
            return process.exitcode

        return Peer(ours, process.pid or 0, join, process.kill)
