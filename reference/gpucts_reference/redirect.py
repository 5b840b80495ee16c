"""Keeps earlier names importable, from the table in each package's moved.py. Workers import this too.

"old.module": "new.module"             the module moved or, if it still exists, some of its names did
"old.module:Old": "new.module:New"     one name moved by itself, or was renamed
"""

import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

_modules: dict[str, str] = {}
_names: dict[str, dict[str, str]] = {}


def redirect(table: Mapping[str, str]) -> None:
    for old, new in table.items():
        module, _, name = old.partition(":")
        if name:
            _names.setdefault(module, {})[name] = new
        else:
            _modules[module] = new
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def current_name(module: str, name: str) -> tuple[str, str]:
    """Where a name is defined now, and as what."""
    if place := _names.get(module, {}).get(name):
        home, _, name = place.partition(":")
        return home, name
    parent = module.rpartition(".")[0]
    gone = module in _modules and not PathFinder.find_spec(module, import_module(parent).__path__)
    return _modules[module] if gone else module, name


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in _modules and name not in _names:
            return None
        spec = PathFinder.find_spec(name, path) or ModuleSpec(name, None)
        spec.loader = _Forwarding(spec.loader)
        return spec


class _Forwarding(Loader):
    def __init__(self, remainder: Loader | None) -> None:
        self._remainder = remainder

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__

        def forward(name: str) -> Any:
            if place := _names.get(old, {}).get(name):
                home, _, name = place.partition(":")
            elif name.startswith("__") or not (home := _modules.get(old, "")):
                raise AttributeError(f"module {old!r} has no attribute {name!r}")
            return getattr(import_module(home), name)

        if self._remainder:
            self._remainder.exec_module(module)
        elif old not in _names:
            sys.modules[old] = import_module(_modules[old])
        vars(module)["__getattr__"] = forward
