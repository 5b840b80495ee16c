"""Formats text for people, and escapes what a terminal or a Markdown viewer would interpret."""

import difflib
import re
from collections.abc import Iterable

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def shortened(text: str, lines: int, width: int = 300) -> str:
    kept = [line if len(line) <= width else f"{line[: width - 1]}…" for line in text.split("\n")]
    return "\n".join(kept if len(kept) <= lines else [*kept[: lines - 1], "  …"])


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def sized(amount: float) -> str:
    """Formats a number of bytes, as in "1.5 GiB"."""
    power = min(max(int(abs(amount)).bit_length() - 1, 0) // 10, 4)
    return f"{amount / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def did_you_mean(word: str, choices: Iterable[str], count: int = 3) -> str:
    """Returns a question that names the choices nearest to a misspelt word."""
    return f"Did you mean {' or '.join(difflib.get_close_matches(word[:200], [*choices], count, 0))}?"
