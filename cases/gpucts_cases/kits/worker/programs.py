"""One call of an operator as a function of its tensors, which a mode can trace, map or capture."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from gpucts_cases.tensors import gradients

Tensors = list[torch.Tensor]


@dataclass(frozen=True)
class Program:
    name: str
    """Programs of one name differ only in their tensors."""
    apply: Callable[..., torch.Tensor]
    inputs: Tensors
    upstream: torch.Tensor | None
    varied: Sequence[int]
    """The places of the inputs whose gradients are wanted, if there is an upstream."""
    grown: Callable[[Tensors], Tensors]
    """Valid inputs of other sizes. Sizes of 0 and 1 stay, since a tracer treats them apart."""
    has_meta_kernels: bool = False
    """This release is known to have those that the call needs. If not, a call that finds none is left out."""

    def leaves(self) -> Tensors:
        wanted = () if self.upstream is None else self.varied
        return [one.detach().requires_grad_(at in wanted) for at, one in enumerate(self.inputs)]

    def backward(self, output: torch.Tensor, leaves: Tensors) -> Tensors:
        """The output, then the gradients."""
        if self.upstream is None:
            return [output]
        return [output, *gradients(output, [leaves[at] for at in self.varied], self.upstream)]

    def run(self) -> Tensors:
        return self.backward(self.apply(*(leaves := self.leaves())), leaves)

    def converted(self, convert: Callable[[torch.Tensor], torch.Tensor]) -> "Program":
        upstream = None if self.upstream is None else convert(self.upstream)
        return replace(self, inputs=[*map(convert, self.inputs)], upstream=upstream)


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """A copy. Unlike `clone` and `contiguous`, it leaves no odd stride on an axis of size 1."""
    return tensor.clone(memory_format=torch.contiguous_format)


def decoy(tensor: torch.Tensor) -> torch.Tensor:
    """Other values that are as valid. Integers may be indices, and so stay."""
    copy = dense(tensor.detach())
    return copy.add_(1) if copy.is_floating_point() else copy


def decoy_in_same_layout(tensor: torch.Tensor) -> torch.Tensor:
    """A compiled function takes it for the tensor itself, where other strides would get another graph."""
    whole = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
    return decoy(whole).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
