"""What is in use, measured outside the bookkeeping of torch and of the driver."""

import os

FDS, ADDRESS_SPACE, DEVICE_MEMORY = "fds", "address space", "device memory"
"""The first two are a process's own. The last is the whole card's, and so moves with its other tenants."""


def held() -> dict[str, int]:
    with open("/proc/self/statm") as statm:
        pages = int(statm.read().split()[0])
    return {FDS: len(os.listdir("/proc/self/fd")), ADDRESS_SPACE: pages * os.sysconf("SC_PAGE_SIZE")}
