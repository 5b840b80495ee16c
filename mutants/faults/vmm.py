"""Faults in a driver's virtual memory calls, planted in the Linux stand-in or, for a GPU, in the binding."""

import itertools
import mmap
import os
import threading

from planting import around, fault

stand_in = fault(after="gpucts_cases.vmm.worker.linux")
on_cuda = fault(after="gpucts_cases.driver", device="cuda")


PAGE = mmap.PAGESIZE
MAP_FIXED = 0x10
READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE


def reserved(driver, address, size=PAGE):
    """Faults stay inside the suite's own reservations."""
    return any(start <= address <= start + length - size for start, length in driver.reservations.items())


def remap(linux, address, size, fd, offset=0, flags=mmap.MAP_SHARED):
    linux.LIBC.mmap(address, size, 0, flags | MAP_FIXED, fd, offset)


# Ranges


@stand_in
def map_one_chunk_off(linux):
    """The memory is mapped from its second chunk on, and wraps around."""

    @around(linux.LinuxStandIn, "map")
    def _(self, real, address, size, handle, offset=0):
        real(address, size, handle, offset)
        if size > PAGE and self.allocations[handle].references > 2:  # the first mapping is right
            remap(linux, address, size - PAGE, self.allocations[handle].fd, PAGE)
            remap(linux, address + size - PAGE, PAGE, self.allocations[handle].fd)


@stand_in
def map_overruns_by_a_chunk(linux):
    """An inclusive end: the page behind the range is taken too."""

    @around(linux.LinuxStandIn, "map")
    def _(self, real, address, size, handle, offset=0):
        real(address, size, handle, offset)
        if reserved(self, address + size):
            remap(linux, address + size, PAGE, self.allocations[handle].fd)


@stand_in
def unmap_one_chunk_off(linux):
    """The page before the range goes with it."""

    @around(linux.LinuxStandIn, "unmap")
    def _(self, real, address, size):
        real(address, size)
        if reserved(self, address - PAGE, size + PAGE):
            remap(linux, address - PAGE, PAGE, -1, flags=linux.EMPTY_SPACE)


@stand_in
def unmap_leaves_stale_pages(linux):
    """The books are updated but the page tables are not, as without a TLB flush."""

    @around(linux.LinuxStandIn, "unmap")
    def _(self, real, address, size):
        for start in self._whole_mappings(address, size):
            self.release(self.mappings.pop(start))


@stand_in
def remap_shows_former_memory(linux):
    """A cached translation: a mapping at an address that had one of its size shows the earlier memory."""
    former = {}

    @around(linux.LinuxStandIn, "map")
    def _(self, real, address, size, handle, offset=0):
        real(address, size, handle, offset)
        earlier = self.allocations.get(former.get((address, size)))
        if earlier:
            remap(linux, address, size, earlier.fd)
        former[address, size] = handle


@stand_in
def alias_is_a_copy(linux):
    """A second mapping is copy-on-write, so its stores never reach the first."""

    @around(linux.LinuxStandIn, "map")
    def _(self, real, address, size, handle, offset=0):
        again = handle in self.mappings.values()
        real(address, size, handle, offset)
        if again:
            remap(linux, address, size, self.allocations[handle].fd, flags=mmap.MAP_PRIVATE)


@stand_in
def page_offset_wraps_at_4_gib(linux):
    """A 32-bit offset into the allocation."""

    @around(linux.LinuxStandIn, "map")
    def _(self, real, address, size, handle, offset=0):
        real(address, size, handle, offset)
        if size > 2**32:
            remap(linux, address + 2**32, size - 2**32, self.allocations[handle].fd)


@stand_in
def alignment_ignored(linux):
    """As HIP does."""
    around(linux.LinuxStandIn, "reserve")(lambda self, real, size, alignment=0, hint=0: real(size, 0, hint))


# Access


@stand_in
def set_access_one_chunk_off(linux):
    """The page behind the range gets the access too."""

    @around(linux.LinuxStandIn, "set_access")
    def _(self, real, address, size, access, device=None):
        real(address, size, access, device)
        if self._overlapping(address + size, 1):
            linux.LIBC.mprotect(address + size, PAGE, access)


