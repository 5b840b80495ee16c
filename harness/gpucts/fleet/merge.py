"""`gpucts merge`: shards and machines into one report folder."""

import argparse
import re
import shutil
import tempfile
from pathlib import Path

from gpucts import coverage, junit, reportdir
from gpucts.errors import BadInput
from gpucts.fleet import combine, records, sources
from gpucts.fleet.plaintext import printable
from gpucts.fleet.sources import REPLAY_LINE, Report, Source, replay_command
from gpucts.options import user_path
from gpucts.record import CaseResult, RunRecord

_PLAIN_REPLAY = re.compile(r"gpucts replay [\w./-]+$", re.MULTILINE | re.ASCII)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "places", nargs="+", type=user_path, metavar="DIR", help="a report folder or JUnit file"
    )
    parser.add_argument("-o", "--output", required=True, type=user_path, metavar="DIR", help="where to write")


def run(arguments: argparse.Namespace) -> int:
    """Exits 1 only for what no single run could see: a gap in the coverage of the whole."""
    output: Path = arguments.output
    found = [source for place in arguments.places for source in sources.find(place)]
    lines, gaps = [], []
    try:
        replaced = {output.resolve(), (output / reportdir.PREVIOUS).resolve()}
        if inside := [source.path for source in found if source.path.parent.resolve() in replaced]:
            raise BadInput(f"{inside[0]}: it would be replaced by the output; merge into another folder")
        # On the output's file system, so that the finished files move in by renaming.
        nearest = next(folder for folder in (output, *output.absolute().parents) if folder.exists())
        with tempfile.TemporaryDirectory(prefix=".gpucts-merge-", dir=nearest) as draft:
            groups = sources.by_name(found)
            for name, group in groups.items():
                line, own_gaps = _write(group, Path(draft), output)
                lines.append(f"{name}: {line}")
                gaps += [f"{name} ERROR: {gap.message}" for gap in own_gaps]
            _move_in(Path(draft), output, set(groups))
    except OSError as error:
        raise BadInput(f"cannot merge into {output}: {error}") from error
    print(printable("\n".join([*lines, *gaps, f"reports are in {output}"])))
    return 1 if gaps else 0


def _write(group: list[Source], draft: Path, output: Path) -> tuple[str, list[CaseResult]]:
    """Writes one device's report. Returns a line about it, and the gaps that joining brought to light."""
    parts = [source.load() for source in group]
    whole = parts[0] if len(parts) == 1 and not parts[0].record.shard else combine.join(parts)
    if missing := combine.missing_shards(parts):
        raise BadInput(missing)
    record = whole.record
    for source in group:
        _copy_reproducers(source, draft)
    messages = [case.message for case in record.cases]
    lost = _claim_reproducers(whole, draft, output)
    xml = _patched_junit(group[0], messages, record) if whole is parts[0] else None
    reportdir.record_path(draft, record.name).write_bytes(records.dump(record))
    reportdir.junit_path(draft, record.name).write_bytes(xml or junit.render(record))
    red = [case for case in record.cases if case.outcome.red]
    line = f"{len(record.cases)} cases, {len(red)} of them red"
    line += f", from {len(parts)} parts" * (len(parts) > 1) + f"; reproducers not found: {lost}" * bool(lost)
    reported = {case.id for part in parts for case in part.record.cases}
    return line, [case for case in red if case.subsystem == coverage.RUN and case.id not in reported]


def _copy_reproducers(source: Source, draft: Path) -> None:
    """Takes all, also those which no result names, such as an earlier night's that still fail."""
    for kind in reportdir.REPRODUCER_FOLDERS:
        folder = source.path.parent / kind / source.name
        if folder.is_dir():
            for path in (folder.parent, folder, *folder.rglob("*")):
                if path.is_symlink():
                    raise BadInput(f"{path}: a symbolic link, which could lead out of the report folder")
            shutil.copytree(
                folder, draft / kind / source.name, copy_function=shutil.copyfile, dirs_exist_ok=True
            )


def _claim_reproducers(report: Report, draft: Path, output: Path) -> int:
    """Gives each result its own reproducer, at its new place. Returns how many are missing."""
    lost = 0
    for case in report.record.cases:
        if case.reproducer:
            path = report.reproducers[case.id]
            line = f"\n  replay: {replay_command(output / case.reproducer)}"
            if not path.is_file():
                lost, case.reproducer, line = lost + 1, None, "\n  its reproducer was not among the reports"
            elif case.outcome.red:  # another part may have carried an older one of the same name
                for file in filter(Path.is_file, (path, path.with_suffix(".py"))):
                    shutil.copyfile(file, (draft / case.reproducer).with_name(file.name))
            case.message = line.join(REPLAY_LINE.split(case.message))
    return lost


def _patched_junit(source: Source, messages: list[str], record: RunRecord) -> bytes | None:
    """The device's own JUnit file, if plain paths are all that must change: rendering is the slowest step."""
    if not source.partner or any(case.subsystem == coverage.RUN for case in record.cases):
        return None
    content = source.partner.read_bytes()
    for before, case in zip(messages, record.cases, strict=True):
        if before != case.message:
            old, new = _PLAIN_REPLAY.findall(before), _PLAIN_REPLAY.findall(case.message)
            if len(old) != 1 or len(new) != 1 or old[0].encode() not in content:
                return None
            content = content.replace(old[0].encode(), new[0].encode())
    return content


def _move_in(draft: Path, output: Path, names: set[str]) -> None:
    output.mkdir(parents=True, exist_ok=True)
    recorded = {path.stem.removeprefix("run-") for path in output.glob("run-?*.json")}
    for path in output.glob("junit-*.xml"):
        if path.stem.removeprefix("junit-") not in recorded:  # the only copy of its results
            (output / reportdir.PREVIOUS).mkdir(exist_ok=True)
            path.replace(output / reportdir.PREVIOUS / f"{path.name}.old")
    for name in filter(lambda name: not name.startswith("."), names | recorded):
        reportdir.retire_one(output, name)
    for kind in reportdir.REPRODUCER_FOLDERS:
        for folder in list((draft / kind).glob("*")):
            (output / kind).mkdir(exist_ok=True)
            folder.replace(output / kind / folder.name)
    for path in list(filter(Path.is_file, draft.iterdir())):
        path.replace(output / path.name)
