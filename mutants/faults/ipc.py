"""Faults in how torch imports a tensor that another process has shared."""

import os

from hooks import beneath_torch, replace
from planting import fault

FIELDS = ("device", "handle", "size", "offset", "counter", "counter_offset", "event", "must_wait")


def _on_import(torch, change):
    """`change` may alter the fields of the message before torch imports it."""
    real = torch.UntypedStorage._new_shared_cuda

    def broken(*arguments):
        change(message := dict(zip(FIELDS, arguments, strict=True)))
        return real(*message.values())

    torch.UntypedStorage._new_shared_cuda = staticmethod(broken)


@fault(device="cuda", cases="steps")
def import_does_not_wait(torch):
    """The importer reads before the sender's queued writes are done."""
    _on_import(torch, lambda message: message.update(must_wait=False))


@fault(device="cuda", cases="steps")
def released_on_import(torch):
    """The sender is told at once that the importer is done, and so reuses memory that is still shared."""

    def release(message):
        torch.UntypedStorage._release_ipc_counter_cuda(message["counter"], message["counter_offset"])

    _on_import(torch, release)


@beneath_torch("steps.expandable")
def wrong_fd_imported(torch):
    """The third chunk that a process imports is the second one again."""
    seen = []

    @replace("cuMemImportFromShareableHandle")
    def _(real, handle, fd, kind):
        seen.append(os.dup(fd) if len(seen) == 1 else fd)
        return real(handle, seen[1] if len(seen) == 3 else fd, kind)


@beneath_torch("release.classic")
def import_never_closed(torch):
    """The importer keeps the memory alive after both have dropped it."""
    replace("cudaIpcCloseMemHandle")(lambda real, address: None)
