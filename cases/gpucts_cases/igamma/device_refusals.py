"""Worker side: calls that must be refused, and features that may be."""

from collections.abc import Callable
from functools import partial

import torch
from torch.autograd import forward_ad

from gpucts.host import Call, Host, Observation
from gpucts_cases.igamma.device import apply, place
from gpucts_cases.tensors import damage, outcome


def attempts(function: str, a: torch.Tensor, x: torch.Tensor) -> dict[str, Callable[[], torch.Tensor]]:
    """a and x are vectors of whole numbers, so that every type holds them, and are at least 3 long."""
    plain = partial(apply, function, "function", out=None)
    into, in_place = partial(apply, function, "out"), partial(apply, function, "in_place", out=None)

    def each(compute: Callable[..., torch.Tensor]) -> torch.Tensor:
        return torch.stack([compute(*pair) for pair in zip(a, x, strict=True)])

    def derivative(of: int, order: int) -> torch.Tensor:
        arguments = [a.clone(), x.clone()]
        variable = arguments[of].requires_grad_()
        result = plain(*arguments)
        for _ in range(order):
            (result,) = torch.autograd.grad(result.sum(), variable, create_graph=True)
        return result

    def forward_mode() -> torch.Tensor:
        with forward_ad.dual_level():
            dual = plain(a, forward_ad.make_dual(x.clone(), torch.ones_like(x)))
            tangent = forward_ad.unpack_dual(dual).tangent
            return torch.zeros_like(x) if tangent is None else tangent

    def overlapping() -> torch.Tensor:
        shared = a.repeat(2)
        return into(shared[: len(a)], x, shared[1 : len(a) + 1])

    return {
        "number_a": lambda: each(lambda a, x: plain(a.item(), x)),
        "number_x": lambda: each(lambda a, x: plain(a, x.item())),
        "host_scalar_a": lambda: each(lambda a, x: plain(a.cpu(), x)),
        "host_scalar_x": lambda: each(lambda a, x: plain(a, x.cpu())),
        "integers": lambda: plain(a.long(), x.long()),
        "complex": lambda: plain(a + 0j, x + 0j).real,
        "float16": lambda: plain(a.half(), x.half()),
        "bfloat16": lambda: plain(a.bfloat16(), x.bfloat16()),
        "derivative_in_a": lambda: derivative(0, 1),
        "second_derivative": lambda: derivative(1, 2),
        "forward_mode": forward_mode,
        "unequal_shapes": lambda: plain(a, x[1:]),
        "integer_out": lambda: into(a, x, a.long()),
        "expanded_out": lambda: into(a, x, a[:1].clone().expand(len(a))),
        "overlapping_out": overlapping,
        "in_place_grows": lambda: in_place(a[:1].clone(), x),
        "in_place_integer": lambda: in_place(a.long(), x),
    }


def run_attempt(call: Call, host: Host) -> Observation:
    placed = {name: place(call, name, call[name], host) for name in "ax"}
    (function,) = call["functions"]
    attempt = attempts(function, placed["a"].tensor, placed["x"].tensor)[call["attempt"]]
    return outcome(attempt, host) | {"side effects": damage(placed)}
