"""Workloads read the allocator after a failed backward pass, so they must wait for autograd's thread."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# The pass fails on the CPU while the GPU's thread is in a hook, and has another task in its queue.
PROGRAM = """
import threading, time, torch
from gpucts_cases.allocator.worker.training import UserError, must_raise, wait_for_autograd

in_hook = threading.Event()

def linger(gradient):
    in_hook.set()
    time.sleep(1)

def fail(gradient):
    in_hook.wait()
    raise UserError

def backward():
    leaves = [torch.empty(128, device=device, requires_grad=True) for device in ("cuda", "cuda", "cpu")]
    queued, slow, failing = outputs = [leaf.view(-1) for leaf in leaves]
    slow.register_hook(linger)
    failing.register_hook(fail)
    torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])

with must_raise(UserError):
    backward()
{then}
print(torch.cuda.memory_allocated())
"""


@pytest.mark.parametrize(("then", "is_held"), [("", True), ("wait_for_autograd()", False)])
def test_the_tensors_of_a_failed_pass_are_free_only_after_the_wait(python, then, is_held):
    folders = os.pathsep.join(str(ROOT / name) for name in ("cases", "harness", "reference"))
    program = PROGRAM.format(then=then) + "import os, sys; sys.stdout.flush(); os._exit(0)"
    printed = subprocess.check_output([python, "-c", program], env=os.environ | {"PYTHONPATH": folders})
    assert (int(printed) > 0) == is_held
