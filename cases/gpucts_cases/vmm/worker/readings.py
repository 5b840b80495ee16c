"""What the checks, and scripts' assertions, ask the driver."""

import functools
from collections.abc import Mapping, Sequence

from gpucts_cases.driver import ACCESS, OUT_OF_MEMORY, Driver, DriverError
from gpucts_cases.kits.worker.counters import ADDRESS_SPACE, DEVICE_MEMORY, process_counters
from gpucts_cases.vmm.worker.patterns import SAMPLE, identify
from gpucts_reference.vmm.observation import ChunkState, Contents, State

_ACCESS_NAMES = {flags: name for name, flags in ACCESS.items()}
_Edges = tuple[Contents | None, Contents | None, str | None]
"""A chunk's head and tail, or else the error of reading them."""
_chunk_state = functools.lru_cache(maxsize=1024)(ChunkState)
"""Most chunks are as they were a step before, and pickle sends the same object only once."""


def access_at(driver: Driver, address: int, gpu: int | None = None) -> str:
    flags = driver.get_access(address, gpu)
    return _ACCESS_NAMES.get(flags, f"flags {flags}")


def is_mapped(driver: Driver, address: int) -> bool:
    try:
        driver.retain(address)  # the one call that is promised to fail on a hole
    except DriverError:
        return False
    return True


def edges_of(driver: Driver, address: int, chunk: int) -> list[Contents]:
    """Returns the patterns in a chunk's first and last bytes."""
    return [identify(driver.read(address + offset, SAMPLE), offset, chunk) for offset in (0, chunk - SAMPLE)]


def properties_of(driver: Driver, handle: int) -> dict[str, int]:
    found = driver.properties(handle)
    return {
        "type": found.type,
        "location type": found.location.type,
        "GPU": found.location.id - driver.index,
        "handle types": found.requestedHandleTypes,
    }


def resources_in_use(
    driver: Driver, fenced: int = 0, others: Mapping[str, int] | None = None
) -> dict[str, int]:
    """`fenced` is address space that we occupy ourselves. `others` is what the second process holds."""
    free, total = driver.memory_info()
    levels = {name: level + (others[name] if others else 0) for name, level in process_counters().items()}
    return levels | {ADDRESS_SPACE: levels[ADDRESS_SPACE] - fenced, DEVICE_MEMORY: total - free}


def error_text(error: BaseException) -> str:
    """Raises an OOM again, because it is for the harness to find out whether the GPU had room."""
    if isinstance(error, DriverError) and error.status == OUT_OF_MEMORY:
        raise error
    return str(error)


def inspect_chunks(
    driver: Driver,
    gpus: Sequence[int],
    chunk: int,
    reservations: Mapping[str, int],
    wanted: Mapping[str, tuple[Sequence[int], Sequence[int]]],
) -> State:
    """`wanted` has, for each reservation, chunks that should be mapped and chunks that should not."""
    state: State = {}
    readable = {}
    for name, (mapped, holes) in wanted.items():
        start = reservations[name]
        chunks = state[name] = {at: _chunk_state(is_mapped(driver, start + at * chunk)) for at in holes}
        for at in mapped:
            address = start + at * chunk
            try:
                access = tuple([access_at(driver, address, gpu) for gpu in gpus])
            except DriverError as error:
                chunks[at] = ChunkState(True, error=error_text(error))
                continue
            chunks[at] = _chunk_state(True, access)
            if access[0] != "none":
                readable[address] = chunks, at
    for (chunks, at), edges in zip(
        readable.values(), _edges_of_each(driver, [*readable], chunk), strict=True
    ):
        chunks[at] = _chunk_state(True, chunks[at].access, *edges)
    return state


def _edges_of_each(driver: Driver, addresses: Sequence[int], chunk: int) -> list[_Edges]:
    tail = chunk - SAMPLE
    try:
        samples = iter(driver.read_each([start + at for start in addresses for at in (0, tail)], SAMPLE))
    except DriverError as error:
        failed = None, None, error_text(error)
    else:
        return [
            (identify(next(samples), 0, chunk), identify(next(samples), tail, chunk), None) for _ in addresses
        ]
    found: list[_Edges] = []
    for address in addresses:  # one by one, to find those that are to blame
        try:
            first, last = edges_of(driver, address, chunk)
            found.append((first, last, None))
        except DriverError:
            found.append(failed)
    return found if failed in found else [failed] * len(addresses)
