"""Faults beneath AMD's real runtime, and between torch and it. `make test-rocm` hunts them."""

import ctypes

from hooks import replace
from planting import around, fault


def in_the_kernel_driver(subsystem, cases):
    """tests/rocm/faults.c plants the one with whose name this one's begins."""
    device = "rocm stand-in" if subsystem == "vmm" else "rocm bridge"
    return fault(device=device, subsystem=subsystem, cases=cases)(lambda torch: None)


wrong_chunk_offset = in_the_kernel_driver("vmm", "two_processes")
wrong_chunk_offset_under_torch = in_the_kernel_driver("ipc", "steps.expandable")
freed_memory_is_kept = in_the_kernel_driver("vmm", "card_leaks.ranges")
freed_memory_is_kept_under_torch = in_the_kernel_driver("allocator", "release.classic")
unmap_is_ignored = in_the_kernel_driver("vmm", "vmm.ranges")
export_leaks_an_fd = in_the_kernel_driver("vmm", "process_leaks.ranges")


@fault(after="gpucts_cases.driver", device="rocm", subsystem="vmm", cases="card_leaks.sharing")
def import_leaks_more_than_its_size(driver):
    """HIP 6.4 is known to leak what was imported, but no more than that."""

    @around(driver.Driver, "import_fd")
    def _(self, real, *arguments):
        self.create(2**21)
        return real(*arguments)


@fault(device="rocm bridge", subsystem="ipc", cases="steps.expandable")
def torch_passes_the_fd_by_pointer(torch):
    """As a build for HIP before 7.1 does."""

    @replace("cuMemImportFromShareableHandle")
    def _(real, handle, fd, kind):
        number = ctypes.c_int(fd)
        return real(handle, ctypes.addressof(number), kind)
