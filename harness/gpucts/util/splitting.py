"""Splits one Python file between two interpreters, each of which may lack the other's packages."""

import ast
import symtable
from collections.abc import Iterable, Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class _Statement:
    """A top-level statement, with the global names that it sets and those that it uses."""

    lines: range
    sets: frozenset[str]
    uses: frozenset[str]


def split(source: str, path: str, first: str, second: str) -> tuple[str, str]:
    """Returns the source that the top-level name `first` needs, and the source that `second` needs.

    All other lines are blank, so that line numbers stay. A part is empty if nothing sets its name.
    """
    statements = [_statement(node) for node in ast.parse(source, path).body]
    parts = [_needed(statements, [name]) for name in (first, second)]
    names = [{name for statement in part for name in statement.sets} for part in parts]
    # A statement such as `op.register_autograd(...)` sets nothing that is used, but still matters.
    for statement in set(statements).difference(*parts):
        for part, own, others in zip(parts, names, reversed(names), strict=True):
            if statement.uses & (own - others):
                part |= {statement, *_needed(statements, statement.uses)}
    for part in filter(None, parts):
        part.update(each for each in statements if _WILDCARD in each.sets)
    return _text(source, parts[0]), _text(source, parts[1])


_WILDCARD = "*"
"""Stands for the effect of `from ... import *` and `from __future__ import ...`, which both parts get."""


def _statement(node: ast.stmt) -> _Statement:
    start = min(each.lineno for each in [node, *getattr(node, "decorator_list", ())])
    table = symtable.symtable(ast.unparse(node), "<statement>", "exec")
    sets = {each.get_name() for each in table.get_symbols() if each.is_assigned() or each.is_imported()}
    if isinstance(node, ast.ImportFrom) and (node.module == "__future__" or node.names[0].name == "*"):
        sets.add(_WILDCARD)
    return _Statement(range(start, (node.end_lineno or start) + 1), frozenset(sets), frozenset(_used(table)))


def _used(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_referenced() and (symbol.is_global() or table.get_type() == "module"):
            yield symbol.get_name()
    for child in table.get_children():
        yield from _used(child)


def _needed(statements: list[_Statement], names: Iterable[str]) -> set[_Statement]:
    wanted, found = set(names), set[_Statement]()
    while more := {each for each in statements if each.sets & wanted} - found:
        found |= more
        wanted.update(name for each in more for name in each.uses)
    return found


def _text(source: str, part: set[_Statement]) -> str:
    kept = {number for statement in part for number in statement.lines}
    lines = [line if number in kept else "" for number, line in enumerate(source.split("\n"), 1)]
    return "\n".join(lines).rstrip()
