"""The stand-in must be right itself, or its faults would be taken for the runtime's."""

import os
import signal
import subprocess
import sys

import pytest

PRELUDE = """
import os, sys
from gpucts_cases.kits.worker.driver import *
hip = Driver("rocm", sys.argv[1])
SIZE = 3 * hip.granularity()
def used():
    free, total = hip.memory_info()
    return total - free
def mapped(handle):
    address = hip.reserve(SIZE)
    hip.map(address, SIZE, handle)
    hip.set_access(address, SIZE, READ_WRITE)
    return address
"""


@pytest.fixture
def on_hip(runtime):
    def run(script):
        command = [sys.executable, "-c", PRELUDE + script, runtime]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    return run


def test_memory_lives_until_its_handle_mapping_and_fd_are_gone(on_hip):
    result = on_hip("""
handle = hip.create(SIZE, shareable=True)
address, fd = mapped(handle), hip.export_fd(handle)
for step in (lambda: hip.release(handle), lambda: hip.unmap(address, SIZE), lambda: os.close(fd)):
    step()
    print(used() / SIZE)
""")
    assert result.stdout.split() == ["1.0", "1.0", "0.0"], result.stderr


def test_an_import_is_the_same_memory_and_a_new_handle_is_not(on_hip):
    result = on_hip("""
handle = hip.create(SIZE, shareable=True)
imported, other = hip.import_fd(hip.export_fd(handle), by_pointer=True), hip.create(SIZE)
hip.write(mapped(handle) + SIZE - 4, b"same")
print(*(hip.read(mapped(h) + SIZE - 4, 4) == b"same" for h in (imported, other)))
""")
    assert result.stdout.split() == ["True", "False"], result.stderr


def test_a_kernel_is_never_dropped_in_silence(on_hip):
    result = on_hip("hip.fill(hip.malloc(SIZE), 7, 16)")
    assert result.returncode == -signal.SIGABRT
    assert "a kernel was launched" in result.stderr


def test_the_binding_allocates_on_the_card_it_was_given(on_hip, monkeypatch):
    monkeypatch.setenv("GPUCTS_STAND_IN_CARDS", "2")
    result = on_hip("""
second = Driver("rocm", sys.argv[1], 1)
second.create(SIZE)
print(used() / SIZE)
hip.make_current()
print(used() / SIZE)
""")
    assert result.stdout.split() == ["1.0", "0.0"], result.stderr


def test_hiprtc_builds_for_the_current_card_and_the_runtime_loads_it(on_hip):
    result = on_hip("""
from gpucts.host import Host
from gpucts_cases.toolchain.worker.launch import evaluate
evaluate({"kernel": "static_table", "dtype": "float32", "x": [1], "y": [0]}, Host("rocm", 0, sys.argv[1]))
""")
    assert "a kernel was launched" in result.stderr
