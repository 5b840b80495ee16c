"""`gpucts replay`: runs saved failures again and checks their results, on any device."""

import argparse
import sys
from pathlib import Path

from gpucts import registry
from gpucts.commands import saved as saved_calls
from gpucts.diagnosis.message import explain
from gpucts.engine.foreground import Foreground, parse_wrapper
from gpucts.engine.health import Unusable
from gpucts.engine.tester import Tester
from gpucts.errors import BadInput
from gpucts.host import Unsupported
from gpucts.known import entries
from gpucts.repro import reproducer
from gpucts.repro.reproducer import Reproducer
from gpucts.util.text import printable

_PASSES, _NOT_CHECKED, _FAILS = 0, 5, 1
_GIT_SKIPS, _GIT_ABORTS = 125, 128


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="FILE", help="a saved failure (.json), or a folder of them"
    )
    parser.add_argument(
        "--foreground",
        action="store_true",
        help="give the worker the terminal and no timeout, so that print and breakpoint() work",
    )
    parser.add_argument(
        "--wrap",
        metavar="COMMAND",
        help="the same, under a debugger or a sanitizer, as in 'gdb --args' or compute-sanitizer",
    )
    saved_calls.add_options(parser)
    parser.add_argument(
        "--git-bisect", action="store_true", help="use the exit codes that `git bisect run` expects"
    )


def run(arguments: argparse.Namespace) -> int:
    unusable = _GIT_ABORTS
    try:
        wrapper = [] if arguments.wrap is None else parse_wrapper(arguments.wrap)
        registry.add_folders(arguments.cases)
        calls = [reproducer.load(path) for path in saved_calls.files_in(arguments.paths)]
        if arguments.git_bisect:  # a bad file must end the bisection, not skip the commit
            entries.load_all(arguments.known)
        if not calls:
            print("no reproducer was found")
            return _GIT_ABORTS if arguments.git_bisect else _NOT_CHECKED
        unusable = _GIT_SKIPS  # from here on it is the build that is at fault, not the command
        with saved_calls.bench(arguments, *calls) as bench:
            statuses = {
                _replay(saved, t, arguments, wrapper) for saved in calls for t in bench.testers(saved)
            }
    except BadInput as error:
        if not arguments.git_bisect:
            raise
        print(printable(f"gpucts: {error}"), file=sys.stderr)
        return unusable
    status = _FAILS if _FAILS in statuses else max(statuses)
    return _GIT_SKIPS if arguments.git_bisect and status == _NOT_CHECKED else status


def _replay(saved: Reproducer, tester: Tester, arguments: argparse.Namespace, wrapper: list[str]) -> int:
    bisecting, seconds = arguments.git_bisect, arguments.repeat_timeout
    foreground = Foreground(tester.workers, wrapper) if wrapper or arguments.foreground else None
    checked = tester.subsystem.property_named(saved.property)
    place = printable(f"{saved.case} on {tester.device}")
    try:
        if foreground:  # someone is watching, so only a flaky input is repeated
            tester, seconds = foreground.for_inputs_of(tester), seconds if saved.flaky else 0
        result, runs = saved_calls.attempt(saved, tester, seconds)
    except Unsupported as reason:
        print(f"SKIPPED {place}: {reason}")
        return _NOT_CHECKED
    except Unusable as problem:
        print(f"FAILED {place}: {problem}")
        return _NOT_CHECKED if bisecting else _FAILS
    notes = [f"ran on a stand-in: {tester.support.stand_in}"] if tester.support.stand_in else []
    if result.failure:
        if runs > 1:
            notes.append(f"flaky: it failed in run {runs} of this replay")
        if result.failure.kind == "crash" and not wrapper:
            notes.append("for the native stack, add --wrap 'gdb -ex run -ex bt --args'")
        print(f"FAILED {printable(saved.case)}\n{explain(checked, tester.device, result.failure, notes)}")
        return _FAILS
    if foreground and foreground.complaint:
        print(f"FAILED {place}: the result shows nothing new, but {printable(foreground.complaint)}")
        return _FAILS
    if defects := [*result.tally.excused, *result.tally.steered]:
        notes.append(f"covered by known defect {', '.join(defects)}; --no-known shows the failure")
    elif saved.flaky:
        notes.append(f"it was flaky, and passed {runs} runs in a row")
    print(f"{'KNOWN' if defects else 'PASSED'} {place}", *notes, sep="\n  ")
    return _NOT_CHECKED if bisecting and result.tally.steered else _PASSES
