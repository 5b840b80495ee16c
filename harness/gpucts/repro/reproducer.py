"""A failing call as a file that any device can replay."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from gpucts.errors import BadInput
from gpucts.host import Call
from gpucts.registry import subsystem_named
from gpucts.repro import codec
from gpucts.repro.validation import validated
from gpucts.subsystem import Property
from gpucts.upgrades import Upgrade
from gpucts.util.files import MIB, read_text

FORMAT = "gpucts-reproducer"
VERSION = 2
_MAX_BYTES = 256 * MIB
_FLAKY_IN_MESSAGE = re.compile(r"flaky: this input failed in ([1-9]\d{0,2}) of (\d{1,3}) runs")
"""Where a file of version 1 without the key `flaky` says so."""


class Reproducer(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    case: str
    subsystem: str
    property: str
    device: str
    message: str
    environment: dict[str, str]
    grant_known: bool
    """Whether known defects were excused when the call failed; a replay does as the run did."""
    call: Call
    flaky: tuple[int, int] | None = None
    """For a failure that did not repeat every time: how often it came, and in how many runs."""

    def to_json(self) -> str:
        fields = {name: value for name, value in asdict(self).items() if value is not None}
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
        said = _FLAKY_IN_MESSAGE.search(stored.message)
        if version == 1 and not stored.flaky and said and int(said[1]) < int(said[2]):
            stored = replace(stored, flaky=(int(said[1]), int(said[2])))
        subsystem = subsystem_named(stored.subsystem)
        checked, upgrade = (
            subsystem.property_named(stored.property),
            subsystem.upgrade if version == 1 else None,
        )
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
    """Decodes a stored call, and refuses one that its property cannot make sense of."""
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
        raise BadInput(f"not a call of {checked.name}: {cause}") from error
    return call
