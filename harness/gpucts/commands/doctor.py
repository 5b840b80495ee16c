"""`gpucts doctor`: shows this host's devices, and what can be checked on each."""

import argparse
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

from gpucts import registry
from gpucts.commands import run_options, vocabulary
from gpucts.commands.list import selected_ids
from gpucts.devices import Device
from gpucts.engine.health import Unusable
from gpucts.engine.inventory import Inventory
from gpucts.engine.pool import Workers
from gpucts.engine.scratch import scratch_folder
from gpucts.engine.tester import Tester
from gpucts.errors import BadInput
from gpucts.known import entries
from gpucts.reports.coverage import feature_name
from gpucts.session import options
from gpucts.session.terminal import table
from gpucts.subsystem import Subsystem, Support
from gpucts.util.text import printable, sized

_WIDTH = 100
_MAX_NOTE_LINES = 2

_Probed = list[tuple[Subsystem, Support | Unusable]]
"""Each subsystem with the result of its feature probe on one device."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    run_options.add_arguments(parser, verbose="also show versions, every feature, and why one is lacking")
    parser.epilog = "It takes every option of `gpucts run`, and ignores those that only shape a run."
    parser.add_argument(
        "--facts", action="store_true", help="list the facts and problem codes that a known defect can name"
    )


def run(arguments: argparse.Namespace) -> int:
    line = arguments.command_line
    if arguments.leftovers:  # only pytest can tell whether a run would accept them
        selected_ids([word for word in line.words if word != "--facts"])
    registry.add_folders(arguments.cases)
    required = [*dict.fromkeys(map(options.requirement, arguments.require))]
    names = [*arguments.subsystem, *(each.partition(":")[0] for each in required)]
    names = names if arguments.subsystem else [*registry.subsystem_names()]
    subsystems = [registry.subsystem_named(name) for name in dict.fromkeys(names)]
    if arguments.facts:
        _print(vocabulary.lines(subsystems))
        return 0
    entries.load_all(arguments.known)
    if line.file:
        _print([f"settings from {line.file}"])
    with scratch_folder() as scratch, closing(Workers(scratch=scratch)) as workers:
        options.start_workers(arguments, workers)
        inventory = options.find_devices(arguments, workers, options.requests(arguments))
        devices, blockers = _usable_devices(inventory, workers, arguments)
        for device in devices:
            probed = [(each, _probe(workers, device, each, arguments.call_timeout)) for each in subsystems]
            _print([*(_details if arguments.verbose else _summary)(device, probed), ""])
            blockers += _blockers(device, probed)
            if arguments.device or device.backend != "cpu" or not inventory.cards:  # a run would use it
                blockers += _unmet(required, device, probed)
    for backend in ("cuda", "rocm") if not arguments.device else ():
        if not any(gpu.backend == backend for gpu in inventory.cards):
            _print(_wrapped(f"no {backend} device: {inventory.why_no_gpu(backend)}"))
    _print(f"BROKEN: {blocker}" for blocker in blockers)
    if devices and not arguments.verbose:
        _print(["--verbose shows versions, the features for --require, and why a feature is lacking."])
    return 1 if blockers else 0


def _usable_devices(
    inventory: Inventory, workers: Workers, arguments: argparse.Namespace
) -> tuple[list[Device], list[str]]:
    """Returns the devices that work, and what is wrong with the others."""
    requests = options.requests(arguments)
    if arguments.device:
        inventory.select(requests)  # raises for a device that does not exist, which is bad usage
    try:
        devices, problems = inventory.admit(requests, workers, arguments.call_timeout)
    except BadInput as error:
        devices, problems = [], {"": str(error)}
    if not arguments.device and inventory.cpu and inventory.cpu not in devices:
        devices.insert(0, inventory.cpu)
    return [device for device in devices if device.slug not in problems], [*problems.values()]


def _probe(workers: Workers, device: Device, subsystem: Subsystem, call_timeout: float) -> Support | Unusable:
    try:
        return Tester(workers, device, subsystem, [], call_timeout).support
    except Unusable as problem:
        return problem


def _blockers(device: Device, probed: _Probed) -> Iterator[str]:
    """Yields everything that would make a run on this device red, whatever its cases find."""
    for subsystem, support in probed:
        if isinstance(support, Unusable):
            yield f"{subsystem.name} on {device.name}: {support}"
        else:
            for feature, reason in support.missing.items():
                yield f"{feature} is missing from {subsystem.name} on {device.name}: {reason}"


def _unmet(required: Sequence[str], device: Device, probed: _Probed) -> Iterator[str]:
    """Yields what --require names and the device lacks."""
    supports = {subsystem.name: support for subsystem, support in probed if isinstance(support, Support)}
    for requirement in required:
        name, _, feature = requirement.partition(":")
        if support := supports.get(name):
            lacking = {feature_name(each): reason for each, reason in support.cannot.items()}
            if reason := support.unavailable or lacking.get(feature):
                yield f"{requirement} is required, but cannot be checked on {device.name}: {reason}"


def _summary(device: Device, probed: _Probed) -> Iterator[str]:
    yield from _wrapped(str(device))
    if device.backend != "cpu":
        about = [f"{key} {device.environment[key]}" for key in ("architecture", "driver", "runtime")]
        yield f"  {', '.join(about)}, {sized(device.room)} of memory free"
    rows = [("subsystem", "status", "features", "notes")]
    rows += [(subsystem.name, *_row(device, support)) for subsystem, support in probed]
    for start, (*_, note) in zip(_first_columns(rows), rows, strict=True):
        yield from _wrapped(start + note, indent=len(start), max_lines=_MAX_NOTE_LINES)


def _first_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns each row without its last column, padded to where that column starts."""
    lines = table([row[:-1] for row in rows])
    return [f"  {line:{max(map(len, lines))}}  " for line in lines]


