"""The timed jobs of the allocator: cached requests, requests from several threads, and growth."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from gpucts.host import Call, Host, Observation
from gpucts_cases.driver import READ_WRITE, Driver
from gpucts_cases.kits.worker.options import mode_of
from gpucts_cases.kits.worker.timing import Job, time_in_turn, time_jobs, torch_waiter  # noqa: F401 - for scripts

REQUESTS = {
    "small request": "torch.empty(2**16, dtype=torch.uint8, device=gpu)",
    "large request": "torch.empty(2**22, dtype=torch.uint8, device=gpu)",
    "request with record_stream": "torch.empty(2**16, dtype=torch.uint8, device=gpu).record_stream(stream)",
}
THREADS = "1,000 requests"
GROWTH = "growth by 2 MiB, and empty_cache"

_VIEW = "anchor.view(-1)"
_BARE_GROWTH = (
    "handle = driver.create(2**21); driver.map(spare, 2**21, handle); "
    "driver.set_access(spare, 2**21, READ_WRITE); driver.unmap(spare, 2**21); driver.release(handle)"
)


def on_threads(pool: ThreadPoolExecutor, threads: int, function: Callable[[], object]) -> None:
    """Calls the function 1,000 times, in equal shares on threads that start together."""
    together = threading.Barrier(threads)

    def share() -> None:
        together.wait()
        for _ in range(1000 // threads):
            function()

    for future in [pool.submit(share) for _ in range(threads)]:
        future.result()


def job_of(parameters: Call, host: Host) -> Job:
    name, gpu = parameters["work"], f'gpu = torch.device("cuda", {host.index})'
    if name == GROWTH:
        return _growth(gpu, parameters["settings"]["expandable_segments"])
    setup = [gpu, "anchor = torch.empty(1, device=gpu)"]
    if name == THREADS:
        work, yardstick = (
            f"on_threads(pool, size, lambda: {each})" for each in (REQUESTS["small request"], _VIEW)
        )
        setup.append("pool = ThreadPoolExecutor(size)")
        cleanup: tuple[str, ...] = ("pool.shutdown()",)
        return Job(
            name, "threads", tuple(setup), work, yardstick, "as many views", cleanup, waits_for_gpu=False
        )
    setup += [
        "stream = torch.cuda.Stream()",
        "blocks = [torch.empty(512 * (1 + n % 8), dtype=torch.uint8, device=gpu) for n in range(2 * size)]",
        "del blocks[::2]  # as many free blocks now lie between the live ones",
    ]
    cleanup = "del blocks", "torch.cuda.empty_cache()"
    work = REQUESTS[name]
    return Job(
        name, "live blocks", tuple(setup), work, _VIEW, "a view", cleanup, waits_for_gpu="stream" in work
    )


def _growth(gpu: str, expandable: bool) -> Job:
    """Two blocks of 1 MiB fill a segment or a chunk, so one more makes the allocator call the driver."""
    request = "torch.empty(2**20, dtype=torch.uint8, device=gpu)"
    setup = [gpu, "torch.cuda.empty_cache()", f"blocks = [{request} for _ in range(2 * size)]"]
    cleanup = ["del blocks", "torch.cuda.empty_cache()"]
    if expandable:
        setup.append("spare = driver.reserve(2**21)")
        cleanup.append("driver.address_free(spare, 2**21)")
    work = f"{request}; torch.cuda.empty_cache()"
    yardstick = _BARE_GROWTH if expandable else "driver.free(driver.malloc(2**21))"
    unit = "live chunks" if expandable else "live segments"
    return Job(GROWTH, unit, tuple(setup), work, yardstick, "the bare driver calls", tuple(cleanup))


def run(call: Call, host: Host) -> Observation:
    host.need(mode_of(call["settings"]))
    torch, wait = torch_waiter(host)
    helpers = {"torch": torch, "driver": Driver(host.backend, str(host.library), host.index)}
    helpers |= {"on_threads": on_threads, "ThreadPoolExecutor": ThreadPoolExecutor, "READ_WRITE": READ_WRITE}
    return time_jobs(call, host, job_of, helpers, wait)
