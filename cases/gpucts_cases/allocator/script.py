"""The scripts for failures. That of a program is the lines that it ran."""

from collections.abc import Iterator
from dataclasses import replace

from gpucts.listing import Listing
from gpucts_cases.allocator.calls import environment_of, steps_of
from gpucts_cases.allocator.steps.graphs import BeginCapture
from gpucts_cases.allocator.steps.needs import path_of
from gpucts_cases.allocator.steps.pools import EnterPool
from gpucts_cases.kits.segments import MODES, begin_script
from gpucts_cases.kits.steps.script import write_script
from gpucts_reference.allocator.problems.memory import GrowsWithoutBound

HELPERS = "gpucts_cases.allocator.worker.helpers"
READINGS = "gpucts_cases.allocator.worker.readings"
TRAINING = "gpucts_cases.allocator.worker.training"
_WORKER = "gpucts_cases.allocator.worker"


def _begin(listing: Listing) -> None:
    begin_script(
        listing, environment_of({"settings": MODES["classic"]} | listing.call), listing.call.get("variable")
    )


def write_program(listing: Listing, dry_executor: str = "dry_runs:DrySequence") -> None:
    _begin(listing)
    write_script(listing, HELPERS, _ending(listing), f"{_WORKER}.{dry_executor}")


def write_release(listing: Listing) -> None:
    write_program(listing, "dry_runs:DryRelease")


def write_transfers(listing: Listing) -> None:
    _begin(listing)
    write_script(listing, HELPERS, dry_executor=f"{_WORKER}.dry_runs:DryTransfers")


def _ending(listing: Listing) -> Iterator[str]:
    """The script stops where the program failed, which may be inside a capture or a pool."""
    if listing.kind == "crash":
        yield "if not any(map(is_capturing, streams[1:])):"
        yield "    torch.cuda.synchronize()  # a GPU reports a fault late"
    kinds = {type(step) for step in steps_of(listing.call)}
    if kinds & {BeginCapture, EnterPool} and not listing.call.get("exit"):
        yield "os._exit(0)  # torch may abort as it frees what is left"


def write_workload(listing: Listing) -> None:
    _begin(listing)
    write_script(listing, TRAINING, dry_executor=f"{_WORKER}.workloads:WorkloadExecutor")


def write_experiments(listing: Listing) -> None:
    _begin(listing)
    write_script(listing, READINGS, dry_executor=f"{_WORKER}.dry_runs:DryExperiments")


def write_cycle(listing: Listing) -> None:
    if (allowed := listing.mismatch.allowed) is not None and not listing.offline:
        problem = GrowsWithoutBound(rounds=listing.mismatch.index[0] + 1, allowed=int(allowed.high))
        listing.mismatch = replace(listing.mismatch, problem=problem)
    write_program(listing, "rounds:CycleExecutor")


def write_first_use(listing: Listing) -> None:
    _begin(listing)
    word = listing.call["word"]
    listing.add(
        *(f"torch.{path_of(name)}()" for name in listing.call["functions"]),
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
