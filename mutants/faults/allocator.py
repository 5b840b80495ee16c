"""Faults around the caching allocator. Those in its books alone are planted in traces by its own tests."""

from planting import fault

CHUNK = 20 << 20


def _driver(torch):
    from gpucts_cases.driver import Driver

    return Driver("cuda", "libcuda.so.1", torch.cuda.current_device())


def _on_unmap(torch, before=lambda mapped: None, after=lambda unmapped: None):
    """Calls the hooks with the addresses of the large expandable chunks around each empty_cache."""
    real = torch.cuda.empty_cache

    def chunks():
        return {
            address
            for run in torch.cuda.memory_snapshot()
            if run["is_expandable"] and run["segment_type"] == "large"
            for address in range(run["address"], run["address"] + run["total_size"], CHUNK)
        }

    def broken():
        before(mapped := chunks())
        real()
        left = chunks()
        after([address for address in mapped - left if address - CHUNK in left])

    torch.cuda.empty_cache = broken


@fault(device="cuda")
def record_stream_ignored(torch):
    """A block is reused while another stream still reads it."""
    torch.Tensor.record_stream = lambda self, stream: None
    # Unmapping under that stream would fault the GPU; reuse is wrong enough.
    _on_unmap(torch, before=lambda mapped: torch.cuda.synchronize())


@fault(device="cuda")
def unmap_zeroes_a_neighbour(torch):
    """A live tensor turns to zeros: unmapping a chunk wipes one page of the chunk below."""

    def wipe(unmapped):
        for address in unmapped:
            _driver(torch).fill(address - CHUNK + 8192, 0, 1024)

    _on_unmap(torch, after=wipe)


@fault(device="cuda")
def handle_never_released(torch):
    """Unmapped memory never returns to the driver."""
    _on_unmap(torch, before=lambda mapped: [_driver(torch).retain(address) for address in sorted(mapped)[:1]])
