"""The timed jobs of vmm: pairs of driver calls, among few and many live mappings."""

import mmap
import os

from gpucts.host import Call, Host, Observation
from gpucts_cases.driver import READ_WRITE, Driver
from gpucts_cases.kits.worker.timing import Job, time_in_turn, time_jobs  # noqa: F401 - for scripts
from gpucts_cases.vmm.worker.linux import open_stand_in

MAPPING = {
    "reserve and free": "driver.address_free(driver.reserve(chunk), chunk)",
    "create and release": "driver.release(driver.create(chunk))",
    "map and unmap": "driver.map(spare, chunk, handle); driver.unmap(spare, chunk)",
    "map, set access and unmap": (
        "driver.map(spare, chunk, handle); driver.set_access(spare, chunk, READ_WRITE); "
        "driver.unmap(spare, chunk)"
    ),
}
SHARING = {
    "export and close": "os.close(driver.export_fd(handle))",
    "import and release": "driver.release(driver.import_fd(fd, by_pointer))",
}


def job_of(parameters: Call, host: Host) -> Job:
    name = parameters["calls"]
    shareable = name in SHARING
    setup = [
        "chunk = driver.granularity()",
        f"spare, handle = driver.reserve(chunk), driver.create(chunk, shareable={shareable})",
        f"live = [(driver.reserve(chunk), driver.create(chunk, shareable={shareable})) for _ in range(size)]",
        "for address, memory in live:",
        "    driver.map(address, chunk, memory)",
    ]
    cleanup = [
        "for address, memory in live:",
        "    driver.unmap(address, chunk)",
        "for address, memory in [*live, (spare, handle)]:",
        "    driver.release(memory)",
        "    driver.address_free(address, chunk)",
    ]
    if shareable:
        by_pointer = host.findings.get("fd_convention") == "pointer"
        setup.append(f"fd, by_pointer = driver.export_fd(handle), {by_pointer}")
        cleanup.append("os.close(fd)")
    yardstick = (
        "mmap.mmap(-1, 2**21).close()" if host.backend == "cpu" else "driver.free(driver.malloc(2**21))"
    )
    work = (MAPPING | SHARING)[name]
    return Job(name, "live mappings", tuple(setup), work, yardstick, "a plain allocation", tuple(cleanup))


def run(call: Call, host: Host) -> Observation:
    if any(job["calls"] in SHARING for job in call["jobs"]):
        host.need("fd sharing")
    driver = open_stand_in() if host.backend == "cpu" else Driver(host.backend, str(host.library), host.index)
    helpers = {"driver": driver, "mmap": mmap, "os": os, "READ_WRITE": READ_WRITE}
    return time_jobs(call, host, job_of, helpers, lambda: None)
