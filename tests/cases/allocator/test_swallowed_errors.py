"""From Python 3.12, an error that a contextmanager swallows lives until the next garbage collection."""

import weakref
from types import SimpleNamespace

import pytest
import torch

from gpucts_cases.allocator.worker.captures import ignoring_capture_errors
from gpucts_cases.allocator.worker.fault_injector import FaultInjector
from gpucts_cases.allocator.worker.results import keeping_the_oom_message, oom_messages
from gpucts_cases.allocator.worker.training import must_raise

INJECTOR = SimpleNamespace(injected=0)
GUARDS = {
    "capture": ignoring_capture_errors,
    "injected": lambda: FaultInjector.expecting_an_error(INJECTOR),
    "out of memory": keeping_the_oom_message,
    "required": lambda: must_raise(RuntimeError),
}


@pytest.mark.parametrize("guard", GUARDS)
def test_a_swallowed_error_keeps_no_tensor_alive(guard):
    error, tensors = torch.cuda.OutOfMemoryError("CUDA error: capture invalidated"), weakref.WeakSet()

    def fail(tensor):
        tensors.add(tensor)
        INJECTOR.injected += 1
        raise error

    with GUARDS[guard]():
        fail(torch.empty(1))
    oom_messages.clear()
    assert not tensors
