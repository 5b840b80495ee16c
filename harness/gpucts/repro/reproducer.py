"""A failing call as a file that any device can replay."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from gpucts.errors import BadInput
from gpucts.host import Call
from gpucts.registry import subsystem_named
from gpucts.repro import codec, migration
from gpucts.repro.validation import validated
from gpucts.subsystem import Property
from gpucts.upgrades import Upgrade
from gpucts.util.files import MIB, read_text

FORMAT = "gpucts-reproducer"
VERSION = 2
_MAX_BYTES = 256 * MIB


class Reproducer(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    case: str
    subsystem: str
    property: str
    device: str
    message: str
    environment: dict[str, str]
    grant_known: bool
    """Whether the run treated known defects as expected failures. A replay does the same."""
    call: Call
    flaky: tuple[int, int] | None = None
    """For a failure that did not repeat every time: how often it failed, and in how many runs."""
    title: str = ""
    """The failure in one line, for a bug report."""
    quantities: Sequence[str] = ()
    """The names of the quantities that were wrong."""
    suite_notes: Sequence[str] = ()
    """The beginnings of those lines of the message and the script that a bug report leaves out."""

    def to_json(self) -> str:
        fields = {name: value for name, value in asdict(self).items() if value not in (None, ())}
        document = {"format": FORMAT, "version": VERSION, **fields, "call": codec.encode(self.call)}
        return json.dumps(document, allow_nan=False, indent=1) + "\n"


def load(path: Path, decoder: codec.Decoder | None = None) -> Reproducer:
    text = read_text(path, _MAX_BYTES)
    try:
        document = json.loads(text, object_pairs_hook=_table)
        if not isinstance(document, dict) or document.pop("format", None) != FORMAT:
            raise BadInput("not a gpucts reproducer")
        if (version := document.pop("version", None)) not in (1, VERSION):
            raise BadInput(f"version is {version!r:.40}; this gpucts reads versions 1 and {VERSION}")
        stored = validated(document, Reproducer, "")
        if stored.flaky and not 0 < stored.flaky[0] < stored.flaky[1] < 1000:
            raise BadInput("flaky must be [FAILURES, RUNS], with 0 < FAILURES < RUNS < 1000")
        if version == 1:
            fields = migration.fields_in(stored.message)
            stored = replace(stored, **{key: fields[key] for key in fields if not getattr(stored, key)})
        subsystem = subsystem_named(stored.subsystem)
        checked = subsystem.property_named(stored.property)
        upgrade = subsystem.upgrade if version == 1 else None
        return replace(stored, call=read_call(checked, stored.call, decoder, upgrade))
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path}: not valid JSON: {error}") from error


def _table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(table := dict(pairs)) < len(pairs):
        raise BadInput(f"a table has the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} twice")
    return table


def read_call(
    checked: Property, data: object, decoder: codec.Decoder | None = None, upgrade: Upgrade | None = None
) -> Call:
    """Decodes a stored call, and raises BadInput if it is not valid for this property."""
    call = validated((decoder or codec.Decoder()).decode(data), dict[str, Any], "call")
    try:
        if upgrade:
            call = upgrade.call(checked.name, call)
        if checked.shape:
            validated(call, checked.shape, "call")
        checked.describe(call)
        checked.facts(call)
        checked.worker(call)
    except Exception as error:
        cause = error if isinstance(error, BadInput) else f"{type(error).__name__}: {error}"
        raise BadInput(f"not a valid input of {checked.name}: {cause}") from error
    return call
