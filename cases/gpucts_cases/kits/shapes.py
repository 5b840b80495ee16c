"""Builds the schemas against which stored calls are validated, from tables of keys and their types."""

from collections.abc import Callable, Iterable, Mapping
from types import GenericAlias
from typing import Annotated, Any, Literal

import msgspec

from gpucts.host import Call
from gpucts.subsystem import Shape

Keys = Mapping[str, Any]
"""Each key of a call, with its type. A key that ends in "?" is optional."""

FloatName = Literal["float16", "bfloat16", "float32", "float64"]
IntegerName = Literal["bool", "uint8", "int8", "int16", "int32", "int64"]
Positive: Any = Annotated[int, msgspec.Meta(gt=0)]
Whole: Any = Annotated[int, msgspec.Meta(ge=0)]


def shape(keys: Keys, *checks: Callable[[Call], None], op: str | None = None) -> Any:
    """Returns a `Shape` class with these keys.

    Each of `checks` gets the call as plain data, and raises ValueError if its values are inconsistent.
    """

    def run_checks(self: Shape) -> None:
        for check in checks:
            check(_plain(self))

    fields: list[Any] = []
    for key, kind in keys.items():
        if key.endswith("?"):
            fields.append((key.removesuffix("?"), kind, msgspec.UNSET))
        else:
            fields.append((key, kind))
    tag: Keys = {"tag_field": "op", "tag": op} if op else {}
    methods = {"__post_init__": run_checks}
    return msgspec.defstruct(op or "Call", fields, bases=(Shape,), namespace=methods, kw_only=True, **tag)


def list_of(kind: Any, least: int = 1) -> Any:
    return Annotated[GenericAlias(list, kind), msgspec.Meta(min_length=least)]


def one_of(names: Iterable[str]) -> Any:
    return Literal[tuple(names)]


def layouts_of(names: Iterable[str]) -> Any:
    return GenericAlias(dict, (one_of(names), LAYOUT | None))


def require(holds: object, complaint: str) -> None:
    if not holds:
        raise ValueError(complaint)


def require_tiles(tiles: int, tile_size: int) -> None:
    require(0 < tiles * tile_size <= 2**34, "all tiles together must have from 1 to 2^34 elements")


def without(call: Call, *keys: str) -> Call:
    """Returns a copy of the call that lacks these keys."""
    return {key: value for key, value in call.items() if key not in keys}


def _plain(value: Any) -> Any:
    """Converts a validated `Shape` back to dicts and lists."""
    if isinstance(value, Shape):
        op = value.__struct_config__.tag
        value = msgspec.structs.asdict(value) | ({"op": op} if op else {})
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not msgspec.UNSET}
    return [*map(_plain, value)] if isinstance(value, list) else value


LAYOUT = shape({"strides": list_of(Whole, 0), "offset": Whole})
