"""`gpucts bisect`: finds the torch build that introduced or fixed a saved failure."""

import argparse
import copy
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial

from gpucts import registry
from gpucts.commands import saved as saved_calls
from gpucts.engine.health import Unusable
from gpucts.engine.results import Failure
from gpucts.errors import BadInput
from gpucts.host import Unsupported
from gpucts.known import entries
from gpucts.known.entries import KnownDefect
from gpucts.repro import migration, reproducer
from gpucts.repro.reproducer import Reproducer
from gpucts.session.options import requests, user_path
from gpucts.triage import builds
from gpucts.triage.builds import Build
from gpucts.util.text import printable

_COMPARISON = "https://github.com/pytorch/pytorch/compare/{}...{}"


@dataclass(frozen=True)
class BuildResult:
    fails: bool
    environment: Mapping[str, str]

    @property
    def version(self) -> str:
        return self.environment.get("torch", "no torch")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=user_path, metavar="FILE", help="a saved failure (.json)")
    kinds = "oldest first: a Python, a wheel, a pip requirement, or nightlies as in 2026-01-05..2026-02-01"
    parser.add_argument("builds", nargs="+", metavar="BUILD", help=kinds)
    parser.add_argument(
        "--index",
        action="append",
        default=[],
        metavar="URL",
        help="a package index to install from; repeatable",
    )
    parser.add_argument(
        "--cache-dir",
        type=user_path,
        metavar="DIR",
        help="where to keep the installed builds (default: ~/.cache/gpucts/builds)",
    )
    saved_calls.add_options(parser)
    parser.epilog = (
        "Here --python is the Python, as a path or a version, that new environments are made from."
    )


def run(arguments: argparse.Namespace) -> int:
    registry.add_folders(arguments.cases)
    saved, found = reproducer.load(arguments.file), builds.parse(arguments.builds, arguments.index)
    entries.load_all(arguments.known)
    if len(found) < 2:
        raise BadInput("bisect needs at least two builds")

    @cache
    def test(place: int) -> BuildResult | None:
        try:
            tested = _test(saved, found[place], arguments)
        except (builds.Uninstallable, Unsupported, Unusable) as reason:
            _say(f"{found[place].name}: skipped: {reason}")
            return None
        _say(f"{found[place].name}: {'fails' if tested.fails else 'passes'}, with torch {tested.version}")
        return tested

    first, last = narrow(len(found), test)
    if first >= last or not (old := test(first)) or not (new := test(last)):
        _say("fewer than two of the builds could be tested")
        return 5
    if old.fails == new.fails:
        ends = f"both {found[first].name} and {found[last].name}"
        _say(f"no change between the ends: it {'fails' if old.fails else 'passes'} on {ends}")
        return 1
    commits = [end.environment.get("torch_commit", "") for end in (old, new)]
    commits = [commit if re.fullmatch("[0-9a-f]{7,40}", commit) else "" for commit in commits]
    for end, commit in zip((old, new), commits, strict=True):
        _say(f"torch {end.version} " + (f"is commit {commit}" if commit else "does not name its commit"))
    tags = ("v" + ".".join(re.findall(r"\d+", end.version)[:3]) for end in (old, new))
    if commits[0] and commits[0] == commits[1]:
        _say("both are the same commit, so the difference is in the build or in the libraries that it uses")
    else:
        _say(_COMPARISON.format(*(commits if all(commits) else tags)))
    if between := [build.name for build in found[first + 1 : last]]:
        _say(f"between them, these could not be tested: {', '.join(between)}")
    names = [f"{found[place].name} (torch {end.version})" for place, end in ((first, old), (last, new))]
    _say(f"the failure {'goes' if old.fails else 'comes'} between {names[0]} and {names[1]}")
    return 0


def narrow(count: int, test: Callable[[int], BuildResult | None]) -> tuple[int, int]:
    """Returns the closest two testable builds that differ, or else the outermost two testable builds."""
    first = next((place for place in range(count) if test(place)), count)
    last = next((place for place in range(count - 1, first, -1) if test(place)), first)
    old, new = (test(place) if first < last else None for place in (first, last))
    while old and new and old.fails != new.fails:
        inner = sorted(range(first + 1, last), key=lambda place: abs(2 * place - first - last))
        middle, tested = next(((place, j) for place in inner if (j := test(place))), (first, None))
        if tested is None:
            break
        first, last = (middle, last) if tested.fails == old.fails else (first, middle)
    return first, last


def _test(saved: Reproducer, build: Build, arguments: argparse.Namespace) -> BuildResult:
    own, cache = copy.copy(arguments), arguments.cache_dir or builds.default_cache()
    on_rocm = requests(arguments, saved.device)[0].backend == "rocm"
    source = builds.Source(arguments.index, saved.environment.get("architecture", "") if on_rocm else None)
    own.python = builds.installed(build, cache, source, arguments.python or sys.executable)
    try:
        with saved_calls.bench(own, saved) as bench:
            tester, is_saved = (
                next(bench.testers(saved)),
                partial(_is_saved_failure, saved, bench.entry_of(saved)),
            )
            result, _ = saved_calls.attempt(saved, tester, arguments.repeat_timeout, is_saved)
    except BadInput as error:
        raise Unsupported(str(error).partition("\n")[0]) from error
    if result.tally.steered:
        raise Unsupported(f"not run, because it would trigger known defect {', '.join(result.tally.steered)}")
    fails = bool(result.failure and is_saved(result.failure))
    if result.failure and not fails and not result.tally.results:  # which may hide the saved failure
        raise Unsupported(f"it fails in another way: {result.failure.mismatches[0].message.splitlines()[0]}")
    return BuildResult(fails, tester.device.environment)


def _is_saved_failure(saved: Reproducer, entry: KnownDefect | None, failure: Failure) -> bool:
    quantities = [mismatch.quantity for mismatch in failure.mismatches]
    if entry:
        return any(map(entry.region.concerns, quantities))
    if saved.quantities:
        return any(quantity in saved.quantities for quantity in quantities)
    return any(migration.may_concern(saved.message, quantity) for quantity in quantities)


def _say(line: str) -> None:
    print(printable(line), flush=True)
