"""Worker side: memory that a second card writes."""

from functools import partial

import torch

from gpucts.host import Call, Host, Observation
from gpucts_cases.allocator.worker.contents import stretches, write
from gpucts_cases.allocator.worker.mappings import access
from gpucts_cases.driver import Driver
from gpucts_cases.kits.worker.card import segment_kinds, select_card
from gpucts_cases.kits.worker.kernels import kernels_of
from gpucts_cases.kits.worker.slow_work import linger

_BUSY_CYCLES = 40_000_000


def _card_of(driver: Driver, block: torch.Tensor) -> int:
    """The handle is not released: some HIP releases take no reference, and would free the memory."""
    return int(driver.properties(driver.retain(block.data_ptr())).location.id)


def pass_through(call: Call, host: Host) -> Observation:
    """The peer copies a pattern into each block, old or new, and reads it back. Some go under that work."""
    host.need("peer access")
    select_card(call, host)
    driver, other = Driver(host.backend, str(host.library), host.index), host.peer
    kernels = kernels_of(host)
    kept, blocks, expandable = [], [], set()
    new, before = partial(torch.empty, dtype=torch.uint8, device=host.torch_device), call.get("before", ())
    older = [new(entry["size"]) for entry in before]
    older = [block for block, entry in zip(older, before, strict=True) if entry["keep"]]
    torch.cuda.empty_cache()
    for pattern, entry in enumerate([*(entry for entry in before if entry["keep"]), *call["blocks"]], 1):
        block = older.pop(0) if older else new(entry["size"])
        with torch.cuda.device(other):
            source, echo = (torch.zeros(entry["size"], dtype=torch.uint8, device="cuda") for _ in range(2))
            write(kernels, source, pattern)
            linger(_BUSY_CYCLES)
        echo.copy_(block.copy_(source))
        expandable.update(segment_kinds())
        ends = (block.data_ptr(), block.data_ptr() + len(block) - 1)
        flags = [
            access(driver, address, other) for address in ends if call["settings"]["expandable_segments"]
        ]
        asks = call["settings"]["expandable_segments"]
        homes = [_card_of(driver, each) == each.device.index for each in (block, source) * asks]
        if entry["keep"]:
            kept.append(block)
        del block
        torch.cuda.empty_cache()
        blocks.append({"access": flags, "at home": homes, "stretches": stretches(echo)})
    return {"blocks": blocks, "expandable": sorted(expandable)}
