"""Known-defect files: read whole and checked before anything runs. docs/known-defects.md gives the format."""

import math
import re
import tomllib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from gpucts import reproducer
from gpucts.devices import BACKENDS, Device
from gpucts.errors import BadInput
from gpucts.files import MIB, read_text
from gpucts.host import Call
from gpucts.regions import Ceiling, Fact, OneOf, Range, Region
from gpucts.subsystem import Subsystem, subsystem_named, subsystem_names
from gpucts_reference.formats import FORMATS
from gpucts_reference.interval import Interval

VERSION = 1
FILE_NAME = "known.toml"
_MAX_BYTES = 4 * MIB
_KEYS = ("id", "subsystem", "summary", "link", "scope", "region", "ceiling", "witness")
_SCOPE_KEYS = ("backends", "unobserved", "torch", "runtime", "dtypes")
_FAILURE_KINDS = ("wrong", "exception", "crash", "hang")
_KIND_NAMES = {bool: "true or false", float: "a number", str: "text", dict: "a table"}

T = TypeVar("T")


@dataclass(frozen=True)
class KnownDefect:
    id: str
    subsystem: str
    summary: str
    link: str | None
    backends: tuple[str, ...]
    unobserved: tuple[str, ...]
    versions: Mapping[str, SpecifierSet]
    """Ranges for keys of a device's environment."""
    region: Region
    ceiling: Ceiling
    witness_property: str
    witness: Call
    source: str

    def covers(self, device: Device) -> bool:
        # A nightly or vendor build counts as the release that it leads to.
        return device.backend in self.backends and all(
            key in device.environment and Version(device.environment[key]).base_version in allowed
            for key, allowed in self.versions.items()
        )


def load_all(site_files: Iterable[Path]) -> list[KnownDefect]:
    defects = [d for name in subsystem_names() for d in load(subsystem_named(name).folder / FILE_NAME, name)]
    defects += [defect for path in site_files for defect in load(path)]
    seen: dict[str, KnownDefect] = {}
    for defect in defects:
        # Dashboards merge names that differ by punctuation alone.
        first = seen.setdefault(f"{defect.subsystem}.{re.sub('[-_]', '', defect.id)}", defect)
        if first is not defect:
            raise BadInput(f"{defect.source}: duplicate id {defect.id!r}, already in {first.source}")
    return defects


def load(path: Path, subsystem: str | None = None) -> list[KnownDefect]:
    text = read_text(path, _MAX_BYTES)
    place = str(path)
    try:
        document = _table(tomllib.loads(text), "the file", ("version", "defect"))
        if _typed(document.get("version"), float, "version") != VERSION:
            raise BadInput(f"version is {document['version']}; this gpucts reads version {VERSION}")
        defects = []
        for number, entry in enumerate(_listed(document.get("defect", [])), 1):
            name = _typed(entry, dict, "a defect").get("id")
            place = f"{path}: defect {number}" + (f" ({name})" if name else "")
            defects.append(_defect(_table(entry, "the entry", _KEYS), path, subsystem))
        return defects
    except (BadInput, tomllib.TOMLDecodeError) as error:
        raise BadInput(f"{place}: {error}") from error
    except RecursionError as error:
        raise BadInput(f"{place}: nested too deeply") from error


def _defect(entry: dict[str, Any], path: Path, default_subsystem: str | None) -> KnownDefect:
    identifier = _word(entry.get("id"), "id")
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,99}", identifier):
        raise BadInput("an id is at most 100 letters, digits, - and _")
    subsystem = subsystem_named(_word(entry.get("subsystem", default_subsystem), "subsystem"))
    if others := [name for name in subsystem_names() if name in identifier and name != subsystem.name]:
        raise BadInput(f"the id holds the name of another subsystem, so -k {others[0]} would select it")
    scope = _table(entry.get("scope"), "scope", _SCOPE_KEYS)
    unobserved = _choices(scope.get("unobserved", []), "scope.unobserved", BACKENDS)
    backends = _choices(scope.get("backends"), "scope.backends", BACKENDS)
    if not backends:
        raise BadInput("scope.backends is empty")
    dtypes = _choices(scope.get("dtypes", []), "scope.dtypes", FORMATS)
    witness_property, witness = _witness(entry.get("witness"), subsystem, path)
    return KnownDefect(
        id=identifier,
        subsystem=subsystem.name,
        summary=_typed(entry.get("summary"), str, "summary").strip(),
        link=_typed(entry["link"], str, "link").strip() if "link" in entry else None,
        backends=(*backends, *unobserved),
        unobserved=unobserved,
        versions={key: _version_range(scope[key], key) for key in ("torch", "runtime") if key in scope},
        region=_region(entry.get("region"), subsystem, dtypes),
        ceiling=_ceiling(entry.get("ceiling"), subsystem),
        witness_property=witness_property,
        witness=witness,
        source=str(path),
    )


