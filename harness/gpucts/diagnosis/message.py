"""A failure in words."""

import textwrap

from gpucts.devices import Device
from gpucts.engine.results import Failure
from gpucts.record import Outcome
from gpucts.subsystem import Property
from gpucts.util.text import printable

_SHOWN_MISMATCHES = 4
_OUTCOMES = {"crash": Outcome.CRASHED, "hang": Outcome.HUNG, "unjudged": Outcome.ERROR}


def outcome_of(failure: Failure) -> Outcome:
    return _OUTCOMES.get(failure.kind, Outcome.FAILED)


def explain(checked: Property, device: Device, failure: Failure, notes: list[str]) -> str:
    title, *lines = checked.describe(failure.call).splitlines()
    lines += [mismatch.message for mismatch in failure.mismatches[:_SHOWN_MISMATCHES]]
    if len(failure.mismatches) > _SHOWN_MISMATCHES:
        lines.append(f"and {len(failure.mismatches) - _SHOWN_MISMATCHES} more")
    lines += [
        f"known defect {name} would excuse this, but its witness does not show it"
        for name in failure.inactive
    ]
    lines += notes
    if failure.output:
        lines += ["last output:", textwrap.indent(failure.output, "  ")]
    return printable(f"{title} on {device}\n" + textwrap.indent("\n".join(lines), "  "))