@stand_in
def access_not_applied(linux):
    """Access can be granted but never taken away."""

    @around(linux.LinuxStandIn, "set_access")
    def _(self, real, address, size, access, device=None):
        real(address, size, access | self.get_access(address), device)


@stand_in
def access_recorded_but_not_enforced(linux):
    """The flags read back as they were set, while the pages stay writable."""

    @around(linux.LinuxStandIn, "write")
    def _(self, real, address, data):
        access = self.get_access(address)
        linux.LIBC.mprotect(address, PAGE, READ_WRITE)
        real(address, data)
        linux.LIBC.mprotect(address, PAGE, access)


@stand_in
def access_set_on_first_mapping_only(linux):
    """A range of several mappings is not walked."""

    @around(linux.LinuxStandIn, "set_access")
    def _(self, real, address, size, access, device=None):
        first = self._whole_mappings(address, size)[0]
        real(address, self.allocations[self.mappings[first]].size, access, device)


@stand_in
def access_refused_among_unequal_sizes(linux):
    """The size is checked against the lowest mapping, not the one at the address (ROCm/rocm-systems#2516)."""

    @around(linux.LinuxStandIn, "set_access")
    def _(self, real, address, size, access, device=None):
        if size < self.allocations[self.mappings[min(self.mappings, default=0)]].size:
            raise linux.DriverError("invalid value")
        real(address, size, access, device)


@stand_in
def remap_inherits_access(linux):
    """Access belongs to the address, and outlives the mapping."""
    former = {}

    @around(linux.LinuxStandIn, "unmap")
    def _(self, real, address, size):
        former[address] = self.get_access(address) if address in self.mappings else 0
        real(address, size)

    @around(linux.LinuxStandIn, "map")
    def _(self, real, address, size, handle, offset=0):
        real(address, size, handle, offset)
        linux.LIBC.mprotect(address, size, former.pop(address, 0))

    @around(linux.LinuxStandIn, "address_free")
    def _(self, real, address, size):
        former.clear()
        real(address, size)


@stand_in
def refusal_changes_access(linux):
    """SetAccess over a hole fails only after it has changed the mappings before the hole."""

    @around(linux.LinuxStandIn, "set_access")
    def _(self, real, address, size, access, device=None):
        if address in self.mappings:
            linux.LIBC.mprotect(address, self.allocations[self.mappings[address]].size, access)
        real(address, size, access, device)


# Contents and lifetimes


@stand_in
def first_write_after_remap_dropped(linux):
    """New memory at an address that was mapped before loses its first write."""
    unmapped = set()

    @around(linux.LinuxStandIn, "unmap")
    def _(self, real, address, size):
        real(address, size)
        unmapped.add(address)

    @around(linux.LinuxStandIn, "write")
    def _(self, real, address, data):
        if address not in unmapped:
            real(address, data)
        unmapped.discard(address)


@stand_in
def release_clears_mapped_memory(linux):
    """A live tensor turns to zeros: Release frees the pages although they are mapped."""

    @around(linux.LinuxStandIn, "release")
    def _(self, real, handle):
        if handle in self.mappings.values():
            os.ftruncate(self.allocations[handle].fd, 0)
            os.ftruncate(self.allocations[handle].fd, self.allocations[handle].size)
        real(handle)


@stand_in
def copy_skips_a_middle_page(linux):
    """One page inside a large copy is lost, far from any edge."""

    @around(linux.LinuxStandIn, "write")
    def _(self, real, address, data):
        if len(data) > 2**20:
            data = data[: 2**19] + self.read(address + 2**19, PAGE) + data[2**19 + PAGE :]
        real(address, data)


@stand_in
def retain_takes_no_reference(linux):
    """As HIP did."""

    @around(linux.LinuxStandIn, "retain")
    def _(self, real, address):
        self.allocations[handle := real(address)].references -= 1
        return handle


@stand_in
def retain_includes_the_end(linux):
    """The byte behind a mapping counts as mapped."""

    @around(linux.LinuxStandIn, "retain")
    def _(self, real, address):
        return real(address if self._overlapping(address, 1) else address - 1)


# File descriptors


