"""Records, on a GPU, the traces on which tests/allocator and tests/ipc test the models.

    PYTHONPATH=harness:reference:cases python tests/allocator/record_traces.py [FOLDER [SUBSYSTEM...]]

Each subsystem's file goes to FOLDER/SUBSYSTEM/traces.json.xz; the folder is tests/ by default.
"""

import json
import lzma
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from gpucts import known
from gpucts.devices import Request, take_inventory
from gpucts.subsystem import subsystem_named
from gpucts.trials import Tester
from gpucts.workers import Workers
from gpucts_cases.allocator import fixed
from gpucts_cases.allocator.plans import MODES, OPTIONS
from gpucts_cases.ipc.plans import TOUR
from gpucts_reference.allocator import MIB

TESTS = Path(__file__).parent.parent


def allocator_calls(settings):
    for name, steps in (fixed.SEQUENCES | {"outliving": fixed.OUTLIVING}).items():
        yield name, "sequence", {"steps": steps}
    yield (
        "combined",
        "sequence",
        {"settings": settings | OPTIONS["combined"], "steps": fixed.SEQUENCES["boundaries"]},
    )
    cycle = [
        {"size": size * MIB, "span": span, "stream": 0, "recorded": False}
        for size, span in ((40, 1), (2, "kept"))
    ]
    yield "cycle", "cycle", {"cycle": cycle, "rounds": 20}
    yield "release", "release", {"sizes": [1000, 50 * MIB], "rounds": 18}


def ipc_calls(settings):
    yield "tour", "sequence", {"steps": TOUR}
    yield "rounds", "rounds", {"words": [100, 3 * MIB], "owner": 0, "rounds": 14, "whole_card": True}


CALLS = {"allocator": allocator_calls, "ipc": ipc_calls}


def record(workers, device, name):
    subsystem = subsystem_named(name)
    host = Tester(workers, device, subsystem, [], 60).host
    chosen = {
        f"{mode} {title}": (kind, {"settings": settings} | call)
        for mode, settings in MODES.items()
        for title, kind, call in CALLS[name](settings)
    }
    for defect in known.load(subsystem.folder / known.FILE_NAME, name):
        if not defect.ceiling.steer:
            chosen[defect.id] = defect.witness_property, defect.witness

    def trace(kind, call):
        checked = subsystem.property_named(kind)
        observation = workers.run(checked.run, call, host, checked.worker(call), True, 60)
        return {"property": kind, "call": call, "observation": observation}

    apart = all(subsystem.property_named(kind).worker(call).fresh for kind, call in chosen.values())
    with ThreadPoolExecutor(len(chosen) if apart else 1) as pool:
        traces = dict(zip(chosen, pool.map(trace, *zip(*chosen.values(), strict=True)), strict=True))
    return {"recorded on": str(device), "traces": traces}


def main(folder=TESTS, *names):
    with closing(Workers()) as workers:
        requests = [Request.parse("auto")]
        device = take_inventory(workers, requests, None).select(requests)[0]
        if device.backend == "cpu":
            sys.exit("recording needs a GPU")
        for name in names or CALLS:
            path = Path(folder, name, "traces.json.xz")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(lzma.compress(json.dumps(record(workers, device, name)).encode()))


if __name__ == "__main__":
    main(*sys.argv[1:])
