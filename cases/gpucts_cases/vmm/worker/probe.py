"""Asks a driver what it supports, and finds out by trial how its import takes an fd."""

from typing import Any

from gpucts.host import Call, Host, Observation
from gpucts_cases.driver import VIRTUAL_MEMORY_ATTRIBUTE, Driver
from gpucts_cases.kits.worker.remote import Died, Remote
from gpucts_cases.kits.worker.rtc import find_compiler
from gpucts_cases.vmm.worker.process import Process

WORKS = "works"
CALLS_SINCE = {"cuda": (11, 0), "rocm": (6, 1)}

_PATTERN = 7
_ONE_CHUNK = {"reservation": "r", "chunks": 1}
_WRITE_AND_READ_BACK: list[dict[str, Any]] = [
    {"op": "reserve", "reservation": "r", "chunks": 2},
    {"op": "create", "handle": "own", "chunks": 1, "shareable": True},
    {"op": "map", **_ONE_CHUNK, "at": 0, "handle": "own"},
    {"op": "set_access", **_ONE_CHUNK, "at": 0, "access": "read-write"},
    {"op": "write", **_ONE_CHUNK, "at": 0, "pattern": _PATTERN, "by": "copy"},
    {"op": "export", "handle": "own", "fd": "fd"},
    {"op": "import", "fd": "fd", "handle": "imported"},
    {"op": "map", **_ONE_CHUNK, "at": 1, "handle": "imported"},
    {"op": "set_access", **_ONE_CHUNK, "at": 1, "access": "read-write"},
    {"op": "read", **_ONE_CHUNK, "at": 1, "by": "copy"},
]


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
    """The first convention under which an import gives the exported contents. A wrong one may crash."""
    attempts: dict[str, str] = {}
    observation = {"convention": "none", "attempts": attempts, "backend": host.backend, "version": None}
    for convention in ("pointer", "value"):  # a runtime that wants a value merely refuses a pointer
        importer = Remote(host, _Importer, convention)
        try:
            observation["version"] = importer.version()
            attempts[convention] = importer.attempt()
        except Died:
            attempts[convention] = "the process died"
        finally:
            importer.kill()
        if attempts[convention] == WORKS:
            return observation | {"convention": convention}
    return observation


class _Importer(Process):
    def __init__(self, convention: str, host: Host) -> None:
        host.findings["fd_convention"] = convention
        super().__init__({"least_chunk": 1, "steps": _WRITE_AND_READ_BACK}, host)

    def version(self) -> tuple[int, int] | None:
        return None if self.host.backend == "cpu" else self.driver.version()

    def attempt(self) -> str:
        for step in _WRITE_AND_READ_BACK:
            outcome = self.take(step)
            if outcome["refused"]:
                return f"{step['op']}: {outcome['refused']}"
        return WORKS if outcome["result"] == [_PATTERN] else "the import gave other contents"
