"""Reads and validates known-defect files, before anything runs. docs/known-defects.md gives the format."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, get_type_hints

import tomli
from msgspec import field
from msgspec.structs import astuple
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from gpucts.devices import BACKENDS, Device
from gpucts.errors import BadInput
from gpucts.host import Call
from gpucts.known.advice import UNRATED, parse_entry_use, parse_impact
from gpucts.record import Advice
from gpucts.regions import Ceiling, Fact, OneOf, Range, Region
from gpucts.registry import folder_of, subsystem_named, subsystem_names
from gpucts.repro import codec, reproducer
from gpucts.repro.validation import validated
from gpucts.subsystem import Shape, Subsystem
from gpucts.upgrades import Upgrade
from gpucts.util.files import MIB, read_text
from gpucts_reference.formats import FORMATS
from gpucts_reference.interval import Interval
from gpucts_reference.problems import Problem

VERSION = 2
FILE_NAME = "known.toml"
_MAX_BYTES = 4 * MIB
_FAILURE_KINDS = ("wrong", "exception", "crash", "hang")
# A parser's time and memory grow with the square of a dotted key's length.
_LONG_KEY = re.compile(
    rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{codec.MAX_DEPTH}}}"""
)

T = TypeVar("T")
_Words = str | list[str]


class _File(Shape):
    version: float
    defect: dict[str, Any] | list[dict[str, Any]] = field(default_factory=list)


class _Entry(Shape, kw_only=True):
    id: str
    subsystem: str | None = None
    summary: str
    link: str | None = None
    impact: str | None = None
    uses: _Words = field(default_factory=list)
    example: str = ""
    workaround: str = ""
    workaround_call: str | dict[str, Any] | None = None
    scope: dict[str, Any]
    region: str | dict[str, Any] | list[str | dict[str, Any]]
    ceiling: dict[str, Any]
    witness: str | dict[str, Any]
    also: dict[str, Any] | list[dict[str, Any]] = field(default_factory=list)


class _Also(Shape):
    subsystem: str
    region: str | dict[str, Any] | list[str | dict[str, Any]]
    ceiling: dict[str, Any]


class _Scope(Shape):
    backends: _Words
    unobserved: _Words = field(default_factory=list)
    torch: str | None = None
    runtime: str | None = None
    dtypes: _Words = field(default_factory=list)


class _Ceiling(Shape):
    absolute: float = 0
    relative: float = 0
    tolerances: float = 0
    values: tuple[float, ...] = ()
    model: str | None = None
    message: str | None = None
    problem: str | list[str] | dict[str, Any] | None = None
    steer: tuple[str, ...] = ()


class _Call(Shape):
    property: str
    call: dict[str, Any]


@dataclass(frozen=True)
class KnownDefect:
    id: str
    subsystem: str
    summary: str
    link: str | None
    backends: tuple[str, ...]
    unobserved: tuple[str, ...]
    versions: Mapping[str, SpecifierSet]
    """The affected versions, by key of a device's environment, such as "torch"."""
    region: Region
    ceiling: Ceiling
    witness_property: str
    witness: Call
    source: str
    advice: Advice
    also: Mapping[str, tuple[Region, Ceiling]] = dataclasses.field(default_factory=dict)
    """Its region and ceiling in other subsystems. The same reproducer tells whether it is present there."""
    workaround_call: tuple[str, Call] | None = None
    """A property's name and a call of it, which follows the workaround and so must pass."""

    def as_seen_in(self, subsystem: str) -> "KnownDefect | None":
        if subsystem not in self.also:
            return self if subsystem == self.subsystem else None
        region, ceiling = self.also[subsystem]
        return dataclasses.replace(self, region=region, ceiling=ceiling)

    def covers(self, device: Device) -> bool:
        return device.backend in self.backends and all(
            key in device.environment and within(Version(device.environment[key]), allowed)
            for key, allowed in self.versions.items()
        )


def within(version: Version, allowed: SpecifierSet) -> bool:
    """A nightly or vendor build counts as its base release, unless a bound names a release candidate."""
    return all(
        bound.contains(version.public if "rc" in bound.version else version.base_version, prereleases=True)
        for bound in allowed
    )


