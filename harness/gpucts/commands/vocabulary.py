"""The output of `gpucts doctor --facts`: everything that a known defect's region or ceiling can name."""

from collections.abc import Sequence

from gpucts.known.entries import fields_of
from gpucts.session.terminal import table
from gpucts.subsystem import Subsystem
from gpucts.workers import WorkerFailure

_KINDS: dict[type, str] = {bool: "true/false", float: "number", str: "text"}


def lines(subsystems: Sequence[Subsystem]) -> list[str]:
    if not any(subsystem.problems for subsystem in subsystems):
        return _facts(subsystems)
    return [*_facts(subsystems), "", *_problems(subsystems)]


def _problems(subsystems: Sequence[Subsystem]) -> list[str]:
    rows = [("subsystem", "problem", "quantity", "fields")]
    for subsystem in subsystems:
        for problem in subsystem.problems:
            fields = ", ".join(f"{name} ({_KINDS[fact.kind]})" for name, fact in fields_of(problem).items())
            rows.append((subsystem.name, problem.code(), getattr(problem, "quantity", "-"), fields or "-"))
    return table(rows)


def _facts(subsystems: Sequence[Subsystem]) -> list[str]:
    rows = [("subsystem", "fact", "kind", "meaning")]
    for subsystem in subsystems:
        for name, fact in subsystem.facts.items():
            rows.append((subsystem.name, name, _KINDS.get(fact.kind, "model"), fact.meaning))
        rows.append(
            (subsystem.name, "quantity", "text", ", ".join([*subsystem.quantities, *WorkerFailure.KINDS]))
        )
    return table(rows)
