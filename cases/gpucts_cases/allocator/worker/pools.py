"""MemPools of each kind, raw requests, and the streams and threads that take steps inside them."""

import ctypes
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from gpucts.host import Host
from gpucts_cases.driver import RELAXED, Driver, DriverError

STREAMS = 3  # for steps; one more holds the row sums
_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_uint64, *[ctypes.c_uint64] * 4)


class Lender:
    """A pluggable allocator, which knows what it has lent."""

    def __init__(self, backend: str, library: str, index: int) -> None:
        self._driver = Driver(backend, library, index)
        self.lent: dict[int, tuple[int, int, int]] = {}
        """By address: the size, the card and the stream."""
        self.complaints: list[str] = []
        self._callbacks = _CALLBACK(self._lend), _CALLBACK(self._take_back)
        pointers = (ctypes.cast(each, ctypes.c_void_p).value for each in self._callbacks)
        self.allocator = torch._C._cuda_customAllocator(*pointers)  # type: ignore[arg-type]

    def _lend(self, size: int, card: int, stream: int, unused: int) -> int:
        try:
            with self._despite_captures():
                address = self._driver.malloc(size)
        except DriverError:
            return 0
        self.lent[address] = size, card % 2**32, stream
        return address

    def _take_back(self, address: int, size: int, card: int, stream: int) -> int:
        """ctypes would print an exception and go on, so whatever is wrong becomes a complaint."""
        if address not in self.lent:
            self.complaints.append(f"a pluggable allocator got {address:#x} back, which it has not lent")
            return 0
        try:
            with self._despite_captures():
                self._driver.free(address)
        except DriverError as error:
            self.complaints.append(f"a pluggable allocator got memory back that it cannot free: {error}")
        if (told := (size, card % 2**32, stream)) != (lent := self.lent.pop(address)):
            self.complaints.append(
                f"a pluggable allocator lent size, card and stream {lent}, and got {told} back"
            )
        return 0

    @contextmanager
    def _despite_captures(self) -> Iterator[None]:
        """The driver would refuse beside another thread's global capture, which torch calls out of memory."""
        self._driver.call("exchange_capture_mode", mode := ctypes.c_int(RELAXED))
        try:
            yield
        finally:
            self._driver.call("exchange_capture_mode", mode)


lender_of = functools.cache(Lender)
"""It must outlive whatever it has lent."""


@functools.cache
def streams_of(card: int) -> list[torch.cuda.Stream]:
    """The same for every call, so that a worker has no more busy streams than connections to the card."""
    return [torch.cuda.default_stream(card), *(torch.cuda.Stream(card) for _ in range(STREAMS))]


def raw_block(size: int, elsewhere: torch.cuda.Stream) -> torch.Tensor:
    """As another library asks torch: for the current stream, but from another if a capture allows."""
    stream = torch.cuda.current_stream()
    with torch.cuda.stream(stream if torch.cuda.is_current_stream_capturing() else elsewhere):
        address = torch.cuda.caching_allocator_alloc(size, stream=stream.cuda_stream if size % 2 else stream)
    storage = torch._C._construct_storage_from_data_pointer(address, stream.device, size)
    weakref.finalize(storage, torch.cuda.caching_allocator_delete, address).atexit = False
    return torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage)


class Pool(NamedTuple):
    pool: Any
    number: int


def listed_segments(card: int, pools: Iterable[Pool]) -> list[list[Any]]:
    """The addresses by memory_snapshot(), after None, and by each pool's snapshot(), after its number.

    These steal a reference to each part of their argument (see the entry snapshot-steals-references). That
    can be made up for only while a pool's id is of the small integers that Python shares.
    """
    takers: list[tuple[int | None, Any, tuple[int, int]]] = [(None, torch.cuda.memory_snapshot, (0, 0))]
    takers += [(number, pool.snapshot, pool.id) for pool, number in pools if max(pool.id) <= 256]
    for part in (part for _, _, name in takers for part in (*name, True)):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(part))
    return [
        [number, sorted(each["address"] for each in take() if each["device"] == card)]
        for number, take, _ in takers
    ]


def _new_threads(card: int) -> defaultdict[int, ThreadPoolExecutor]:
    return defaultdict(lambda: ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(card,)))


_lasting_threads = functools.cache(_new_threads)


class Threads:
    """They take turns, one step at a time, so an interleaving is data. Thread 0 is the worker's own."""

    def __init__(self, host: Host, lasting: bool = False) -> None:
        """`lasting` ones serve round after round: the heaps of new ones would look like a leak."""
        self._card, self._lasting = host.index, lasting
        self._others = (_lasting_threads if lasting else _new_threads)(host.index)
        self.entered: defaultdict[int, list[tuple[Any, Pool]]] = defaultdict(list)
        """By thread: each pool that it is in, with its context."""

    def run(self, thread: int, action: Callable[[], object]) -> None:
        self._others[thread].submit(action).result() if thread else action()

    def enter(self, thread: int, pool: Pool) -> None:
        context = torch.cuda.use_mem_pool(pool.pool, self._card)
        context.__enter__()
        self.entered[thread].append((context, pool))

    def leave(self, thread: int, error: type[Exception] | None = None) -> None:
        self.entered[thread].pop()[0].__exit__(error, error and error(), None)

    def close(self) -> None:
        """No pool goes before all have been left."""
        kept = [pool for pools in self.entered.values() for _, pool in pools]
        for thread, pools in self.entered.items():
            while pools:
                self.run(thread, functools.partial(self.leave, thread))
        for other in () if self._lasting else self._others.values():
            other.shutdown()
        del kept
