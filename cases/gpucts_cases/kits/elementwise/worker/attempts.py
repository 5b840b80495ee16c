"""Makes the calls that torch must reject, and tries the features that it may lack."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad


def attempts(
    apply: Callable[..., torch.Tensor],
    tensors: dict[str, torch.Tensor],
    differentiable: Sequence[str],
    is_users: bool,
) -> dict[str, Callable[[], torch.Tensor]]:
    """Returns a function for each attempt, by its name.

    `tensors` are float64 vectors of 3 or more elements.
    """
    first, *others = tensors.values()

    def with_argument(name: str, value: Any) -> torch.Tensor:
        return apply("function", [*(tensors | {name: value}).values()])

    def converted(convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return apply("function", [*map(convert, tensors.values())])

    def as_scalars(name: str, convert: Callable[[torch.Tensor], Any]) -> torch.Tensor:
        results = []
        for index in range(len(first)):
            point = {other: tensor[index] for other, tensor in tensors.items()}
            point[name] = convert(point[name])
            results.append(apply("function", [*point.values()]))
        return torch.stack(results)

    def derivative(name: str, order: int) -> torch.Tensor:
        variable = tensors[name].clone().requires_grad_()
        result = with_argument(name, variable)
        for _ in range(order):
            (result,) = torch.autograd.grad(result.sum(), variable, create_graph=True)
        return result

    def forward_mode(name: str) -> torch.Tensor:
        with forward_ad.dual_level():
            dual = with_argument(name, forward_ad.make_dual(tensors[name].clone(), torch.ones_like(first)))
            tangent = forward_ad.unpack_dual(dual).tangent
            if tangent is None and is_users:
                raise RuntimeError("its result has no tangent")
            return torch.zeros_like(first) if tangent is None else tangent

    def overlapping() -> torch.Tensor:
        shared = first.repeat(2)
        return apply("out", [shared[: len(first)], *others], shared[1 : len(first) + 1])

    return {
        **{f"number_{name}": partial(as_scalars, name, torch.Tensor.item) for name in tensors},
        **{f"host_scalar_{name}": partial(as_scalars, name, torch.Tensor.cpu) for name in tensors},
        **{f"derivative_in_{name}": partial(derivative, name, 1) for name in tensors},
        "integers": lambda: converted(torch.Tensor.long),
        "complex": lambda: converted(lambda one: one + 0j).real,
        "float16": lambda: converted(torch.Tensor.half),
        "bfloat16": lambda: converted(torch.Tensor.bfloat16),
        "second_derivative": lambda: derivative(differentiable[-1], 2),
        "forward_mode": lambda: forward_mode(differentiable[-1]),
        "unequal_shapes": lambda: apply("function", [first, *(one[1:] for one in others)]),
        "integer_out": lambda: apply("out", [first, *others], first.long()),
        "expanded_out": lambda: apply("out", [first, *others], first[:1].clone().expand(len(first))),
        "overlapping_out": overlapping,
        "in_place_grows": lambda: apply("in_place", [first[:1].clone(), *others]),
        "in_place_integer": lambda: apply("in_place", [first.long(), *others]),
    }
