"""Calls as strict JSON or TOML data. docs/reports.md gives the format."""

import base64
import math
import zlib
from typing import Any

import numpy as np

from gpucts.errors import BadInput
from gpucts.files import MIB

_LISTED_ELEMENTS = 256
_MAX_BYTES = 1024 * MIB
_MAX_DEPTH = 32
_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")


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
    try:
        return _Decoder().decode(value, 0)
    except (ValueError, TypeError, OverflowError, zlib.error) as error:
        raise BadInput(f"bad value in the call: {error}") from error


class _Decoder:
    def __init__(self) -> None:
        self.bytes_left = _MAX_BYTES

    def decode(self, value: Any, depth: int) -> Any:
        if depth > _MAX_DEPTH:
            raise BadInput(f"the call is nested more than {_MAX_DEPTH} deep")
        if isinstance(value, list):
            return [self.decode(item, depth + 1) for item in value]
        if not isinstance(value, dict):
            return value
        if value.keys() == {"float"}:
            return float(value["float"])
        if "array" in value or "packed" in value:
            return self.array(value)
        return {key: self.decode(item, depth + 1) for key, item in value.items()}

    def array(self, table: dict[str, Any]) -> Any:
        if unknown := table.keys() - {"array", "packed", "dtype", "shape"}:
            raise BadInput(f"unknown key {min(unknown)!r} in an array")
        if table.get("dtype") not in _DTYPES:
            raise BadInput(
                f"an array's dtype is {table.get('dtype')!r}; expected one of {', '.join(_DTYPES)}"
            )
        dtype = np.dtype(table["dtype"])
        listed = np.array(table.get("array", []), dtype)
        written = np.array(table.get("array", []), object).ravel().tolist()
        if None in written or (dtype.kind != "f" and written != listed.ravel().tolist()):
            raise BadInput(f"an array holds a value that is no {dtype.name}")
        shape = [int(length) for length in table.get("shape", listed.shape)]
        size = math.prod(shape) * dtype.itemsize
        self.bytes_left -= abs(size)
        if self.bytes_left < 0:
            raise BadInput(f"the call's arrays are larger than the limit of {_MAX_BYTES // MIB} MiB")
        if "packed" in table:
            content = zlib.decompressobj().decompress(base64.b64decode(table["packed"]), abs(size) + 1)
            return np.frombuffer(content, dtype).reshape(shape).copy()
        return np.full(shape, listed.item(), dtype) if listed.size == 1 else listed.reshape(shape)
