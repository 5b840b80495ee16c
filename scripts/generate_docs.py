"""Rewrites the manual's tables of known defects and of steps from their definitions.

A page asks for a table with the two lines `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import inspect
import re
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, fields
from itertools import groupby
from pathlib import Path
from typing import Any

from gpucts.known import advice, entries
from gpucts.known.entries import KnownDefect
from gpucts.record import Advice
from gpucts_cases.allocator.steps import AllocatorStep
from gpucts_cases.allocator.steps.experiments import Experiment
from gpucts_cases.allocator.steps.transfers import TransferStep
from gpucts_cases.allocator.steps.workloads import WorkloadStep
from gpucts_cases.ipc.steps import IpcStep
from gpucts_cases.kits.steps.step import Step
from gpucts_cases.vmm.steps import VmmStep

DOCS = Path(__file__).parents[1] / "docs"
LANGUAGES: dict[str, type[Step[Any, Any]]] = {
    "allocator": AllocatorStep,
    "transfer": TransferStep,
    "workload": WorkloadStep,
    "experiment": Experiment,
    "ipc": IpcStep,
    "vmm": VmmStep,
}
_BLOCK = re.compile(r"(<!-- generated: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]]) + "\n"


def steps_table(language: type[Step[Any, Any]]) -> str:
    """Leaves out the fields that all steps of the language have."""
    shared = {field.name for field in fields(language)}
    rows = []
    for op, kind in language.kinds.items():
        own = [field for field in fields(kind) if field.name not in shared]
        names = [field.name for field in own if field.default is MISSING]
        names += [f"{field.name}?" for field in own if field.default is not MISSING]
        first_paragraph = (inspect.getdoc(kind) or "").partition("\n\n")[0]
        rows.append([f"`{op}({', '.join(names)})`", " ".join(first_paragraph.split())])
    return table(["Step", "What it does"], rows)


def defect_name(defect: KnownDefect) -> str:
    name = f"[`{defect.id}`]({defect.link})" if defect.link else f"`{defect.id}`"
    return f"{name}†" if defect.ceiling.steer else name


def defect_scope(defect: Advice) -> str:
    ranges = [f"`{text}`" if key == "torch" else f"{key} `{text}`" for key, text in defect.versions.items()]
    return ", ".join(filter(None, [*ranges, advice.backend_caveat(defect)]))


def defects_tables(subsystem: str) -> str:
    """Gives each defect of the two worst impacts a row, and only names the others."""
    defects = [defect for defect in entries.load_all([]) if defect.subsystem == subsystem]
    defects.sort(key=lambda defect: advice.rank(defect.advice))
    parts = []
    for impact, alike in groupby(defects, lambda defect: defect.advice.impact):
        heading = advice.impact_name(impact).capitalize()
        rows = [(defect_name(defect), defect_scope(defect.advice), defect.summary) for defect in alike]
        if impact in advice.IMPACTS[:2]:
            cells = [(name, scope or "all", summary) for name, scope, summary in rows]
            parts.append(table(["Id", "Scope", heading], cells))
        else:
            names = (f"{name} ({scope})" if scope else name for name, scope, _ in rows)
            parts.append(f"**{heading}:** {', '.join(names)}.\n")
    return "\n".join(parts)


def generated(name: str) -> str:
    subject, kind = name.split()
    return {"steps": lambda: steps_table(LANGUAGES[subject]), "defects": lambda: defects_tables(subject)}[
        kind
    ]()


def refreshed(page: str) -> str:
    return _BLOCK.sub(lambda block: f"{block[1]}\n{generated(block[2])}\n{block[3]}", page)


if __name__ == "__main__":
    for path in sorted(DOCS.glob("*.md")):
        path.write_text(refreshed(path.read_text(encoding="utf-8")), encoding="utf-8")
