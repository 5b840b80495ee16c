"""Messages between a run and its workers: NumPy arrays on one side are CPU tensors on the other.

Only plain data travels, because the run has no torch and a worker may have no NumPy. torch is imported only
when an array arrives, because a worker for --driver-library must stay clear of its C++ runtime.
"""

import io
import pickle
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("Q")


def array(content: bytearray, dtype: str, shape: tuple[int, ...]) -> Any:
    """How an array travels. A worker gets a tensor; the run unpickles this name as a function of its own."""
    import torch

    if not content:
        return torch.empty(shape, dtype=getattr(torch, dtype))
    return torch.frombuffer(content, dtype=getattr(torch, dtype)).reshape(shape)


class FromWorker(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not any(kind.__module__ == "torch" for kind in type(value).__mro__):
            return NotImplemented
        import torch

        if not isinstance(value, torch.Tensor):  # a size, a dtype or a device
            return (tuple, (list(value),)) if isinstance(value, tuple) else (str, (str(value),))
        dtype = torch.float32 if value.dtype == torch.bfloat16 else value.dtype
        content = bytearray(value.numel() * torch.empty(0, dtype=dtype).element_size())
        parts = content, str(dtype).removeprefix("torch."), tuple(value.shape)
        array(*parts).copy_(value.detach().cpu())
        return array, parts


def send(channel: socket.socket, message: object, pickler: type[pickle.Pickler] = pickle.Pickler) -> None:
    packet = io.BytesIO()
    packet.seek(_LENGTH.size)
    pickler(packet, protocol=5).dump(message)
    _LENGTH.pack_into(packet.getbuffer(), 0, packet.tell() - _LENGTH.size)
    channel.sendall(packet.getbuffer())


def receive(channel: socket.socket, unpickler: type[pickle.Unpickler] = pickle.Unpickler) -> Any:
    (length,) = _LENGTH.unpack(_read(channel, _LENGTH.size))
    return unpickler(io.BytesIO(_read(channel, length))).load()


def _read(channel: socket.socket, length: int) -> bytearray:
    content = bytearray(length)
    missing = memoryview(content)
    while missing:
        count = channel.recv_into(missing)
        if not count:
            raise EOFError
        missing = missing[count:]
    return content
