"""The scripts for failures. That of a program is the lines that it ran."""

from dataclasses import replace

from gpucts.listing import Listing
from gpucts_cases.kits.segments import begin_script, settings_of
from gpucts_cases.kits.steps.script import write_script
from gpucts_reference.ipc.problems import TooMuchAddressSpace


def write_program(listing: Listing) -> None:
    if (allowed := listing.mismatch.allowed) is not None and not listing.offline:
        listing.mismatch = replace(listing.mismatch, problem=TooMuchAddressSpace(allowed=int(allowed.high)))
    begin_script(listing, str(settings_of(listing.call)))
    write_script(
        listing, "gpucts_cases.ipc.worker.helpers", dry_executor="gpucts_cases.ipc.worker.dry_runs:DryProgram"
    )
