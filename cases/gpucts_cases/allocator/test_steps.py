import pytest

from gpucts.check import Check, Examples
from gpucts_cases.allocator.fixed import BEYOND_32_BITS, INVALID_CAPTURE, OUTLIVING, SEQUENCES
from gpucts_cases.allocator.plans import MODES, OPTIONS, Everything, InvalidCaptures, Outliving, planner
from gpucts_cases.allocator.properties import SEQUENCE

each_mode = pytest.mark.parametrize("mode", MODES)


@pytest.mark.parametrize("options", OPTIONS)
@each_mode
def test_steps(check: Check, mode: str, options: str) -> None:
    """After every step, live blocks are intact and apart, and torch agrees with the model and the driver."""
    settings = MODES[mode] | OPTIONS[options]
    fixed = [{"settings": settings, "steps": steps} for steps in SEQUENCES.values()]
    if check.profile == "smoke" and options not in ("plain", "combined"):
        fixed = fixed[list(OPTIONS).index(options) % 3 :: 3]  # the single options share them out
    check(SEQUENCE, planner(Everything, settings), Examples(2, 60), fixed=fixed, steps=60)


@each_mode
def test_outliving_blocks(check: Check, mode: str) -> None:
    """A block stays good when its pool or its graph goes, and the memory follows once the block does."""
    fixed = [{"settings": MODES[mode], "steps": OUTLIVING}]
    check(SEQUENCE, planner(Outliving, MODES[mode]), Examples(3, 30), fixed=fixed, steps=30)


@each_mode
def test_invalid_capture(check: Check, mode: str) -> None:
    """The allocator works as before once the driver has refused a capture."""
    fixed = [{"settings": MODES[mode], "steps": INVALID_CAPTURE}]
    check(SEQUENCE, planner(InvalidCaptures, MODES[mode]), Examples(1, 6), fixed=fixed, steps=15)


@each_mode
def test_beyond_32_bits(check: Check, mode: str) -> None:
    """Sizes and offsets above 2 and 4 GiB are like any others."""
    if check.profile != "nightly":
        pytest.skip("it takes 6 GiB and the card to itself, so it runs in the nightly profile")
    check(SEQUENCE, fixed=[{"settings": MODES[mode], "steps": BEYOND_32_BITS}])
