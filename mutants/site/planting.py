"""Plants a fault from outside the suite, by patching one module right after it is imported."""

import importlib.machinery
import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

Patch = Callable[[Any], None]


@dataclass(frozen=True)
class Fault:
    patch: Patch
    after: str
    """The name of the module that `patch` gets."""
    device: str
    cases: str
    """A -k expression. Only the subsystem's cases that match it are run, to save time."""
    profile: str = "smoke"
    """The profile to start with: "nightly" if smoke skips those cases."""
    subsystem: str = ""
    """By default, the name of the fault's file."""
    compared: bool = False
    """It only raises a cost, so `gpucts compare` must catch it beside a run without the fault."""


def fault(
    after: str = "torch", device: str = "cpu", cases: str = "", **more: Any
) -> Callable[[Patch], Fault]:
    return lambda patch: Fault(patch, after, device, cases, **more)


def around(owner: type, name: str) -> Patch:
    """Replaces a method with the decorated function, which gets `self`, the real method and the rest."""

    def install(broken: Any) -> None:
        real = getattr(owner, name)
        setattr(owner, name, lambda self, *rest, **named: broken(self, real.__get__(self), *rest, **named))

    return install


def wrap(name: str, *owners: Any) -> Patch:
    """Replaces a function in each of `owners` with the decorated one, which gets the real function first."""

    def install(broken: Any) -> None:
        real = getattr(owners[0], name)
        for owner in owners:
            setattr(owner, name, lambda *rest, **named: broken(real, *rest, **named))

    return install


def faults_in(path: str) -> dict[str, Fault]:
    return {name: value for name, value in runpy.run_path(path).items() if isinstance(value, Fault)}


def plant(address: str) -> None:
    path, _, name = address.rpartition(":")
    sys.meta_path.insert(0, _Finder(faults_in(path)[name]))


@dataclass
class _Finder:
    planted: Fault

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self.planted.after:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            self.planted.patch(module)

        spec.loader.exec_module = execute_and_patch
        return spec
