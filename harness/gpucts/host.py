"""What the code of a call knows of the machine. Standard library only: reproducer scripts embed it."""

import multiprocessing
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

Call = dict[str, Any]
Observation = dict[str, Any]


class Unsupported(Exception):
    """This host cannot run the call. It is counted with this reason, and a case of such calls is skipped."""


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
    backend: str
    index: int = 0
    library: str | None = None
    """The CUDA driver or HIP runtime under test."""
    findings: dict[str, str] = field(default_factory=dict)
    """What the subsystem's survey found out about this device."""
    retired: bool = False
    cannot: dict[str, str] = field(default_factory=dict)
    """The features that it found lacking, each with the reason."""
    peer: int | None = None
    """The index of the second card, for a call whose `WorkerSpec` has `uses_peer`."""
    known: tuple[str, ...] = ()
    """The ids of the known defects that this device may have, for a worker that must work round one."""

    @property
    def torch_device(self) -> str:
        # A ROCm torch also calls its cards "cuda".
        return "cpu" if self.backend == "cpu" else f"cuda:{self.index}"

    def need(self, *features: str) -> None:
        for feature in features:
            if feature in self.cannot:
                raise Unsupported(f"{feature}: {self.cannot[feature]}")

    def retire(self) -> None:
        """Says that this process is unfit for another call, as after a fault made on purpose."""
        self.retired = True

    def take_card(self) -> None:
        """In an exclusive call that `shares_at_first`: returns once it has the card to itself."""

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
