"""Faults in how torch imports a tensor that another process has shared."""

import os

from hooks import beneath_torch, replace
from planting import around, fault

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


@beneath_torch("large_model.classic", profile="nightly")
def offset_in_the_segment_has_32_bits(torch):
    """A block that lies 4 GiB or more into its segment is imported from lower down."""
    _on_import(torch, lambda message: message.update(offset=message["offset"] % 2**32))


@beneath_torch("another_card")
def import_lands_on_the_current_card(torch):
    """The message's device is ignored, so a tensor of the second card arrives as one of the first."""
    _on_import(torch, lambda message: message.update(device=torch.cuda.current_device()))


@beneath_torch("group")
def foreign_event_counts_as_unrecorded(torch):
    """The host neither waits for an event that only another process has recorded, nor sees it pending."""
    real_open = torch.cuda.Event.from_ipc_handle

    def opened(device, handle):
        event = real_open(device, handle)
        event._foreign = True
        return event

    torch.cuda.Event.from_ipc_handle = staticmethod(opened)
    around(torch.cuda.Event, "query")(lambda self, real: "_foreign" in vars(self) or real())
    around(torch.cuda.Event, "synchronize")(lambda self, real: None if "_foreign" in vars(self) else real())

    @around(torch.cuda.Event, "record")
    def _(self, real, stream=None):
        vars(self).pop("_foreign", None)
        real(stream)