def _own_files() -> dict[str, Path]:
    paths = {name: folder_of(name) / FILE_NAME for name in subsystem_names()}
    return {name: path for name, path in paths.items() if path.exists()}


def load_own_advice() -> list[Advice]:
    """Reads only the advice in the subsystems' own files, which is quick because it imports none of them."""
    files = _own_files().items()
    return [advice for name, path in files for advice in _read(path, name, lambda _, advice, __: advice)]


def own_numeric_ids() -> Iterator[list[str]]:
    """Yields each subsystem's defects that give wrong numbers. It too imports none of the subsystems."""
    for name, path in _own_files().items():
        found = _read(path, name, lambda entry, *_: entry)
        yield [entry.id for entry in found if not entry.ceiling.keys() & {"message", "problem"}]


def load_all(site_files: Iterable[Path]) -> list[KnownDefect]:
    defects = [defect for name, path in _own_files().items() for defect in load(path, name)]
    defects += [defect for path in site_files for defect in load(path)]
    seen: dict[str, KnownDefect] = {}
    for defect in defects:
        # Dashboards merge names that differ by punctuation alone.
        for subsystem in defect.subsystem, *defect.also:
            first = seen.setdefault(f"{subsystem}.{re.sub('[-_]', '', defect.id)}", defect)
            if first is not defect:
                raise BadInput(f"{defect.source}: duplicate id {defect.id!r}, already in {first.source}")
    return defects


def load(path: Path, subsystem: str | None = None) -> list[KnownDefect]:
    return _read(path, subsystem, partial(_defect, path=path, decoder=codec.Decoder()))


def _read(path: Path, subsystem: str | None, convert: Callable[[_Entry, Advice, float], T]) -> list[T]:
    """`convert` gets each entry, its advice and the file's version."""
    text, place = read_text(path, _MAX_BYTES), str(path)
    try:
        if key := _LONG_KEY.search(text):
            line = text.count("\n", 0, key.start()) + 1
            raise BadInput(
                f"the key in line {line} is nested too deeply: the limit is {codec.MAX_DEPTH} parts"
            )
        document = _table(tomli.loads(text), _File, "")
        if document.version not in (1, VERSION):
            raise BadInput(f"version is {document.version:g}; this gpucts reads versions 1 and {VERSION}")
        defects = []
        for number, entry in enumerate(_listed(document.defect), 1):
            name = entry.get("id")
            place = f"{path}: defect {number}" + (f" ({name:.100})" if isinstance(name, str) else "")
            given = _table(entry, _Entry, "")
            defects.append(convert(given, _advice(given, subsystem), document.version))
        return defects
    except (BadInput, ValueError) as error:
        raise BadInput(f"{place}: {error}") from error
    except RecursionError as error:
        raise BadInput(f"{place}: nested too deeply") from error


def _advice(entry: _Entry, default_subsystem: str | None) -> Advice:
    """Reads the keys that need none of the subsystem's code."""
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,99}", _word(entry.id)):
        raise BadInput("an id is at most 100 letters, digits, - and _")
    if not (subsystem := entry.subsystem or default_subsystem):
        raise BadInput("subsystem is missing")
    scope = _table(entry.scope, _Scope, "scope")
    unobserved = _choices(scope.unobserved, "scope.unobserved", BACKENDS)
    backends = _choices(scope.backends, "scope.backends", BACKENDS)
    if not backends:
        raise BadInput("scope.backends is empty")
    if entry.workaround_call is not None and not entry.workaround.strip():
        raise BadInput("workaround_call needs a `workaround`, which says in words what to do")
    ranges = {"torch": scope.torch, "runtime": scope.runtime}
    return Advice(
        subsystem=_word(subsystem),
        id=_word(entry.id),
        summary=entry.summary.strip(),
        impact=UNRATED if entry.impact is None else parse_impact(entry.impact),
        uses=tuple(dict.fromkeys(map(parse_entry_use, _listed(entry.uses)))),
        example=entry.example.strip(),
        workaround=entry.workaround.strip(),
        has_workaround_call=entry.workaround_call is not None,
        versions={key: _version_range(text, key) for key, text in ranges.items() if text is not None},
        backends=tuple(dict.fromkeys((*backends, *unobserved))),
        unobserved=unobserved,
        link=(entry.link or "").strip(),
    )


