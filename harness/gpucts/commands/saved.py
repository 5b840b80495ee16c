"""Shared by replay, draft and bisect: finds the devices for a saved failure, and runs it on them."""

import argparse
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from gpucts.engine import implementations
from gpucts.engine.pool import Workers
from gpucts.engine.results import CallResult, Failure
from gpucts.engine.scratch import scratch_folder
from gpucts.engine.tester import Tester
from gpucts.errors import BadInput
from gpucts.host import Unsupported
from gpucts.known import entries
from gpucts.known.entries import KnownDefect
from gpucts.registry import subsystem_named
from gpucts.repro import repeats
from gpucts.repro.reproducer import Reproducer
from gpucts.session import options

_SECONDS_IF_STEADY = 5


def add_options(parser: argparse.ArgumentParser) -> None:
    options.add_device_options(parser.add_argument)
    options.add_known_options(parser.add_argument)
    parser.add_argument(
        "--repeat-timeout",
        type=float,
        default=60.0,
        metavar="S",
        help="seconds to spend on repeating a flaky failure (default: 60)",
    )


def applicable_defects(
    saved: Reproducer, defects: Sequence[KnownDefect], arguments: argparse.Namespace
) -> list[KnownDefect]:
    """Returns those named with --known, and the shipped ones unless the failure was saved without them."""
    named = {str(path) for path in arguments.known}
    return [] if arguments.no_known else [d for d in defects if saved.grant_known or d.source in named]


def runs(saved: Reproducer, tester: Tester, seconds: float) -> Iterator[CallResult]:
    """Repeats the input often enough to show that the failure is gone, or until the time is up."""
    if tester.support.unavailable:
        raise Unsupported(tester.support.unavailable)
    end = time.monotonic() + (seconds if saved.flaky else min(seconds, _SECONDS_IF_STEADY))
    for _ in range(repeats.needed(saved.flaky)):
        yield tester.attempt(tester.subsystem.property_named(saved.property), saved.call)
        if time.monotonic() >= end:
            return


def attempt(
    saved: Reproducer, tester: Tester, seconds: float, is_sought: Callable[[Failure], bool] = bool
) -> tuple[CallResult, int]:
    """Returns the first matching failure, or else the most informative result, and the number of runs.

    Raises Unsupported or Unusable if the input could not be checked.
    """
    results: list[CallResult] = []
    for result in runs(saved, tester, seconds):
        results.append(result)
        tally = result.tally
        if (result.failure and is_sought(result.failure)) or tally.steered:
            return result, len(results)
        if not (result.failure or tally.judged or tally.results or tally.excused):
            raise Unsupported("the input gave no result to check")
    result = max(results, key=lambda result: (bool(result.tally.excused), result.tally.results))
    needed = repeats.needed(saved.flaky)
    if saved.flaky and len(results) < needed and not result.tally.excused:
        raise Unsupported(
            f"it was flaky, and passed {len(results)} of the {needed} runs needed to show that it is fixed; "
            "a higher --repeat-timeout gives time for the rest"
        )
    return result, len(results)


def files_in(paths: Sequence[Path]) -> list[Path]:
    """Expands folders into reproducer files. For a report folder, these are its saved failures."""
    found = []
    for path in paths:
        is_report_folder = path.is_dir() and any(path.glob("run-*.json"))
        folder = path / "failures" if is_report_folder else path
        found += sorted(folder.rglob("*.json")) if path.is_dir() else [path]
    return found


class Bench:
    """The workers and devices on which to run some saved failures."""

    def __init__(
        self, workers: Workers, scratch: Path, arguments: argparse.Namespace, calls: Sequence[Reproducer]
    ) -> None:
        self._workers, self._arguments = workers, arguments
        self._scratch = scratch if len(calls) > 1 else None
        self._defects = entries.load_all(arguments.known)
        for saved in calls:
            implementations.require_for_replay(saved, arguments.impl)
        options.start_workers(arguments, workers)
        requests = [request for saved in calls for request in options.requests(arguments, saved.device)]
        self._inventory = options.find_devices(arguments, workers, requests)
        try:
            self._inventory.select(requests)
        except BadInput as error:
            hint = ". That is the device on which the failure was saved; choose another with --device"
            raise BadInput(f"{error}{'' if arguments.device else hint}") from error
        self._admitted, problems = self._inventory.admit(requests, workers, arguments.call_timeout)
        if problems:
            raise BadInput("\n".join(problems.values()))

    def testers(self, saved: Reproducer) -> Iterator[Tester]:
        slugs = {d.slug for d in self._inventory.select(options.requests(self._arguments, saved.device))}
        known = applicable_defects(saved, self._defects, self._arguments)
        for device in [device for device in self._admitted if device.slug in slugs] or self._admitted:
            yield Tester(
                self._workers,
                device,
                subsystem_named(saved.subsystem),
                known,
                self._arguments.call_timeout,
                scratch=self._shared_with(saved),
                allow_faults=self._arguments.allow_gpu_faults,
                switched_off=[defect for defect in self._defects if not any(defect is d for d in known)],
            )
            self._workers.retire_all()

    def _shared_with(self, saved: Reproducer) -> Path | None:
        """Returns where failures with the same known defects share feature probes and hangs, as in a run."""
        if folder := self._scratch and self._scratch / f"grant-known-{saved.grant_known}":
            folder.mkdir(exist_ok=True)
        return folder

    def on_the_cpu(self, saved: Reproducer) -> Tester | None:
        cpu, subsystem = self._inventory.cpu, subsystem_named(saved.subsystem)
        return Tester(self._workers, cpu, subsystem, [], self._arguments.call_timeout) if cpu else None

    def entry_of(self, saved: Reproducer) -> KnownDefect | None:
        """Returns the known defect whose own reproducer this is, if any."""
        return next((d for d in self._defects if saved.case == f"{d.subsystem}.known.{d.id}"), None)


@contextmanager
def bench(arguments: argparse.Namespace, *calls: Reproducer) -> Iterator[Bench]:
    with scratch_folder() as scratch, closing(Workers(scratch=scratch)) as workers:
        yield Bench(workers, scratch, arguments, calls)
