import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from gpucts.known import entries
from gpucts.registry import subsystem_named, subsystem_names
from gpucts.reports.coverage import feature_name

ROOT = Path(__file__).parents[1]
MANUAL = sorted(ROOT.glob("docs/*.md"))
PAGES = [*ROOT.glob("*.md"), ROOT / "mutants/README.md", ROOT / "reports/README.md", *MANUAL]
GENERATOR = runpy.run_path(ROOT / "scripts/generate_docs.py")


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.name)
def test_generated_tables_are_current(page):
    assert GENERATOR["refreshed"](page.read_text()) == page.read_text(), "run `make docs`"


def test_a_stale_table_is_rewritten_and_the_text_around_it_stays():
    page = "Before\n<!-- generated: allocator steps -->\nstale\n<!-- end -->\nAfter\n"
    refreshed = GENERATOR["refreshed"](page)
    assert "| `free(block)` | Frees a block. |" in refreshed
    assert "stale" not in refreshed
    assert refreshed.startswith("Before\n")
    assert refreshed.endswith("<!-- end -->\nAfter\n")


def test_every_known_defect_and_feature_is_in_the_manual():
    manual = "".join(page.read_text() for page in MANUAL)
    names = set(re.findall(r"`([\w^-]+)`", manual))
    assert {defect.id for defect in entries.load_all([])} <= names
    features = {feature for name in subsystem_names() for feature in subsystem_named(name).features}
    assert {*map(feature_name, features)} <= {*map(feature_name, names)}


def test_the_example_of_a_new_step_is_a_step():
    """It runs in another process, because a step's class registers itself."""
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)[1]
    use = """
model = Model()
Allocate(block=0, size=8).take(model)
[step] = AllocatorStep.parse([{"op": "resize_to_zero", "block": 0}])
print(step.objection(model), *step.code(model), len(step.take(model).freed), step.can_run(model), sep="\\n")
"""
    program = f"from gpucts_cases.allocator.steps.blocks import *\n{example}{use}"
    lines = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert lines == ["None", "emptied = blocks.pop(0)", "emptied.untyped_storage().resize_(0)", "1", "False"]
