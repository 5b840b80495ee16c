"""`gpucts compare`: shows what changed between two sets of reports."""

import argparse
import re
from pathlib import Path

from gpucts.devices import SLUG
from gpucts.fleet import changes, combine, output, sources, summary
from gpucts.fleet.scope import Scope
from gpucts.fleet.sources import Report
from gpucts.fleet.upgrade import Upgrade, are_two_builds
from gpucts.known.advice import parse_uses
from gpucts.session.options import user_path
from gpucts.util.stdout import print_result
from gpucts.util.text import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", type=user_path, metavar="OLD", help="the earlier report folder or JUnit file")
    parser.add_argument("new", type=user_path, metavar="NEW", help="the later report folder or JUnit file")
    parser.add_argument(
        "--markdown", type=user_path, metavar="FILE", help="also write a Markdown summary, for a CI job"
    )
    parser.add_argument(
        "--uses",
        action="append",
        default=[],
        metavar="WORDS",
        help="what your program uses, such as graphs,ipc, to narrow the known defects; "
        "`gpucts known --help` lists the words",
    )
    parser.add_argument("--all", action="store_true", help="show every list and message in full")


def run(arguments: argparse.Namespace) -> int:
    old, new = _Side(arguments.old), _Side(arguments.new)
    if not old.place.is_dir() and not new.place.is_dir():  # two files are a pair, whatever their names
        old.groups = dict(zip(new.groups, old.groups.values(), strict=True))
    elif renamed := _two_builds([*old.groups], [*new.groups]):
        old.groups = {renamed.get(name, name): parts for name, parts in old.groups.items()}
    found: list[changes.Change] = []
    scope, upgrade = Scope(), Upgrade()
    for name in sorted({*old.groups, *new.groups}):
        before, now = old.load(name), new.load(name)
        found += changes.between(name, before, now)
        if now:
            scope.add(now.record, before.record if before else None)
        if before and now and (arguments.uses or are_two_builds(before.record, now.record)):
            upgrade.add(name, before.record, now.record)
    found += scope.leftovers()
    uses = parse_uses(arguments.uses, upgrade.advice)
    red = summary.verdict(found)
    still = sum(change.kind is changes.Kind.STILL_FAILING for change in found)
    conclusion = [red or "no regression and no lost coverage"]
    if still:
        conclusion.append(f"{still:,} still failing")
    sections = upgrade.opening(found, scope.caveats(), uses, arguments.all)
    sections += summary.sections(upgrade.details(found, uses), arguments.all)
    content = f"old: {old}\nnew: {new}", sections, "; ".join(conclusion + scope.caveats())
    if arguments.markdown:
        output.write(arguments.markdown, summary.markdown(*content), summary.MARKDOWN_OPENING.encode())
    print_result(summary.terminal(*content))
    return 1 if red else 0


def _two_builds(old: list[str], new: list[str]) -> dict[str, str]:
    """Maps old device names to new ones if each side has one label, as when comparing two builds."""
    sides = [[re.fullmatch(rf"(.*?-)??({SLUG})", name) for name in names] for names in (old, new)]
    labels = [{match[1] or "" if match else None for match in side} for side in sides]
    if any(len(side) != 1 or None in side for side in labels):
        return {}
    return {match[0]: f"{next(iter(labels[1]))}{match[2]}" for match in sides[0] if match}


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
        report = combine.load(self.groups[name], lone_shard=True)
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
