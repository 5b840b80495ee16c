"""Faults in and beside the regions of vmm's known defects, for HIP 7.2."""

from signal import pause as hang

from planting import around, fault

on_hip = fault(after="gpucts_cases.driver", device="rocm")


def refuse_if(driver, condition):
    """As the known defect does, but by the sizes of the mappings in the range and beside it."""
    sizes = {}
    around(driver.Driver, "map")(
        lambda _, real, at, size, *rest: sizes.update({at: size}) or real(at, size, *rest)
    )
    around(driver.Driver, "unmap")(lambda _, real, at, size: sizes.pop(at) and real(at, size))

    @around(driver.Driver, "set_access")
    def _(self, real, address, size, *rest):
        inside = [sizes[start] for start in sizes if address <= start < address + size]
        if condition(inside, list(sizes.values())):
            raise driver.DriverError("hipMemSetAccess returned 1 (hipErrorInvalidValue)")
        real(address, size, *rest)


@on_hip
def refuses_several_equal_mappings(driver):
    refuse_if(driver, lambda inside, every: len(inside) > 1 and len(set(every)) == 1)


@on_hip
def refuses_all_of_unequal_mappings(driver):
    refuse_if(driver, lambda inside, every: inside == every and len(set(every)) > 1)


@on_hip
def refuses_with_another_status(driver):
    @around(driver.Driver, "set_access")
    def _(self, real, *arguments):
        try:
            real(*arguments)
        except driver.DriverError:
            raise driver.DriverError("hipMemSetAccess returned 999 (hipErrorUnknown)") from None


@on_hip
def refusal_records_the_access(driver):
    recorded = {}

    @around(driver.Driver, "set_access")
    def _(self, real, address, size, access, *gpu):
        recorded[address] = access
        real(address, size, access, *gpu)
        del recorded[address]

    around(driver.Driver, "get_access")(
        lambda _, real, address, *gpu: recorded.get(address, real(address, *gpu))
    )


@on_hip
def forbidden_write_lands_in_part(driver):
    @around(driver.Driver, "write")
    def _(self, real, address, data):
        real(address, data if self.get_access(address) == driver.READ_WRITE else data[:100])


@on_hip
def forbidden_read_gives_other_memory(driver):
    around(driver.Driver, "read")(
        lambda self, real, at, size: real(at, size) if self.get_access(at) else bytes(size)
    )


@on_hip
def aligned_reservation_overlaps(driver):
    given = []

    @around(driver.Driver, "reserve")
    def _(self, real, size, alignment=0, hint=0):
        given.append(given[-1] if given and alignment else real(size, alignment, hint))
        return given[-1]

    around(driver.Driver, "address_free")(lambda *_: None)  # HIP would crash on the second


@on_hip
def retain_gives_another_handle(driver):
    around(driver.Driver, "retain")(lambda _, real, address: real(address) + 8)


@on_hip
def release_of_a_retained_handle_hangs(driver):
    retained = set()
    around(driver.Driver, "retain")(lambda _, real, address: retained.add(handle := real(address)) or handle)
    around(driver.Driver, "release")(lambda _, real, it: hang() if it in retained else real(it))


@on_hip
def second_use_of_an_address_hangs(driver):
    freed = set()
    around(driver.Driver, "address_free")(lambda _, real, start, size: freed.add(start) or real(start, size))
    around(driver.Driver, "map")(lambda _, real, at, *rest: hang() if at in freed else real(at, *rest))


@on_hip
def refused_free_hangs(driver):
    @around(driver.Driver, "address_free")
    def _(self, real, *arguments):
        try:
            real(*arguments)
        except driver.DriverError:
            hang()


@on_hip
def release_fails_while_a_range_is_reserved(driver):
    reserved = set()
    around(driver.Driver, "reserve")(
        lambda _, real, *rest, **named: reserved.add(start := real(*rest, **named)) or start
    )
    around(driver.Driver, "address_free")(lambda _, real, at, size: reserved.discard(at) or real(at, size))

    @around(driver.Driver, "release")
    def _(self, real, handle):
        if len(reserved) > 8:  # more than one round makes
            raise driver.DriverError("hipMemRelease returned 999 (hipErrorUnknown)")
        real(handle)
