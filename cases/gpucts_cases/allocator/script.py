"""The scripts for failures. That of a program is the lines that it ran."""

from dataclasses import replace

from gpucts.listing import Listing
from gpucts_cases.allocator.calls import environment_of
from gpucts_cases.kits.segments import MODES, begin_script
from gpucts_cases.kits.steps.script import write_script
from gpucts_reference.allocator.problems.memory import GrowsWithoutBound

HELPERS = "gpucts_cases.allocator.worker.helpers"


def _begin(listing: Listing) -> None:
    begin_script(
        listing, environment_of({"settings": MODES["classic"]} | listing.call), listing.call.get("variable")
    )


def write_program(listing: Listing) -> None:
    _begin(listing)
    write_script(listing, HELPERS)


def write_cycle(listing: Listing) -> None:
    if (allowed := listing.mismatch.allowed) is not None:
        problem = GrowsWithoutBound(rounds=listing.mismatch.index[0] + 1, allowed=int(allowed.high))
        listing.mismatch = replace(listing.mismatch, problem=problem)
    write_program(listing)


def write_first_use(listing: Listing) -> None:
    _begin(listing)
    word = listing.call["word"]
    listing.add(
        *(f"torch.cuda.{name}()" for name in listing.call["functions"]),
        "if os.fork(): sys.exit(os.wait()[1] != 0)",
        f'assert torch.tensor([{word}]).to("cuda").item() == {word}',
    )


def write_snapshot(listing: Listing) -> None:
    _begin(listing)
    listing.add(
        "torch.cuda.init()",
        'number = int("1000")',
        "spare = [number] * 10",
        "before = sys.getrefcount(number)",
        "torch.cuda.memory_snapshot((0, number))",
        "assert sys.getrefcount(number) == before",
    )
