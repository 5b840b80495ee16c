"""Gathers evidence on a failure: whether it also fails in eager mode or on the CPU, and a script for it."""

from contextlib import suppress
from dataclasses import replace

from gpucts.diagnosis import script
from gpucts.diagnosis.message import title
from gpucts.engine.health import Unusable
from gpucts.engine.results import Failure
from gpucts.engine.tester import Tester
from gpucts.host import Observation, Unsupported
from gpucts.known.entries import KnownDefect
from gpucts.listing import Listing, NoListing
from gpucts.subsystem import Property
from gpucts.verdict import Mismatch
from gpucts.worker.scripts import run_script
from gpucts.workers import WorkerFailure

DRIFTED = "a short script did not reproduce this, so the saved script contains the suite's own code"
NOT_REPEATED = "the script has the lines that ran, but the failure did not repeat when it was tried"
_LONGEST_TRIAL = 15
_WRONG_TOO = "wrong too"
_OWN_MISTAKES = ("NameError", "SyntaxError", "AttributeError")


def about(failure: Failure, defect: KnownDefect) -> Failure:
    """Puts the mismatches of this known defect first, since its reproducer may show other defects too."""

    def is_unrelated(mismatch: Mismatch) -> bool:
        described = defect.ceiling.is_for_numbers or defect.ceiling.describes(
            mismatch.message, mismatch.problem
        )
        return not (described and defect.region.concerns(mismatch.quantity))

    return replace(failure, mismatches=sorted(failure.mismatches, key=is_unrelated))


def _compared(failure: Failure, other: Failure | None) -> str:
    """Describes another run of the same input. That may be wrong in another way, from another defect."""
    if other is None:
        return "right"
    quantities = dict.fromkeys(mismatch.quantity for mismatch in other.mismatches)
    if failure.kind == other.kind == "wrong" and failure.mismatches[0].quantity not in quantities:
        return f"wrong only in {', '.join(quantities)}"
    return _WRONG_TOO


def opinions(checked: Property, failure: Failure, tester: Tester, cpu: Tester | None) -> list[str]:
    notes = []
    if (plain := checked.in_eager(failure.call)) is not None:
        try:
            notes.append(
                f"a plain eager call is {_compared(failure, tester.attempt(checked, plain).failure)}"
            )
        except (Unsupported, Unusable) as reason:
            notes.append(f"a plain eager call cannot run this: {reason}")
    if (
        cpu
        and checked.ask_cpu
        and not tester.device.implementations  # a GPU kernel may fault if it is given host memory
        and tester.device.backend != "cpu"
        and not checked.worker(failure.call).exclusive
    ):
        try:
            there = _compared(failure, cpu.attempt(checked, failure.call).failure)
            specific = "not specific" if there == _WRONG_TOO else "specific"
            notes.append(f"torch on the CPU is {there}: the defect is {specific} to this device")
        except (Unsupported, Unusable) as reason:
            notes.append(f"torch on the CPU cannot run this: {reason}")
    return notes


def short_script(
    checked: Property, failure: Failure, tester: Tester, tries: int = 1
) -> tuple[dict[str, str | bytes], list[str]]:
    """Writes a short script and tries it. Returns its files by suffix, if any, and notes for the message."""
    if checked.script is None or failure.kind == "unjudged" or not tries:
        return {}, []
    files: dict[str, str | bytes] = {}
    with suppress(Unsupported, Unusable, WorkerFailure):
        for with_checks in False, True:
            listing = _empty_listing(checked, failure, tester, with_checks)
            try:
                checked.script(listing)
            except NoListing:
                return {}, []
            source = _source(listing, checked, failure, tester, _hang_seconds(checked, failure, tester))
            written: dict[str, str | bytes] = {".py": source}
            if listing.inputs:
                written[".bin"] = bytes(listing.inputs)
            if listing.exact:
                files = files or written
            trial = _source(listing, checked, failure, tester, _trial_seconds(checked, failure, tester))
            if any(_reproduces(listing, **_try_out(listing, trial, checked, tester)) for _ in range(tries)):
                return written, []
            if not listing.exact:
                break
    return files, [NOT_REPEATED if files else DRIFTED]


def _empty_listing(checked: Property, failure: Failure, tester: Tester, with_checks: bool) -> Listing:
    return Listing(
        failure.call,
        failure.mismatches[0],
        failure.kind,
        failure.observation,
        tester.host,
        ask=lambda call: tester.probe(checked.run, call),
        run_again=lambda more: tester.run_unchecked(checked, failure.call | more),
        with_checks=with_checks,
    )


def _source(listing: Listing, checked: Property, failure: Failure, tester: Tester, timeout: float) -> str:
    heading = title(checked, failure)
    if checked.faults_gpu(failure.call, tester.device.backend):
        heading = f"{script.FAULTS} {heading}"
    return listing.source(heading, timeout)


def _try_out(listing: Listing, source: str, checked: Property, tester: Tester) -> Observation:
    """Runs the script without the call's environment variables, since it must set those itself."""
    spec = checked.worker(listing.call)
    spec = replace(
        spec, environment=dict.fromkeys(spec.environment), before_import=False, patience=2 * spec.patience
    )
    alone = listing.alone or listing.kind in ("crash", "hang")
    return tester.probe(run_script, {"source": source, "inputs": bytes(listing.inputs), "alone": alone}, spec)


def full_script(checked: Property, failure: Failure, tester: Tester, message: str) -> dict[str, str | bytes]:
    return {
        ".py": script.write(checked, failure, tester.host, message, _hang_seconds(checked, failure, tester))
    }


def _trial_seconds(checked: Property, failure: Failure, tester: Tester) -> float:
    """Returns the timeout for trying a script. The hang itself has been confirmed with the whole timeout."""
    return min(tester.call_timeout, _LONGEST_TRIAL) * checked.worker(failure.call).patience


def _hang_seconds(checked: Property, failure: Failure, tester: Tester) -> float:
    """Returns the timeout of a saved script, which may run on a slower machine."""
    return max(tester.call_timeout * checked.worker(failure.call).patience, 20)


def _reproduces(listing: Listing, status: int, errors: str) -> bool:
    if listing.kind == "crash":
        return status == 1 and not any(name in errors for name in _OWN_MISTAKES)
    # After the error, the process may also crash as it exits.
    if listing.kind == "exception":
        name, _, text = listing.mismatch.message.removeprefix("exception: ").partition(":")
        return status != 0 and name in errors and " ".join(text.split()[:2]) in errors
    return status != 0 and (listing.raises if listing.kind == "wrong" else "Timeout (") in errors
