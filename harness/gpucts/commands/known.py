"""`gpucts known`: lists the known defects, worst first, or shows one in full. It runs nothing."""

import argparse
import difflib
import json
import os
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from gpucts import registry
from gpucts.devices import BACKENDS
from gpucts.errors import BadInput
from gpucts.fleet import sources
from gpucts.fleet.defect_list import DefectList
from gpucts.fleet.defects import Status, standing
from gpucts.fleet.sources import Report
from gpucts.known import advice, entries, recorded, scripts, text
from gpucts.record import Advice, RunRecord
from gpucts.session.options import user_path
from gpucts.util.stdout import print_result
from gpucts.util.text import counted, printable

_WIDEST = 140
_NARROWEST = 40
_NO_SCRIPT = "no short script; after a run, `gpucts draft issue` writes a full one"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "uses:\n" + "\n".join(f"  {word:16}{meaning}" for word, meaning in advice.USES.items())
    add = parser.add_argument
    add(
        "words",
        nargs="*",
        metavar="ID|REPORTS",
        help="a defect to show in full, or a report folder, to list what reproduced there",
    )
    add("--torch", type=_release, metavar="RELEASE", help="only the defects of this release, such as 2.11")
    add("--backend", type=lambda word: word.strip().lower(), choices=BACKENDS, help="only this backend's")
    add(
        "--uses",
        action="append",
        default=[],
        metavar="WORDS",
        help="what your program uses, such as graphs,ipc; the defects that can hit it come first",
    )
    add("--impact", action="append", default=[], metavar="WORDS", help=f"any of {', '.join(advice.IMPACTS)}")
    add("--known", action="append", default=[], type=user_path, metavar="TOML", help="add your own entries")
    add("--cases", action="append", default=[], type=user_path, metavar="PATH", help="add your own subsystem")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--json", action="store_true", help="print a list of objects, worst first")
    formats.add_argument("--script", action="store_true", help="print only the script of the defect ID")


def _release(word: str) -> Version:
    try:
        if len((version := Version(word)).release) > 1:
            return version
    except InvalidVersion:
        pass
    raise argparse.ArgumentTypeError(f"expected a release such as 2.11 or 2.11.0+cu128, not {word!r:.100}")


def run(arguments: argparse.Namespace) -> int:
    registry.add_folders(arguments.cases)
    catalogue = dict(recorded.shipped())
    if arguments.known:
        catalogue = {defect.advice.case_id: defect.advice for defect in entries.load_all(arguments.known)}
    places = [word for word in arguments.words if not _named(word, catalogue.values()) and _is_path(word)]
    records = [source.load().record for place in places for source in sources.find(user_path(place))]
    catalogue |= _stated_in(records, catalogue)
    named = [each for word in arguments.words if word not in places for each in _find(word, catalogue)]
    if arguments.script and len(named) != 1:
        choices = f": {' or '.join(defect.case_id for defect in named)}" if named else ""
        raise BadInput(f"--script needs the id of one defect{choices}")
    uses = advice.parse_uses(arguments.uses, catalogue.values())
    candidates = named or [*catalogue.values()]
    if records and not named:
        candidates = [catalogue[defect.case_id] for defect in recorded.reproduced(records)]
    defects = advice.worst_first(_filtered(candidates, arguments), uses)

    if arguments.script:
        lines: Iterable[str] = [_required_script(named[0], arguments)]
    elif arguments.json:
        objects = [_as_object(defect, uses) for defect in defects]
        if named:
            objects = [
                each | {"script": _script(d, arguments)} for each, d in zip(objects, defects, strict=True)
            ]
        lines = [json.dumps(objects, indent=2)]
    elif named:
        lines = _in_full(named, defects, records, arguments)
    else:
        lines = _listing(defects, uses, records, arguments)
    print_result("\n".join(lines).rstrip())
    return 0


def _is_path(word: str) -> bool:
    return os.sep in word or os.path.exists(word)


def _named(word: str, defects: Iterable[Advice]) -> list[Advice]:
    """An id may have its subsystem in front, since two subsystems may use the same one."""
    name = word.strip().casefold()
    return [each for each in defects if name in (each.id, each.case_id, f"{each.subsystem}.{each.id}")]


def _find(word: str, catalogue: Mapping[str, Advice]) -> list[Advice]:
    if found := _named(word, catalogue.values()):
        return found
    name = word.strip().casefold()[:200].rpartition(".")[2]
    nearest = difflib.get_close_matches(name, {defect.id for defect in catalogue.values()})
    hint = f"Did you mean {' or '.join(nearest)}?" if nearest else "`gpucts known` lists the ids"
    if name in advice.USES:
        hint = f"Did you mean --uses {name}?"
    raise BadInput(f"{word!r:.200} is neither the id of a known defect nor a report folder. {hint}")