def _row(device: Device, support: Support | Unusable) -> tuple[str, str, str]:
    """Returns a subsystem's status, its count of features, and a note."""
    if isinstance(support, Unusable):
        return "BROKEN", "-", "see below"
    if support.unavailable:
        return "skipped", "-", support.unavailable
    notes = []
    if support.stand_in and support.stand_in != device.stand_in:
        notes.append(f"on a stand-in: {support.stand_in}")
    if support.cannot:
        notes.append(f"cannot check {', '.join(support.cannot)}")
    features = f"{len(support.can)} of {len(support.can) + len(support.cannot)}"
    return "BROKEN" if support.missing else "ready", features, "; ".join(notes)


def _details(device: Device, probed: _Probed) -> Iterator[str]:
    yield str(device)
    yield from (f"  {key}: {value}" for key, value in device.environment.items())
    if device.context_bytes:
        yield f"  free memory: {sized(device.room)}"
    for subsystem, support in probed:
        if isinstance(support, Unusable):
            yield f"  {subsystem.name}: BROKEN: see below"
        elif support.unavailable:
            yield f"  {subsystem.name}: cannot check anything: {support.unavailable}"
        else:
            yield from _features(subsystem, support)


def _features(subsystem: Subsystem, support: Support) -> Iterator[str]:
    yield f"  {subsystem.name}: can check {', '.join(support.can)}"
    if support.stand_in:
        yield f"    on a stand-in: {support.stand_in}"
    for feature, reason in support.cannot.items():
        yield f"    {'BROKEN:' if feature in support.missing else 'cannot check'} {feature}: {reason}"
    yield from (f"    {key}: {value}" for key, value in support.findings.items())
    if features := [f"{subsystem.name}:{feature_name(feature)}" for feature in subsystem.features]:
        yield f"    for --require: {' '.join(features)}"


def _wrapped(line: str, indent: int = 2, max_lines: int | None = None) -> list[str]:
    return textwrap.wrap(
        line,
        _WIDTH,
        subsequent_indent=" " * indent,
        max_lines=max_lines,
        placeholder=" ...",
        break_on_hyphens=False,
    )


def _print(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line), flush=True)
