"""One call of an operator as a function of its tensors, so that a mode can trace, vmap or capture it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from gpucts_cases.tensors import gradients

Tensors = list[torch.Tensor]


@dataclass(frozen=True)
class Program:
    name: str
    """The key under which its compilation is cached. Programs of one name differ only in their tensors."""
    apply: Callable[..., torch.Tensor]
    inputs: Tensors
    upstream: torch.Tensor | None
    needing_grad: Sequence[int]
    """The positions of the inputs whose gradients are wanted, if there is an upstream gradient."""
    resize: Callable[[Tensors], Tensors]
    """Makes valid inputs of other sizes. Sizes of 0 and 1 stay, because tracers specialise on them."""
    has_meta_kernels: bool = False
    """If set, a missing meta kernel is a failure. Otherwise the input is skipped."""
    is_users: bool = False
    """It calls a user's own function, which need not work without data."""

    def leaves(self) -> Tensors:
        """Returns the inputs as new autograd leaves."""
        wanted = () if self.upstream is None else self.needing_grad
        return [one.detach().requires_grad_(at in wanted) for at, one in enumerate(self.inputs)]

    def backward(self, output: torch.Tensor, leaves: Tensors) -> Tensors:
        """Returns the output, followed by the gradients."""
        if self.upstream is None:
            return [output]
        return [output, *gradients(output, [leaves[at] for at in self.needing_grad], self.upstream)]

    def run(self) -> Tensors:
        leaves = self.leaves()
        return self.backward(self.apply(*leaves), leaves)

    def converted(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> "Program":
        """Returns the same program with `convert` applied to each of its tensors."""
        upstream = None if self.upstream is None else convert(self.upstream)
        return replace(self, inputs=[*map(convert, self.inputs)], upstream=upstream)


def contiguous_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy with default strides, even on axes of size 1, where `contiguous()` keeps any stride."""
    return tensor.clone(memory_format=torch.contiguous_format)


def with_other_values(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a valid input with different values. Integers may be indices, so they stay as they are."""
    copy = contiguous_copy(tensor.detach())
    return copy.add_(1) if copy.is_floating_point() else copy


def with_other_values_in_same_layout(tensor: torch.Tensor) -> torch.Tensor:
    """Keeps the strides and the offset too, so that a compiled function uses the same graph for it."""
    whole = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
    return with_other_values(whole).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
