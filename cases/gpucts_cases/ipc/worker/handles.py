"""Worker side: the driver's classic handle, by which torch recognizes a storage that it has imported."""

import ctypes

from gpucts.host import Call, Host, Observation
from gpucts_cases.driver import Driver

_HANDLE_BYTES = 64


def export_twice(call: Call, host: Host) -> Observation:
    """Into buffers that differ, as torch's stack may from one export to the next."""
    host.need("classic")
    driver = Driver(host.backend, str(host.library), host.index)
    address = driver.malloc(2**21)
    first, second = (
        ctypes.create_string_buffer(filler * _HANDLE_BYTES, _HANDLE_BYTES) for filler in (b"1", b"2")
    )
    for handle in first, second:
        driver.call("classic_handle", handle, address)
    return {"differing bytes": sum(one != other for one, other in zip(first.raw, second.raw, strict=True))}
