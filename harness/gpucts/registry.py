"""Finds the subsystems: the shipped ones, those of installed packages, and those given with --cases."""

import importlib.util
import re
import sys
import traceback
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from gpucts.errors import BadInput
from gpucts.subsystem import Subsystem

CASES_PACKAGE = "gpucts_cases"
_ENTRY_POINTS = "gpucts.subsystems"
_FILE_LOADER = f"{CASES_PACKAGE}.kits.elementwise.one_file"


def cases_folder() -> Path:
    return _folder(CASES_PACKAGE)


def subsystem_names() -> tuple[str, ...]:
    return tuple(sorted(_packages()))


def package_of(name: object) -> str:
    if name not in subsystem_names():
        names = ", ".join(subsystem_names())
        raise BadInput(f"unknown subsystem {name!r}; there are {names}. --cases adds your own")
    return _packages()[str(name)]


def subsystem_named(name: object) -> Subsystem:
    subsystem: Subsystem = import_module(f"{package_of(name)}.subsystem").SUBSYSTEM
    return subsystem


def folder_of(name: str) -> Path:
    """Returns the subsystem's folder or, for an operator in one file, that file."""
    return _folder(package_of(name))


def added_names() -> list[str]:
    """Returns the subsystems that come from --cases or from other installed packages."""
    return [name for name in subsystem_names() if folder_of(name).parent != cases_folder()]


def added_packages() -> dict[str, str]:
    """Returns the top-level packages of the added subsystems, each with the folder that holds it."""
    names = {package_of(name).split(".")[0] for name in added_names()}
    return {name: str(_folder(name).parent) for name in names}


def add_folders(folders: Iterable[Path]) -> None:
    """Adds the subsystems given with --cases. Each is a folder, or the file of an elementwise operator."""
    for given in folders:
        origin, folder = f"--cases {given}", given.resolve()
        if folder.is_file():
            _add_file(folder, origin)
            continue
        if not folder.is_dir():
            raise BadInput(f"{origin}: there is no such {'file' if given.suffix == '.py' else 'folder'}")
        for needed in ("__init__.py", "subsystem.py"):
            if not (folder / needed).is_file():
                raise BadInput(f"{origin}: it is not a subsystem, because it has no {needed}")
        if not folder.name.isidentifier():
            raise BadInput(f"{origin}: {folder.name!r} cannot name a Python package; rename the folder")
        _import_folder(folder, origin)
        _register(_packages(), folder.name, origin)


def _add_file(path: Path, origin: str) -> None:
    """Makes a package in memory from the file of an elementwise operator. The package holds the cases."""
    if path.suffix != ".py":
        raise BadInput(f"{origin}: it is neither a folder nor a .py file")
    name = path.stem.lower().replace("-", "_")
    _require_valid_name(name, origin)
    if name in _packages():
        if folder_of(name) == path:
            return
        raise BadInput(f"{origin}: there is already a subsystem {name!r}, in {folder_of(name)}")
    package = sys.modules[f"gpucts_file_{name}"] = ModuleType(f"gpucts_file_{name}")
    package.__file__, package.__path__ = str(path), [str(path)]
    declared = sys.modules[f"{package.__name__}.subsystem"] = ModuleType(f"{package.__name__}.subsystem")
    try:
        vars(declared)["SUBSYSTEM"], cases = import_module(_FILE_LOADER).load(path, name, declared)
    except BadInput as error:
        raise BadInput(f"{origin}: {error}") from error
    vars(package).update(cases)
    _packages()[name] = package.__name__


def _import_folder(folder: Path, origin: str) -> None:
    """Imports the folder as a package, without putting its parent on sys.path."""
    taken = importlib.util.find_spec(folder.name)
    if taken and taken.origin and Path(taken.origin).resolve().parent != folder:
        raise BadInput(f"{origin}: the name {folder.name!r} is taken by {taken.origin}; rename the folder")
    if folder.name not in sys.modules:
        spec = PathFinder.find_spec(folder.name, [str(folder.parent)])
        assert spec
        assert spec.loader
        sys.modules[folder.name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except (Exception, SystemExit) as error:
            raise _import_error(origin, error) from error


def _folder(package: str) -> Path:
    return Path(import_module(package).__path__[0])


@cache
def _packages() -> dict[str, str]:
    shipped = [path.parent.name for path in cases_folder().glob("*/subsystem.py")]
    packages = {name: f"{CASES_PACKAGE}.{name}" for name in shipped}
    for entry in entry_points(group=_ENTRY_POINTS):
        origin = f"the entry point {entry.name} = {entry.value} in {_ENTRY_POINTS}"
        _register(packages, entry.module.removesuffix(".subsystem"), origin)
    return packages


def _register(packages: dict[str, str], package: str, origin: str) -> None:
    try:
        subsystem = getattr(import_module(f"{package}.subsystem"), "SUBSYSTEM", None)
    except (Exception, SystemExit) as error:
        raise _import_error(origin, error) from error
    if not isinstance(subsystem, Subsystem):
        raise BadInput(f"{origin}: it is not a subsystem, because its subsystem.py sets no SUBSYSTEM")
    if not any(_folder(package).glob("test_*.py")):
        raise BadInput(f"{origin}: it is not a subsystem, because it has no test_*.py with cases")
    _require_valid_name(subsystem.name, origin)
    if (first := packages.setdefault(subsystem.name, package)) != package:
        raise BadInput(f"{origin}: there is already a subsystem {subsystem.name!r}, in {_folder(first)}")


def _require_valid_name(name: str, origin: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or name == "run":
        raise BadInput(f"{origin}: {name!r} cannot name a subsystem; use a-z, 0-9 and _, and not 'run'")


def _import_error(origin: str, error: BaseException) -> BadInput:
    place = traceback.extract_tb(error.__traceback__)[-1]
    where = "" if place.filename.startswith("<") else f" ({place.filename}, line {place.lineno})"
    return BadInput(f"{origin}: it fails on import: {type(error).__name__}: {error}{where}")
