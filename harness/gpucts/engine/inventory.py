"""Finds the devices that --device asks for, or explains why they cannot be used."""

import re
import shlex
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from gpucts.devices import Device
from gpucts.engine import machine
from gpucts.engine.health import Health, Unusable
from gpucts.engine.limits import require_limits
from gpucts.engine.pool import Workers
from gpucts.errors import BadInput
from gpucts.host import Call, Host, Observation
from gpucts.worker import discovery
from gpucts.workers import Run, WorkerFailure, WorkerSpec

OLDEST_TORCH = (2, 1)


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
    def likely_backend(self) -> str:
        return [*machine.shown_backends(), "cpu"][0] if self.backend == "auto" else self.backend

    @property
    def likely_slug(self) -> str:
        """Names the report of a run that ends before its devices are known."""
        return Device(self.likely_backend, self.index or 0).slug

    def __str__(self) -> str:
        return self.backend if self.index is None else f"{self.backend}:{self.index}"


@dataclass(frozen=True)
class Inventory:
    cpu: Device | None
    cards: list[Device]
    backend: str
    """The kind of GPU that `source`, which is torch or a driver library, is built for."""
    source: str
    problem: str | None = None

    def select(self, requests: Sequence[Request]) -> list[Device]:
        chosen = {device.name: device for request in requests for device in self._matching(request)}
        return list(chosen.values())

    def admit(
        self, requests: Sequence[Request], workers: Workers, call_timeout: float
    ) -> tuple[list[Device], dict[str, str]]:
        """Returns the selected devices, and by slug why some are unusable. Raises BadInput if all are."""

        def examined(device: Device) -> tuple[Device, str]:
            try:
                return Health(workers, device, call_timeout).admitted() if device.library else device, ""
            except Unusable as problem:
                return device, f"{device} cannot be used: {problem}"

        with ThreadPoolExecutor() as pool:
            found = list(pool.map(examined, self.select(requests)))
        if all(request.backend == "auto" for request in requests) and self.cpu:
            integrated = [
                d for d, problem in found if problem and machine.is_integrated(d.environment["architecture"])
            ]
            found = [entry for entry in found if entry[0] not in integrated] or [(self.cpu, "")]
        problems = {device.slug: problem for device, problem in found if problem}
        if len(problems) == len(found):
            raise BadInput("\n".join(problems.values()))
        return [device for device, _ in found], problems

    def _matching(self, request: Request) -> list[Device]:
        if request.backend == "auto":
            if self.cards:
                return self.cards
            if unusable := machine.shown_backends() if self.cpu else [self.backend]:
                raise BadInput(
                    f"--device auto: this host's {unusable[0]} GPU cannot be used: "
                    f"{self.why_no_gpu(unusable[0])}. To test the CPU alone, pass --device cpu"
                )
        if request.backend in ("auto", "cpu") and self.cpu:
            return [self.cpu]
        cards = [card for card in self.cards if card.backend == request.backend]
        if not cards:
            raise BadInput(f"--device {request}: {self.why_no_gpu(request.backend)}")
        if request.index is not None and request.index >= len(cards):
            raise BadInput(f"--device {request}: no such GPU; found {', '.join(c.name for c in cards)}")
        return cards if request.index is None else [cards[request.index]]

    def why_no_gpu(self, backend: str) -> str:
        causes = []
        if self.backend != backend:
            causes.append(f"{self.source} is a {self.backend.upper()} build, not one for {backend}")
        elif self.problem:
            causes.append(f"{self.source}: {self.problem}")
        if backend not in machine.shown_backends():
            causes.append(f"this host shows no {backend} GPU and no driver")
        elif not machine.has_driver(backend):
            causes.append("a GPU is on the PCI bus, but no driver is loaded or passed into this container")
        if hidden := machine.variables(machine.VISIBILITY_VARIABLES):
            causes.append(f"GPUs may be hidden by {hidden}")
        return "; ".join(causes) or f"{self.source} finds no GPU"


def take_inventory(workers: Workers, requests: Sequence[Request], library: Path | None) -> Inventory:
    """Looks only for the requested kinds of device, so that a CPU run does not depend on a healthy GPU."""
    wanted = {request.backend for request in requests}
    cpu = None
    if library is None or "cpu" in wanted:
        found = _ask_torch(workers)
        processor = {"card": machine.cpu_name(), "architecture": found["cpu_capability"]}
        cpu = Device("cpu", environment=machine.environment() | found["environment"] | processor)
        source = f"torch {found['environment']['torch']}"
        if library is None and wanted != {"cpu"} and found["backend"] != "cpu":
            require_limits(with_gpu=bool(machine.shown_backends()))
            try:
                found = _ask(workers, discovery.ask_torch, {"cards": True, "oldest": OLDEST_TORCH})
            except WorkerFailure as failure:
                found["problem"] = f"looking for GPUs fails: {_error_text(failure)}"
    if library is not None:
        source = f"--driver-library {library}"
        try:
            found = _ask(workers, discovery.ask_library, {"path": str(library.absolute())})
        except WorkerFailure as failure:
            raise BadInput(f"{source}: {_error_text(failure)}") from failure
    cards = [_card(found, index, has_torch=library is None) for index in range(len(found["cards"]))]
    return Inventory(cpu, cards, found["backend"], source, found.get("problem"))


def _ask_torch(workers: Workers) -> Observation:
    python = workers.python or sys.executable
    try:
        found = _ask(workers, discovery.ask_torch, {"cards": False, "oldest": OLDEST_TORCH})
    except WorkerFailure as failure:
        raise BadInput(
            f"torch {'hangs' if failure.kind == 'hang' else 'fails'} on import in {python}. Fix it, so that "
            f"`{shlex.quote(python)} -c 'import torch'` works, or name another with --python"
            + (". A higher --call-timeout gives a slow disk more time" if failure.kind == "hang" else "")
            + f": {_error_text(failure)}"
        ) from failure
    if "environment" in found:
        return found
    oldest = ".".join(map(str, OLDEST_TORCH))
    too_old = f"torch {found['torch']}, which is too old: gpucts needs {oldest} or later"
    has = too_old if found["torch"] else "no torch"
    raise BadInput(f"{python} has {has}. Name the interpreter whose torch you want tested with --python PATH")


def _ask(workers: Workers, question: Run, call: Call) -> Observation:
    with_torch = question is discovery.ask_torch
    return workers.run(question, call, Host("cpu"), WorkerSpec(fresh=True), with_torch, workers.start_seconds)


def _error_text(failure: WorkerFailure) -> str:
    return str(failure) if failure.kind == "exception" else f"{failure}\n{failure.output}".rstrip()


def _card(found: Observation, index: int, has_torch: bool) -> Device:
    card, count = found["cards"][index], len(found["cards"])
    siblings = tuple((index + step) % count for step in range(1, count))
    environment = machine.environment() | ({"rocm": "unknown"} if found["backend"] == "rocm" else {})
    environment |= found.get("environment", {})
    environment |= {"card": card["card"], "architecture": card["architecture"]}
    environment |= {"runtime": found["runtime"], "library": found["library"]}
    environment |= machine.driver_environment(found["backend"], found["library"])
    environment |= {"stand_in": found["stand_in"]} if found["stand_in"] else {}
    return Device(
        backend=found["backend"],
        index=index,
        uuid=card["uuid"],
        library=found["library"],
        has_torch=has_torch,
        stand_in=found["stand_in"],
        siblings=siblings,
        peer_uuid=found["cards"][siblings[0]]["uuid"] if siblings else "",
        environment=environment,
    )
