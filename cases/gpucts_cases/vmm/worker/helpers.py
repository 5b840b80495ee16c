"""The names that steps' lines and problems' assertions may use. A script copies those that it needs."""

# ruff: noqa: F401
import os
from types import SimpleNamespace

from gpucts_cases.driver import MINIMUM, NO_ACCESS, READ, READ_WRITE, RECOMMENDED
from gpucts_cases.kits.steps.interpreter import Interpreter
from gpucts_cases.kits.steps.threads import Threads
from gpucts_cases.kits.worker.descriptors import use_up_descriptors
from gpucts_cases.kits.worker.remote import Fd, Remote
from gpucts_cases.vmm.worker.actions import (
    Attempt,
    churn,
    copies_are_denied,
    open_driver,
    read_in_pieces,
    write_in_pieces,
)
from gpucts_cases.vmm.worker.concurrent import ConcurrentThreads
from gpucts_cases.vmm.worker.fence import Fence
from gpucts_cases.vmm.worker.kernel import COPY_KERNEL_PTX, compile_copy_kernel, open_kernel
from gpucts_cases.vmm.worker.linux import open_stand_in
from gpucts_cases.vmm.worker.patterns import pattern_bytes, patterns_in
from gpucts_cases.vmm.worker.readings import (
    access_at,
    edges_of,
    inspect_chunks,
    is_mapped,
    properties_of,
    resources_in_use,
)
