"""The output of `gpucts doctor --facts`: everything that a known defect's region or ceiling can name."""

from collections.abc import Sequence

from gpucts.session.terminal import table
from gpucts.subsystem import Subsystem

_WORKER_FAILURES = ("exception", "crash", "hang")
_KINDS: dict[type, str] = {bool: "true/false", float: "number", str: "text"}


def lines(subsystems: Sequence[Subsystem]) -> list[str]:
    rows = [("subsystem", "fact", "kind", "meaning")]
    for subsystem in subsystems:
        for name, fact in subsystem.facts.items():
            rows.append((subsystem.name, name, _KINDS.get(fact.kind, "model"), fact.meaning))
        rows.append(
            (subsystem.name, "quantity", "text", ", ".join([*subsystem.quantities, *_WORKER_FAILURES]))
        )
    return table(rows)
