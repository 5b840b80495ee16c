"""What a program that follows the manual can rely on. Never edit stored/names.json."""

import json
import re
from importlib import import_module
from pathlib import Path

from gpucts.known import entries

ROOT = Path(__file__).parents[1]
RELEASED = json.loads((ROOT / "tests/stored/names.json").read_text())


def test_known_defects_keep_their_ids():
    assert set(RELEASED["known defects"].split()) <= {f"{d.subsystem}.{d.id}" for d in entries.load_all([])}


def test_the_manual_lists_names_that_exist():
    rows = re.findall(
        r"^\| `(gpucts[\w.]*)` \| (.*?) \|", (ROOT / "docs/public-names.md").read_text(), re.MULTILINE
    )
    assert len(rows) > 15
    for module, names in rows:
        assert import_module(module).__name__ == module
        for name in re.findall(r"`(\w+)`", names):
            assert hasattr(import_module(module), name), f"{module}.{name}"
