"""`gpucts draft`: turns a saved failure into a bug report, or into an entry in a known-defect file."""

import argparse
import hashlib
import sys

from msgspec.structs import replace

from gpucts import registry
from gpucts.commands import saved as saved_calls
from gpucts.diagnosis import evidence
from gpucts.diagnosis.message import annotated, explain
from gpucts.engine.health import Unusable
from gpucts.engine.results import Failure
from gpucts.engine.tester import Tester
from gpucts.errors import BadInput
from gpucts.host import Unsupported
from gpucts.repro import reproducer
from gpucts.repro.reproducer import Reproducer
from gpucts.session import options
from gpucts.triage import issue
from gpucts.triage.drafting import Draft
from gpucts.util.files import MIB, read_text, write_atomically
from gpucts.util.text import printable


class _NothingToDraft(Exception):
    pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(required=True, metavar="KIND", dest="kind")
    report = kinds.add_parser("issue", help="print a bug report in Markdown; nothing is sent anywhere")
    entry = kinds.add_parser("known", help="add an entry for this failure to your own known-defect file")
    for each in (report, entry):
        each.add_argument("file", type=options.user_path, metavar="FILE", help="a saved failure (.json)")
        saved_calls.add_options(each)
    entry.add_argument(
        "-o",
        "--output",
        required=True,
        type=options.user_path,
        metavar="TOML",
        help="the known-defect file to create or extend",
    )
    entry.add_argument(
        "--profile",
        choices=("smoke", "nightly"),
        default="smoke",
        help="the profile of the runs that test the entry (default: smoke)",
    )
    entry.add_argument(
        "--seed",
        type=options.seed,
        default=options.SMOKE_SEED,
        metavar="N",
        help="the seed of the runs that test the entry (default: 0)",
    )


def run(arguments: argparse.Namespace) -> int:
    registry.add_folders(arguments.cases)
    saved = reproducer.load(arguments.file)
    try:
        return _issue(saved, arguments) if arguments.kind == "issue" else _known(saved, arguments)
    except (_NothingToDraft, Unsupported, Unusable) as reason:
        print(printable(f"gpucts: nothing was drafted: {reason}"), file=sys.stderr)
        return 1 if isinstance(reason, _NothingToDraft) else 5


def _failure(saved: Reproducer, tester: Tester, seconds: float) -> tuple[Failure, tuple[int, int] | None]:
    """Runs the saved input, and returns its failure and the value for `Reproducer.flaky`."""
    result, runs = saved_calls.attempt(saved, tester, seconds)
    if result.failure:
        return result.failure, saved.flaky or ((1, runs) if runs > 1 else None)
    known = ", ".join([*result.tally.excused, *result.tally.steered])
    raise _NothingToDraft(
        f"known defect {known} covers it" if known else f"it does not fail on {tester.device}"
    )


def _issue(saved: Reproducer, arguments: argparse.Namespace) -> int:
    """Uses the saved script, which needs no device. If there is none, or a device is named, runs it again."""
    script, inputs = arguments.file.with_suffix(".py"), arguments.file.with_suffix(".bin")
    if script.exists() and not (arguments.python or arguments.device or arguments.driver_library):
        source = read_text(script, 256 * MIB)
    else:
        saved, files = _run_again(saved, arguments)
        source = str(files[".py"])
        if isinstance(content := files.get(".bin"), bytes):
            # Under a new name, because the run's own script still needs the run's .bin file.
            inputs = arguments.file.with_suffix(f".{hashlib.sha256(content).hexdigest()[:12]}.bin")
            try:
                write_atomically(inputs, content)
            except OSError as error:
                raise BadInput(f"cannot write {inputs}: {error.strerror}") from error
    if has_inputs := '".bin"' in source:
        print(printable(f"gpucts: attach {inputs} to the report"), file=sys.stderr, flush=True)
    report = issue.render(saved, source, has_inputs, registry.subsystem_named(saved.subsystem).needs_torch)
    sys.stdout.buffer.write(report.encode())  # always UTF-8, whatever the locale
    return 0


def _run_again(saved: Reproducer, arguments: argparse.Namespace) -> tuple[Reproducer, dict[str, str | bytes]]:
    with saved_calls.bench(arguments, saved) as bench:
        tester, entry = next(bench.testers(saved)), bench.entry_of(saved)
        checked = tester.subsystem.property_named(saved.property)
        failure, flaky = _failure(saved, tester, arguments.repeat_timeout)
        if entry:
            failure = evidence.about(failure, entry)
        notes = [f"known defect {entry.id}: {entry.summary}"] if entry else []
        if tester.support.stand_in:
            notes.append(f"ran on a stand-in: {tester.support.stand_in}")
        if not flaky:  # a flaky input may pass elsewhere by chance
            notes += evidence.opinions(checked, failure, tester, bench.on_the_cpu(saved))
        message = explain(checked, tester.device, failure, notes)
        files, drift = evidence.short_script(checked, failure, tester, 3 if flaky else 1)
        for note in drift:
            print(f"gpucts: {note}", file=sys.stderr)
        files = files or evidence.full_script(checked, failure, tester, message)
    device = tester.device
    saved = replace(saved, message=message, device=device.name, environment=device.environment, flaky=flaky)
    return annotated(saved, checked, failure, defect=entry), files


def _known(saved: Reproducer, arguments: argparse.Namespace) -> int:
    if arguments.output.is_dir() or arguments.output.suffix.lower() in (".json", ".py", ".xml"):
        raise BadInput(f"{arguments.output}: -o names the TOML file of known defects")
    if (
        arguments.output.exists()
        and arguments.output.stat().st_size
        and arguments.output.resolve() not in [p.resolve() for p in arguments.known]
    ):
        arguments.known = [*arguments.known, arguments.output]
    saved = replace(saved, grant_known=True)  # what a shipped entry already covers needs no new one
    with saved_calls.bench(arguments, saved) as bench:
        tester = next(bench.testers(saved))
        failure, flaky = _failure(saved, tester, arguments.repeat_timeout)
        if flaky or not all(run.failure for run in saved_calls.runs(saved, tester, arguments.repeat_timeout)):
            raise _NothingToDraft(
                "it is flaky, and a known defect covers nothing in a run where its own reproducer passes. "
                "Find an input that fails every time"
            )
        try:
            written = Draft(saved, failure, tester, arguments).write(lambda text: print(printable(text)))
        except OSError as error:
            raise BadInput(f"cannot write {arguments.output}: {error.strerror}") from error
    return 0 if written else 1
