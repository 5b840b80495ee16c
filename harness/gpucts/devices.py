"""From what the user asked for to the devices of a run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gpucts import discovery, machine
from gpucts.errors import BadInput
from gpucts.host import Call, Host, Observation
from gpucts.workers import Run, WorkerFailure, Workers, WorkerSpec

BACKENDS = ("cpu", "cuda", "rocm")
SLUG = r"cpu|(?:cuda|rocm)-\d+"
_DISCOVERY_SECONDS = 120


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
    """The other cards that this process can see, selected or not."""
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return "cpu" if self.backend == "cpu" else f"{self.backend}:{self.index}"

    @property
    def slug(self) -> str:
        """The name as it stands in file names and report ids."""
        return self.name.replace(":", "-")

    def __str__(self) -> str:
        details = [self.environment.get("card", "")]
        details += [f"torch {self.environment.get('torch')}"] if self.has_torch else []
        details += [f"stand-in: {self.stand_in}"] if self.stand_in else []
        return f"{self.name} ({', '.join(details)})"


@dataclass(frozen=True)
class Request:
    """One --device option."""

    backend: str
    index: int | None = None

    @classmethod
    def parse(cls, text: str) -> "Request":
        match = re.fullmatch(r"(auto|cpu)|(cuda|rocm)(?:[:-](\d{1,4}))?", text.strip().lower())
        if match is None:
            raise BadInput(f"--device {text}: expected auto, cpu, cuda, cuda:N, rocm or rocm:N")
        return cls(match[1] or match[2], int(match[3]) if match[3] else None)

    @property
    def likely_slug(self) -> str:
        """Names the report of a run that ends before its devices are known."""
        backend = [*machine.shown_backends(), "cpu"][0] if self.backend == "auto" else self.backend
        return Device(backend, self.index or 0).slug

    def __str__(self) -> str:
        return self.backend if self.index is None else f"{self.backend}:{self.index}"


@dataclass(frozen=True)
class Inventory:
    cpu: Device | None
    cards: list[Device]
    backend: str
    """The kind of card that `source` is built for."""
    source: str
    problem: str | None = None

    def select(self, requests: Sequence[Request]) -> list[Device]:
        chosen = {device.name: device for request in requests for device in self._matching(request)}
        return list(chosen.values())

    def _matching(self, request: Request) -> list[Device]:
        if request.backend == "auto":
            if self.cards:
                return self.cards
            if unusable := machine.shown_backends() if self.cpu else [self.backend]:
                raise BadInput(
                    f"--device auto: this host's {unusable[0]} GPU cannot be used: "
                    f"{self.why_no_card(unusable[0])}. To test the CPU alone, pass --device cpu"
                )
        if request.backend in ("auto", "cpu") and self.cpu:
            return [self.cpu]
        cards = [card for card in self.cards if card.backend == request.backend]
        if not cards:
            raise BadInput(f"--device {request}: {self.why_no_card(request.backend)}")
        if request.index is not None and request.index >= len(cards):
            raise BadInput(f"--device {request}: no such card; found {', '.join(c.name for c in cards)}")
        return cards if request.index is None else [cards[request.index]]

    def why_no_card(self, backend: str) -> str:
        causes = []
        if self.backend != backend:
            causes.append(f"{self.source} is a {self.backend.upper()} build, not one for {backend}")
        elif self.problem:
            causes.append(f"{self.source}: {self.problem}")
        if backend not in machine.shown_backends():
            causes.append(f"this host shows no {backend} card and no driver")
        elif not machine.has_driver(backend):
            causes.append("a card is on the bus, but no driver is loaded or passed into this container")
        if hidden := machine.variables(machine.VISIBILITY_VARIABLES):
            causes.append(f"cards may be hidden by {hidden}")
        return "; ".join(causes) or f"{self.source} finds no card"


def take_inventory(workers: Workers, requests: Sequence[Request], library: Path | None) -> Inventory:
    """Asks only for what the requests need: a CPU run must not depend on a healthy card."""
    wanted = {request.backend for request in requests}
    cpu = None
    if library is None or "cpu" in wanted:
        call = {"cards": library is None and wanted != {"cpu"}}
        found = _ask(workers, discovery.ask_torch, call, "torch cannot be used")
        processor = {"card": machine.cpu_name(), "architecture": found["cpu_capability"]}
        cpu = Device("cpu", environment=machine.environment() | found["environment"] | processor)
        source = f"torch {found['environment']['torch']}"
    if library is not None:
        source = f"--driver-library {library}"
        found = _ask(workers, discovery.ask_library, {"path": str(library.absolute())}, source)
    cards = [_card(found, index, has_torch=library is None) for index in range(len(found["cards"]))]
    return Inventory(cpu, cards, found["backend"], source, found.get("problem"))


def _ask(workers: Workers, question: Run, call: Call, context: str) -> Observation:
    with_torch = question is discovery.ask_torch
    try:
        return workers.run(
            question, call, Host("cpu"), WorkerSpec(fresh=True), with_torch, _DISCOVERY_SECONDS
        )
    except WorkerFailure as failure:
        output = "" if failure.kind == "exception" else f"\n{failure.output}"
        raise BadInput(f"{context}: {failure}{output}") from failure


def _card(found: Observation, index: int, has_torch: bool) -> Device:
    card = found["cards"][index]
    environment = machine.environment() | ({"rocm": "unknown"} if found["backend"] == "rocm" else {})
    environment |= found.get("environment", {})
    environment |= {"card": card["card"], "architecture": card["architecture"]}
    environment |= {"runtime": found["runtime"], "library": found["library"]}
    environment |= machine.driver_environment(found["backend"], found["library"])
    environment |= {"stand_in": found["stand_in"]} if found["stand_in"] else {}
    return Device(
        backend=found["backend"],
        index=index,
        uuid=re.sub(r"\W", "", card["uuid"]),
        library=found["library"],
        has_torch=has_torch,
        stand_in=found["stand_in"],
        siblings=tuple(other for other in range(len(found["cards"])) if other != index),
        environment=environment,
    )
