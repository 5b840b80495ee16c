"""Writes the script for a failing program: the lines that ran, and the problem's own assertion."""

import pkgutil
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path

from gpucts.host import Host, Unsupported
from gpucts.listing import Listing, NoListing
from gpucts.workers import WorkerFailure
from gpucts_cases.kits.steps import journal
from gpucts_cases.kits.steps.bundle import helpers_for, names_in
from gpucts_cases.kits.steps.journal import Entry, Part
from gpucts_cases.kits.steps.lines import FOR_THE_CHECKS, indented, within
from gpucts_cases.kits.steps.report import failing_step
from gpucts_reference.problems import Problem, ProblemOfRounds

_FEW_CHECKS = (
    "The script lacks most of the suite's checks, so it may end without an error although the defect is "
    "present. After a run, `gpucts draft issue` writes one that fails."
)
_ASSIGNED = re.compile(r"\s*([\w, ]+)(?:\.\w+)? = ")


def write_script(listing: Listing, helpers: str, ending: Iterable[str] = (), dry_executor: str = "") -> None:
    """`helpers` is the module of the program's `Executor`. The `ending` follows the lines that ran.

    An offline script comes from a dry run of `dry_executor`, which is given as "module:Class".
    """
    if listing.offline:
        entries = _journal_of_dry_run(listing, dry_executor)
        listing.mismatch = replace(listing.mismatch, problem=None)  # its assertion needs observed values
        listing.notes.append(_FEW_CHECKS)
    else:
        entries = _journal_of(listing)
    problem = listing.mismatch.problem
    lines = [*_Printer(listing, entries).lines(), *ending]
    if "host" in names_in("\n".join(lines)):
        lines.insert(0, _host_line(listing.host))
    definitions = helpers_for("\n".join(lines), helpers)
    if "class Remote:" in definitions:  # each new process imports the script
        lines = ['if __name__ == "__main__":', *indented(lines)]
    listing.add(*definitions, "", "", *lines)
    listing.exact = True
    if problem:
        listing.raises = problem.raises or listing.raises
        listing.kind = "crash" if problem.shows_at_exit else listing.kind


def _journal_of(listing: Listing) -> list[Entry]:
    problem = listing.mismatch.problem
    if listing.kind == "wrong" and problem is None:
        raise NoListing
    until = Part.STEPS if problem else None
    if isinstance(problem, ProblemOfRounds):
        until = Part.DOUBLED_ROUND if problem.doubles_memory else Part.ROUND
    with tempfile.NamedTemporaryFile(prefix="gpucts-journal-") as file:
        with suppress(WorkerFailure, Unsupported):
            listing.run_again({"journal": {"path": file.name, "until": until and until.value}})
        entries = journal.read(Path(file.name))
    if not entries or (isinstance(problem, ProblemOfRounds) and entries[-1].part is not Part.COUNTERS):
        raise NoListing
    return entries


def _journal_of_dry_run(listing: Listing, executor_name: str) -> list[Entry]:
    if not executor_name:
        raise NoListing
    with tempfile.NamedTemporaryFile(prefix="gpucts-journal-") as file:
        call = listing.call | {"journal": {"path": file.name}, "dry run": True}
        executor = pkgutil.resolve_name(executor_name)(call, listing.host)
        if "rounds" in call:
            executor.run_round()
            executor.run([f"print({executor.counters})"])
        else:
            executor.play()
        entries = journal.read(Path(file.name))
    problem = listing.mismatch.problem
    if problem and problem.raises and (guarded := [entry for entry in entries if entry.guards]):
        # The error is the defect, so the last step that may raise it must not swallow it.
        guarded[-1].guards = [guard for guard in guarded[-1].guards if problem.raises not in guard]
    return entries


