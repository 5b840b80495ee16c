"""System calls that some builds of Python, such as conda-forge's, leave out of `os`."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)
_MFD_CLOEXEC = 1
_PIDFD_OPEN, _PIDFD_GETFD = 434, 438  # on every architecture
_PR_SET_PDEATHSIG, _SIGKILL = 1, 9


def _descriptor(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def memfd_create(name: str) -> int:
    return _descriptor(_libc.memfd_create(name.encode(), _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    return _descriptor(_libc.syscall(_PIDFD_OPEN, pid, 0))


def pidfd_getfd(pidfd: int, fd: int) -> int:
    return _descriptor(_libc.syscall(_PIDFD_GETFD, pidfd, fd, 0))


def die_with_parent() -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, _SIGKILL)
