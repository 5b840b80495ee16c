"""The script for a failing program is the lines that it ran. It needs only the standard library."""

import re
from dataclasses import replace

from gpucts.listing import Listing
from gpucts_cases.driver import FUNCTIONS, ONE_STREAM
from gpucts_cases.kits.steps.script import write_script
from gpucts_reference.vmm.problems import CallFailed, CallFailedOnRepeat

HELPERS = "gpucts_cases.vmm.worker.helpers"
_SKIP_DESTRUCTORS = (
    "import atexit  # HIP may crash at exit if memory is still mapped, which would hide the script's status",
    'atexit.register(lambda: os._exit(1 if hasattr(sys, "last_value") else 0))',
)


def write_program(listing: Listing) -> None:
    if listing.host.backend == "cuda":
        listing.environment.update(ONE_STREAM)
    if listing.host.backend == "rocm":
        listing.add(*_SKIP_DESTRUCTORS)
    listing.host = replace(listing.host, findings={}, cannot={}, known=())  # the lines use none of these
    write_script(listing, HELPERS, dry_executor="gpucts_cases.vmm.worker.dry_runs:DryProgram")
    listing.lines = _without_unused_bindings("\n".join(listing.lines)).split("\n")
    if isinstance(problem := listing.mismatch.problem, CallFailed | CallFailedOnRepeat):
        listing.raises = problem.error  # it may also be an OSError


def _without_unused_bindings(source: str) -> str:
    """Leaves out each entry of the driver's FUNCTIONS whose name occurs nowhere else."""
    for name in FUNCTIONS:
        if source.count(f'"{name}"') == 1:
            source = re.sub(rf'(?m)^    "{name}": (.*\),|Function\(\n.*\n    \),)\n', "", source)
    return source
