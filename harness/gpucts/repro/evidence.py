"""What goes with a failure: whether other ways to run it are wrong too, and a script that shows it."""

from contextlib import suppress
from dataclasses import replace

from gpucts.engine.health import Unfit
from gpucts.engine.results import Failure
from gpucts.engine.tester import Tester
from gpucts.host import Call, Unsupported
from gpucts.known.entries import KnownDefect
from gpucts.listing import Listing, NoListing
from gpucts.repro import script
from gpucts.subsystem import Property
from gpucts.verdict import Mismatch
from gpucts.worker.scripts import run_script
from gpucts.workers import WorkerFailure

DRIFTED = "a short script did not reproduce this, so its script holds the suite's own code"
_WRONG_TOO = "wrong too"
_OWN_MISTAKES = ("NameError", "SyntaxError", "AttributeError")


def about(failure: Failure, defect: KnownDefect) -> Failure:
    """A witness may show other defects too, so what its entry is about comes first."""

    def is_beside_the_point(mismatch: Mismatch) -> bool:
        return not (
            defect.region.concerns(mismatch.quantity) and (defect.ceiling.message or "") in mismatch.message
        )

    return replace(failure, mismatches=sorted(failure.mismatches, key=is_beside_the_point))


def _beside(failure: Failure, other: Failure | None) -> str:
    """One input can show several defects."""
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
            notes.append(f"a plain eager call is {_beside(failure, tester.attempt(checked, plain).failure)}")
        except (Unsupported, Unfit) as reason:
            notes.append(f"a plain eager call cannot run this: {reason}")
    if (
        cpu
        and checked.ask_cpu
        and tester.device.backend != "cpu"
        and not checked.worker(failure.call).exclusive
    ):
        try:
            there = _beside(failure, cpu.attempt(checked, failure.call).failure)
            particular = "not particular" if there == _WRONG_TOO else "particular"
            notes.append(f"torch on the CPU is {there}: the defect is {particular} to this device")
        except (Unsupported, Unfit) as reason:
            notes.append(f"torch on the CPU cannot run this: {reason}")
    return notes


def short_script(
    checked: Property, failure: Failure, tester: Tester, tries: int = 1
) -> tuple[dict[str, str | bytes], list[str]]:
    """Its files by suffix, if the script was seen to fail as the call did; and notes for the diagnosis."""
    if checked.script is None or failure.kind == "unjudged" or not tries:
        return {}, []
    spec = checked.worker(failure.call)
    spec = replace(
        spec, environment=dict.fromkeys(spec.environment), before_import=False, patience=2 * spec.patience
    )
    mismatch = failure.mismatches[0]
    listing = Listing(
        failure.call,
        mismatch,
        failure.kind,
        failure.observation,
        tester.host,
        lambda call: tester.probe(checked.run, call),
    )
    with suppress(Unsupported, Unfit, WorkerFailure):
        try:
            checked.script(listing)
        except NoListing:
            return {}, []
        title = f"{checked.describe(failure.call).splitlines()[0]}: {mismatch.message.partition(', at ')[0]}"
        title = f"{script.FAULTS} " * checked.faults_gpu(failure.call, tester.device.backend) + title
        source = listing.source(title, _hang_seconds(checked, failure, tester))
        job: Call = {"source": source, "inputs": bytes(listing.inputs)}
        job["alone"] = listing.alone or failure.kind in ("crash", "hang")
        if any(_reproduces(listing, **tester.probe(run_script, job, spec)) for _ in range(tries)):
            return {".py": source, **({".bin": bytes(listing.inputs)} if listing.inputs else {})}, []
    return {}, [DRIFTED]


def full_script(checked: Property, failure: Failure, tester: Tester, message: str) -> dict[str, str | bytes]:
    return {
        ".py": script.write(checked, failure, tester.host, message, _hang_seconds(checked, failure, tester))
    }


def _hang_seconds(checked: Property, failure: Failure, tester: Tester) -> float:
    """The call's own limit, but with time to import torch."""
    return max(tester.call_timeout * checked.worker(failure.call).patience, 20)


def _reproduces(listing: Listing, status: int, errors: str) -> bool:
    if listing.kind == "crash":
        return status == 1 and not any(name in errors for name in _OWN_MISTAKES)
    if listing.kind == "exception":
        name, _, text = listing.mismatch.message.removeprefix("exception: ").partition(":")
        return status == 1 and name in errors and " ".join(text.split()[:2]) in errors
    return status == 1 and (listing.raises if listing.kind == "wrong" else "Timeout (") in errors
