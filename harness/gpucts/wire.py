"""Messages between a run and its workers: NumPy arrays on one side are CPU tensors on the other.

NumPy and torch are imported only when an array travels, because a worker for
--driver-library must stay clear of their C++ runtimes.
"""

import io
import pickle
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("Q")


def _as_tensor(content: bytearray, dtype: str, shape: tuple[int, ...]) -> Any:
    import numpy
    import torch

    return torch.from_numpy(numpy.frombuffer(content, dtype).reshape(shape))


class ToWorker(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value).__module__ != "numpy":
            return NotImplemented
        if type(value).__name__ == "ndarray":
            return _as_tensor, (bytearray(value.tobytes()), value.dtype.str, value.shape)
        return type(value.item()), (value.item(),)


class FromWorker(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if (type(value).__module__, type(value).__name__) != ("torch", "Tensor"):
            return NotImplemented
        tensor = value.detach().cpu()
        if str(tensor.dtype) == "torch.bfloat16":
            tensor = tensor.float()
        return tensor.contiguous().numpy().__reduce_ex__(5)


def send(channel: socket.socket, message: object, pickler: type[pickle.Pickler] = pickle.Pickler) -> None:
    packet = io.BytesIO()
    packet.seek(_LENGTH.size)
    pickler(packet, protocol=5).dump(message)
    _LENGTH.pack_into(packet.getbuffer(), 0, packet.tell() - _LENGTH.size)
    channel.sendall(packet.getbuffer())


def receive(channel: socket.socket) -> Any:
    (length,) = _LENGTH.unpack(_read(channel, _LENGTH.size))
    return pickle.loads(_read(channel, length))


def _read(channel: socket.socket, length: int) -> bytearray:
    content = bytearray(length)
    missing = memoryview(content)
    while missing:
        count = channel.recv_into(missing)
        if not count:
            raise EOFError
        missing = missing[count:]
    return content
