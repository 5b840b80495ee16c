"""Imports a user's own function in the interpreter under test."""

import importlib
import operator
import os
import sys
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpucts.host import Call, Host, Implementation, Observation


def load(implementation: Implementation) -> Callable[..., Any]:
    function: Callable[..., Any] = operator.attrgetter(implementation["function"])(_module(implementation))
    return function


def _module(implementation: Implementation) -> ModuleType:
    name, folder = implementation["module"], implementation["folder"]
    if folder and folder not in sys.path:
        sys.path.insert(0, folder)
    if "source" in implementation and name not in sys.modules:
        module = sys.modules[name] = ModuleType(name)
        module.__file__ = implementation["file"]
        try:
            exec(compile(implementation["source"], implementation["file"], "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return importlib.import_module(name)


def examine(call: Call, host: Host) -> Observation:
    """Tries to load the implementation in `call`.

    Returns the "problem", or else the "folder" that a script must search, which is empty if it is installed.
    """
    implementation: Implementation = call["implementation"]
    name, file = implementation["module"], implementation.get("file")
    try:
        module = _module(implementation)
    except (Exception, SystemExit) as error:
        return {"problem": _why_no_import(error, implementation)}
    found = getattr(module, "__file__", None)
    if file and not (found and os.path.samefile(found, file)):
        return {"problem": f"the name {name!r} is taken by {found or 'Python itself'}; rename the file"}
    try:
        function = load(implementation)
    except AttributeError:
        own = [key for key, value in vars(module).items() if callable(value) and _is_from(value, name)]
        has = f"; it defines {', '.join(own[:20])}" if own else ""
        return {"problem": f"{found or name} has no function {implementation['function']!r}{has}"}
    if not callable(function):
        return {"problem": f"{implementation['function']} is a {type(function).__name__}, not a function"}
    return {"folder": _folder_to_search(sys.modules[name.partition(".")[0]])}


def _is_from(value: object, module: str) -> bool:
    return getattr(value, "__module__", None) == module


def _why_no_import(error: BaseException, implementation: Implementation) -> str:
    name = implementation["module"]
    if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
        return f"there is no module {error.name!r}, in {implementation['folder']} or for {sys.executable}"
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"it fails on import in {sys.executable}: {type(error).__name__}: {error}{where}"


def _folder_to_search(top_level: ModuleType) -> str:
    path = next(iter(getattr(top_level, "__path__", ())), None) or getattr(top_level, "__file__", None)
    if not path or os.path.abspath(path).startswith(os.path.join(sys.prefix, "lib", "")):
        return ""
    return os.path.dirname(os.path.abspath(str(path)))
