"""What must hold for tensors that processes share through torch."""

from gpucts_reference.allocator import LARGE_CHUNK, MIB, round_up

DRIVER_ARENA = 1024 * MIB


def import_space(sizes: list[int]) -> int:
    """The most address space that imports of these sizes need: their chunks, and a driver's arena."""
    return sum(round_up(size, LARGE_CHUNK) + LARGE_CHUNK for size in sizes) + DRIVER_ARENA


def whole_gpu_space(sizes: list[int], capacity: int) -> int:
    """The address space that they take if each reserves 9/8 of the GPU, as a segment that may grow does."""
    return import_space([capacity + capacity // 8] * len(sizes))
