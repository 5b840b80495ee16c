"""Pickles NumPy arrays on their way to and from a worker. gpucts.worker.wire is the worker's side."""

import pickle
from typing import Any

import numpy as np

from gpucts.worker import wire


class ToWorker(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return wire.array, (bytearray(value.tobytes()), value.dtype.name, value.shape)
        if isinstance(value, np.generic):
            return type(value.item()), (value.item(),)
        return NotImplemented


class Arriving(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (wire.__name__, wire.array.__name__):
            return lambda content, dtype, shape: np.frombuffer(content, dtype).reshape(shape)
        return super().find_class(module, name)