def _stated_in(records: Sequence[RunRecord], catalogue: Mapping[str, Advice]) -> dict[str, Advice]:
    """Returns the advice that the records hold, and what they say of defects that have no entry here."""
    return {
        found.case_id: found
        for record in records
        for case in record.cases
        if (found := recorded.advice_of(case)) and (case.advice or case.id not in catalogue)
    }


def _filtered(defects: Iterable[Advice], arguments: argparse.Namespace) -> Iterator[Advice]:
    impacts = {advice.parse_impact(word) for word in advice.words_in(arguments.impact, "--impact")}
    for defect in defects:
        if impacts and defect.impact not in impacts:
            continue
        if arguments.backend and defect.backends and arguments.backend not in defect.backends:
            continue
        if not arguments.torch or entries.within(arguments.torch, _torch_range(defect)):
            yield defect


def _torch_range(defect: Advice) -> SpecifierSet:
    try:
        return SpecifierSet(defect.versions.get("torch", ""))
    except ValueError as error:  # only a damaged run record can have one
        raise BadInput(f"{defect.case_id} has a bad range of releases: {error}") from error


def _as_object(defect: Advice, uses: Sequence[str]) -> dict[str, object]:
    also_needs = {"also_needs": advice.also_needs(defect, uses)} if uses else {}
    return {"id": defect.id, "case": defect.case_id, **asdict(defect), **also_needs}


def _width() -> int:
    return max(_NARROWEST, min(shutil.get_terminal_size((100, 0)).columns, _WIDEST))


def _listing(
    defects: Sequence[Advice],
    uses: Sequence[str],
    records: Sequence[RunRecord],
    arguments: argparse.Namespace,
) -> Iterator[str]:
    width = _width()
    if records:
        yield text.wrapped(f"What reproduced on {', '.join(record.name for record in records)}:", width)
    yield from text.ranked(defects, uses, width)
    yield ""
    for note in _undecided(records, uses, arguments):
        yield text.wrapped(note, width)
    if defects:
        yield text.wrapped("`gpucts known ID` shows one in full, with its workaround and script.", width)
        options = ("uses", "impact") if records else ("uses", "torch", "backend", "impact")
        if unused := [f"--{name}" for name in options if not getattr(arguments, name)]:
            yield text.wrapped(f"To narrow the list: {', '.join(unused)}.", width)


def _undecided(
    records: Sequence[RunRecord], uses: Sequence[str], arguments: argparse.Namespace
) -> Iterator[str]:
    """Says what the reports leave open, since a defect that was not tried may well be there."""
    listed = DefectList(Report(record, "", {}) for record in records).defects
    headings = {Status.NOT_TRIED: "Not tried there", Status.FAILS: "Failed there, as the reports explain"}
    for status, heading in headings.items():
        found = (defect.advice for defect in listed if defect.status is status)
        if counts := advice.count_by_impact(advice.worst_first(_filtered(found, arguments), uses)):
            yield f"{heading}: {counted(sum(counts.values()), 'other known defect')}."
    if any(record.filtered or (record.shard and record.shard[1] > 1) for record in records):
        yield "Only a part of the suite ran, so other defects may be present too."


def _in_full(
    named: Sequence[Advice],
    kept: Sequence[Advice],
    records: Sequence[RunRecord],
    arguments: argparse.Namespace,
) -> Iterator[str]:
    width = _width()
    for number, defect in enumerate(named):
        if number:
            yield ""
        yield from text.in_full(defect, width, [_outcome_in(record, defect) for record in records])
        if defect not in kept:
            yield "\nIt is outside the filters that you gave."
        options = [f"--known={path}" for path in arguments.known] + [
            f"--cases={path}" for path in arguments.cases
        ]
        yield f"\nTo try it here: {printable(shlex.join(['gpucts', 'run', defect.case_id, *options]))}"
        yield ""
        yield _script(defect, arguments) or f"It has {_NO_SCRIPT}."


def _outcome_in(record: RunRecord, defect: Advice) -> str:
    case = next((case for case in record.cases if case.id == defect.case_id), None)
    return f"{standing(defect, case, record)} on {record.name}"


def _script(defect: Advice, arguments: argparse.Namespace) -> str | None:
    for entry in entries.load_all(arguments.known):
        if entry.advice.case_id == defect.case_id:
            return scripts.without_running(entry, arguments.backend)
    return None


def _required_script(defect: Advice, arguments: argparse.Namespace) -> str:
    if script := _script(defect, arguments):
        return script
    raise BadInput(f"{defect.case_id} has {_NO_SCRIPT}")