class _Printer:
    def __init__(self, listing: Listing, entries: list[Entry]) -> None:
        self._listing, self._entries, self._problem = listing, entries, listing.mismatch.problem
        self._reads = self._problem.reads if self._problem else ()
        # An assertion that reads the checks' records must not share them with the checks.
        self._with_checks = listing.with_checks and not self._reads
        self._names: set[str] = set()

    def lines(self) -> list[str]:
        """A line for the checks is shown too if it sets a variable that the script uses."""
        while True:
            if isinstance(self._problem, ProblemOfRounds):
                lines = [*self._repeated(self._problem)]
            elif self._listing.offline and "rounds" in self._listing.call:
                lines = [*self._shown(entry for entry in self._entries if entry.part is Part.SETUP)]
                lines += [
                    f"for _ in range({self._listing.call['rounds']}):",
                    *indented(self._first(Part.ROUND)),
                ]
            else:
                lines = [*(self._up_to(self._problem) if self._problem else self._up_to_the_error())]
            if (names := names_in("\n".join(lines))) <= self._names:
                return lines
            self._names |= names

    def _up_to(self, problem: Problem) -> Iterator[str]:
        number = failing_step(self._listing.call, self._listing.mismatch)
        first_pass = [entry for entry in self._entries if not entry.rounds]
        # The setup belongs to the program's start, and comes before anything can be remembered.
        before = [each for each in first_pass if each.number < max(number, each.part is Part.SETUP)]
        failing = [each for each in first_pass if each.number == number and each not in before]
        if problem.raises:
            failing = [
                replace(
                    entry, raised=False, guards=[each for each in entry.guards if problem.raises not in each]
                )
                for entry in failing
            ]
        elif problem.guard:
            failing = [
                replace(each, raised=False, guards=[problem.guard]) if each.raised else each
                for each in failing
            ]
        yield from self._shown(before)
        yield from problem.before_step()
        yield from self._shown(failing)
        yield from problem.assertion()

    def _up_to_the_error(self) -> Iterator[str]:
        """For an exception, a crash or a hang. If it came in a later round, a loop leads up to that."""
        entries = self._entries
        yield from self._shown(each for each in entries if not each.rounds or each.part is Part.SETUP)
        if (rounds := entries[-1].rounds) > 1:
            yield f"for _ in range({rounds - 1}):"
            yield from indented(self._first(Part.ROUND))
        if rounds:
            yield from self._shown(e for e in entries if e.rounds == rounds and e.part is not Part.SETUP)

    def _repeated(self, problem: ProblemOfRounds) -> Iterator[str]:
        yield from self._shown(entry for entry in self._entries if entry.part is Part.SETUP)
        yield from problem.loop(
            self._first(Part.ROUND), self._first(Part.DOUBLED_ROUND), self._entries[-1].code
        )

    def _first(self, kind_of_round: Part) -> list[str]:
        entries = [entry for entry in self._entries if entry.part is kind_of_round]
        return [*self._shown(entry for entry in entries if entry.rounds == entries[0].rounds)]

    def _shown(self, entries: Iterable[Entry]) -> Iterator[str]:
        number, steps = 0, self._listing.call["steps"]
        for entry in entries:
            if entry.only_for and entry.only_for not in self._names and not self._with_checks:
                continue
            lines = [
                line.removesuffix(FOR_THE_CHECKS) for line in entry.code.split("\n") if self._is_shown(line)
            ]
            if lines and entry.number not in (0, number) and entry.part is not Part.SETUP:
                number = entry.number
                yield f"# step {number}: {steps[number - 1]['op']}" if number <= len(steps) else "# cleanup"
            if lines:
                guards = ["contextlib.suppress(RuntimeError, OSError)"] if entry.raised else entry.guards
                yield from within(guards, lines)

    def _is_shown(self, line: str) -> bool:
        if (
            self._with_checks
            or not line.endswith(FOR_THE_CHECKS)
            or any(text in line for text in self._reads)
        ):
            return True
        assignment = _ASSIGNED.match(line)
        return bool(assignment and names_in(assignment[1]) & self._names)


def _host_line(host: Host) -> str:
    """The script's argument, if it has one, is the driver library."""
    given = {field.name: repr(value) for field in fields(host) if (value := getattr(host, field.name))}
    if host.library:
        given["library"] = f"sys.argv[1] if sys.argv[1:] else {host.library!r}"
    if host.cannot:
        given["cannot"] = f"dict.fromkeys({[*host.cannot]}, '')"
    return f"host = Host({', '.join(f'{name}={value}' for name, value in given.items())})"
