"""Recovers, from the message of a version 1 reproducer, the fields that version 2 stores.

The patterns describe stored files, so they must keep matching the wording of that time.
"""

import re
from typing import Any

_FLAKY = re.compile(r"flaky: this input failed in ([1-9]\d{0,2}) of (\d{1,3}) runs")
_SUITE_NOTE = re.compile(r"^  (a short script did not|known defect \S+ would|it fails because)", re.MULTILINE)
_DEFECT_SUMMARY = re.compile(r"^  known defect \S+: (.*?)(?: \(http.*)?$", re.MULTILINE)
_SYMPTOM = re.compile(r", (allowed|expected) |^  (?!replay: )\D[^\[]*: ")


def fields_in(message: str) -> dict[str, Any]:
    # The replay line is not in the reproducer's message, but it is in the script beside it.
    fields: dict[str, Any] = {"title": _title(message)}
    fields["suite_notes"] = [*_SUITE_NOTE.findall(message), "replay: "]
    if (flaky := _FLAKY.search(message)) and int(flaky[1]) < int(flaky[2]):
        fields["flaky"] = int(flaky[1]), int(flaky[2])
    return fields


def may_concern(message: str, quantity: str) -> bool:
    """Stands in for `Reproducer.quantities`. A message of one line names no quantity, so it fits any."""
    return "\n" not in message or quantity in message


def _title(message: str) -> str:
    lines = [line for line in message.splitlines() if not _SUITE_NOTE.match(line)]
    if not lines:
        return ""
    subject = re.sub(r" on (cpu|cuda|rocm)\b.*", "", lines[0])
    if summary := _DEFECT_SUMMARY.search(message):
        return f"{subject}: {summary[1]}"
    symptom = next(filter(_SYMPTOM.search, lines), "").strip()
    return f"{subject}: {re.sub(r' [(]-?0x[^)]*[)]', '', symptom)}"
