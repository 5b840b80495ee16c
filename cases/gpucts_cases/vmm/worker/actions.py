"""What steps do to the driver that takes more than one line."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise

from gpucts_cases.driver import Driver, DriverError
from gpucts_cases.vmm.worker.patterns import PAGE, SAMPLE

open_driver = functools.cache(Driver)


class Attempt:
    """Notes and swallows the error of an invalid call, or the death of the process that made it."""

    error: BaseException | None = None

    def __enter__(self) -> None:
        self.error = None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        self.error = error
        return isinstance(error, RuntimeError | OSError)


def _pieces(size: int, chunk: int, cut: int) -> Iterator[tuple[int, int]]:
    return pairwise(sorted({0, cut, chunk - cut, min(chunk + cut, size), size}))


def write_in_pieces(driver: Driver, address: int, data: bytes, chunk: int, cut: int) -> None:
    for start, end in _pieces(len(data), chunk, cut):
        driver.write(address + start, data[start:end])


def read_in_pieces(driver: Driver, address: int, size: int, chunk: int, cut: int) -> bytes:
    return b"".join(driver.read(address + start, end - start) for start, end in _pieces(size, chunk, cut))


def copies_are_denied(driver: Driver, address: int, chunk: int, to: str, writable: Sequence[int]) -> bool:
    """Tries the chunk's first page and its last, and across either edge from a `writable` chunk beside it."""
    end = address + chunk
    copies = [(address, bytes(PAGE)), (end - PAGE, bytes(PAGE))]
    if address - chunk in writable:
        copies.append((address - SAMPLE, driver.read(address - SAMPLE, SAMPLE) + bytes(SAMPLE)))
    if end in writable:
        copies.append((end - SAMPLE, bytes(SAMPLE) + driver.read(end, SAMPLE)))
    for start, data in copies:
        with suppress(DriverError):
            if to == "write":
                driver.write(start, data)
            else:
                driver.read(start, len(data))
            return False
    return True


def churn(
    driver: Driver, size: int, times: int, handles: Mapping[int, str], ranges: Mapping[str, tuple[int, int]]
) -> str:
    """Stops when a new chunk gets one of these live handles or ranges, and returns that one's name."""
    for _ in range(times):
        handle, address = driver.create(size), driver.reserve(size)
        for name, (start, length) in ranges.items():
            if start - size < address < start + length:
                return f"reservation {name}"
        if handle in handles:
            return f"handle {handles[handle]}"
        driver.map(address, size, handle)
        driver.unmap(address, size)
        driver.release(handle)
        driver.address_free(address, size)
    return ""
