"""Faults in how torch imports a tensor that another process has shared."""

from planting import fault

FIELDS = ("device", "handle", "size", "offset", "counter", "counter_offset", "event", "must_wait")


def _on_import(torch, change):
    """`change` may alter the fields of the message before torch imports it."""
    real = torch.UntypedStorage._new_shared_cuda

    def broken(*arguments):
        change(message := dict(zip(FIELDS, arguments, strict=True)))
        return real(*message.values())

    torch.UntypedStorage._new_shared_cuda = staticmethod(broken)


@fault(device="cuda")
def import_does_not_wait(torch):
    """The importer reads before the sender's queued writes are done."""
    _on_import(torch, lambda message: message.update(must_wait=False))


@fault(device="cuda")
def released_on_import(torch):
    """The sender is told at once that the importer is done, and so reuses memory that is still shared."""

    def release(message):
        torch.UntypedStorage._release_ipc_counter_cuda(message["counter"], message["counter_offset"])

    _on_import(torch, release)
