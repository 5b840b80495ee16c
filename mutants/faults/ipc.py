"""Faults in how torch imports a tensor that another process has shared."""

import ctypes
import os
import threading
import weakref
from functools import wraps

from hooks import beneath_torch, replace
from planting import around, fault, wrap

FIELDS = ("device", "handle", "size", "offset", "counter", "counter_offset", "event", "must_wait")


def _on_import(torch, change=lambda message: None, after=lambda message, storage: None):
    """`change` may alter the fields of the message before torch imports it."""
    real = torch.UntypedStorage._new_shared_cuda

    def broken(*arguments):
        change(message := dict(zip(FIELDS, arguments, strict=True)))
        after(message, storage := real(*message.values()))
        return storage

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


@beneath_torch("large_model.classic")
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


@beneath_torch("group")
def reader_lets_go_before_its_work_is_done(torch):
    """A dropped import is counted off without a wait, so the owner reuses it under the reader's copies."""
    dropping = set()

    def watch(message, storage):
        weakref.finalize(storage, lambda: dropping.add(threading.get_ident())).atexit = False

    _on_import(torch, after=watch)

    @replace("cudaStreamSynchronize")
    def _(real, stream):
        if threading.get_ident() not in dropping:
            return real(stream)
        dropping.discard(threading.get_ident())
        return None


@beneath_torch("another_thread.classic")
def reopened_segment_is_never_closed(torch):
    """A classic handle that is opened again after a close counts twice, so its memory never returns."""
    handles, closed = {}, set()

    def note(message, storage):
        handles[storage.data_ptr() - message["offset"]] = message["handle"]

    _on_import(torch, after=note)

    @replace("cudaIpcCloseMemHandle")
    def _(real, address):
        if (handle := handles.pop(address, None)) is None:
            return real(address)
        if handle in closed:
            return None
        closed.add(handle)
        return real(address)


@beneath_torch("group")
def foreign_event_awaited_once_per_stream(torch):
    """A stream skips a second wait for an opened event, though its owner has recorded it again since."""
    real_open = torch.cuda.Event.from_ipc_handle

    def opened(device, handle):
        event = real_open(device, handle)
        event._awaited_by = set()
        return event

    torch.cuda.Event.from_ipc_handle = staticmethod(opened)

    @around(torch.cuda.Event, "wait")
    def _(self, real, stream=None):
        awaited_by = vars(self).get("_awaited_by", set())
        waiter = torch.cuda.current_stream() if stream is None else stream
        if (key := (waiter.device_index, waiter.stream_id)) not in awaited_by:
            real(stream)
            awaited_by.add(key)

    @around(torch.cuda.Event, "record")
    def _(self, real, stream=None):
        vars(self).get("_awaited_by", set()).clear()
        real(stream)


def _on_rebuild(change):
    """`change` gets the real function that rebuilds a shared tensor, and its arguments."""
    from torch.multiprocessing import reductions

    real = reductions.rebuild_cuda_tensor
    reductions.rebuild_cuda_tensor = wraps(real)(lambda *arguments: change(real, *arguments))


@beneath_torch("steps.classic")
def parameter_arrives_as_a_plain_tensor(torch):
    """So a module that is given it does not train it."""
    _on_rebuild(lambda real, kind, *rest: real(torch.Tensor, *rest))


@beneath_torch("steps.classic")
def empty_view_is_never_counted_off(torch):
    """The reader skips the import of a view without elements, so the owner keeps its storage for good."""

    def rebuild(real, kind, shape, strides, offset, storage, dtype, device, *rest):
        if 0 in shape:
            return torch.empty(shape, dtype=dtype, device=device)
        return real(kind, shape, strides, offset, storage, dtype, device, *rest)

    _on_rebuild(rebuild)


@beneath_torch("group")
def drop_waits_for_the_stream_of_receipt(torch):
    """Not for the current one, on which the reader's last write is still queued."""
    instead = {}

    def watch(message, storage):
        stream = torch.cuda.current_stream().cuda_stream
        weakref.finalize(storage, lambda: instead.update({threading.get_ident(): stream})).atexit = False

    _on_import(torch, after=watch)
    replace("cudaStreamSynchronize")(lambda real, stream: real(instead.pop(threading.get_ident(), stream)))


@beneath_torch("group")
def sending_an_event_records_it_again(torch):
    """On the current stream, which replaces a pending record on another."""
    around(torch.cuda.Event, "ipc_handle")(lambda self, real: (real(), self.record())[0])


