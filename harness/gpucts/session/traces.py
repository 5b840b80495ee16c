"""Reads the files of --trace, names their cases, and lists their peaks."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpucts import registry
from gpucts.record import Outcome, RunRecord
from gpucts.session.caseid import HYPHEN
from gpucts.util.grouping import group

FIXTURE = "job_trace"
"""A case that takes this argument runs once for each file and mode."""
_LONGEST_NAME = 100


def read_all(paths: Sequence[Path]) -> dict[str, object]:
    """Returns what the cases get, by the parameter id of each file and mode. It may raise BadInput."""
    if not paths:
        return {}
    readers = [registry.subsystem_named(name).read_trace for name in registry.subsystem_names()]
    return {
        f"{name.replace('-', HYPHEN)}-{mode}": trace
        for name, path in names_of(paths).items()
        for read in filter(None, readers)
        for mode, trace in read(path).items()
    }


def names_of(paths: Sequence[Path]) -> dict[str, Path]:
    """Names each file by its stem. Where stems are alike it adds the folder, and if need be a digest."""
    names = {path: _safe(path.stem) for path in (Path(os.path.abspath(path)) for path in paths)}
    for path in _ambiguous(names):
        names[path] = _safe(f"{path.parent.name}_{path.stem}")
    for path in _ambiguous(names):
        names[path] += f"_{hashlib.sha256(bytes(path)).hexdigest()[:6]}"
    return {name: path for path, name in names.items()}


def peaks(record: RunRecord) -> Iterator[tuple[str, str, str]]:
    """Yields rows for the cases of --trace: what each of the job's GPUs needed, or the reason for a skip."""
    for case in sorted(record.cases, key=lambda case: case.id):
        if case.id.startswith(f"{case.subsystem}.trace."):
            by_gpu = group((figure.basis, f"{name} {figure}") for name, figure in case.costs.items())
            yield from ((record.name, case.id, ", ".join(figures)) for figures in by_gpu.values())
            if case.outcome is Outcome.SKIPPED:
                yield record.name, case.id, f"skipped: {case.message}"


def _safe(text: str) -> str:
    """An id is also a file's name, a word on a command line and a part of a -k expression."""
    return re.sub(r"[^A-Za-z0-9_.-]+|\.{2,}", "_", text)[-_LONGEST_NAME:].strip(".") or "_"


def _ambiguous(names: dict[Path, str]) -> list[Path]:
    alike = group((name.lower(), path) for path, name in names.items())
    return [path for paths in alike.values() if len(paths) > 1 for path in paths]
