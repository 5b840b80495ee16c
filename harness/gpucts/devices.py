"""A device under test."""

from dataclasses import dataclass, field
from typing import Any

from gpucts.host import Host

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
    """What simulates the hardware, if anything does."""
    siblings: tuple[int, ...] = ()
    """The other cards that this process can see, selected or not, beginning with the next one."""
    environment: dict[str, str] = field(default_factory=dict)
    room: int = 2**62
    """The bytes that one call could have on this card when the run began."""
    context_bytes: int = 0
    """What each process costs on the card."""
    mps: bool = False
    """The card is shared through MPS, where a fault ends the other clients' work too."""
    peer_uuid: str = ""

    @property
    def peer(self) -> int | None:
        """The card that two-card calls use beside this one. Each takes the next, so all share the load."""
        return self.siblings[0] if self.siblings else None

    @property
    def name(self) -> str:
        return "cpu" if self.backend == "cpu" else f"{self.backend}:{self.index}"

    @property
    def slug(self) -> str:
        """The name as it stands in file names and report ids."""
        return self.name.replace(":", "-")

    def host(self, **surveyed: Any) -> Host:
        return Host(self.backend, self.index, self.library, peer=self.peer, **surveyed)

    def __str__(self) -> str:
        details = [self.environment.get("card", "")]
        details += [f"torch {self.environment.get('torch')}"] if self.has_torch else []
        details += [f"stand-in: {self.stand_in}"] if self.stand_in else []
        return f"{self.name} ({', '.join(details)})"