@beneath_torch("group")
def handle_outlives_a_resize(torch):
    """A storage that has lost its memory and got as much again is sent at its old place."""

    @around(torch.UntypedStorage, "_share_cuda_")
    def _(self, real):
        device, handle, size, offset, *rest = real()
        return *vars(self).setdefault(f"_place_{size}", (device, handle, size, offset)), *rest


@beneath_torch("group")
def forked_child_counts_off_its_parents_imports(torch):
    """So the owner reuses what the parent still reads."""
    held = weakref.WeakKeyDictionary()

    def count_off():
        for message in held.values():
            torch.UntypedStorage._release_ipc_counter_cuda(message["counter"], message["counter_offset"])

    _on_import(torch, after=lambda message, storage: held.update({storage: message}))
    os.register_at_fork(after_in_child=count_off)


@beneath_torch("group")
def share_records_on_its_first_stream(torch):
    """The sharing stream is cached at a process's first share, so writes on another are not awaited."""
    streams = {}

    @around(torch.UntypedStorage, "_share_cuda_")
    def _(self, real):
        with torch.cuda.stream(streams.setdefault(self.device, torch.cuda.current_stream(self.device))):
            return real()


@beneath_torch("another_thread.expandable")
def import_releases_only_its_first_chunks(torch):
    """Of an import's chunks, only the first eight, which fit the inline array, are released."""
    run, lost = [0], set()

    @replace("cuMemImportFromShareableHandle")
    def _(real, handle, fd, kind):
        if not (status := real(handle, fd, kind)):
            run[0] += 1
            if run[0] > 8:
                lost.add(ctypes.c_uint64.from_address(handle).value)
        return status

    @replace("cuMemSetAccess")
    def _(real, address, size, rights, count):
        run[0] = 0
        return real(address, size, rights, count)

    replace("cuMemRelease")(lambda real, handle: 0 if handle in lost else real(handle))


@beneath_torch("group")
def opened_event_cannot_answer(torch):
    """A record on an opened event is dropped, so its maker does not wait for the other process's work."""
    open_event, record = torch.cuda.Event.from_ipc_handle.__func__, torch.cuda.Event.record

    def from_ipc_handle(cls, device, handle):
        event = open_event(cls, device, handle)
        event._opened = True
        return event

    def record_if_own(self, stream=None):
        if not hasattr(self, "_opened"):
            record(self, stream)

    torch.cuda.Event.from_ipc_handle, torch.cuda.Event.record = classmethod(from_ipc_handle), record_if_own


@beneath_torch("large_model")
def counter_slot_has_twelve_bits(torch):
    """A message has 12 bits for its counter's slot: from share 4,096 on, readers release the wrong one."""

    @wrap("_share_cuda_", torch.UntypedStorage)
    def _(real, storage):
        fields = real(storage)
        return (*fields[:5], fields[5] and fields[5] % 4096, *fields[6:])


@beneath_torch("large_model.expandable")
def long_import_gets_rights_for_one_batch(torch):
    """An expandable import of more than 32 chunks is writable in the first 32 only, and read-only beyond."""
    imported, chunks = set(), {}

    @replace("cuMemImportFromShareableHandle")
    def _(real, handle, fd, kind):
        if status := real(handle, fd, kind):
            return status
        imported.add(ctypes.c_uint64.from_address(handle).value)
        return None

    @replace("cuMemMap")
    def _(real, address, size, offset, handle, flags):
        chunks[address] = size if handle in imported else 0
        return real(address, size, offset, handle, flags)

    @replace("cuMemSetAccess")
    def _(real, address, size, rights, count):
        status, batch = real(address, size, rights, count), 32 * chunks.get(address, 0)
        if status or not 0 < batch < size:
            return status
        read_only = (ctypes.c_int * 3)(*(ctypes.c_int * 2).from_address(rights), 1)
        return real(address + batch, size - batch, ctypes.addressof(read_only), 1)


@beneath_torch("another_thread.classic")
def close_on_another_thread_is_put_off(torch):
    """Only the main thread closes a handle: those that others drop wait for its next import."""
    waiting, close = [], ctypes.CDLL(None).real_cudaIpcCloseMemHandle

    @replace("cudaIpcCloseMemHandle")
    def _(real, address):
        return (
            real(address)
            if threading.current_thread() is threading.main_thread()
            else waiting.append(address)
        )

    def close_them(message):
        while waiting:
            close(ctypes.c_void_p(waiting.pop()))

    _on_import(torch, close_them)


