"""Messages between a run and its workers: NumPy arrays on one side are CPU tensors on the other.

Only plain data travels, because the run has no torch and a worker may have no NumPy. torch is imported only
when an array arrives, because a worker for --driver-library must stay clear of its C++ runtime.
"""

import io
import pickle
import socket
from typing import Any


def array(content: bytearray, dtype: str, shape: tuple[int, ...]) -> Any:
    """Rebuilds a pickled array as a tensor. The run's unpickler replaces this with a NumPy version."""
    import torch

    if not content:
        return torch.empty(shape, dtype=getattr(torch, dtype))
    return torch.frombuffer(content, dtype=getattr(torch, dtype)).reshape(shape)


class FromWorker(pickle.Pickler):
    """Pickles torch's objects as plain data."""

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
    packet = io.BytesIO()  # pickled in full first, so that a pickling error sends nothing
    pickler(packet, protocol=5).dump(message)
    channel.sendall(packet.getbuffer())


def receive(channel: socket.socket, unpickler: type[pickle.Unpickler] = pickle.Unpickler) -> Any:
    """Reads one message. Raises EOFError if the other side closes the socket before or during it."""
    # A pickle marks its own end, so it needs no framing, and large arrays are read straight into place.
    # With a one-byte buffer nothing is read past that end, where file descriptors may follow.
    with channel.makefile("rb", buffering=1) as stream:
        try:
            return unpickler(stream).load()
        except pickle.UnpicklingError as error:
            raise EOFError(str(error)) from error
