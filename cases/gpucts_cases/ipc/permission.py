"""Worker side: may two processes fetch each other's file descriptors, as torch's importer does?"""

import ctypes
import os
from multiprocessing.connection import Connection

from gpucts.host import Call, Host, Observation

_PIDFD_GETFD = 438


def refusal(pid: int, fd: int) -> str | None:
    try:
        pidfd = os.pidfd_open(pid)
    except OSError as error:
        return f"pidfd_open: {error.strerror}"
    copy = ctypes.CDLL(None, use_errno=True).syscall(_PIDFD_GETFD, pidfd, fd, 0)
    os.close(pidfd)
    if copy < 0:
        return f"pidfd_getfd: {os.strerror(ctypes.get_errno())}"
    os.close(copy)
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
    return {"refusal": ours or theirs}
