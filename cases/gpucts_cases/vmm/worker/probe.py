"""Asks a driver what it supports, and finds out by trial how its import takes an fd."""

from gpucts.host import Call, Host, Observation
from gpucts_cases.driver import VIRTUAL_MEMORY_ATTRIBUTE, Driver
from gpucts_cases.kits.steps.step import to_data
from gpucts_cases.kits.worker.remote import Died, Remote
from gpucts_cases.kits.worker.rtc import find_compiler
from gpucts_cases.vmm.steps.base import RESULT
from gpucts_cases.vmm.steps.contents import Read, Write
from gpucts_cases.vmm.steps.handles import Create
from gpucts_cases.vmm.steps.ranges import Map, Reserve, SetAccess
from gpucts_cases.vmm.steps.sharing import Export, Import
from gpucts_cases.vmm.worker.executor import CALL_ERRORS, VmmExecutor
from gpucts_cases.vmm.worker.readings import error_text
from gpucts_reference.vmm.observation import FdConvention

WORKS = "works"
CALLS_SINCE = {"cuda": (11, 0), "rocm": (6, 1)}

_PATTERN = 7
_WRITE_AND_READ_BACK = (
    Reserve(reservation="r", chunks=2),
    Create(handle="own", chunks=1, shareable=True),
    Map(reservation="r", at=0, chunks=1, handle="own"),
    SetAccess(reservation="r", at=0, chunks=1, access="read-write"),
    Write(reservation="r", at=0, chunks=1, pattern=_PATTERN, by="copy"),
    Export(handle="own", fd="fd"),
    Import(fd="fd", handle="imported"),
    Map(reservation="r", at=1, chunks=1, handle="imported"),
    SetAccess(reservation="r", at=1, chunks=1, access="read-write"),
    Read(reservation="r", at=1, chunks=1, by="copy"),
)


def ask_support(call: Call, host: Host) -> Observation:
    driver = Driver(host.backend, str(host.library), host.index, context=False)
    version = driver.version()
    if version < CALLS_SINCE[host.backend]:  # its attributes are numbered differently
        return {"version": version}
    return {
        "version": version,
        "supported": bool(driver.attribute(VIRTUAL_MEMORY_ATTRIBUTE[host.backend])),
        "peer access": host.peer is not None and driver.can_be_accessed_by(host.peer),
        "compiles": host.backend == "cuda" or bool(find_compiler("rocm", str(host.library))),
    }


def try_conventions(call: Call, host: Host) -> Observation:
    """Finds the first convention under which an import gives the exported contents. A wrong one may crash."""
    attempts: dict[str, str] = {}
    seen = FdConvention(convention="none", attempts=attempts, backend=host.backend, version=None)
    for convention in ("pointer", "value"):  # a runtime that wants a value merely refuses a pointer
        importer = Remote(host, _Importer, convention)
        try:
            seen["version"] = importer.version()
            attempts[convention] = importer.attempt()
        except Died:
            attempts[convention] = "the process died"
        finally:
            importer.kill()
        if attempts[convention] == WORKS:
            seen["convention"] = convention
            break
    return {**seen}


class _Importer(VmmExecutor):
    def __init__(self, convention: str, host: Host) -> None:
        host.findings["fd_convention"] = convention
        super().__init__({"least_chunk": 1, "steps": to_data(_WRITE_AND_READ_BACK)}, host)

    def version(self) -> tuple[int, int] | None:
        return None if self.host.backend == "cpu" else self.observe("driver.version()")

    def attempt(self) -> str:
        for step in self.steps:
            try:
                self.take(step)
            except CALL_ERRORS as error:
                return f"{step.op}: {error_text(error)}"
        return WORKS if self.observe(RESULT) == [_PATTERN] else "the import gave other contents"
