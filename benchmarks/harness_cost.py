"""What the harness itself costs: per example, and for a fresh worker after a crash."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import closing

import numpy as np
import pytest
from hypothesis import strategies as st

from gpucts import cli
from gpucts.engine.inventory import Request, take_inventory
from gpucts.engine.pool import Workers
from gpucts.engine.search import Search
from gpucts.engine.tester import Tester
from gpucts.session import caseid
from gpucts.subsystem import Property, Subsystem, Support
from gpucts.tally import Tally
from gpucts_reference.interval import Interval

EXAMPLE_TARGET_MS = 3
FRESH_WORKER_TARGET_S = 0.3
EXAMPLES = 2000


def echo(call, host):
    return call


def touch_or_crash(call, host):
    import torch

    torch.ones(1, device=host.torch_device).item()
    return os.abort() if call["crash"] else {}


def per_example_ms(tester):
    """The whole path, with a device and a reference that do nothing: eight draws and 1,000 elements."""
    allowed = Interval.exactly(np.ones(1000))
    checked = Property(
        "echo", "harness_cost:echo", lambda _, seen, verdict: verdict.within("x", seen["x"], allowed), str
    )
    recipes = st.tuples(*[st.integers(0, 2**32)] * 8)
    calls = recipes.map(lambda recipe: {"recipe": recipe, "x": np.ones(1000)})
    tally = Tally()
    search = Search(tester, checked, tally, 0)
    search.generate(calls, 10, 1, seed=1)
    started = time.perf_counter()
    search.generate(calls, EXAMPLES, 1, seed=0)
    return 1000 * (time.perf_counter() - started) / (tally.examples - 10)


def fresh_worker_s(tester):
    checked = Property("touch", "harness_cost:touch_or_crash", lambda *_: None, str)
    times = []
    for _ in range(5):
        assert tester.attempt(checked, {"crash": True}).failure.kind == "crash"
        started = time.perf_counter()
        assert tester.attempt(checked, {"crash": False}).failure is None
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def generation_ms(device):
    """For the shipped cases: the time of a smoke run spent outside calls, which is making the inputs."""
    outside, examples = defaultdict(float), defaultdict(int)
    attempt, generate = Tester.attempt, Search.generate

    def running():
        return caseid.from_node_id(os.environ["PYTEST_CURRENT_TEST"]).subsystem

    def timed_attempt(*arguments):
        started = time.perf_counter()
        try:
            return attempt(*arguments)
        finally:
            outside[running()] -= time.perf_counter() - started
            examples[running()] += 1

    def timed_generate(*arguments):
        started = time.perf_counter()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Tester, "attempt", timed_attempt)
            generate(*arguments)
        outside[running()] += time.perf_counter() - started

    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setattr(Search, "generate", timed_generate)
        cli.main(["run", f"--device={device}", f"--report-dir={folder}", "-qq", "--no-summary"])
    return {name: 1000 * outside[name] / count for name, count in examples.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--inputs", action="store_true", help="also time the shipped cases' generators")
    options = parser.parse_args()
    with closing(Workers()) as workers:
        requests = [Request.parse(options.device)]
        device = take_inventory(workers, requests, None).select(requests)[0]
        tester = Tester(workers, device, Subsystem("benchmark", [], lambda *_: Support()), [], 60)
        example, fresh = per_example_ms(tester), fresh_worker_s(tester)
    print(device)
    print(f"harness cost per example: {example:.2f} ms (target {EXAMPLE_TARGET_MS})")
    print(f"a fresh worker after a crash: {fresh:.3f} s (target {FRESH_WORKER_TARGET_S})")
    for name, cost in generation_ms(options.device).items() if options.inputs else ():
        print(f"making one input of {name}: {cost:.1f} ms")
    return int(example > EXAMPLE_TARGET_MS or fresh > FRESH_WORKER_TARGET_S)


if __name__ == "__main__":
    sys.exit(main())
