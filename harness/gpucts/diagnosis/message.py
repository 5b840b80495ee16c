"""Writes the message of a failure."""

import textwrap
from collections.abc import Sequence

from msgspec.structs import replace

from gpucts.devices import Device
from gpucts.engine.results import Failure
from gpucts.known.entries import KnownDefect
from gpucts.record import Outcome
from gpucts.repro.reproducer import Reproducer
from gpucts.subsystem import Property
from gpucts.util.text import printable
from gpucts.workers import WorkerFailure

_SHOWN_MISMATCHES = 4
_OUTCOMES = {"crash": Outcome.CRASHED, "hang": Outcome.HUNG, "unjudged": Outcome.ERROR}


def outcome_of(failure: Failure) -> Outcome:
    return _OUTCOMES.get(failure.kind, Outcome.FAILED)


def error_of(failure: Failure) -> str:
    """Returns the first line of an exception, crash or hang, for `CaseResult.error`."""
    errors = (each for each in failure.mismatches[:_SHOWN_MISMATCHES] if each.quantity in WorkerFailure.KINDS)
    return next((printable(error.headline) for error in errors), "")


def title(checked: Property, failure: Failure, defect: KnownDefect | None = None) -> str:
    """Returns the failure in one line."""
    symptom = defect.summary if defect else failure.mismatches[0].headline
    return printable(f"{checked.describe(failure.call).splitlines()[0]}: {symptom}")


def annotated(
    saved: Reproducer,
    checked: Property,
    failure: Failure,
    suite_notes: Sequence[str] = (),
    defect: KnownDefect | None = None,
) -> Reproducer:
    """Adds the fields that `draft issue` and `bisect` need. `suite_notes` mean nothing outside gpucts."""
    return replace(
        saved,
        title=title(checked, failure, defect),
        quantities=list(dict.fromkeys(mismatch.quantity for mismatch in failure.mismatches)),
        suite_notes=[printable(note) for note in (*_lookalike_notes(failure), *suite_notes)],
    )


def _lookalike_notes(failure: Failure) -> list[str]:
    return [
        f"This looks like known defect {name}, but {name}'s own reproducer passes here, so it counts as new"
        for name in failure.inactive
    ]


def explain(checked: Property, device: Device, failure: Failure, notes: list[str]) -> str:
    heading, *lines = checked.describe(failure.call).splitlines()
    lines += [mismatch.message for mismatch in failure.mismatches[:_SHOWN_MISMATCHES]]
    if len(failure.mismatches) > _SHOWN_MISMATCHES:
        lines.append(f"and {len(failure.mismatches) - _SHOWN_MISMATCHES} more")
    lines += [*_lookalike_notes(failure), *notes]
    if failure.output:
        lines += ["last output:", textwrap.indent(failure.output, "  ")]
    return printable(f"{heading} on {device}\n" + textwrap.indent("\n".join(lines), "  "))
