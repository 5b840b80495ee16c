"""Copies into a script just those helpers that its lines use, and of a class just the methods."""

import ast
import functools
import importlib.util
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gpucts.listing import IMPORTED

_OURS = "gpucts"


@dataclass(frozen=True)
class _Module:
    lines: list[str]
    definitions: dict[str, ast.stmt]
    imports: dict[str, tuple[str, str]]
    """For each name from one of our modules: that module, and the name there."""
    outside_imports: dict[str, str]
    """For each other imported name, the line that imports it."""


def names_in(code: str) -> set[str]:
    """Also those inside strings, which another process may run. Comments and attributes are left out."""
    without_comments = re.sub("(?m)#[^'\"\n]*$", "", code)  # before a quote, a # may be part of a string
    return set(re.findall(r"(?<![\w.])\w+", without_comments))


def helpers_for(code: str, module: str) -> list[str]:
    """The imports and definitions that `code` needs, if it begins with the names of `module` and `Host`."""
    bundle = _Bundle(attributes=set(re.findall(r"\.(\w+)", code)))
    for name in sorted(names_in(code)):
        bundle.add("gpucts.host" if name == "Host" else module, name)
    bundle.add_used_methods()
    lines = _merged(bundle.imports - {f"import {name}" for name in IMPORTED})
    for home in dict.fromkeys([*_in_import_order("gpucts.host"), *_in_import_order(module)]):
        lines += bundle.source_from(home)
    return lines


def _merged(imports: Iterable[str]) -> list[str]:
    """Puts the plain imports on one line, and the names from each module on another."""
    names: dict[str, list[str]] = {}
    for line in sorted(imports, key=lambda line: (line.startswith("from "), line)):
        source, _, name = line.rpartition("import ")
        names.setdefault(source, []).append(name)
    return [f"{source}import {', '.join(each)}" for source, each in names.items()]


class _Bundle:
    def __init__(self, attributes: set[str]) -> None:
        self.imports: set[str] = set()
        self._attributes = attributes
        self._homes: dict[str, str] = {}
        self._kept: set[ast.stmt] = set()
        self._unused_methods: list[tuple[str, ast.FunctionDef]] = []

    def add(self, home: str, name: str) -> None:
        module = _parsed(home)
        if name in module.imports:
            self.add(*module.imports[name])
        elif name in module.outside_imports:
            self.imports.add(module.outside_imports[name])
        elif name in module.definitions:
            if self._homes.setdefault(name, home) != home:
                raise ValueError(f"a script cannot have {name} both from {home} and from {self._homes[name]}")
            self._keep(home, module.definitions[name])

    def add_used_methods(self) -> None:
        while used := [(home, each) for home, each in self._unused_methods if each.name in self._attributes]:
            for home, method in used:
                self._unused_methods.remove((home, method))
                self._keep(home, method)

    def source_from(self, home: str) -> Iterator[str]:
        module = _parsed(home)
        unused = {number for at, each in self._unused_methods if at == home for number in _line_numbers(each)}
        after_assignment = False
        for statement in (each for each in dict.fromkeys(module.definitions.values()) if each in self._kept):
            left_out = unused | _docstrings_of_attributes(statement)
            lines = [module.lines[number] for number in _line_numbers(statement) if number not in left_out]
            if isinstance(statement, ast.FunctionDef | ast.ClassDef) or not after_assignment:
                yield ""
            after_assignment = isinstance(statement, ast.Assign | ast.AnnAssign)
            yield from (lines := [*filter(None, lines)])
            if lines[-1].endswith(":"):
                yield "    pass"

    def _keep(self, home: str, statement: ast.stmt) -> None:
        if statement in self._kept:
            return
        self._kept.add(statement)
        parts = [*ast.iter_child_nodes(statement)]
        if isinstance(statement, ast.ClassDef):
            methods = [p for p in parts if isinstance(p, ast.FunctionDef) and not p.name.startswith("__")]
            self._unused_methods += [(home, method) for method in methods]
            parts = [part for part in parts if part not in methods]
        own = set() if isinstance(statement, ast.ClassDef) else _local_names(statement)
        for node in (node for part in parts for node in ast.walk(part)):
            if isinstance(node, ast.Name) and node.id not in own:
                self.add(home, node.id)
            elif isinstance(node, ast.Attribute):
                self._attributes.add(node.attr)


def _local_names(statement: ast.stmt) -> set[str]:
    """A function's own variables, which may have the names of helpers."""
    if not isinstance(statement, ast.FunctionDef):
        return set()
    return {
        node.arg if isinstance(node, ast.arg) else node.id
        for node in ast.walk(statement)
        if isinstance(node, ast.arg) or (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
    }


def _docstrings_of_attributes(statement: ast.stmt) -> set[int]:
    return {
        number
        for node in ast.walk(statement)
        if isinstance(node, ast.ClassDef | ast.FunctionDef)
        for part in node.body[1:]
        if isinstance(part, ast.Expr) and isinstance(part.value, ast.Constant)
        for number in _line_numbers(part)
    }


def _line_numbers(statement: ast.stmt) -> range:
    first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", ())])
    return range(first - 1, statement.end_lineno or first)


def _in_import_order(home: str) -> Iterable[str]:
    imported = dict.fromkeys(module for module, _ in _parsed(home).imports.values())
    return dict.fromkeys([*(each for module in imported for each in _in_import_order(module)), home])


@functools.cache
def _parsed(home: str) -> _Module:
    found = importlib.util.find_spec(home)
    assert found is not None
    source = Path(str(found.origin)).read_text(encoding="utf-8")
    module = _Module(source.split("\n"), {}, {}, {})
    for statement in ast.parse(source).body:
        match statement:
            case ast.ImportFrom(module=str(origin)) if origin.startswith(_OURS):
                module.imports.update({alias.name: (origin, alias.name) for alias in statement.names})
            case ast.ImportFrom(module=origin):
                for alias in statement.names:
                    module.outside_imports[alias.asname or alias.name] = (
                        f"from {origin} import {ast.unparse(alias)}"
                    )
            case ast.Import():
                for alias in statement.names:
                    module.outside_imports[alias.asname or alias.name.split(".")[0]] = (
                        f"import {ast.unparse(alias)}"
                    )
            case ast.FunctionDef() | ast.ClassDef():
                module.definitions[statement.name] = statement
            case ast.Assign() | ast.AnnAssign():
                targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
                names = (
                    node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)
                )
                module.definitions.update(dict.fromkeys(names, statement))
    return module
