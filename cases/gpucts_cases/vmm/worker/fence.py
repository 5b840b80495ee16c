"""Keeps a freed address range from being handed out again.

HIP may forget a new reservation that takes the place of one just freed (see known.toml). That would let one
program break the next, and no failure would replay. So on HIP only a program that asks for reuse gets it.
"""

from gpucts_cases.vmm.worker.linux import EMPTY_SPACE, LIBC

_MAP_FIXED_NOREPLACE = 0x100000


class Fence:
    """Occupies freed ranges, because HIP may forget a new reservation at the address of one just freed."""

    size = 0

    def occupy(self, address: int, size: int) -> None:
        # This fails if the driver kept the range, so that a leak still shows.
        if LIBC.mmap(address, size, 0, EMPTY_SPACE | _MAP_FIXED_NOREPLACE, -1, 0) != -1:
            self.size += size
