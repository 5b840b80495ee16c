"""The text that `gpucts known` prints: a ranked list of defects, or one in full."""

import textwrap
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from gpucts.known import advice
from gpucts.record import Advice
from gpucts.util.grouping import group
from gpucts.util.text import counted, printable

_WITH_WORKAROUND = 10
"""So many of the worst defects in a list are shown with their example and workaround."""
_LABEL_WIDTH = 13


def wrapped(text: str, width: int, first: str = "", later: str = "") -> str:
    """Ids and addresses are never broken, so that they can be copied."""
    return textwrap.fill(
        printable(text),
        width,
        initial_indent=first,
        subsequent_indent=later,
        break_long_words=False,
        break_on_hyphens=False,
    )


def ranked(defects: Sequence[Advice], uses: Collection[str], width: int) -> Iterator[str]:
    """Lists the defects that can hit a program with these uses, and then, briefly, those that need more."""
    direct = [defect for defect in defects if not (uses and advice.also_needs(defect, uses))]
    others = [defect for defect in defects if uses and advice.also_needs(defect, uses)]
    subject = f" can hit a program that uses {', '.join(uses)}" if uses else ""
    counts = f": {advice.counts_in_words(direct)}" if direct else ""
    yield wrapped(f"{counted(len(direct), 'known defect')}{subject}{counts}.", width)
    yield from _sections(direct, width)
    if others and not direct:
        yield wrapped(f"{len(others):,} can, if it also uses what is in the brackets:", width)
        yield from _sections(others, width)
    elif others:
        yield ""
        yield wrapped(f"{len(others):,} more, if it also uses (see --help for the words):", width)
        by_need = group((" + ".join(advice.also_needs(defect, uses)), defect) for defect in others)
        for need, alike in by_need.items():
            yield wrapped(f"{need}: {_by_impact(alike)}", width, "  ", "      ")


def _sections(defects: Sequence[Advice], width: int) -> Iterator[str]:
    for impact, numbered in groupby(enumerate(defects), lambda pair: advice.impact_of(pair[1])):
        yield f"\n{advice.impact_name(impact).upper()}"
        for number, defect in numbered:
            yield from _item(defect, width, in_detail=number < _WITH_WORKAROUND)


def _by_impact(defects: Sequence[Advice]) -> str:
    impacts = group((advice.impact_of(defect), defect.id) for defect in defects)
    return "; ".join(f"{', '.join(ids)} ({advice.impact_name(impact)})" for impact, ids in impacts.items())


def _item(defect: Advice, width: int, in_detail: bool) -> Iterator[str]:
    conditions = [" + ".join(advice.also_needs(defect)) or "uses not stated"]
    if defect.versions:
        conditions.append(advice.releases(defect))
    conditions.append(advice.backend_caveat(defect))
    heading = f"{defect.id} [{'; '.join(filter(None, conditions))}]"
    if not in_detail:
        yield wrapped(f"{heading} {_sentence(defect.summary)}", width, "  ", "      ")
        return
    yield wrapped(heading, width, "  ", "      ")
    yield wrapped(_sentence(defect.summary), width, "      ", "      ")
    if defect.example:
        yield wrapped(f"Example: {_sentence(defect.example)}", width, "      ", "        ")
    yield wrapped(
        f"Workaround: {_sentence(defect.workaround or 'none is known')}", width, "      ", "        "
    )


def in_full(defect: Advice, width: int, outcomes: Sequence[str] = ()) -> Iterator[str]:
    """`outcomes` says how the defect's reproducer ended on each device of the given reports."""
    yield wrapped(f"{defect.case_id}: {_sentence(defect.summary)}", width, "", "  ")
    yield ""
    workaround = _sentence(defect.workaround or "None is known")
    if defect.has_workaround_call:
        workaround += " The suite tests this wherever the defect reproduces."
    rows = {
        "Impact": advice.impact_name(advice.impact_of(defect)),
        "Uses": " + ".join(advice.also_needs(defect)) or "not stated",
        "Releases": advice.releases(defect),
        "Backends": advice.where_seen(defect),
        "Reports": "; ".join(outcomes),
        "Example": defect.example,
        "Workaround": workaround,
        "Link": defect.link,
    }
    for label, value in rows.items():
        if value:
            yield wrapped(value, width, f"{label}:".ljust(_LABEL_WIDTH), " " * _LABEL_WIDTH)


def _sentence(text: str) -> str:
    return text if text.endswith((".", "!", "?")) else f"{text}."
