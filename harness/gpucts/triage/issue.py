"""A failure as a bug report in Markdown, with nothing that names the machine or its user."""

import getpass
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from gpucts.reports.plaintext import fenced, printable
from gpucts.repro.reproducer import Reproducer

_VERSIONS = (
    *("torch", "torch_commit", "torch_toolkit", "python", "card", "architecture"),
    *("driver", "runtime", "rocm", "kernel", "stand_in"),
)
_OURS = re.compile(
    r"^  (replay: |a short script did not|known defect \S+ would|it fails because).*\n?", re.MULTILINE
)
_PATH = re.compile(r"(?<![\w:/.)\]])(?:~|/[^\s/\"':]+)(?:/[^\s/\"':]+)*/(?=[^\s/])")


def render(saved: Reproducer, script: str, has_inputs: bool, needs_torch: bool) -> str:
    first, *_ = lines = _OURS.sub("", saved.message).rstrip().splitlines() or [saved.case]
    summary = re.search(r"^  known defect \S+: (.*?)(?: \(http.*)?$", saved.message, re.MULTILINE)
    symptom = next((line for line in lines if re.search(r", (allowed|expected) |^  \D[^\[]*: ", line)), "")
    subject = re.sub(r" on (cpu|cuda|rocm)\b.*", "", first)
    title = f"{subject}: {summary[1] if summary else re.sub(r' [(]-?0x[^)]*[)]', '', symptom.strip())}"[:200]
    attachment = ["The script reads the attached `.bin` file, which must lie beside it under the same name."]
    steps = [
        fenced(script.rstrip(), "python"),
        *attachment * has_inputs,
        "It exits 1 while the defect is there.",
    ]
    result = fenced("\n".join(lines))
    versions = fenced(_versions(saved.environment))
    if saved.device.startswith("rocm") and not needs_torch:
        fields = {"Operating System": "kernel", "GPU": "card", "ROCm Version": "rocm"}
        sections = {
            "Problem Description": result,
            **{name: _literal(saved.environment.get(key, "unknown")) for name, key in fields.items()},
            "ROCm Component": "HIP",
            "Steps to Reproduce": "\n\n".join(steps),
            "Additional Information": versions,
        }
        title = f"[Issue]: {title}"
    else:
        described = "\n\n".join([*steps, "The result, and what is right:", result])
        sections = {"🐛 Describe the bug": described, "Versions": versions}
    blocks = [f"# {_literal(title)}", *(f"### {name}\n\n{text}" for name, text in sections.items())]
    return anonymous("\n\n".join(blocks), script) + "\n"


def _versions(environment: Mapping[str, str]) -> str:
    return "\n".join(f"{key}: {environment[key]}" for key in _VERSIONS if key in environment)


def _literal(text: str) -> str:
    return re.sub(r"[\\`*<>&@#]|\](?=\()", r"\\\g<0>", " ".join(printable(text).split()))


def anonymous(text: str, script: str) -> str:
    """The script's code is ours and must still run, so only its comments are changed."""
    names = {
        socket.gethostname(): "HOST",
        socket.gethostname().partition(".")[0]: "HOST",
        Path.home().name: "USER",
    }
    with suppress(OSError, KeyError):
        names[getpass.getuser()] = "USER"
    names |= dict.fromkeys(re.findall(r"/(?:home|Users)/([^/\s]+)", text), "USER")
    code = {line for line in script.splitlines() if not line.lstrip().startswith("#")}

    def cleaned(line: str) -> str:
        line = _PATH.sub("…/", line)
        for name in sorted(filter(None, names), key=len, reverse=True):
            line = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", names[name], line)
        return line

    return "\n".join(line if line in code else cleaned(line) for line in text.splitlines())
