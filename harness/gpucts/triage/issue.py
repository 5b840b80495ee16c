"""A failure as a bug report in Markdown, with nothing that names the machine or its user."""

import re
from collections.abc import Mapping

from gpucts.diagnosis.script import exit_status
from gpucts.repro.reproducer import Reproducer
from gpucts.triage.redaction import Redactor
from gpucts.util.text import fenced, printable

_VERSIONS = (
    *("torch", "torch_commit", "torch_toolkit", "python", "card", "architecture"),
    *("driver", "runtime", "rocm", "kernel", "stand_in"),
)
_OURS = re.compile(
    r"^(# )?  (replay: |a short script did not|known defect \S+ would|it fails because).*\n?", re.MULTILINE
)


def render(saved: Reproducer, script: str, has_inputs: bool, needs_torch: bool) -> str:
    redactor = Redactor(saved.message)
    message = redactor.text(_OURS.sub("", saved.message))
    first, *_ = lines = message.rstrip().splitlines() or [saved.case]
    summary = re.search(r"^  known defect \S+: (.*?)(?: \((?:http|URL).*)?$", message, re.MULTILINE)
    symptom = next((line for line in lines if re.search(r", (allowed|expected) |^  \D[^\[]*: ", line)), "")
    subject = re.sub(r" on (cpu|cuda|rocm)\b.*", "", first)
    title = f"{subject}: {summary[1] if summary else re.sub(r' [(]-?0x[^)]*[)]', '', symptom.strip())}"[:200]
    attachment = ["The script reads the attached `.bin` file, which must lie beside it under the same name."]
    steps = [
        fenced(redactor.script(_OURS.sub("", script)).rstrip(), "python"),
        *attachment * has_inputs,
        exit_status(script),
    ]
    if saved.flaky:
        steps.append("The failure came in {} of {} runs, so run the script many times.".format(*saved.flaky))
    environment = {key: redactor.names(value) for key, value in saved.environment.items()}
    result = fenced("\n".join(lines))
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
        described = "\n\n".join([*steps, "The result, and what is right:", result])
        sections = {"🐛 Describe the bug": described, "Versions": versions}
    blocks = [f"# {_literal(title)}", *(f"### {name}\n\n{text}" for name, text in sections.items())]
    return "\n\n".join(blocks) + "\n"


def _versions(environment: Mapping[str, str]) -> str:
    return "\n".join(f"{key}: {environment[key]}" for key in _VERSIONS if key in environment)


def _literal(text: str) -> str:
    return re.sub(r"[\\`*<>&@#]|\](?=\()", r"\\\g<0>", " ".join(printable(text).split()))