def _defect(entry: _Entry, advice: Advice, version: float, path: Path, decoder: codec.Decoder) -> KnownDefect:
    subsystem = subsystem_named(advice.subsystem)
    dtypes = _choices(_table(entry.scope, _Scope, "scope").dtypes, "scope.dtypes", FORMATS)
    witness_property, witness = _call(entry.witness, "witness", subsystem, path, decoder, version)
    workaround_call = None
    if entry.workaround_call is not None:
        workaround_call = _call(entry.workaround_call, "workaround_call", subsystem, path, decoder, version)
    return KnownDefect(
        id=advice.id,
        subsystem=subsystem.name,
        summary=advice.summary,
        link=advice.link or None,
        backends=advice.backends,
        unobserved=advice.unobserved,
        versions={key: SpecifierSet(text) for key, text in advice.versions.items()},
        region=_region(entry.region, subsystem, dtypes, version),
        ceiling=_ceiling(entry.ceiling, subsystem, version),
        witness_property=witness_property,
        witness=witness,
        source=str(path),
        advice=advice,
        also=_elsewhere(entry, subsystem, version),
        workaround_call=workaround_call,
    )


def _elsewhere(entry: _Entry, own: Subsystem, version: float) -> dict[str, tuple[Region, Ceiling]]:
    found: dict[str, tuple[Region, Ceiling]] = {}
    for also in (_table(table, _Also, "also") for table in _listed(entry.also)):
        other = subsystem_named(_word(also.subsystem))
        if other.name in (own.name, *found):
            raise BadInput(f"the entry has two regions for {other.name}; give one region a list of tables")
        found[other.name] = _region(also.region, other, (), version), _ceiling(also.ceiling, other, version)
    return found


def _version_range(text: str, key: str) -> str:
    """Returns the range without spaces, and with its lower bound first."""
    try:
        return ",".join(sorted(map(str, SpecifierSet(text)), reverse=True))
    except InvalidSpecifier as error:
        raise BadInput(f'bad version range {text!r} in scope.{key}; write it like ">=2.11,<2.14"') from error


def _upgrade(subsystem: Subsystem, version: float) -> Upgrade:
    return subsystem.upgrade if version == 1 else Upgrade()


def _region(value: object, subsystem: Subsystem, dtypes: tuple[str, ...], version: float) -> Region:
    upgrade = _upgrade(subsystem, version)
    facts = {name: fact for name, fact in subsystem.facts.items() if fact.kind is not Interval}
    facts["quantity"] = Fact(str, "what was compared")
    boxes = []
    for box in _listed(value):
        table = _folded({box: True} if isinstance(box, str) else box, "region")
        table = {upgrade.facts.get(name, name): test for name, test in table.items()}
        table = {name: upgrade.condition_on(name, test) for name, test in table.items()}
        problem = _problem(table.pop("problem"), subsystem, "region") if "problem" in table else {}
        for name in table.keys() - facts.keys():
            raise BadInput(f"unknown key {name!r} in region; expected one of {', '.join(facts)}")
        conditions = {name: _condition(test, facts[name], f"region.{name}") for name, test in table.items()}
        conditions |= problem
        if dtypes and "dtype" in conditions:
            raise BadInput("give dtypes in the scope or in the region, not in both")
        boxes.append({"dtype": OneOf(dtypes)} | conditions if dtypes and conditions else conditions)
    if not boxes or not all(boxes):
        raise BadInput("the region is empty; it must name the inputs that are affected")
    return Region(tuple(boxes))


