"""Worker side: may two processes fetch each other's file descriptors, as torch's importer does? Need they?"""

import os
from multiprocessing.connection import Connection

from gpucts.host import Call, Host, Observation
from gpucts.worker.linux import pidfd_getfd, pidfd_open
from gpucts_cases.driver import Driver


def refusal(pid: int, fd: int) -> str | None:
    call = "pidfd_open"
    try:
        process, call = pidfd_open(pid), "pidfd_getfd"
        os.close(pidfd_getfd(process, fd))
        os.close(process)
    except OSError as error:
        return f"{call}: {error.strerror}"
    return None


def _fetch_back(connection: Connection, host: Host, pid: int, fd: int) -> None:
    connection.send((refusal(pid, fd), connection.fileno()))
    connection.recv()


def fetch_both_ways(call: Call, host: Host) -> Observation:
    with open(os.devnull) as sample:
        peer = host.spawn(_fetch_back, os.getpid(), sample.fileno())
        theirs, fd = peer.connection.recv()
    ours = refusal(peer.pid, fd)
    peer.kill()
    driver = Driver(host.backend, str(host.library), host.index, context=False)
    return {"refusal": ours or theirs, "fabric handles": driver.has_fabric_handles()}
