"""What a program that follows the manual can rely on. Never edit stored/names.json."""

import ast
import json
import re
from importlib import import_module
from pathlib import Path

from gpucts.known import entries

ROOT = Path(__file__).parents[1]
RELEASED = json.loads((ROOT / "tests/stored/names.json").read_text())


def test_known_defects_keep_their_ids():
    assert set(RELEASED["known defects"].split()) <= {f"{d.subsystem}.{d.id}" for d in entries.load_all([])}


def defined_in(module):
    """The names that the module's own source defines, as opposed to those that it imports."""
    names, statements = set(), ast.parse(Path(module.__file__).read_text()).body
    while statements:
        node = statements.pop()
        if isinstance(node, ast.If):
            statements += node.body + node.orelse
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            parts = (part for part in ast.walk(node) if isinstance(part, ast.Name))
            names |= {part.id for part in parts if isinstance(part.ctx, ast.Store)}
    return names


def test_a_name_that_is_only_imported_does_not_count_as_defined():
    names = defined_in(import_module("gpucts.errormap"))
    assert "Plot" in names
    assert "Axis" not in names


def test_each_public_name_is_defined_in_the_module_that_the_manual_names():
    rows = re.findall(
        r"^\| `(gpucts[\w.]*)` \| (.*?) \|", (ROOT / "docs/public-names.md").read_text(), re.MULTILINE
    )
    assert len(rows) > 15
    for module, names in rows:
        assert import_module(module).__name__ == module
        for name in re.findall(r"`(\w+)`", names):
            assert name in defined_in(import_module(module)), f"{module}.{name}"