def _problem(value: object, subsystem: Subsystem, place: str) -> dict[str, Range | OneOf]:
    """A code, a list of codes, or a table with `code` and conditions on that problem's fields."""
    place += ".problem"
    table = _folded(value, place) if isinstance(value, dict) else {"code": value}
    classes = {problem.code(): problem for problem in subsystem.problems}
    codes = _choices(validated(_listed(table.pop("code", [])), list[str], place), place, classes)
    if not codes:
        raise BadInput(f"{place} needs a code")
    conditions: dict[str, Range | OneOf] = {"problem.code": OneOf(codes)}
    for code in codes:
        fields = fields_of(classes[code])
        for name, test in table.items():
            if name not in fields:
                raise BadInput(
                    f"unknown key {name!r} in {place}; {code} has {', '.join(fields) or 'no fields'}"
                )
            conditions[f"problem.{name}"] = _condition(test, fields[name], f"{place}.{name}")
    return conditions


def fields_of(problem: type[Problem]) -> dict[str, Fact]:
    """The fields that a known defect can ask about: the flags, numbers and words."""
    hints = get_type_hints(problem)
    kinds: dict[object, Any] = {bool: bool, int: float, float: float, str: str}
    names = (each.name for each in dataclasses.fields(problem))
    return {name: Fact(kinds[hints[name]], "") for name in names if hints[name] in kinds}


def _condition(test: object, fact: Fact, name: str) -> Range | OneOf:
    if fact.kind is float and isinstance(test, dict):
        limits = _table(test, Range, name)
        if not test or not limits.min <= limits.max:
            raise BadInput(f"{name} needs bounds, the lower one first")
        return limits
    choices: list[Any] = [validated(choice, fact.kind, name) for choice in _listed(test)]
    return OneOf(tuple(map(_word, choices) if fact.kind is str else choices))


def _ceiling(table: dict[str, Any], subsystem: Subsystem, version: float) -> Ceiling:
    table = _folded(table, "ceiling")
    lists = {key: _listed(table.get(key, [])) for key in ("values", "steer")}
    given = validated(table | lists, _Ceiling, "ceiling")
    for key in table.keys() & {"absolute", "relative", "tolerances"}:
        if not 0 < table[key] < math.inf:
            raise BadInput(f"ceiling.{key} must be positive and finite")
    if not any(astuple(given)):
        raise BadInput("the ceiling is empty; it must say how wrong the result is known to be")
    models = [name for name, fact in subsystem.facts.items() if fact.kind is Interval]
    return Ceiling(
        absolute=given.absolute,
        relative=given.relative,
        tolerances=given.tolerances,
        values=given.values,
        model=given.model and _choices(given.model, "ceiling.model", models)[0],
        messages=_upgrade(subsystem, version).wordings_of(given.message) if given.message else (),
        problem=None if given.problem is None else Region((_problem(given.problem, subsystem, "ceiling"),)),
        steer=_choices([*given.steer], "ceiling.steer", _FAILURE_KINDS),
    )


def _call(
    value: str | dict[str, Any],
    key: str,
    subsystem: Subsystem,
    path: Path,
    decoder: codec.Decoder,
    version: float,
) -> tuple[str, Call]:
    """Reads a reproducer's path, or a table with a property and a call."""
    if isinstance(value, str):
        saved = reproducer.load(path.parent / value.strip(), decoder)
        if saved.subsystem != subsystem.name:
            raise BadInput(
                f"the file in `{key}` is a reproducer for {saved.subsystem}, not for {subsystem.name}"
            )
        return saved.property, saved.call
    given = _table(value, _Call, key)
    checked = subsystem.property_named(_word(given.property))
    return checked.name, reproducer.read_call(checked, given.call, decoder, _upgrade(subsystem, version))


def _word(text: str) -> str:
    return text.strip().casefold()


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _choices(value: _Words, name: str, allowed: Collection[str]) -> tuple[str, ...]:
    words = tuple(map(_word, _listed(value)))
    for word in words:
        if word not in allowed:
            raise BadInput(f"unknown {name} {word!r}; expected one of {', '.join(allowed) or 'none'}")
    return words


def _folded(table: dict[str, Any], name: str) -> dict[str, Any]:
    for key, count in Counter(map(_word, table)).items():
        if count > 1:
            raise BadInput(f"{name or 'a table'} has the key {key!r} twice")
    return {_word(key): item for key, item in table.items()}


def _table(table: dict[str, Any], kind: type[T], name: str) -> T:
    return validated(_folded(table, name), kind, name)
