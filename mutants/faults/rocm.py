"""Planted faults below AMD's real runtime, and between torch and that runtime. `make test-rocm` runs them."""

import ctypes

from hooks import replace
from planting import around, fault


def in_the_kernel_driver(subsystem, cases):
    """Declares a fault that tests/rocm/faults.c implements.

    The fault's name must start with its name there.
    """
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
    """Mimics a torch that was built for HIP before 7.1."""

    @replace("cuMemImportFromShareableHandle")
    def _(real, handle, fd, kind):
        number = ctypes.c_int(fd)
        return real(handle, ctypes.addressof(number), kind)
