"""`gpucts compare`: what changed between two nights."""

import argparse
from pathlib import Path

from gpucts.errors import BadInput
from gpucts.fleet import changes, combine, digest, sources
from gpucts.fleet.plaintext import counted
from gpucts.fleet.sources import Report
from gpucts.options import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=user_path, metavar="OLD", help="a report folder or JUnit file")
    parser.add_argument("new", type=user_path, metavar="NEW", help="likewise")
    parser.add_argument("--markdown", type=user_path, metavar="FILE", help="also write a CI job summary")
    parser.add_argument("--all", action="store_true", help="shorten no list and no message")


def run(arguments: argparse.Namespace) -> int:
    old, new = _Side(arguments.old), _Side(arguments.new)
    if not old.place.is_dir() and not new.place.is_dir():  # two files are a pair, whatever their names
        old.groups = dict(zip(new.groups, old.groups.values(), strict=True))
    found = [
        change
        for name in sorted({*old.groups, *new.groups})
        for change in changes.between(name, old.load(name), new.load(name))
    ]
    red = digest.verdict(found)
    content = (
        f"old: {old}\nnew: {new}",
        digest.sections(found, arguments.all),
        red or "no regression and no lost coverage",
    )
    if arguments.markdown:
        try:
            arguments.markdown.parent.mkdir(parents=True, exist_ok=True)
            arguments.markdown.write_text(digest.markdown(*content), encoding="utf-8")
        except OSError as error:
            raise BadInput(f"cannot write {arguments.markdown}: {error.strerror}") from error
    print(digest.terminal(*content))
    return 1 if red else 0


class _Side:
    """Loads one device at a time, and remembers only the totals."""

    def __init__(self, place: Path) -> None:
        self.place = place
        self.groups = sources.by_name(sources.find(place))
        self._cases = 0
        self._seeds: set[int] = set()

    def load(self, name: str) -> Report | None:
        if name not in self.groups:
            return None
        report = combine.load(self.groups[name])
        self._cases += len(report.record.cases)
        if report.record.environment:
            self._seeds.add(report.record.seed)
        return report

    def __str__(self) -> str:
        totals = [counted(len(self.groups), "device"), counted(self._cases, "result")]
        if self._seeds:
            totals.append(
                f"seed {min(self._seeds)}" if len(self._seeds) == 1 else f"{len(self._seeds)} seeds"
            )
        return f"{self.place} ({', '.join(totals)})"
