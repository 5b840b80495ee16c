"""A lock on a GPU, shared by all of this user's runs, so that a call can have the GPU to itself."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from gpucts.util.files import locked

_POLL_SECONDS = 0.005


@contextmanager
def using_gpu(
    uuid: str, exclusive: bool, free_memory: Callable[[], object] = lambda: None, low_on_memory: bool = False
) -> Iterator[None]:
    """Holds the lock. While a holder is `low_on_memory`, each waiting process calls its `free_memory`."""
    if not uuid:
        yield
        return
    gpu = Path(tempfile.gettempdir(), f"gpucts-{os.getuid()}-{uuid}.lock")
    gate = gpu.with_suffix(".gate")

    def wait_for(path: Path, shared: bool, held: ExitStack) -> int:
        while True:
            try:
                return held.enter_context(locked(path, shared, wait=False))
            except BlockingIOError:
                if gate.stat().st_size:
                    free_memory()
                time.sleep(_POLL_SECONDS)

    # Exclusive users share the gate until they are done, and a shared user needs the gate alone for a moment.
    # So shared users cannot starve exclusive ones, or get in between two of them.
    with ExitStack() as in_gate, ExitStack() as on_gpu:
        fd = wait_for(gate, exclusive, in_gate)
        wait_for(gpu, not exclusive, on_gpu)
        os.ftruncate(fd, low_on_memory)  # the gate's size carries this flag to the other processes
        if not exclusive:
            in_gate.close()
        yield
