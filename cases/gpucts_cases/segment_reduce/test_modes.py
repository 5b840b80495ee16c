"""segment_reduce in each mode, such as compiled, exported or in a CUDA graph."""

from functools import partial

from gpucts.check import Check, Examples
from gpucts_cases.kits import modes
from gpucts_cases.kits.implementations import torch_only
from gpucts_cases.segment_reduce.generate import special, valid
from gpucts_cases.segment_reduce.subsystem import FEATURE, INVALID, REDUCTION

BY_SHAPE_OR_TYPE = ("unknown_reduction", "no_index", "float_index", "index_rank", "wrong_axis", "no_offsets")


@modes.each
def test_mode(check: Check, mode: str) -> None:
    """Results and gradients are right in this mode. Meta and fake tensors match eager's metadata."""
    make = valid.often_plain if check.device.implementations else valid.for_mode
    modes.search(check, REDUCTION, mode, make, valid.every_choice)


@torch_only
@modes.each_without_data
def test_traced_refusal(check: Check, mode: str) -> None:
    """What eager rejects for its shape or dtype is also rejected with meta and fake tensors."""
    check.needs(mode)
    for flaw in BY_SHAPE_OR_TYPE:
        invalid = special.SEEDS.map(partial(special.invalid, flaw=flaw, backend=check.device.backend))
        check(INVALID, invalid.map(lambda call: call | {"mode": mode}), Examples(6, 40))
    check(FEATURE, special.features("integer_data", "sum").map(lambda c: c | {"mode": mode}), Examples(2, 10))
