import pytest

from gpucts.check import Check, Examples
from gpucts.engine.machine import ALLOCATOR_VARIABLES
from gpucts_cases.allocator.generate.blocks import (
    OPTIONS,
    Everything,
    InvalidCaptures,
    Outliving,
    settings_for,
    without_pools,
)
from gpucts_cases.allocator.generate.saved import (
    BEYOND_32_BITS,
    INVALID_CAPTURE,
    OUTLIVING,
    SEQUENCES,
    UNTOUCHED_BEYOND_32_BITS,
    Steps,
    allocate,
    program,
)
from gpucts_cases.allocator.subsystem import SEQUENCE, STREAM_AFTER_CAPTURE
from gpucts_cases.kits.segments import MODES
from gpucts_cases.kits.worker.options import pools_for
from gpucts_reference.allocator import MIB

each_mode = pytest.mark.parametrize("mode", MODES)


@pytest.mark.parametrize("options", OPTIONS)
@each_mode
def test_steps(check: Check, mode: str, options: str) -> None:
    """After every step, live blocks are intact and apart, and torch agrees with the model and the driver."""
    settings, pools = settings_for(check.support, mode, options), pools_for(MODES[mode]) in check.support.can
    possible = SEQUENCES.values() if pools else map(without_pools, SEQUENCES.values())
    fixed = [program(settings, steps) for steps in possible]
    single = options not in ("plain", "combined")
    if check.profile == "smoke" and single:
        fixed = fixed[list(OPTIONS).index(options) % 3 :: 3]  # the single options share them out
    check(
        SEQUENCE,
        Everything.calls(settings, 70, lacking=check.support.cannot),
        Examples(1 if single else 2, 60),
        fixed=fixed,
    )


@each_mode
def test_outliving_blocks(check: Check, mode: str) -> None:
    """A block stays good when its pool or its graph goes, and the memory follows once the block does."""
    pools = pools_for(MODES[mode]) in check.support.can
    fixed = [program(MODES[mode], OUTLIVING)] if pools else []
    check(
        SEQUENCE, Outliving.calls(MODES[mode], 35, lacking=check.support.cannot), Examples(3, 30), fixed=fixed
    )


@each_mode
def test_invalid_capture(check: Check, mode: str) -> None:
    """The allocator works as before once the driver has invalidated a capture."""
    if "invalid captures" in check.support.cannot:  # the other cases go without, and this one asks why
        check(STREAM_AFTER_CAPTURE, fixed=[{}])
    check.needs("invalid captures")
    fixed = [program(MODES[mode], INVALID_CAPTURE)]
    check(SEQUENCE, InvalidCaptures.calls(MODES[mode], 18), Examples(1, 6), fixed=fixed)


@pytest.mark.parametrize("variable", ALLOCATOR_VARIABLES, ids=str.lower)
def test_variable(check: Check, variable: str) -> None:
    """Settings take effect from each variable alone. The other cases put theirs in all three."""
    check.needs(variable)
    mode = "expandable" if "expandable" in check.support.can else "classic"
    steps: Steps = [allocate(0, 9 * MIB), allocate(1, 5000)]  # which the option rounds up
    settings = settings_for(check.support, mode, "roundup")
    check(SEQUENCE, fixed=[program(settings, steps, variable=variable)])


@each_mode
def test_beyond_32_bits(check: Check, mode: str) -> None:
    """Sizes and offsets above 2 and 4 GiB are like any others."""
    check(SEQUENCE, fixed=[program(MODES[mode], UNTOUCHED_BEYOND_32_BITS, untouched=True)])
    if check.profile == "nightly":
        check(SEQUENCE, fixed=[program(MODES[mode], BEYOND_32_BITS)])
