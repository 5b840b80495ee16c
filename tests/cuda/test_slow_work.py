"""The suite's own sleep, which must take the place of torch's wherever the driver allows."""

import os
import subprocess

import pytest

from gpucts.diagnosis.bundle import bundle

PROGRAM = """
from concurrent.futures import ThreadPoolExecutor
import torch
from gpucts_cases.kits.worker.slow_work import keep_busy

by_torch, sleep = [], torch.cuda._sleep
torch.cuda._sleep = lambda cycles: (by_torch.append(cycles), sleep(cycles))
FOR_AGES = 10**12
{}
assert torch.cuda.current_device() == stream.device_index
print(stream.query(), other.query(), bool(by_torch), flush=True)
__import__("os")._exit(0)
"""
STREAMS = "stream, other = torch.cuda.Stream(), torch.cuda.default_stream(); torch.cuda.set_stream(stream)"
ON_A_NEW_THREAD = """
stream, other = torch.cuda.default_stream(), torch.cuda.Stream()
keep_busy(0)
ThreadPoolExecutor(1).submit(keep_busy, FOR_AGES).result()"""
IN_A_GRAPH = """
(graph := torch.cuda.CUDAGraph()).capture_begin(); keep_busy(FOR_AGES); graph.capture_end()
assert stream.query()
graph.replay()"""


def run(python, steps, **variables):
    source = bundle(["gpucts_cases.kits.worker.slow_work"]) + PROGRAM.format(steps)
    command, environment = [python, "-c", source], os.environ | variables
    return subprocess.check_output(command, env=environment, text=True, timeout=120).split()


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param(f"{STREAMS}; keep_busy(FOR_AGES)", id="on a stream"),
        pytest.param(
            f"keep_busy(0); torch.cuda.set_device(1); {STREAMS}; keep_busy(FOR_AGES)", id="on two cards"
        ),
        pytest.param(ON_A_NEW_THREAD, id="on a new thread"),
        pytest.param(STREAMS + IN_A_GRAPH, id="in a graph"),
    ],
)
def test_it_keeps_only_the_current_stream_busy_without_torchs_kernel(python, steps):
    assert run(python, steps) == ["False", "True", "False"]


def test_torchs_kernel_serves_where_the_driver_compiles_nothing(python):
    assert run(python, f"{STREAMS}; keep_busy(FOR_AGES)", CUDA_DISABLE_PTX_JIT="1") == [
        "False",
        "True",
        "True",
    ]


@pytest.mark.parametrize("slowness", [1, 20])
def test_its_length_does_not_depend_on_the_rate_of_that_kernels_clock(python, slowness):
    steps = f"""
import time
{STREAMS}; torch.cuda._sleep = lambda cycles: sleep({slowness} * cycles)
keep_busy(0); stream.synchronize(); started = time.monotonic()
keep_busy(10**9); stream.synchronize(); print(time.monotonic() - started)"""
    assert 0.1 < float(run(python, steps, CUDA_DISABLE_PTX_JIT="1")[0]) < 2