@beneath_torch("group.classic")
def orphan_is_never_closed(torch):
    """Closing a handle whose owner has ended reports success, and keeps the mapping."""
    owners = {}

    def note(message, storage):
        owners[storage.data_ptr() - message["offset"]] = int(message["counter"].split(b"_")[1])

    _on_import(torch, after=note)
    replace("cudaIpcCloseMemHandle")(
        lambda real, address: real(address) if os.path.exists(f"/proc/{owners[address]}/fd/0") else None
    )


@beneath_torch("steps.classic")
def received_tensor_is_sent_on_as_a_copy(torch):
    """Sending on what was received is documented to fail, but the next reader gets a copy."""

    @wrap("_share_cuda_", torch.UntypedStorage)
    def _(real, storage):
        try:
            return real(storage)
        except RuntimeError:
            return real(storage.clone())


@beneath_torch("steps.classic")
def shared_block_is_counted_off_early(torch):
    """memory_allocated falls by a shared storage as it is sent."""
    sent = weakref.WeakKeyDictionary()

    @wrap("_share_cuda_", torch.UntypedStorage)
    def _(real, storage):
        sent[storage] = storage.nbytes()
        return real(storage)

    wrap("memory_allocated", torch.cuda)(lambda real, *card: real(*card) - sum(sent.values()))


@beneath_torch("(steps or group)")
def sent_size_is_rounded_down(torch):
    """The size of a sent storage is rounded down to whole 4-byte words."""

    @around(torch.UntypedStorage, "_share_cuda_")
    def _(self, real):
        device, handle, size, *rest = real()
        return (device, handle, size // 4 * 4 or size, *rest)


@beneath_torch("ipc.steps")
def shortage_reclaims_what_readers_hold(torch):
    """An owner that runs out of memory gives up on the messages that it has sent."""
    sent = []

    @around(torch.UntypedStorage, "_share_cuda_")
    def _(self, real):
        sent.append((fields := real())[4:6])
        return fields

    @wrap("empty", torch)
    def _(real, *rest, **named):
        try:
            return real(*rest, **named)
        except torch.OutOfMemoryError:
            for counter in (each for each in sent if each[0]):
                torch.UntypedStorage._release_ipc_counter_cuda(*counter)
            raise


@beneath_torch("(ipc.steps or ipc.group)")
def other_threads_share_on_the_main_threads_stream(torch):
    """A feeder thread's message is ordered after the default stream, whichever has the write."""

    @around(torch.UntypedStorage, "_share_cuda_")
    def _(self, real):
        elsewhere = threading.current_thread() is not threading.main_thread()
        with torch.cuda.stream(torch.cuda.default_stream() if elsewhere else None):
            return real()


@beneath_torch("ipc.large_model")
def full_import_cache_scrubs_live_storages(torch):
    """Pruning the cache of imports clears the storages that are still alive."""
    from torch.multiprocessing.reductions import SharedCache

    @around(SharedCache, "free_dead_references")
    def _(self, real):
        for reference in self.values():
            storage = torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
            if storage is not None:
                torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).zero_()
        real()


@beneath_torch("ipc.large_model")
def import_refuses_high_descriptors(torch):
    """As if they had to fit into a set for select()."""

    @replace("cuMemImportFromShareableHandle")
    def _(real, handle, fd, kind):
        return 1 if fd % 2**32 >= 1024 else real(handle, fd, kind)


@beneath_torch("ipc.group")
def event_handles_are_cached_by_address(torch):
    """So a new event at a dead one's address is sent as that one."""
    handles = {}

    @around(torch.cuda.Event, "ipc_handle")
    def _(self, real):
        handle = real()
        return handles.setdefault(id(self), handle)


@beneath_torch("ipc.group")
def repeat_is_counted_off_with_the_latest_owner(torch):
    """The reader keeps one counter file open, so a storage that it holds already is not counted off."""
    latest = {}
    _on_import(torch, lambda message: latest.update(counter=message["counter"]))

    @wrap("_release_ipc_counter_cuda", torch.UntypedStorage)
    def _(real, counter, offset):
        if counter == latest.get("counter", counter):
            real(counter, offset)
