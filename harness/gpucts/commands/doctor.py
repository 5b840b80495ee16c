"""`gpucts doctor`: the devices of this host, and what can be checked on each."""

import argparse
from collections.abc import Iterator
from contextlib import closing

from gpucts.devices import Device
from gpucts.engine import registry
from gpucts.engine.health import Unfit
from gpucts.engine.inventory import take_inventory
from gpucts.engine.pool import Workers
from gpucts.engine.scratch import scratch_folder
from gpucts.engine.tester import Tester
from gpucts.errors import BadInput
from gpucts.reports.plaintext import printable, sized
from gpucts.session import options, terminal
from gpucts.session.coverage import feature_name
from gpucts.subsystem import Subsystem, Support

_OF_WORKERS = ("exception", "crash", "hang")
_KINDS: dict[type, str] = {bool: "true/false", float: "number", str: "text"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_device_options(parser.add_argument)
    parser.add_argument("--facts", action="store_true", help="list what a known defect's region can name")


def run(arguments: argparse.Namespace) -> int:
    registry.add_folders(arguments.cases)
    subsystems = [registry.subsystem_named(name) for name in registry.subsystem_names()]
    if arguments.facts:
        rows = [
            (subsystem.name, name, _KINDS.get(fact.kind, "model"), fact.meaning)
            for subsystem in subsystems
            for name, fact in subsystem.facts.items()
        ]
        rows += [(s.name, "quantity", "text", ", ".join([*s.quantities, *_OF_WORKERS])) for s in subsystems]
        rows.sort(key=lambda row: row[0])
        print(*terminal.table([("subsystem", "fact", "kind", "meaning"), *rows]), sep="\n")
        return 0
    with scratch_folder() as scratch, closing(Workers(scratch=scratch)) as workers:
        options.start_workers(arguments, workers)
        requests = options.requests(arguments)
        inventory = take_inventory(workers, requests, arguments.driver_library)
        if arguments.device:
            inventory.select(requests)  # a missing device is bad usage, and one that is unfit is a finding
        try:
            devices, problems = inventory.admit(requests, workers, arguments.call_timeout)
        except BadInput as error:
            devices, problems = [], {"": str(error)}
        if not arguments.device and inventory.cpu and inventory.cpu not in devices:
            devices.insert(0, inventory.cpu)
        healthy = [
            _examine(workers, device, subsystems, arguments.call_timeout)
            for device in devices
            if device.slug not in problems
        ]
    for backend in ("cuda", "rocm") if not arguments.device else ():
        if not any(card.backend == backend for card in inventory.cards):
            print(printable(f"no {backend} device: {inventory.why_no_card(backend)}"))
    for problem in problems.values():
        print(printable(f"BROKEN: {problem}"))
    return 0 if all(healthy) and not problems else 1


def _examine(workers: Workers, device: Device, subsystems: list[Subsystem], call_timeout: float) -> bool:
    lines = [str(device), *(f"  {key}: {value}" for key, value in device.environment.items())]
    lines += [f"  free memory: {sized(device.room)}"] if device.context_bytes else []
    healthy = True
    for subsystem in subsystems:
        try:
            support = Tester(workers, device, subsystem, [], call_timeout).support
            lines += _support(subsystem, support)
            healthy &= not support.missing
        except Unfit as problem:
            lines.append(f"  {subsystem.name}: BROKEN: {problem}")
            healthy = False
    print(printable("\n".join(lines)), end="\n\n")
    return healthy


def _support(subsystem: Subsystem, support: Support) -> Iterator[str]:
    if support.unavailable:
        yield f"  {subsystem.name}: cannot check anything: {support.unavailable}"
        return
    yield f"  {subsystem.name}: can check {', '.join(support.can)}"
    if support.stand_in:
        yield f"    on a stand-in: {support.stand_in}"
    for feature, reason in support.cannot.items():
        yield f"    {'BROKEN:' if feature in support.missing else 'cannot check'} {feature}: {reason}"
    yield from (f"    {key}: {value}" for key, value in support.findings.items())
    if features := [f"{subsystem.name}:{feature_name(feature)}" for feature in subsystem.features]:
        yield f"    for --require: {' '.join(features)}"
