"""Changes in words, for a terminal, a job summary or the HTML page."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from gpucts.fleet.changes import Change, Kind
from gpucts.util.grouping import group, largest_first
from gpucts.util.text import counted, fenced, printable, shortened

MARKDOWN_OPENING = "## gpucts: "
_SHOWN = 10
_SHOWN_GROUPS = 20
_DETAIL_LINES = 14
_MARKDOWN_BYTES = 900_000  # GitHub drops a job summary of over 1 MiB


@dataclass(frozen=True)
class Section:
    title: str
    red: bool
    groups: list[str]


def verdict(changes: Sequence[Change]) -> str | None:
    """Returns what makes the comparison red, or None if it is green."""
    red = Counter(change.kind.counts_as for change in changes)
    findings = [counted(red[noun], noun) for noun in ("regression", "run error") if red[noun]]
    losses = [counted(red[noun], noun) for noun in ("device", "case") if red[noun]]
    if losses:
        findings.append(f"lost coverage of {' and '.join(losses)}")
    return "; ".join(findings) or None


def sections(changes: Sequence[Change], complete: bool = False) -> list[Section]:
    """Returns a section for each kind of change, worst first, and in each the largest group first."""
    found, kinds = [], group((change.kind, change) for change in changes)
    for kind in filter(kinds.get, Kind):
        groups = largest_first(group((change.heading, change) for change in kinds[kind]))
        texts = [_describe(heading, alike, complete) for heading, alike in groups.items()]
        title = f"{kind.title}: {len(kinds[kind]):,}"
        if kind in (Kind.NEWLY_FAILING, Kind.STILL_FAILING):
            title += f", from {counted(len(groups), 'cause')}"
        found.append(Section(title, bool(kind.counts_as), first(texts, _SHOWN_GROUPS, complete)))
    return found


def first(items: list[str], limit: int, complete: bool) -> list[str]:
    """Cuts a list at `limit` and says how much is left out, unless it is to be complete."""
    return items if complete or len(items) <= limit else [*items[:limit], f"and {len(items) - limit:,} more"]


def _describe(heading: str, changes: Sequence[Change], complete: bool) -> str:
    """Lists the cases and devices of a group of changes, and shows one in full."""
    cut = (lambda text, lines: text) if complete else shortened
    rows = [
        f"{cut(item, 1)} on {', '.join(first(devices, _SHOWN, complete))}".lstrip()
        for item, devices in group((change.item, change.device) for change in changes).items()
    ]
    lines = first(rows, _SHOWN, complete)
    example = next((change for change in changes if change.replay), changes[0])
    if example.detail and example.detail != heading:
        lines += [f"for example, {cut(example.item, 1)} on {example.device}:"] if len(changes) > 1 else []
        lines.append(textwrap.indent(cut(example.detail, _DETAIL_LINES), "  "))
    lines += [f"replay: {example.replay}"] if example.replay else []
    return f"{cut(heading, 3)}\n" + textwrap.indent("\n".join(lines), "  ")


def terminal(about: str, found: Sequence[Section], conclusion: str) -> str:
    blocks = ["\n".join([s.title, *(textwrap.indent(text, "  ") for text in s.groups)]) for s in found]
    return printable("\n\n".join([about, *blocks, conclusion]))


def markdown(about: str, found: Sequence[Section], conclusion: str) -> str:
    """Renders the summary. All text from reports goes in code blocks, so that it cannot act as Markdown."""
    blocks = [MARKDOWN_OPENING + conclusion, fenced(about)]
    room = _MARKDOWN_BYTES
    for section in found:
        blocks.append(f"### {'❌ ' if section.red else ''}{section.title}")
        for block in map(fenced, section.groups):
            if len(block.encode()) > room:
                blocks.append("The rest does not fit into a job summary.")
                break
            room -= len(block.encode())
            blocks.append(block)
    return "\n\n".join(blocks) + "\n"
