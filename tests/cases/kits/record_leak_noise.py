"""Records on a card what the leak gauges do in healthy rounds, idle and beside a tenant. Takes 40 s.

python tests/cases/kits/record_leak_noise.py [FILE]
"""

import importlib
import json
import lzma
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from gpucts.engine.inventory import Request, take_inventory
from gpucts.engine.pool import Workers
from gpucts.registry import subsystem_named
from gpucts.workers import WorkerSpec
from gpucts_cases.allocator.generate.rounds import release_steps
from gpucts_cases.driver import Driver
from gpucts_cases.ipc.saved import share_each
from gpucts_cases.kits.steps.step import to_data
from gpucts_cases.vmm.generate import scenarios

SAMPLE = Path(__file__).with_name("leak_noise.json.xz")
MIB = 2**20
ROUNDS = {
    "vmm": "gpucts_cases.vmm.worker.sequence:SequenceExecutor",
    "allocator": "gpucts_cases.allocator.worker.rounds:ReleaseExecutor",
    "ipc": "gpucts_cases.ipc.worker.rounds:FootprintExecutor",
}


def record_rounds(request, host):
    """In a worker: each gauge's level after each round, from the first on."""
    module, _, name = request["class"].partition(":")
    levels, times = [], []
    with closing(getattr(importlib.import_module(module), name)(request["call"], host)) as rounds:
        while len(times) < 2 or (times[-1] - times[0] < request["seconds"] and len(times) < 2000):
            rounds.run_round()
            levels.append(rounds.read_counters())
            times.append(time.monotonic())
    gauges = {gauge: [each[gauge] - levels[0][gauge] for each in levels] for gauge in levels[0]}
    return {"round seconds": (times[-1] - times[0]) / (len(times) - 1), "gauges": gauges}


def be_a_tenant(request, host):
    """In a worker: holds up to 3 GiB that come and go, and notes when the card's level changes."""
    driver, chance = Driver(host.backend, host.library, host.index), random.Random(0)
    blocks, changes, started = [], [], time.monotonic()
    while (now := time.monotonic() - started) < request["seconds"]:
        if blocks and (len(blocks) == 3 or chance.random() < 0.5):
            driver.free(blocks.pop(chance.randrange(len(blocks))))
        else:
            blocks.append(driver.malloc(chance.randint(1, 512) * 2 * MIB))
        free, total = driver.memory_info()
        changes.append([round(now, 4), total - free])
        time.sleep(chance.expovariate(1 / 0.2))
    return {"changes": changes}


def leak_calls():
    gauges = ["fds", "address space", "device memory"]
    for name, parts in (
        ("ranges", (scenarios.grow_and_remap, scenarios.aliases)),
        ("sharing", (scenarios.shared_in_one_process, scenarios.shared_both_ways)),
    ):
        yield "vmm", "leaks", name, scenarios.call_of(*parts, least_chunk=2 * MIB, gauges=gauges)
    for mode in "expandable", "classic":
        given = {"settings": {"expandable_segments": mode == "expandable"}, "rounds": 24}
        yield (
            "allocator",
            "release",
            mode,
            given | {"steps": to_data(release_steps([1000, MIB, MIB, 3 * MIB, 50 * MIB]))},
        )
        yield (
            "ipc",
            "rounds",
            mode,
            given | {"steps": to_data(share_each([100, 3 * MIB], 0)), "whole_card": True},
        )


def main(path=SAMPLE):
    with closing(Workers()) as workers, ThreadPoolExecutor(8) as threads:
        requests = [Request.parse("auto")]
        device = take_inventory(workers, requests, None).select(requests)[0]
        host = device.host(cannot={"kernels": device.stand_in} if device.stand_in else {})

        def run(function, spec, **request):
            return workers.run(f"record_leak_noise:{function}", request, host, spec, True, 60)

        def record(name, kind, title, call, seconds):
            spec = replace(subsystem_named(name).property_named(kind).worker(call), fresh=True)
            return f"{name} {title}", run(
                "record_rounds", spec, call=call, seconds=seconds, **{"class": ROUNDS[name]}
            )

        idle = dict(record(*each, 2) for each in leak_calls())
        tenant = threads.submit(run, "be_a_tenant", WorkerSpec(fresh=True), seconds=11)
        beside = dict(record(*each, 1) for each in leak_calls())
        noise = {
            "recorded on": str(device),
            "idle": idle,
            "beside": beside,
            "tenant": tenant.result()["changes"],
        }
    Path(path).write_bytes(lzma.compress(json.dumps(noise).encode()))


if __name__ == "__main__":
    main(*sys.argv[1:])
