"""Embeds the source of worker modules in a script, so that the script can import them without gpucts."""

import importlib.util
import tokenize
from collections.abc import Collection, Iterable
from modulefinder import Module, ModuleFinder
from pathlib import Path
from typing import Any

from gpucts.engine.interpreter import OWN_PACKAGES
from gpucts.registry import added_packages

_IMPORTER = '''
import importlib.abc, importlib.util, sys


class EmbeddedModules(importlib.abc.MetaPathFinder, importlib.abc.ExecutionLoader):
    """Imports the modules in SOURCES under their own names."""

    def find_spec(self, name, path=None, target=None):
        return importlib.util.spec_from_loader(name, self) if name in SOURCES else None

    def get_source(self, name):
        return SOURCES[name].removeprefix("\\n")

    def get_filename(self, name):
        return f"embedded/{name}.py"

    def is_package(self, name):
        return any(other.startswith(name + ".") for other in SOURCES)


sys.meta_path.insert(0, EmbeddedModules())
for name in SOURCES.keys() & sys.modules.keys():
    if sys.modules[name] is None:  # this marks the installed package as absent; the embedded one is not
        del sys.modules[name]
'''


def bundle(modules: Iterable[str]) -> str:
    """Returns Python code after which these modules can be imported with only torch installed."""
    parts = ["# The code that the suite ran, one module after another.\nSOURCES = {}"]
    parts += [f"SOURCES[{name!r}] = {_quoted(source)}" for name, source in sources(modules).items()]
    return "\n\n".join(parts) + "\n" + _IMPORTER


def sources(modules: Iterable[str]) -> dict[str, str]:
    """Returns the source of these modules, and of every module of the suite that they import."""
    names = list(modules)
    finder = _SuiteModuleFinder(
        {*OWN_PACKAGES, *added_packages(), *(name.partition(".")[0] for name in names)}
    )
    for name in names:
        finder.import_hook(name)
    return {name: _source(module) for name, module in sorted(finder.modules.items())}


class _SuiteModuleFinder(ModuleFinder):
    """Follows imports only within the given top-level packages, never into torch or the standard library."""

    def __init__(self, packages: Collection[str]) -> None:
        super().__init__()
        self._packages = packages

    def import_module(self, partname: str, fqname: str, parent: Any) -> Module | None:
        if fqname.partition(".")[0] not in self._packages:
            return None
        if parent is None:
            self.path = [_folder_holding(fqname)]  # it need not be on sys.path
        elif parent.__path__ and _is_namespace_package(folder := Path(parent.__path__[0], partname)):
            package: Any = self.add_module(fqname)  # ModuleFinder cannot load these itself
            package.__path__ = [str(folder)]
        return super().import_module(partname, fqname, parent)


def _folder_holding(name: str) -> str:
    spec = importlib.util.find_spec(name)
    assert spec is not None
    return str(Path(next(iter(spec.submodule_search_locations or [str(spec.origin)]))).parent)


def _is_namespace_package(folder: Path) -> bool:
    has_source = (folder / "__init__.py").exists() or folder.with_suffix(".py").exists()
    return folder.is_dir() and not has_source


def _source(module: Any) -> str:
    if not (module.__file__ or "").endswith(".py"):
        return ""
    with tokenize.open(module.__file__) as file:
        return file.read()


def _quoted(source: str) -> str:
    """Returns a string literal. It shows the source unchanged, unless that has triple single quotes."""
    if not source.endswith("\n"):
        source += "\n"
    if "'''" not in source:
        return f"r'''\n{source}'''"
    escaped = source.replace("\\", "\\\\").replace("'", "\\'")
    return f"'''\n{escaped}'''"
