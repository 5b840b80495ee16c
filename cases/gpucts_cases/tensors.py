"""Worker code that surrounds tensors with sentinel values, and detects an operator's side effects."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch

from gpucts.host import Host, Observation
from gpucts_cases.kits.worker.slow_work import keep_busy

MARGIN = 256
"""The number of sentinels on each side of a tensor. It is a round number, so that it keeps the alignment."""

BUSY_CYCLES = 2_000_000
"""GPU clock cycles for about a millisecond, which is longer than it takes to launch an operator."""

_DAMAGE = {
    "lost_copy_on_write": "is no longer copy-on-write",
    "reshaped": "has another shape or other strides",
    "modified": "was modified",
    "wrote_outside": "had the memory around it written",
}
_NOT_REPEATABLE = {
    "in deterministic mode": "a second run gave other bits, in deterministic mode",
    "on a side stream": "a run on a side stream gave other bits",
}


class SideEffect(NamedTuple):
    """Something that an operator did and should not have done."""

    sentence: str
    tensor: str = ""
    """The name of the affected tensor, if there is one."""
    kind: str = ""
    """A word for programs to read, such as those of `Placed.kinds_of_damage`."""


def has_copy_on_write() -> bool:
    return hasattr(torch, "_lazy_clone") and hasattr(torch._C, "_is_cow_tensor")


def bits(tensor: torch.Tensor) -> torch.Tensor:
    """Views the same memory as integers, so that a comparison tells NaNs and signed zeros apart."""
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()]
    return tensor.detach().view(integer)


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(bits(one), bits(other))


class Placed:
    """A tensor inside a larger buffer that is full of sentinel values.

    `tensor` holds `values` in `layout` (see layouts.py). Floats are surrounded by NaNs, so that an
    out-of-bounds read spoils the result. Integers are surrounded by zeros, so that an index which is read out
    of bounds does little harm.

    Unless it is `writable`, the buffer is `copy_on_write`, if this torch supports that. `reach` adds that
    many sentinels after the tensor, for an operator that may read so far.
    """

    def __init__(
        self,
        values: torch.Tensor,
        layout: dict[str, Any] | None,
        device: torch.device | str,
        *,
        writable: bool = False,
        reach: int = 0,
        copy_on_write: bool = True,
    ) -> None:
        shape = values.shape
        strides = layout["strides"] if layout else torch.empty(shape, device="meta").stride()
        start = MARGIN + (layout["offset"] if layout else 0)
        span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
        sentinel = math.nan if values.is_floating_point() else 0
        self._view = (shape, strides, start)
        self._writable, self._lazy = writable, copy_on_write and not writable and has_copy_on_write()
        self._shared = torch.full(
            (start + span + reach + MARGIN,), sentinel, dtype=values.dtype, device=device
        )
        stored = tuple(slice(None) if stride else slice(1) for stride in strides)
        self._shared.as_strided(*self._view)[stored].copy_(values[stored])
        self._before = self._shared.clone()
        self._buffer = torch._lazy_clone(self._shared) if self._lazy else self._shared
        self.tensor = self._buffer.as_strided(*self._view)

    def kinds_of_damage(self) -> list[str]:
        """Returns those that apply of lost_copy_on_write, reshaped, modified and wrote_outside."""
        found = []
        if self._lazy and not torch._C._is_cow_tensor(self._buffer):  # type: ignore[attr-defined]
            found.append("lost_copy_on_write")
        if (self.tensor.shape, self.tensor.stride()) != (self._view[0], tuple(self._view[1])):
            found.append("reshaped")
        if not same_bits(self._buffer, self._before):
            changed = bits(self._buffer) != bits(self._before)
            inside = changed.as_strided(*self._view)
            if not self._writable and inside.any():
                found.append("modified")
            inside.fill_(False)
            if changed.any():
                found.append("wrote_outside")
        return found

    def damage(self) -> list[str]:
        """Describes each forbidden change to the buffer. The list is empty if there was none."""
        return [_DAMAGE[kind] for kind in self.kinds_of_damage()]


def side_effects_on(placed: dict[str, Placed]) -> list[SideEffect]:
    """Returns each forbidden change to these named tensors."""
    return [
        SideEffect(f"{name} {_DAMAGE[kind]}", name, kind)
        for name, tensor in placed.items()
        for kind in tensor.kinds_of_damage()
    ]


def damage(placed: dict[str, Placed]) -> list[str]:
    """Returns one sentence for each forbidden change to these named tensors."""
    return [effect.sentence for effect in side_effects_on(placed)]


class Loss(torch.autograd.Function):
    """A scalar whose gradient with respect to `output` is `upstream` itself, with its strides and offset."""

    @staticmethod
    def forward(context: Any, output: torch.Tensor, upstream: torch.Tensor) -> torch.Tensor:
        context.upstream = upstream
        return output.new_empty(())

    @staticmethod
    def backward(context: Any, *unused: torch.Tensor) -> tuple[torch.Tensor, None]:
        return context.upstream, None


def gradients(
    output: torch.Tensor, leaves: Sequence[torch.Tensor], upstream: torch.Tensor, create_graph: bool = False
) -> Sequence[torch.Tensor]:
    """Returns the gradients of `output` with respect to `leaves`, given the `upstream` gradient.

    It goes through `Loss`, because `torch.autograd.grad` imports SymPy when it is given `upstream` directly,
    which costs each worker seconds.
    """
    loss = Loss.apply(output, upstream)  # type: ignore[no-untyped-call]
    return torch.autograd.grad(loss, leaves, create_graph=create_graph)


def gradient(
    output: torch.Tensor, leaf: torch.Tensor, upstream: torch.Tensor, create_graph: bool = False
) -> torch.Tensor:
    return gradients(output, [leaf], upstream, create_graph)[0]


def poison_free_blocks(sizes: Sequence[int], device: torch.device | str, byte: int) -> None:
    """Leaves `byte` in freed blocks of these sizes, which the allocator is likely to hand out next."""
    blocks = [torch.full((size,), byte, dtype=torch.uint8, device=device) for size in sizes for _ in range(2)]
    del blocks


@contextmanager
def empty_filled_with_nan() -> Iterator[None]:
    """Turns on deterministic mode, in which `torch.empty` fills its result with NaN.

    It calls the private switch, because the public one imports modules for a second.
    """
    mode = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(mode, warn_only=warn_only)


@cache
def second_stream(index: int) -> torch.cuda.Stream:
    """Returns the same side stream each time, because the allocator keeps separate blocks for each stream."""
    return torch.cuda.Stream(index, priority=-1)


@contextmanager
def side_stream(device: torch.device | str, sizes: Sequence[int]) -> Iterator[None]:
    """Runs the body on a side stream while the current stream is kept busy.

    A kernel that is launched on the wrong stream then finishes late. Each stream's free blocks of the given
    `sizes` are poisoned first, so that none still holds the right answer.
    """
    with torch.cuda.device(device):
        side = second_stream(torch.cuda.current_device())
        for stream in (torch.cuda.current_stream(), side):
            with torch.cuda.stream(stream):
                poison_free_blocks(sizes, device, 0xC3)
        side.wait_stream(torch.cuda.current_stream())
        keep_busy(BUSY_CYCLES)
        with torch.cuda.stream(side):
            yield
        torch.cuda.synchronize()


def repeated(
    compute: Callable[[], Sequence[torch.Tensor]], device: torch.device | str, again: bool = True
) -> tuple[list[torch.Tensor], list[str]]:
    """Returns the results of `compute`, and one sentence for each of `repetitions` that gave other bits."""
    results, others = repetitions(compute, device, again)
    return results, [_NOT_REPEATABLE[circumstance] for circumstance in others]


def repetitions(
    compute: Callable[[], Sequence[torch.Tensor]], device: torch.device | str, again: bool = True
) -> tuple[list[torch.Tensor], dict[str, list[torch.Tensor]]]:
    """Returns the results of `compute` and, by circumstance, those of each repetition that gave other bits.

    If `again` is set, it also runs in deterministic mode and, on a GPU, on a side stream. Each run finds
    different garbage in fresh memory, so an element that is never written shows.
    """
    if not again:
        return [result.detach() for result in compute()], {}
    with empty_filled_with_nan():
        deterministic = [result.detach() for result in compute()]
    sizes = [result.nbytes for result in deterministic]
    poison_free_blocks(sizes, device, 0x5A)
    results = [result.detach() for result in compute()]

    def differ(others: Sequence[torch.Tensor]) -> bool:
        return not all(same_bits(one, other) for one, other in zip(results, others, strict=True))

    found = {"in deterministic mode": deterministic} if differ(deterministic) else {}
    if torch.device(device).type == "cuda":
        with side_stream(device, sizes):
            # These are copies, since a kernel on the wrong stream may yet put the originals right.
            if differ(copies := [result.detach().clone() for result in compute()]):
                found["on a side stream"] = copies
    return results, found


def repeated_on(
    host: Host, compute: Callable[[], Sequence[torch.Tensor]], again: bool
) -> tuple[list[torch.Tensor], dict[str, list[torch.Tensor]], list[SideEffect]]:
    """Like `repetitions`. torch must repeat its bits, so its differences are returned as side effects."""
    if host.implementations:
        return *repetitions(compute, host.torch_device, again), []
    results, sentences = repeated(compute, host.torch_device, again)
    return results, {}, [SideEffect(sentence, kind="not_repeatable") for sentence in sentences]


def add_side_effects(seen: Observation, effects: Sequence[str | SideEffect]) -> None:
    """Adds each effect's sentence to the observation, and its tensor and kind where it has them."""
    sentences, details = seen.setdefault("side effects", []), seen.setdefault("side effect details", {})
    for effect in effects:
        if isinstance(effect, str):
            sentences.append(effect)
        else:
            sentences.append(effect.sentence)
            details[effect.sentence] = [effect.tensor, effect.kind]


def side_effects(effects: Sequence[str | SideEffect], host: Host, again: bool = False) -> Observation:
    """Returns the effects as an observation, with the optional features that were used to look for them.

    `again` is what was passed to `repeated`.
    """
    checked = {
        "copy-on-write": has_copy_on_write() and not host.implementations,
        "deterministic mode": again,
        "side stream": again and host.backend != "cpu",
    }
    seen: Observation = {"also checked": [name for name in checked if checked[name]]}
    add_side_effects(seen, effects)
    seen["side effects"] = sorted(set(seen["side effects"]))
    return seen


def outcome(compute: Callable[[], torch.Tensor], host: Host) -> Observation:
    """Reports whether `compute` gives a result or an exception, and raises if the device no longer works."""
    seen: Observation
    try:
        seen = {"outcome": "a result", "result": compute()}
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        if "out of memory" in str(error):
            raise  # The harness finds out whether the GPU was full or the operator is to blame.
        seen = {"outcome": "an exception", "message": str(error)}
    torch.ones(1, device=host.torch_device).item()
    return seen
