"""`gpucts merge`: combines the reports of shards and machines into one folder."""

import argparse
import filecmp
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from gpucts.errors import BadInput
from gpucts.fleet import combine, sources
from gpucts.fleet.scope import Scope
from gpucts.fleet.sources import Report, Source
from gpucts.record import FORMAT, REPRODUCER_FOLDERS, SCRIPT_SUFFIXES, RunRecord
from gpucts.reports import coverage, junit, replays, reportdir
from gpucts.session.options import user_path
from gpucts.util.text import printable

_PLAIN_PATH = re.compile(r"[\w./-]+", re.ASCII)
"""A path that neither the shell nor XML escapes."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("places", nargs="+", type=user_path, metavar="DIR", help="a report folder or file")
    parser.add_argument(
        "-o", "--output", required=True, type=user_path, metavar="DIR", help="the folder to write"
    )


def run(arguments: argparse.Namespace) -> int:
    """Exits 1 only if the combined reports have a gap in coverage, which no single shard could detect."""
    output: Path = arguments.output
    found = [source for place in arguments.places for source in sources.find(place)]
    replaced = [output.resolve() / name for name in (reportdir.PREVIOUS, *REPRODUCER_FOLDERS)]
    for file in (source.path.resolve() for source in found):
        if file.parent == output.resolve() or any(map(file.is_relative_to, replaced)):
            raise BadInput(f"{file}: it would be replaced by the output; merge into another folder")
    groups = sources.by_name(found)
    try:
        # On the output's file system, so that the finished files move in by renaming.
        nearest = next(folder for folder in (output, *output.absolute().parents) if folder.exists())
        with tempfile.TemporaryDirectory(prefix=".gpucts-merge-", dir=nearest) as draft:
            lines, gaps = _write(groups.values(), Path(draft), output)
            _move_in(Path(draft), output, set(groups))
    except OSError as error:
        raise BadInput(f"cannot merge into {output}: {error}") from error
    print(printable("\n".join([*lines, *gaps, f"reports are in {output}"])))
    return 1 if gaps else 0


def _write(devices: Iterable[list[Source]], draft: Path, output: Path) -> tuple[list[str], list[str]]:
    """Writes the merged reports. Returns summary lines, and the gaps in coverage that merging found."""
    lines, scope, anything_ran = [], Scope(), False
    gaps: list[str] = []
    for group in devices:
        parts = [source.load() for source in group]
        whole = combine.join(parts)
        if missing := combine.missing_shards(parts):
            raise BadInput(missing)
        for source in group:
            _copy_reproducers(source, draft)
        record, old_replays = whole.record, [case.replay for case in whole.record.cases]
        lost = _claim_reproducers(whole, draft, output)
        xml = _patched_junit(group[0], old_replays, record) if whole is parts[0] else None
        reportdir.record_path(draft, record.name).write_bytes(record.to_json().encode())
        reportdir.junit_path(draft, record.name).write_bytes(xml or junit.render(record))
        red = [case for case in record.cases if case.outcome.red]
        lines.append(f"{record.name}: {len(record.cases)} cases, {len(red)} of them red")
        if len(parts) > 1:
            lines[-1] += f", from {len(parts)} parts"
        if lost:
            lines[-1] += f"; reproducers not found: {lost}"
        reported = {case.id for part in parts for case in part.record.cases}
        for error in (case for case in red if case.subsystem == coverage.RUN):
            (lines if error.id in reported else gaps).append(f"{record.name} ERROR: {error.message}")
        scope.add(record)
        anything_ran |= combine.anything_ran(record)
    if not anything_ran:
        gaps.append("ERROR: no case in these reports checked anything")
    return lines + scope.caveats(), gaps


def _copy_reproducers(source: Source, draft: Path) -> None:
    """Copies every reproducer, including those kept from earlier runs, which no result names."""
    for kind in REPRODUCER_FOLDERS:
        folder = source.path.parent / kind / source.name
        if folder.is_dir():
            for path in (folder.parent, folder, *folder.rglob("*")):
                if path.is_symlink():
                    raise BadInput(f"{path}: a symbolic link, which could lead out of the report folder")
            copy = draft / kind / source.name
            shutil.copytree(folder, copy, copy_function=shutil.copyfile, dirs_exist_ok=True)


def _claim_reproducers(report: Report, draft: Path, output: Path) -> int:
    """Points each result at the merged copy of its reproducer. Returns how many are missing."""
    lost = 0
    for case in report.record.cases:
        if case.reproducer:
            path = report.reproducers[case.id]
            options = replays.options_in(case)
            replay = replays.arguments(output / case.reproducer, options) if case.replay else []
            note = replays.note(replay)
            if not path.is_file():
                lost, case.reproducer = lost + 1, None
                replay, note = [], "its reproducer was not among the reports"
            elif case.outcome.red:  # another part may have carried an older one of the same name
                for file in filter(Path.is_file, (path, *map(path.with_suffix, SCRIPT_SUFFIXES))):
                    shutil.copyfile(file, (draft / case.reproducer).with_name(file.name))
            case.message, case.replay = replays.with_note_replaced(case, printable(note)), replay
    return lost


def _patched_junit(source: Source, old_replays: list[list[str]], record: RunRecord) -> bytes | None:
    """Returns the device's JUnit file with new paths, if nothing else changes. Rendering it anew is slow."""
    if not source.junit_file or any(case.subsystem == coverage.RUN for case in record.cases):
        return None
    content = source.junit_file.read_bytes()
    for old, case in zip(old_replays, record.cases, strict=True):
        if old != case.replay:
            if not case.replay or not _PLAIN_PATH.fullmatch(old[0] + case.replay[0]):
                return None
            before, after = (replays.command(each[:1]).encode() for each in (old, case.replay))
            if before not in content:
                return None
            content = content.replace(before, after)
    return content


def _move_in(draft: Path, output: Path, names: set[str]) -> None:
    output.mkdir(parents=True, exist_ok=True)
    for lock in output.glob(".running-*"):
        with reportdir.claimed(output, lock.name.removeprefix(".running-")):  # raises if that run is active
            pass
    ours = (path for path in output.glob("run-?*.json") if FORMAT.encode() in path.read_bytes())
    recorded = {path.stem.removeprefix("run-") for path in ours}
    for path in output.glob("junit-*.xml"):
        if path.stem.removeprefix("junit-") not in recorded:  # the only copy of its results
            _set_aside(output, Path(path.name))
    for name in names - recorded:
        if reportdir.record_path(output, name).exists():
            _set_aside(output, reportdir.record_path(Path(), name))
    for name in filter(lambda name: not name.startswith("."), names | recorded):
        reportdir.retire_one(output, name)
    for path in [path.relative_to(draft) for path in draft.rglob("*") if path.is_file()]:
        # No record names what is still there, so it may be the user's.
        if (output / path).exists() and not filecmp.cmp(output / path, draft / path, shallow=False):
            _set_aside(output, path)
        os.renames(draft / path, output / path)


def _set_aside(output: Path, path: Path) -> None:
    """Moves a file into previous/, under a name that no run or merge will overwrite."""
    places = (output / reportdir.PREVIOUS / f"{path}.old{number or ''}" for number in itertools.count())
    os.renames(output / path, next(place for place in places if not place.exists()))
