"""A failure as a bug report in Markdown, with nothing that names the machine or its user."""

import re
from collections.abc import Mapping, Sequence

from gpucts.diagnosis.script import exit_status
from gpucts.repro.reproducer import Reproducer
from gpucts.triage.redaction import Redactor
from gpucts.util.text import fenced, printable

_VERSIONS = (
    *("torch", "torch_commit", "torch_toolkit", "python", "card", "architecture"),
    *("driver", "runtime", "rocm", "kernel", "stand_in"),
)
_MAX_TITLE = 200


def render(saved: Reproducer, script: str, has_inputs: bool, needs_torch: bool) -> str:
    redactor = Redactor(saved.message)
    message = redactor.text(_without_notes(saved.message, saved.suite_notes)).rstrip() or saved.case
    title = redactor.text(saved.title or saved.case)[:_MAX_TITLE]
    steps = [fenced(redactor.script(_without_notes(script, saved.suite_notes)).rstrip(), "python")]
    if has_inputs:
        steps.append(
            "The script reads the attached `.bin` file. Save it beside the script, under the same name."
        )
    steps.append(exit_status(script))
    if saved.flaky:
        steps.append("It failed in {} of {} runs, so run the script many times.".format(*saved.flaky))
    environment = {key: redactor.names(value) for key, value in saved.environment.items()}
    result = fenced(message)
    versions = fenced(_versions(environment))
    if saved.device.startswith("rocm") and not needs_torch:
        fields = {"Operating System": "kernel", "GPU": "card", "ROCm Version": "rocm"}
        sections = {
            "Problem Description": result,
            **{name: _literal(environment.get(key, "unknown")) for name, key in fields.items()},
            "ROCm Component": "HIP",
            "Steps to Reproduce": "\n\n".join(steps),
            "Additional Information": versions,
        }
        title = f"[Issue]: {title}"
    else:
        described = "\n\n".join([*steps, "The actual and the expected result:", result])
        sections = {"🐛 Describe the bug": described, "Versions": versions}
    blocks = [f"# {_literal(title)}", *(f"### {name}\n\n{text}" for name, text in sections.items())]
    return "\n\n".join(blocks) + "\n"


def _without_notes(text: str, notes: Sequence[str]) -> str:
    """Removes these notes from a message, or from the copy of it in a script's opening comment."""
    starts = tuple(f"{indent}{note}" for note in notes for indent in ("  ", "#   "))
    return "".join(line for line in text.splitlines(keepends=True) if not line.startswith(starts))


def _versions(environment: Mapping[str, str]) -> str:
    return "\n".join(f"{key}: {environment[key]}" for key in _VERSIONS if key in environment)


def _literal(text: str) -> str:
    return re.sub(r"[\\`*<>&@#]|\](?=\()", r"\\\g<0>", " ".join(printable(text).split()))
