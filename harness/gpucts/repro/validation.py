"""Checks data from a file against a declared type, and says what is wrong in the file's own terms."""

import re
from typing import TypeVar

import msgspec

from gpucts.errors import BadInput

T = TypeVar("T")

_KINDS = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "object": "a table",
    "array": "a list",
    "ndarray": "an array",
    "null": "nothing",
}


def validated(data: object, kind: type[T], place: str) -> T:
    """Converts `data` or raises BadInput. `place` names it in messages, and is empty for a whole file."""
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        text, _, path = str(error).partition(" - at `$")
        raise BadInput(_reworded(text, f"{place}{path[:-1]}".lstrip("."), kind, not path)) from error


def _reworded(text: str, place: str, kind: type, outermost: bool) -> str:
    if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", text, re.DOTALL):
        keys = getattr(kind, "__struct_encode_fields__", ()) if outermost else ()
        where = f" in {place}" if place else ""
        expected = f"; expected one of {', '.join(keys)}" if keys else ""
        return f"unknown key {unknown[1][:100]!r}{where}{expected}"
    if missing := re.fullmatch(r"Object missing required field `(.*)`", text):
        return f"{place}.{missing[1]} is missing".lstrip(".")
    if wrong := re.fullmatch(r"Expected `(.*)`, got `(.*)`", text):
        right = [_KINDS.get(name, name) for name in wrong[1].split(" | ") if name != "null"]
        return f"{place or 'it'} must be {' or '.join(right)}, not {_KINDS.get(wrong[2], wrong[2])}"
    return f"{place}: {text[:300]}".lstrip(": ")