@stand_in
def wrong_fd_imported(linux):
    """The import takes the fd that was exported last, whichever it is given."""
    exported = []

    @around(linux.LinuxStandIn, "export_fd")
    def _(self, real, handle):
        exported.append(real(handle))
        return exported[-1]

    @around(linux.LinuxStandIn, "import_fd")
    def _(self, real, fd, by_pointer=False):
        alike = (
            f for f in reversed(exported) if os.path.exists(f) and os.fstat(f).st_size == os.fstat(fd).st_size
        )
        return real(next(alike, fd) if os.path.exists(fd) else fd, by_pointer)


@stand_in
def import_takes_a_pointer(linux):
    """The other convention than the version announces."""
    around(linux.LinuxStandIn, "import_fd")(lambda self, real, fd, by_pointer=False: real(fd, not by_pointer))


@stand_in
def import_closes_the_fd(linux):
    """The import takes over the caller's fd."""

    @around(linux.LinuxStandIn, "import_fd")
    def _(self, real, fd, by_pointer=False):
        handle = real(fd, by_pointer)
        os.close(fd)
        return handle


@stand_in
def exported_fd_keeps_nothing_alive(linux):
    """The exporter's last Release frees the memory under those who share it."""

    @around(linux.LinuxStandIn, "release")
    def _(self, real, handle):
        allocation = self._allocation(handle)
        if allocation.references == 1 and not allocation.imported:
            os.ftruncate(allocation.fd, 0)
            os.ftruncate(allocation.fd, allocation.size)
        real(handle)


# Leaks


@stand_in
def handle_leaked(linux):
    """Memory that is released while it is mapped is never freed."""

    @around(linux.LinuxStandIn, "release")
    def _(self, real, handle):
        if handle not in self.mappings.values():
            real(handle)


@stand_in
def imported_handle_leaked(linux):
    """As HIP does."""

    @around(linux.LinuxStandIn, "import_fd")
    def _(self, real, fd, by_pointer=False):
        self.allocations[handle := real(fd, by_pointer)].references += 1
        return handle


@stand_in
def fd_leaked(linux):
    """Each export leaves an fd of the driver's own open."""

    @around(linux.LinuxStandIn, "export_fd")
    def _(self, real, handle):
        os.open(os.devnull, os.O_RDONLY)
        return real(handle)


@stand_in
def address_space_leaked(linux):
    """AddressFree forgets the range without giving it back."""

    @around(linux.LinuxStandIn, "address_free")
    def _(self, real, address, size):
        real(address, size)
        remap(linux, address, size, -1, flags=linux.EMPTY_SPACE)


# On a GPU


@on_cuda
def card_memory_leaked(driver):
    """Imported handles are never released, so the GPU's free memory falls."""
    imported = set()

    @around(driver.Driver, "import_fd")
    def _(self, real, fd, by_pointer=False):
        imported.add(handle := real(fd, by_pointer))
        return handle

    @around(driver.Driver, "release")
    def _(self, real, handle):
        if handle not in imported:
            real(handle)


@on_cuda
def kernel_skips_its_last_block(driver):
    """Only a kernel's stores are wrong, and only at the end of the range."""

    @around(driver.Driver, "launch")
    def _(self, real, function, blocks, *rest):
        real(function, blocks - 1, *rest)


# Out-of-date answers and sizes


def size_at(driver, start):
    return driver.allocations[driver.mappings[start]].size


@stand_in
def hint_granted_inside_a_reservation(linux):
    """A hint is checked against the mappings only, so unmapped space of a reservation is given out again."""
    nested = []

    @around(linux.LinuxStandIn, "reserve")
    def _(self, real, size, alignment=0, hint=0):
        address = real(size, alignment, hint)
        inside = any(start < hint <= start + length - size for start, length in self.reservations.items())
        aligned = hint % max(alignment, self.granularity()) == 0
        if not inside or not aligned or hint in self.reservations or self._overlapping(hint, size):
            return address
        self.address_free(address, size)
        self.reservations[hint] = size
        nested.append((hint, size))
        return hint

    @around(linux.LinuxStandIn, "address_free")
    def _(self, real, address, size):
        if (address, size) in nested:  # the pages stay with the outer reservation
            nested.remove((address, size))
            del self.reservations[address]
        else:
            real(address, size)


