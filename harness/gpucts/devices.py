"""A device under test."""

from dataclasses import dataclass, field
from typing import Any

from gpucts.host import Host, Implementation

BACKENDS = ("cpu", "cuda", "rocm")
SLUG = r"cpu|(?:cuda|rocm)-\d+"


@dataclass(frozen=True)
class Device:
    backend: str
    index: int = 0
    uuid: str = ""
    library: str | None = None
    has_torch: bool = True
    """False under --driver-library, where torch would load a library of its own."""
    stand_in: str | None = None
    """The name of the software that simulates the hardware, if there is any."""
    siblings: tuple[int, ...] = ()
    """The indices of the other visible GPUs, whether selected or not, starting with the next one."""
    environment: dict[str, str] = field(default_factory=dict)
    room: int = 2**62
    """The free GPU memory at the start of the run, in bytes."""
    context_bytes: int = 0
    """The GPU memory that one process's context takes."""
    mps: bool = False
    """Whether the GPU is shared through MPS, where a fault also kills the other clients' work."""
    peer_uuid: str = ""
    implementations: dict[str, Implementation] = field(default_factory=dict)
    """The user's functions that are checked in place of torch's. A subsystem sees only its own."""

    @property
    def peer(self) -> int | None:
        """The second GPU for calls that need two. Each GPU uses the next one, which spreads the load."""
        return self.siblings[0] if self.siblings else None

    @property
    def name(self) -> str:
        return "cpu" if self.backend == "cpu" else f"{self.backend}:{self.index}"

    @property
    def slug(self) -> str:
        """The name as written in file names and report ids, such as cuda-0."""
        return self.name.replace(":", "-")

    def host(self, **probed: Any) -> Host:
        host = Host(self.backend, self.index, self.library, peer=self.peer, **probed)
        host.implementations = self.implementations
        return host

    def __str__(self) -> str:
        details = [self.environment.get("card", "")]
        if self.has_torch:
            details.append(f"torch {self.environment.get('torch')}")
        details += [f"{name}={each['label']}" for name, each in self.implementations.items()]
        if self.stand_in:
            details.append(f"stand-in: {self.stand_in}")
        return f"{self.name} ({', '.join(details)})"
