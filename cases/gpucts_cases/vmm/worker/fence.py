"""Keeps a freed address range from being handed out again.

HIP may forget a new reservation that takes the place of one just freed (see known.toml). Unfenced, that
would let one call break the next, and no failure would replay. So on HIP only a call that asks for reuse
gets it.
"""

from gpucts_cases.vmm.worker.linux import EMPTY_SPACE, LIBC

_MAP_FIXED_NOREPLACE = 0x100000


def fence_off(address: int, size: int) -> int:
    """Returns the bytes taken: none if the driver kept the range, so that a leak still shows."""
    taken = LIBC.mmap(address, size, 0, EMPTY_SPACE | _MAP_FIXED_NOREPLACE, -1, 0)
    return 0 if taken == -1 else size
