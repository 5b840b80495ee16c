"""Helpers for a step's `code`, which nest lines of Python. Outside text must go in by `repr`."""

from collections.abc import Iterable, Iterator, Sequence

FOR_THE_CHECKS = "  # for the checks"
"""Ends a line that a script leaves out, unless the failure needs it or it sets a variable in use."""


def indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


def within(contexts: Sequence[str], lines: Iterable[str]) -> Iterator[str]:
    if contexts:
        yield f"with {', '.join(contexts)}:"
        yield from indented(lines)
    else:
        yield from lines


def on_thread(number: int, lines: Iterable[str]) -> Iterator[str]:
    """The lines become a function's body, so a name that they bind does not outlast them."""
    if number:
        yield f"@threads.run({number})"
        yield "def _():"
        yield from indented(lines)
    else:
        yield from lines


def in_process(name: str, lines: Iterable[str]) -> Iterator[str]:
    """`name` is that of a `Remote(host, Interpreter, __name__)`."""
    first, *more = lines
    if more or first.endswith(FOR_THE_CHECKS):
        yield f"{name}.run('''"
        yield from indented(line.replace("\\", "\\\\").replace("'''", r"\'\'\'") for line in [first, *more])
        yield "''')"
    else:
        yield f"{name}.run({first!r})"


def for_the_checks(line: str) -> str:
    return line + FOR_THE_CHECKS
