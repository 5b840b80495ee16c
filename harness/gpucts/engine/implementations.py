"""Reads --impl, which puts a user's own function in the place of torch's."""

import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpucts import registry
from gpucts.devices import Device
from gpucts.engine.inventory import Inventory
from gpucts.engine.pool import Workers
from gpucts.errors import BadInput
from gpucts.host import Host, Implementation
from gpucts.repro.reproducer import Reproducer
from gpucts.worker.implementations import examine
from gpucts.workers import WorkerFailure, WorkerSpec

ENVIRONMENT_KEY = "impl.{}"
"""The key under which records and reproducers name the function that replaced this one of torch's."""


def _subsystem_by_function() -> dict[str, str]:
    subsystems = map(registry.subsystem_named, registry.subsystem_names())
    return {name: subsystem.name for subsystem in subsystems for name in subsystem.replaceable}


def parse(texts: Sequence[str]) -> dict[str, Implementation]:
    """Reads the values of --impl, by NAME. It imports nothing of the user's."""
    found: dict[str, Implementation] = {}
    for text in texts:
        name, _, target = (part.strip() for part in text.partition("="))
        module, _, function = (part.strip() for part in target.rpartition(":"))
        name = name.lower()
        if not (module and function):
            raise BadInput(f"--impl {text}: expected NAME=MODULE:FUNCTION, as in segment_reduce=mine:reduce")
        if name not in (names := _subsystem_by_function()):
            raise BadInput(f"--impl {text}: unknown NAME {name!r}; there are {', '.join(names)}")
        if name in found:
            raise BadInput(f"--impl {text}: {name} is already given as {found[name]['label']}")
        try:
            found[name] = _implementation(module, function)
        except BadInput as error:
            raise BadInput(f"--impl {text}: {error}") from error
    return found


def _implementation(module: str, function: str) -> Implementation:
    def is_dotted_name(text: str) -> bool:
        return all(part.isidentifier() for part in text.split("."))

    if not is_dotted_name(function):
        raise BadInput(f"{function!r} is not the name of a function")
    label = f"{module}:{function}"
    if not module.endswith(".py"):
        if not is_dotted_name(module):
            raise BadInput(f"{module!r} is neither the name of a module nor the path of a .py file")
        return Implementation(label=label, module=module, function=function, folder=os.getcwd())
    path = Path(os.path.abspath(os.path.expanduser(module)))
    if not path.is_file():
        raise BadInput(f"there is no file {path}")
    if "." in path.stem:
        raise BadInput(f"Python cannot import {path.name}, since its name has two dots; rename the file")
    folder, parts = path.parent, [path.stem]
    while (folder / "__init__.py").is_file() and folder.name.isidentifier():  # for its relative imports
        folder, parts = folder.parent, [folder.name, *parts]
    name = ".".join(parts).removesuffix(".__init__")
    return Implementation(label=label, module=name, function=function, folder=str(folder), file=str(path))


def subsystems_of(texts: Sequence[str]) -> list[str]:
    """Returns the names of the subsystems that check the functions given with --impl."""
    return list(dict.fromkeys(_subsystem_by_function()[name] for name in parse(texts)))


def added_to(inventory: Inventory, texts: Sequence[str], workers: Workers) -> Inventory:
    """Returns the inventory with the functions of --impl on each device, once each has been imported."""
    if not texts:
        return inventory
    if not all(device.has_torch for device in inventory.cards):
        raise BadInput("--impl needs torch, which --driver-library leaves out")
    given = {name: _imported(name, each, workers) for name, each in parse(texts).items()}
    labels = {ENVIRONMENT_KEY.format(name): each["label"] for name, each in given.items()}

    def with_them(device: Device) -> Device:
        return replace(device, implementations=given, environment=device.environment | labels)

    cpu = with_them(inventory.cpu) if inventory.cpu else None
    return replace(inventory, cpu=cpu, cards=[with_them(gpu) for gpu in inventory.cards])


def _imported(name: str, implementation: Implementation, workers: Workers) -> Implementation:
    option, call = f"--impl {name}={implementation['label']}", {"implementation": implementation}
    try:
        seen = workers.run(examine, call, Host("cpu"), WorkerSpec(fresh=True), True, workers.start_seconds)
    except WorkerFailure as failure:
        raise BadInput(f"{option}: it fails on import: {failure}\n{failure.output}".rstrip()) from failure
    if "problem" in seen:
        raise BadInput(f"{option}: {seen['problem']}")
    imported = implementation.copy()
    imported["folder"] = seen["folder"]
    return imported


def require_for_replay(saved: Reproducer, texts: Sequence[str]) -> None:
    """Raises BadInput if the failure is a user's function's and --impl is missing. A file loads no code."""
    labels = {
        name: label
        for name in registry.subsystem_named(saved.subsystem).replaceable
        if (label := saved.environment.get(ENVIRONMENT_KEY.format(name)))
    }
    if labels and not labels.keys() & parse(texts).keys():
        options = shlex.join(f"--impl={name}={label}" for name, label in labels.items())
        raise BadInput(
            f"{saved.case} was saved from a function other than torch's. "
            f"gpucts imports nothing that a saved file names, so add {options}"
        )
