"""`gpucts replay`: judge saved calls again, on any device."""

import argparse
from contextlib import closing
from pathlib import Path

from gpucts import known, options, reproducer
from gpucts.devices import take_inventory
from gpucts.diagnosis import explain
from gpucts.errors import BadInput
from gpucts.host import Unsupported
from gpucts.reproducer import Reproducer
from gpucts.subsystem import subsystem_named
from gpucts.trials import Tester
from gpucts.workers import WorkerFailure, Workers

_PASSES, _NOT_JUDGED, _FAILS = 0, 5, 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="FILE", help="a reproducer, or a folder of them"
    )
    options.add_device_options(parser.add_argument)
    options.add_known_options(parser.add_argument)


def run(arguments: argparse.Namespace) -> int:
    paths = [
        file
        for path in arguments.paths
        for file in (sorted(path.rglob("*.json")) if path.is_dir() else [path])
    ]
    if not paths:
        print("no reproducer was found")
        return _NOT_JUDGED
    saved_calls = [reproducer.load(path) for path in paths]
    defects = known.load_all(arguments.known or [])
    wanted = [options.requests(arguments, default=saved.device) for saved in saved_calls]
    statuses = set()
    with closing(Workers()) as workers:
        inventory = take_inventory(
            workers, [r for requests in wanted for r in requests], arguments.driver_library
        )
        try:
            devices = [inventory.select(requests) for requests in wanted]
        except BadInput as error:
            hint = (
                "" if arguments.device else ". That is where the call was saved; choose another with --device"
            )
            raise BadInput(f"{error}{hint}") from error
        for saved, chosen in zip(saved_calls, devices, strict=True):
            granted = defects if saved.grant_known and not arguments.no_known else []
            for device in chosen:
                tester = Tester(
                    workers, device, subsystem_named(saved.subsystem), granted, arguments.call_timeout
                )
                statuses.add(_replay(saved, tester))
                workers.retire_all()
    return _FAILS if _FAILS in statuses else max(statuses)


def _replay(saved: Reproducer, tester: Tester) -> int:
    checked = tester.subsystem.property_named(saved.property)
    place = f"{saved.case} on {tester.device}"
    try:
        if tester.support.unavailable:
            raise Unsupported(tester.support.unavailable)
        trial = tester.attempt(checked, saved.call)
    except Unsupported as reason:
        print(f"SKIPPED {place}: {reason}")
        return _NOT_JUDGED
    except WorkerFailure as failure:
        print(f"FAILED {place}: the device could not be surveyed: {failure}")
        return _FAILS
    notes = [f"ran on a stand-in: {tester.support.stand_in}"] if tester.support.stand_in else []
    if trial.failure:
        print(f"FAILED {saved.case}\n{explain(checked, tester.device, trial.failure, notes)}")
        return _FAILS
    if defects := [*trial.tally.excused, *trial.tally.steered]:
        notes.append(f"known defect {', '.join(defects)}; --no-known shows it")
    print(f"{'KNOWN' if defects else 'PASSED'} {place}", *notes, sep="\n  ")
    return _PASSES
