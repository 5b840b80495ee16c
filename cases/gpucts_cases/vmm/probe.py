"""Asks a driver what it supports, and finds out by trial how its import takes an fd."""

from multiprocessing.connection import Connection
from typing import Any

from gpucts.host import Call, Host, Observation
from gpucts_cases.driver import VIRTUAL_MEMORY_ATTRIBUTE, Driver
from gpucts_cases.vmm.process import Process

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
    peers = [
        other
        for other in range(driver.device_count())
        if other != host.index and driver.can_be_accessed_by(other)
    ]
    supported = driver.attribute(VIRTUAL_MEMORY_ATTRIBUTE[host.backend])
    return {"version": version, "supported": bool(supported), "peers": peers}


def try_conventions(call: Call, host: Host) -> Observation:
    """The first convention under which an import gives the exported contents. A wrong one may crash."""
    observation: Observation = {
        "convention": "none",
        "attempts": {},
        "backend": host.backend,
        "version": None,
    }
    for convention in ("pointer", "value"):  # a runtime that wants a value merely refuses a pointer
        peer = host.spawn(_attempt, convention)
        try:
            observation["version"] = peer.connection.recv()
            observation["attempts"][convention] = peer.connection.recv()
        except (EOFError, OSError):
            observation["attempts"][convention] = "the process died"
        peer.kill()
        peer.connection.close()
        if observation["attempts"][convention] == WORKS:
            observation["convention"] = convention
            break
    return observation


def _attempt(connection: Connection, host: Host, convention: str) -> None:
    host.findings["fd_convention"] = convention
    process = Process(host, 1)
    connection.send(None if host.backend == "cpu" else process.driver.version())
    for step in _WRITE_AND_READ_BACK:
        outcome = process.take(step)
        if outcome["refused"]:
            connection.send(f"{step['op']}: {outcome['refused']}")
            return
    connection.send(WORKS if outcome["result"] == [_PATTERN] else "the import gave other contents")
