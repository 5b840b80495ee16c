"""Faults that are planted from outside the product: each patches one module right after its import."""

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
    device: str


def fault(after: str = "torch", device: str = "cpu") -> Callable[[Patch], Fault]:
    return lambda patch: Fault(patch, after, device)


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