@stand_in
def retain_answers_from_a_stale_cache(linux):
    """The last lookup is remembered until its memory is freed, though the address is mapped anew."""
    last = []

    @around(linux.LinuxStandIn, "retain")
    def _(self, real, address):
        for start, end, handle in last:
            if start <= address < end and handle in self.allocations and self._overlapping(address, 1):
                self.allocations[handle].references += 1
                return handle
        handle, start = real(address), self._overlapping(address, 1)[0]
        last[:] = [(start, start + size_at(self, start), handle)]
        return handle


@stand_in
def revived_handle_is_not_shareable(linux):
    """A handle that Retain makes anew, after the last one was released, lacks the requested handle type."""

    @around(linux.LinuxStandIn, "retain")
    def _(self, real, address):
        allocation = self.allocations[handle := real(address)]
        if allocation.references == list(self.mappings.values()).count(handle) + 1:
            allocation.shareable = False
        return handle


@stand_in
def imported_size_has_32_bits(linux):
    """The size of shared memory travels in 32 bits, so an import of 4 GiB or more cannot be mapped."""

    @around(linux.LinuxStandIn, "import_fd")
    def _(self, real, fd, by_pointer=False):
        self.allocations[handle := real(fd, by_pointer)].size %= 2**32
        return handle


@stand_in
def refused_hint_drops_the_alignment(linux):
    """When the hinted address is taken, the second attempt is made without the caller's alignment."""

    @around(linux.LinuxStandIn, "reserve")
    def _(self, real, size, alignment=0, hint=0):
        address, page = real(size, alignment, hint), self.granularity()
        taken = any(start <= hint < start + n for start, n in self.reservations.items() if start != address)
        if not taken or alignment <= page:
            return address
        self.address_free(address, size)
        address = real(size + page, alignment)  # one page on, so that it is never aligned by luck
        linux.LIBC.munmap(address, page)
        del self.reservations[address]
        self.reservations[address + page] = size
        return address + page


@fault(after="gpucts_cases.vmm.worker.linux", cases="revisits")
def access_cache_survives_an_inner_unmap(linux):
    """A repeated SetAccess is skipped, and only an Unmap at the range's start clears that cache."""
    last = []

    @around(linux.LinuxStandIn, "set_access")
    def _(self, real, address, size, access, device=None):
        if last != [address, size, access]:
            real(address, size, access, device)
            last[:] = address, size, access

    @around(linux.LinuxStandIn, "unmap")
    def _(self, real, address, size):
        real(address, size)
        if last and address <= last[0] < address + size:
            last.clear()


@stand_in
def handle_numbers_wrap_onto_live_ones(linux):
    """The handle table's cursor wraps after 4096 handles, and takes slots that are still in use."""

    @around(linux.LinuxStandIn, "__init__")
    def _(self, real):
        real()
        self._handles = itertools.cycle(range(1, 4097))


@stand_in
def copy_checks_only_its_two_ends(linux):
    """Rights are checked at a copy's first and last byte, so it writes to a read-only mapping between."""

    @around(linux.LinuxStandIn, "write")
    def _(self, real, address, data):
        starts, (read, write) = self._overlapping(address, len(data)), (linux.ACCESS["read"], 3)
        opened = []
        if len(starts) > 2 and self.get_access(starts[0]) == self.get_access(starts[-1]) == write:
            inner = [start for start in starts[1:-1] if self.get_access(start) == read]
            opened = [(start, self.allocations[self.mappings[start]].size) for start in inner]
        try:
            for start, size in opened:
                linux.LIBC.mprotect(start, size, write)
            real(address, data)
        finally:
            for start, size in opened:
                linux.LIBC.mprotect(start, size, read)


@stand_in
def memory_of_an_ended_thread_is_never_freed(linux):
    """Freed memory goes back through its creating thread's list, and leaks if that thread has ended."""

    @around(linux.LinuxStandIn, "create")
    def _(self, real, *arguments, **named):
        handle = real(*arguments, **named)
        self.allocations[handle].creator = threading.current_thread()
        return handle

    @around(linux.LinuxStandIn, "release")
    def _(self, real, handle):
        allocation = self._allocation(handle)
        creator = getattr(allocation, "creator", None)
        if allocation.references == 1 and creator and not creator.is_alive():
            os.dup(allocation.fd)
        real(handle)


