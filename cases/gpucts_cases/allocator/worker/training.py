"""The names that the lines of workloads may use: a small model, and what is read around a neutral step."""

import gc
import os  # noqa: F401
import tempfile  # noqa: F401
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.autograd.profiler_legacy
from torch.utils.checkpoint import checkpoint  # noqa: F401

from gpucts_cases.allocator.worker.captures import UserError, is_capture_error  # noqa: F401
from gpucts_cases.allocator.worker.snapshots import take_oom_observer_calls  # noqa: F401
from gpucts_cases.kits.worker.garbage import drop_traceback
from gpucts_cases.kits.worker.slow_work import keep_busy
from gpucts_reference.allocator.workloads import Leftovers, State

WIDTH = 64


def small_model() -> torch.nn.Module:
    """Its kernels give the same bits each time, and its dropout draws random numbers on the GPU."""
    hidden = torch.nn.Linear(WIDTH, 256), torch.nn.GELU(), torch.nn.Dropout(0.1), torch.nn.LayerNorm(256)
    return torch.nn.Sequential(*hidden, torch.nn.Linear(256, WIDTH)).cuda()


def without_dropout(model: torch.nn.Sequential) -> torch.nn.Module:
    """Graph trees replay right after a capture, so random numbers in them race with the capture's stream."""
    return torch.nn.Sequential(*(layer for layer in model if not isinstance(layer, torch.nn.Dropout)))


class LateGraph(torch.cuda.CUDAGraph):
    """What its capture queues on the stream runs 0.3 s late, in the middle of an immediate replay."""

    def capture_begin(self, *arguments: Any, **named: Any) -> None:
        keep_busy(6 * 10**8)
        super().capture_begin(*arguments, **named)
        keep_busy(9 * 10**8)


def update(model: torch.nn.Module) -> torch.Tensor:
    """Takes a step of gradient descent, and returns all parameters on the host."""
    with torch.no_grad():
        for parameter in model.parameters():
            assert parameter.grad is not None
            parameter.sub_(parameter.grad, alpha=0.1)
        model.zero_grad()
        return torch.cat([parameter.flatten() for parameter in model.parameters()]).cpu()


def wait_for_autograd() -> None:
    """A backward pass that fails raises at once, while autograd's thread for the GPU still holds its tensors.

    That thread takes the lowest sequence number last, so this empty pass ends after all earlier work.
    """
    nothing = torch.empty(0, device="cuda", requires_grad=True)
    last: Any = nothing.view(0)
    last.grad_fn._set_sequence_nr(0)
    torch.autograd.grad(last, nothing, last.detach())


def try_batch(model: torch.nn.Module, size: int, fails_in_backward: bool = False) -> None:
    """Goes forward and backward, and leaves neither gradients nor a trace in the random number generator."""

    def fail(gradient: torch.Tensor) -> None:
        raise UserError

    try:
        with torch.random.fork_rng([torch.cuda.current_device()]):
            batch = torch.ones(size, WIDTH, device="cuda", requires_grad=True)
            if fails_in_backward:
                batch.register_hook(fail)
            model(batch).square().mean().backward()
    finally:
        wait_for_autograd()
        model.zero_grad()


def warm_up(model: torch.nn.Module, capturing: torch.cuda.Stream) -> None:
    """cuBLAS takes a workspace for each thread and stream at its first use there, and keeps it."""
    try_batch(model, 8)
    torch.cuda.synchronize()
    with torch.cuda.stream(capturing):
        try_batch(model, 8)
    torch.cuda.synchronize()


def halve_until_it_fits(model: torch.nn.Module, size: int) -> None:
    while True:
        try:
            return try_batch(model, size)
        except torch.cuda.OutOfMemoryError:
            if size == 1:
                raise
        size //= 2


@contextmanager
def memory_limit(spare: int, in_graphs: int) -> Iterator[None]:
    """So that nothing here ever fills a GPU that others may be using."""
    limit = torch.cuda.memory_reserved() + spare
    if torch.cuda.get_allocator_backend() != "native":  # see the known defect async-graph-memory-not-counted
        limit += in_graphs
    torch.cuda.set_per_process_memory_fraction(min(1.0, limit / torch.cuda.mem_get_info()[1]))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@contextmanager
def must_raise(kind: type[Exception], is_expected: Callable[[Exception], bool] = bool) -> Iterator[None]:
    try:
        yield
    except kind as error:
        if is_expected(error):
            drop_traceback(error)
            return
        raise
    raise AssertionError(f"no {kind.__name__} was raised")


def is_as_expected(results: dict[int, torch.Tensor], expected: dict[int, torch.Tensor]) -> bool:
    """The latest result."""
    return torch.equal(results[max(results)], expected[max(results)])


def read_leftovers() -> Leftovers:
    native = torch.cuda.get_allocator_backend() == "native"
    segments = torch.cuda.memory._snapshot()["segments"] if native else []
    in_pools = sum(each["total_size"] for each in segments if any(each["segment_pool_id"]))
    return Leftovers(torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), in_pools)


def read_state(buffer: torch.Tensor) -> State:
    torch.cuda.synchronize()
    gc.collect(1)  # a traceback may hold tensors in a cycle, which may have survived a collection
    torch.empty(1, device="cuda")  # cudaMallocAsync puts off a capture's frees until the next request
    return State(
        allocated=torch.cuda.memory_allocated(),
        random_state=bytes(torch.cuda.get_rng_state().tolist()),
        current_stream=torch.cuda.current_stream().cuda_stream,
        capturing=torch.cuda.is_current_stream_capturing(),
        buffer=(tuple(buffer.shape), buffer.data_ptr(), buffer.untyped_storage().nbytes()),
    )
