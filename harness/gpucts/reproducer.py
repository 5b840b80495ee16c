"""A failing call as a file that any device can replay."""

import json
from dataclasses import dataclass
from pathlib import Path

from gpucts import codec
from gpucts.errors import BadInput
from gpucts.files import MIB, read_text
from gpucts.host import Call
from gpucts.subsystem import Property, subsystem_named

FORMAT = "gpucts-reproducer"
VERSION = 1
_MAX_BYTES = 256 * MIB


@dataclass(frozen=True)
class Reproducer:
    case: str
    subsystem: str
    property: str
    device: str
    message: str
    environment: dict[str, str]
    grant_known: bool
    """Whether known defects were excused when the call failed; a replay does as the run did."""
    call: Call

    def to_json(self) -> str:
        document = {"format": FORMAT, "version": VERSION, **vars(self), "call": codec.encode(self.call)}
        return json.dumps(document, allow_nan=False, indent=1) + "\n"


def load(path: Path) -> Reproducer:
    text = read_text(path, _MAX_BYTES)
    try:
        document = json.loads(text)
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise BadInput("not a gpucts reproducer")
        if document.get("version") != VERSION:
            raise BadInput(f"version is {document.get('version')!r}; this gpucts reads version {VERSION}")
        checked = subsystem_named(document["subsystem"]).property_named(document["property"])
        texts = {key: str(document[key]) for key in ("case", "subsystem", "property", "device", "message")}
        call = read_call(checked, document["call"])
        return Reproducer(
            **texts, environment=document["environment"], grant_known=bool(document["grant_known"]), call=call
        )
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from error
    except KeyError as error:
        raise BadInput(f"{path}: the key {error} is missing") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path}: not valid JSON: {error}") from error


def read_call(checked: Property, data: object) -> Call:
    """Decodes a stored call, and refuses one that its property cannot make sense of."""
    call = codec.decode(data)
    if not isinstance(call, dict):
        raise BadInput("the call must be a table")
    try:
        checked.describe(call)
        checked.facts(call)
        checked.worker(call)
    except Exception as error:
        raise BadInput(f"not a call of {checked.name}: {type(error).__name__}: {error}") from error
    return call
