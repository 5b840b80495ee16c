"""Streams, and the ways to ask the allocator for a block."""

import functools
import weakref

import torch

addresses: list[int] = []
"""Of all blocks so far."""


@functools.cache
def streams_of(gpu: int) -> list[torch.cuda.Stream]:
    """The same for every program, so that a worker has no more busy streams than connections to the GPU."""
    return [torch.cuda.default_stream(gpu), *(torch.cuda.Stream(gpu) for _ in range(3))]


def empty(size: int) -> torch.Tensor:
    block = torch.empty(size, dtype=torch.uint8, device="cuda")
    addresses.append(block.data_ptr())
    return block


def ones(size: int) -> torch.Tensor:
    block = torch.ones(size, dtype=torch.uint8, device="cuda")
    addresses.append(block.data_ptr())
    return block


def raw_block(size: int, elsewhere: torch.cuda.Stream, stream_as_int: bool) -> torch.Tensor:
    """As another library asks torch: for the current stream, but from another if a capture allows."""
    stream = torch.cuda.current_stream()
    with torch.cuda.stream(stream if torch.cuda.is_current_stream_capturing() else elsewhere):
        address = torch.cuda.caching_allocator_alloc(
            size, stream=stream.cuda_stream if stream_as_int else stream
        )
    addresses.append(address)
    storage = torch._C._construct_storage_from_data_pointer(address, stream.device, size)
    weakref.finalize(storage, torch.cuda.caching_allocator_delete, address).atexit = False
    return torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage)
