"""`gpucts doctor`: the devices of this host, and what can be checked on each."""

import argparse
from contextlib import closing

from gpucts import machine, options, summary
from gpucts.devices import Device, take_inventory
from gpucts.subsystem import subsystem_named, subsystem_names
from gpucts.trials import Tester
from gpucts.workers import WorkerFailure, Workers

_KINDS: dict[type, str] = {bool: "true/false", float: "number", str: "text"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_device_options(parser.add_argument)
    parser.add_argument("--facts", action="store_true", help="list what a known defect's region can name")


def run(arguments: argparse.Namespace) -> int:
    if arguments.facts:
        rows = [
            (subsystem, name, _KINDS.get(fact.kind, "model"), fact.meaning)
            for subsystem in subsystem_names()
            for name, fact in subsystem_named(subsystem).facts.items()
        ]
        print(*summary.table([("subsystem", "fact", "kind", "meaning"), *rows]), sep="\n")
        return 0
    with closing(Workers()) as workers:
        requests = options.requests(arguments)
        inventory = take_inventory(workers, requests, arguments.driver_library)
        devices = inventory.select(requests) if arguments.device else [inventory.cpu, *inventory.cards]
        healthy = [_examine(workers, device, arguments.call_timeout) for device in devices if device]
    for backend in ("cuda", "rocm") if not arguments.device else ():
        if not any(card.backend == backend for card in inventory.cards):
            print(f"no {backend} device: {inventory.why_no_card(backend)}")
    unusable_gpu = not arguments.device and not inventory.cards and machine.shown_backends()
    return 0 if healthy and all(healthy) and not unusable_gpu else 1


def _examine(workers: Workers, device: Device, call_timeout: float) -> bool:
    print(device)
    for key, value in device.environment.items():
        print(f"  {key}: {value}")
    healthy = True
    for name in subsystem_names():
        try:
            support = Tester(workers, device, subsystem_named(name), [], call_timeout).support
        except WorkerFailure as failure:
            print(f"  {name}: BROKEN: {failure}")
            healthy = False
            continue
        if support.unavailable:
            print(f"  {name}: cannot check anything: {support.unavailable}")
            continue
        print(f"  {name}: can check {', '.join(support.can)}")
        notes = [f"on a stand-in: {support.stand_in}"] if support.stand_in else []
        notes += [f"cannot check {feature}: {reason}" for feature, reason in support.cannot.items()]
        notes += [f"{key}: {value}" for key, value in support.findings.items()]
        for note in notes:
            print(f"    {note}")
    print()
    return healthy
