"""Other routes by which torch takes memory from the driver. Each gives it back to the cache, or further."""

from contextlib import ExitStack, closing, suppress

import torch

from gpucts.host import Call, Host
from gpucts_cases.allocator.worker.snapshots import LARGE_CHUNK
from gpucts_cases.allocator.worker.trap import Trap
from gpucts_cases.kits.worker.driver import OUT_OF_MEMORY, Driver, DriverError


def _blocks(call: Call) -> list[torch.Tensor]:
    return [torch.empty(size, dtype=torch.uint8, device="cuda") for size in call["sizes"]]


def _pinned(call: Call, host: Host) -> None:
    for block in _blocks(call):
        pinned = torch.empty(len(block), dtype=torch.uint8, pin_memory=True)
        if not pinned.is_pinned():
            raise RuntimeError("memory that was asked for as pinned is pageable")
        pinned[:8].copy_(block[:8], non_blocking=True)
        del pinned
    torch.cuda.synchronize()
    torch._C._host_emptyCache()


def _in_a_pool(call: Call, host: Host) -> None:
    with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
        _blocks(call)


def _in_a_graph(call: Call, host: Host) -> None:
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        _blocks(call)[0].zero_()
    graph.replay()
    torch.cuda.synchronize()


def _after_a_refusal(call: Call, host: Host) -> None:
    """The driver is out of memory once, at each of the first requests in turn, and torch tries again."""
    host.need("refusals")
    function = "cuMemCreate" if call["settings"]["expandable_segments"] else "cudaMalloc"
    with closing(Trap({function})) as trap:
        for nth in range(1, 2 * len(call["sizes"])):
            torch.cuda.empty_cache()
            trap.refuse(function=function, nth=nth, error=OUT_OF_MEMORY, lasting=False)
            _blocks(call)


def _on_a_full_card(call: Call, host: Host) -> None:
    """The driver itself runs out in mid-growth."""
    host.need("exhaustion")
    driver = Driver(host.backend, str(host.library), host.index)
    torch.cuda.empty_cache()
    with suppress(DriverError), ExitStack() as held:  # a tenant may be quicker
        ballast = driver.create(max(driver.memory_info()[0] // LARGE_CHUNK - 3, 1) * LARGE_CHUNK)
        held.callback(driver.release, ballast)
        with suppress(torch.cuda.OutOfMemoryError):
            torch.empty(5 * LARGE_CHUNK, dtype=torch.uint8, device="cuda")


def _from_another_card(call: Call, host: Host) -> None:
    host.need("peer access")
    blocks = _blocks(call)
    with torch.cuda.device(int(host.findings["peer_card"])):
        blocks.clear()
        torch.cuda.empty_cache()


def _after_regrowth(call: Call, host: Host) -> None:
    """A hole between live blocks goes back to the driver, and is filled again."""
    blocks = [torch.empty(LARGE_CHUNK, dtype=torch.uint8, device="cuda") for _ in range(3)]
    del blocks[1]
    torch.cuda.empty_cache()
    blocks.append(torch.empty_like(blocks[0]))


ROUTES = {
    "pinned": _pinned,
    "pool": _in_a_pool,
    "graph": _in_a_graph,
    "refusal": _after_a_refusal,
    "peer": _from_another_card,
    "full card": _on_a_full_card,
    "regrowth": _after_regrowth,
}
