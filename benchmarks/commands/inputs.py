"""Made-up inputs of any size: reports, known-defect files, memory snapshots and a user's own functions."""

import pickle
import random

from gpucts.record import Axis, CaseResult, ErrorMap, Outcome, RunRecord, WorstError
from gpucts.reports import junit, replays, reportdir

SUBSYSTEMS, CASES, DEFECTS, MAPS, MAP_SIDE = 6, 600, 100, 8, 42
"""About the size of a whole run on a GPU."""
STARTED = "2030-01-01T01:00:00+00:00"
SEED = 123456789

OWN_IGAMMA = """
import torch

def igamma(a, x):
    return torch.special.gammainc(a.double(), x.double()).to(torch.result_type(a, x))
"""

_OPERATOR = """
import numpy as np
from gpucts_cases.kits.elementwise.operator import Domain, Elementwise

def kernel(x):
    return x.exp()

OPERATOR = Elementwise(np.exp, {"x": Domain(-20, 20)})
"""

_DEFECT = """
[[defect]]
id = "site-{number}"
subsystem = "igamma"
summary = "P loses three digits for x near {number}"
scope = {{ backends = ["rocm"] }}
region = {{ quantity = "P", x = {{ min = {number}, max = {number}.5 }} }}
ceiling = {{ relative = 1e-4 }}
witness.property = "values"
witness.call.functions = ["P"]
witness.call.dtype = "float32"
witness.call.a = {{ array = [1], dtype = "float32" }}
witness.call.x = {{ array = [{number}], dtype = "float32" }}
"""


def write_operators(folder, count):
    folder.mkdir()
    for number in range(count):
        (folder / f"own{number}.py").write_text(_OPERATOR)


def write_known_defects(path, count):
    path.write_text("version = 2\n" + "".join(_DEFECT.format(number=n + 1) for n in range(count)))


def write_snapshot(path, events):
    """Steps of a job whose activations vary in size, and are freed in reverse. An allocation is 3 events."""
    rng, trace, segment = random.Random(0), [], {"addr": 2**40, "size": 2**30, "stream": 0}
    trace.append({"action": "segment_alloc", **segment})
    while len(trace) < events:
        blocks, address = [], segment["addr"]
        for _ in range(100):
            size = 512 * rng.randint(1, 2 ** rng.randint(1, 14))
            frames = [{"filename": "model.py", "line": rng.randrange(500), "name": "forward"}]
            blocks.append({"addr": address, "size": size, "stream": 0, "frames": frames})
            address += size
        trace += [{"action": "alloc", **block} for block in blocks]
        for block in reversed(blocks):
            trace += [{"action": action, **block} for action in ("free_requested", "free_completed")]
    trace.append({"action": "segment_free", **segment})
    path.write_bytes(pickle.dumps({"segments": [], "device_traces": [trace]}))


def write_fleet(folder, devices, nights):
    """Writes `folder`/nightN/shardN. Every fourth device ran in two shards."""
    for device in range(devices):
        _write_shards(folder, device, nights)


def _made_up_case(name, number, rng):
    case = CaseResult(f"part{number % SUBSYSTEMS}.values.variant{number}.float32", Outcome.PASSED)
    case.seconds, case.examples = round(rng.random(), 3), 200
    case.judged = {"checks": 400, "elements": rng.randrange(10**7)}
    where = f"result[7] = {rng.random()} ({rng.random().hex()}), allowed " + f"{rng.random()}, " * 7
    case.worst = WorstError(rng.random() / 4, where)
    if number < DEFECTS or rng.random() < 0.01:
        known = number < DEFECTS
        case.outcome, case.defect = (Outcome.KNOWN, f"defect-{number}") if known else (Outcome.FAILED, None)
        case.reproducer = f"{'known' if known else 'failures'}/{name}/{case.id}.json"
        case.input, case.cause = f"values, float32\nx {rng.random()}", f"values: wrong q{number % 5}"
        case.replay = [] if known else [case.reproducer]
        case.message = where if known else f"{case.input}\n  {where}\n  {replays.note(case.replay)}"
    return case


def _made_up_map(rng):
    edges = tuple(10.0 ** (n - MAP_SIDE // 2) for n in range(MAP_SIDE + 1))
    errors = {f"{x},{y}": round(rng.random(), 3) for x in range(MAP_SIDE) for y in range(MAP_SIDE)}
    known = {cell: f"defect-{n % 7}" for n, cell in enumerate(errors) if n % 9 == 0}
    return ErrorMap(Axis("a", edges), Axis("x", edges), errors, known)


def _write_shards(folder, device, nights):
    """Three different runs of the device take turns, so that each night has changes."""
    shards = 2 if device % 4 == 0 else 1
    for turn in range(min(3, nights)):
        rng = random.Random(f"{device} {turn}")
        for shard in range(1, shards + 1):
            record = RunRecord(("cuda-0", "rocm-0")[device % 2], f"host{device}", STARTED, 1, "nightly", SEED)
            record.shard = (shard, shards) if shards > 1 else None
            record.environment = {"card": f"model {device % 4}"} | {f"key{n}": "value" * 4 for n in range(25)}
            record.cases = [_made_up_case(record.name, n, rng) for n in range(shard - 1, CASES, shards)]
            record.maps = {f"map {n // 4}, type {n % 4}": _made_up_map(rng) for n in range(MAPS)}
            text, xml = record.to_json(), junit.render(record)
            for night in range(turn, nights, 3):
                place = folder / f"night{night}/shard{shard}"
                for kind in reportdir.REPRODUCER_FOLDERS:
                    (place / kind / record.name).mkdir(parents=True)
                dated = text.replace("2030-01-01", f"2030-{night // 28 + 1:02}-{night % 28 + 1:02}")
                reportdir.record_path(place, record.name).write_text(dated.replace(str(SEED), str(night), 1))
                reportdir.junit_path(place, record.name).write_bytes(xml)
                for saved in filter(None, (case.reproducer for case in record.cases)):
                    (place / saved).write_text(" " * 1500)
