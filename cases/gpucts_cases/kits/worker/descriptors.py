"""High descriptor numbers, as a large program has."""

import os
import resource

from gpucts.host import Unsupported


def allow_most_descriptors() -> int:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return most


def use_up_descriptors(first: int, wanted: int) -> None:
    """So that the next is `first` or higher."""
    if (most := allow_most_descriptors()) < first + wanted:
        raise Unsupported(f"it needs {first + wanted} open files, and `ulimit -Hn` allows {most}")
    while (fd := os.dup(0)) < first:
        pass
    os.close(fd)
