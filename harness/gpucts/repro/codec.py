"""Calls as strict JSON or TOML data. docs/failures.md gives the format."""

import base64
import math
import zlib
from typing import Annotated, Any

import msgspec
import numpy as np

from gpucts.errors import BadInput
from gpucts.repro.validation import validated
from gpucts.util.files import MIB

_LISTED_ELEMENTS = 256
_MAX_BYTES = 1024 * MIB
_MAX_FILLED = 2**24
MAX_DEPTH = 32
_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_Length = Annotated[int, msgspec.Meta(ge=0)]


class _Array(msgspec.Struct, forbid_unknown_fields=True):
    dtype: str
    array: Any = ()
    packed: str | None = None
    shape: Annotated[list[_Length], msgspec.Meta(max_length=MAX_DEPTH)] | None = None


def encode(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        header = {"dtype": value.dtype.name, "shape": list(value.shape)}
        if value.size > _LISTED_ELEMENTS:
            return header | {"packed": pack(value.tobytes())}
        return header | {"array": [v if math.isfinite(v) else str(v) for v in value.ravel().tolist()]}
    if isinstance(value, np.generic):
        return encode(value.item())
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encode(item) for item in value]
    return value


def pack(content: bytes) -> str:
    return base64.b64encode(zlib.compress(content, 1)).decode()


def decode(value: Any) -> Any:
    return Decoder().decode(value)


class Decoder:
    """Decodes stored calls. The limits on size apply to the total of all calls that one Decoder reads."""

    def __init__(self) -> None:
        self._bytes_left, self._filled_left = _MAX_BYTES, _MAX_FILLED

    def decode(self, value: Any, place: str = "call", depth: int = 0) -> Any:
        if depth > MAX_DEPTH:
            raise BadInput(f"the call is nested more than {MAX_DEPTH} deep")
        if isinstance(value, list):
            return [self.decode(item, f"{place}[{n}]", depth + 1) for n, item in enumerate(value)]
        if isinstance(value, int) and value.bit_length() > 64:
            raise BadInput(f"{place} is a whole number of more than 64 bits")
        if not isinstance(value, dict):
            return value
        try:
            if value.keys() == {"float"}:
                return float(value["float"])
            if "array" in value or "packed" in value:
                return self._array(validated(value, _Array, place), place)
        except (ValueError, TypeError, OverflowError, zlib.error) as error:
            raise BadInput(f"bad value in {place}: {error}") from error
        return {key: self.decode(item, f"{place}.{key}", depth + 1) for key, item in value.items()}

    def _array(self, table: _Array, place: str) -> Any:
        if table.dtype not in _DTYPES:
            raise BadInput(f"{place}.dtype is {table.dtype!r}; expected one of {', '.join(_DTYPES)}")
        dtype = np.dtype(table.dtype)
        listed, written = np.array(table.array, dtype), np.array(table.array, object).ravel().tolist()
        if None in written or (dtype.kind != "f" and written != listed.ravel().tolist()):
            raise BadInput(f"{place} holds a value that is not a valid {dtype.name}")
        shape = listed.shape if table.shape is None else table.shape
        count = math.prod(length or 1 for length in shape)  # an empty input can still have a large output
        filled = table.packed is None and count > listed.size
        self._bytes_left -= count * dtype.itemsize
        if filled:
            self._filled_left -= count
        if self._bytes_left < 0 or self._filled_left < 0:
            limits = f"{_MAX_BYTES // MIB} MiB, or {_MAX_FILLED:,} elements filled from one value"
            raise BadInput(f"{place} takes the file's arrays past the limit of {limits}")
        if table.packed is not None:
            content = zlib.decompressobj().decompress(
                base64.b64decode(table.packed), count * dtype.itemsize + 1
            )
            return np.frombuffer(content, dtype).reshape(shape).copy()
        return np.full(shape, listed.item(), dtype) if listed.size == 1 else listed.reshape(shape)