def _version_range(value: object, key: str) -> SpecifierSet:
    try:
        return SpecifierSet(_typed(value, str, f"scope.{key}"))
    except InvalidSpecifier as error:
        raise BadInput(f'bad version range {value!r} in scope.{key}; write it like ">=2.11,<2.14"') from error


def _region(value: object, subsystem: Subsystem, dtypes: tuple[str, ...]) -> Region:
    facts = {name: fact for name, fact in subsystem.facts.items() if fact.kind is not Interval}
    facts["quantity"] = Fact(str, "what was compared")
    boxes = []
    for box in _listed(value):
        table = _table({box: True} if isinstance(box, str) else box, "region", facts)
        conditions = {name: _condition(test, facts[name], f"region.{name}") for name, test in table.items()}
        if dtypes and "dtype" in conditions:
            raise BadInput("give dtypes in the scope or in the region, not in both")
        boxes.append({"dtype": OneOf(dtypes)} | conditions if dtypes and conditions else conditions)
    if not boxes or not all(boxes):
        raise BadInput("the region is empty; it must name the inputs that are affected")
    return Region(tuple(boxes))


def _condition(test: object, fact: Fact, name: str) -> Range | OneOf:
    if fact.kind is float and isinstance(test, dict):
        bounds = _table(test, name, [bound.name for bound in fields(Range)])
        limits = Range(**{key: _typed(bound, float, f"{name}.{key}") for key, bound in bounds.items()})
        if not bounds or not limits.min <= limits.max:
            raise BadInput(f"{name} needs bounds, the lower one first")
        return limits
    if fact.kind is str:
        return OneOf(tuple(_word(choice, name) for choice in _listed(test)))
    return OneOf(
        tuple(_typed(choice, bool if fact.kind is bool else float, name) for choice in _listed(test))
    )


def _ceiling(value: object, subsystem: Subsystem) -> Ceiling:
    table = _table(value, "ceiling", [key.name for key in fields(Ceiling)])
    for key in table.keys() & {"absolute", "relative", "tolerances"}:
        if not 0 < _typed(table[key], float, f"ceiling.{key}") < math.inf:
            raise BadInput(f"ceiling.{key} must be positive and finite")
    if "values" in table:
        table["values"] = tuple(_typed(v, float, "ceiling.values") for v in _listed(table["values"]))
    if "model" in table:
        models = [name for name, fact in subsystem.facts.items() if fact.kind is Interval]
        (table["model"],) = _choices([table["model"]], "ceiling.model", models)
    if "message" in table:
        _typed(table["message"], str, "ceiling.message")
    if "steer" in table:
        table["steer"] = _choices(table["steer"], "ceiling.steer", _FAILURE_KINDS)
    if not any(table.values()):
        raise BadInput("the ceiling is empty; it must say how wrong the result is known to be")
    return Ceiling(**table)


def _witness(value: object, subsystem: Subsystem, path: Path) -> tuple[str, Call]:
    if isinstance(value, str):
        saved = reproducer.load(path.parent / value.strip())
        if saved.subsystem != subsystem.name:
            raise BadInput(f"the witness is a call of {saved.subsystem}, not of {subsystem.name}")
        return saved.property, saved.call
    table = _table(value, "witness", ("property", "call"))
    checked = subsystem.property_named(_word(table.get("property"), "witness.property"))
    return checked.name, reproducer.read_call(checked, table.get("call"))


def _typed(value: Any, kind: type[T], name: str) -> T:
    if value is None:
        raise BadInput(f"{name} is missing")
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise BadInput(f"{name} must be {_KIND_NAMES[kind]}, not {value!r}")
    checked: T = value
    return checked


def _word(value: object, name: str) -> str:
    return _typed(value, str, name).strip().casefold()


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _choices(value: object, name: str, allowed: Collection[str]) -> tuple[str, ...]:
    words = tuple(_word(item, name) for item in _listed(value))
    for word in words:
        if word not in allowed:
            raise BadInput(f"unknown {name} {word!r}; expected one of {', '.join(allowed) or 'none'}")
    return words


def _table(value: object, name: str, keys: Collection[str]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for written, item in _typed(value, dict, name).items():
        key = _word(written, name)
        if key not in keys:
            raise BadInput(f"unknown key {written!r} in {name}; expected one of {', '.join(keys)}")
        if key in table:
            raise BadInput(f"{name} has the key {key!r} twice")
        table[key] = item
    return table