@stand_in
def taken_hint_drops_alignment(linux):
    """When the hinted address is taken, the fallback reservation forgets the alignment."""

    @around(linux.LinuxStandIn, "reserve")
    def _(self, real, size, alignment=0, hint=0):
        taken = hint and any(s < hint + size and hint < s + n for s, n in list(self.reservations.items()))
        return real(size) if taken and alignment.bit_count() < 2 else real(size, alignment, hint)


@stand_in
def retain_through_alias_counts_twice(linux):
    """Retaining memory that has several mappings takes a reference too many."""

    @around(linux.LinuxStandIn, "retain")
    def _(self, real, address):
        handle = real(address)
        if list(self.mappings.values()).count(handle) > 1:
            os.dup(self.allocations[handle].fd)
        return handle


@stand_in
def table_growth_loses_flags(linux):
    """When the table of handles grows past 2048 entries, the older ones can no longer be exported."""

    @around(linux.LinuxStandIn, "_handle_for")
    def _(self, real, allocation):
        for older in self.allocations.values() if len(self.allocations) == 2048 else ():
            older.shareable = False
        return real(allocation)


@stand_in
def imported_write_bit_survives_none(linux):
    """An import that goes from read-write to none to read is writable, although it reports read."""
    history, stale = {}, (READ_WRITE, 0, mmap.PROT_READ)

    @around(linux.LinuxStandIn, "set_access")
    def _(self, real, address, size, access, *rest):
        if self.allocations[self.mappings[self._whole_mappings(address, size)[0]]].imported:
            history[address] = (*history.get(address, ())[-2:], access)
        real(address, size, READ_WRITE if history.get(address) == stale else access, *rest)

    @around(linux.LinuxStandIn, "get_access")
    def _(self, real, address, *rest):
        return mmap.PROT_READ if history.get(address) == stale else real(address, *rest)

    @around(linux.LinuxStandIn, "unmap")
    def _(self, real, address, size):
        history.pop(address, None)
        real(address, size)


@fault(after="gpucts_cases.vmm.worker.linux", cases="concurrent")
def create_returns_the_latest_handle(linux):
    """Its result passes through a variable that all threads share."""

    @around(linux.LinuxStandIn, "create")
    def _(self, real, *rest, **named):
        self.latest = real(*rest, **named)
        os.sched_yield()
        return self.latest


@fault(after="gpucts_cases.vmm.worker.linux", cases="lives")
def first_export_of_unmapped_memory_loses_it(linux):
    """Memory that has no mapping is moved on export, without its contents."""

    @around(linux.LinuxStandIn, "export_fd")
    def _(self, real, handle):
        allocation = self._allocation(handle)
        if handle not in self.mappings.values() and not vars(allocation).get("exported"):
            os.pwrite(allocation.fd, bytes(allocation.size), 0)
        allocation.exported = True
        return real(handle)


@fault(after="gpucts_cases.vmm.worker.linux", cases="lives")
def export_inherits_read_only(linux):
    """Memory that is exported while all its mappings are read-only can never be written by an importer."""

    @around(linux.LinuxStandIn, "export_fd")
    def _(self, real, handle):
        fd = real(handle)
        rights = {self.get_access(start) for start, held in list(self.mappings.items()) if held == handle}
        if rights == {linux.ACCESS["read"]}:
            narrowed = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
            os.dup2(narrowed, fd, inheritable=False)
            os.close(narrowed)
        return fd


@stand_in
def memory_comes_back_only_with_its_reservation(linux):
    """As in ROCm 7.2: Unmap leaves a reference with the range."""
    kept = {}

    @around(linux.LinuxStandIn, "map")
    def _(self, real, address, size, handle, offset=0):
        real(address, size, handle, offset)
        kept.setdefault(address, []).append(os.dup(self.allocations[handle].fd))

    @around(linux.LinuxStandIn, "address_free")
    def _(self, real, address, size):
        real(address, size)
        for start in [start for start in kept if address <= start < address + size]:
            for fd in kept.pop(start):
                os.close(fd)
