"""Rewrites the manual's tables of known defects and of steps from their definitions.

A page asks for a table with the two lines `<!-- generated: NAME -->` and `<!-- end -->`.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from gpucts.known import entries
from gpucts.known.entries import KnownDefect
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
_BACKENDS = {"cpu": "CPU", "cuda": "CUDA", "rocm": "ROCm"}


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


def backends_of(defect: KnownDefect) -> str:
    seen = [label for name, label in _BACKENDS.items() if name in {*defect.backends} - {*defect.unobserved}]
    unseen = [label for name, label in _BACKENDS.items() if name in defect.unobserved]
    parts = []
    if seen:
        parts.append(f"seen on {' and '.join(seen)}")
    if unseen:
        parts.append(f"suspected on {' and '.join(unseen)}")
    return "; ".join(parts)


def defect_row(defect: KnownDefect) -> list[str]:
    name = f"[`{defect.id}`]({defect.link})" if defect.link else f"`{defect.id}`"
    if defect.ceiling.steer:
        name += "†"
    ranges = []
    for key, bounds in defect.versions.items():
        lower_bound_first = sorted(map(str, bounds), reverse=True)
        text = f"`{','.join(lower_bound_first)}`"
        ranges.append(text if key == "torch" else f"{key} {text}")
    return [name, ", ".join(ranges) or "all", defect.summary]


def defects_tables(subsystem: str) -> str:
    """Returns one table for each set of backends, the largest first."""
    groups = defaultdict(list)
    for defect in entries.load_all([]):
        if defect.subsystem == subsystem:
            groups[backends_of(defect)].append(defect_row(defect))
    largest_first = sorted(groups.items(), key=lambda group: -len(group[1]))
    return "\n".join(table(["Id", "Releases", f"Defect ({where})"], rows) for where, rows in largest_first)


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
