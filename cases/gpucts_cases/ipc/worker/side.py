"""Worker side: one of the processes that share tensors, as torch.multiprocessing would send them."""

import hashlib
import io
import os
import pickle
import warnings
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import torch.multiprocessing  # registers how tensors are pickled

from gpucts.host import Call, Host, Observation
from gpucts_cases.driver import Driver
from gpucts_cases.kits.worker.card import all_segments, other_card, select_card
from gpucts_cases.kits.worker.descriptors import use_up_descriptors
from gpucts_cases.kits.worker.gauges import held
from gpucts_cases.kits.worker.kernels import Token, kernels_of

SAMPLE_STRIDE = 1 << 18  # words: one sample in every 2 MiB
BUSY_CYCLES = 40_000_000  # tens of milliseconds: longer than an import takes

Event = tuple[int, bytes]


def _on_a_thread(wanted: object) -> Callable[[Callable[[], Any]], Any]:
    """It has the caller's current stream, for which a drop waits, and on which a message is ordered."""
    thread = ThreadPoolExecutor(1, "", torch.cuda.set_stream, (torch.cuda.current_stream(),))
    return lambda action: thread.submit(action).result() if wanted else action()


class Side:
    """Tensors are of int64 words. Word i of a new one holds pattern·2³² + i."""

    def __init__(self, call: Call, host: Host) -> None:
        select_card(call, host)
        if call.get("high_descriptors"):
            use_up_descriptors(first=1100, wanted=900)
        self.driver = Driver(host.backend, str(host.library), host.index)
        if call.get("side_streams"):
            torch.cuda.set_stream(torch.cuda.Stream())
        self.dropping = _on_a_thread(call.get("dropping_threads"))
        self.messaging = _on_a_thread(call.get("messaging_threads"))
        self.pools = call.get("pooling")
        self.receiving_stream = torch.cuda.Stream() if call.get("receiving_streams") else None
        self.receiving_card = other_card(call, host)
        self.kernels = Token() if call.get("brief") else kernels_of(host)
        self.on_fabric = "fabric_handles" in host.findings
        self.sends_empty = "empty tensors" not in host.cannot
        self.tensors: dict[int, torch.Tensor] = {}
        self.resizes = call.get("resizing_storages")
        self.storages: dict[int, torch.UntypedStorage] = {}
        """If it resizes: its own, which outlive their memory, as a sharded model's do."""
        self.events: dict[Event | None, torch.cuda.Event] = {}
        """Its own, and one of each other process. Each is used again and again."""

    def allocate(
        self, tensor: int, words: int, pattern: int | None, margin: int, tail: int
    ) -> dict[str, Any]:
        words += margin
        with torch.cuda.use_mem_pool(torch.cuda.MemPool()) if self.pools and tensor % 2 else nullcontext():
            if tensor in self.storages:
                (storage := self.storages[tensor]).resize_(8 * words + tail)
            else:
                storage = torch.empty(8 * words + tail, dtype=torch.uint8, device="cuda").untyped_storage()
        made = torch.empty(0, dtype=torch.int64, device="cuda").set_(storage, 0, [words], [1])
        if self.resizes:
            self.storages[tensor] = made.untyped_storage()
        if pattern is not None:
            self.kernels.count(made[margin:], (pattern << 32) + margin)
        self.tensors[tensor] = made[:0] if pattern is None else made[margin:]
        return {"address": made.data_ptr()}

    def add(self, tensor: int, amount: int, delay: int = 0) -> None:
        """With a delay, the write is still queued afterwards."""
        self.kernels.add(self.tensors[tensor], amount, BUSY_CYCLES * delay)
        if not delay:
            torch.cuda.synchronize()

    def forget_events(self) -> None:
        self.events.clear()

    def event(self) -> Event:
        """Its own, as a message."""
        event = self._opened(None)
        with torch.cuda.stream(self.receiving_stream):
            return os.getpid(), bytes(ForkingPickler.dumps(event))

    def signal(self, event: Event | None = None) -> Event:
        """Records another's event, or its own."""
        self._opened(event).record()
        return event or self.event()

    def wait(self, event: Event | None, method: str) -> None:
        while getattr(self._opened(event), method)() is False:  # as only a query answers
            pass

    def _opened(self, event: Event | None) -> torch.cuda.Event:
        if event not in self.events:
            self.events[event] = pickle.loads(event[1]) if event else torch.cuda.Event(interprocess=True)
        return self.events[event]

    def send(self, step: dict[str, Any], amount: int) -> dict[str, Any]:
        return dict(self.messaging(lambda: self._send(step, amount)))

    def _send(self, step: dict[str, Any], amount: int) -> dict[str, Any]:
        """A late write and the export share a stream, which `elsewhere` is not the usual one."""
        usual = torch.cuda.current_stream()
        if other := step.get("elsewhere") and torch.cuda.Stream():
            other.wait_stream(usual)
        with torch.cuda.stream(other or None):
            if step.get("late_write"):
                self.add(step["tensor"], amount, step.get("delay", 1))
            with torch.cuda.device(self.receiving_card):
                letter = self.export(step)
        if other:
            usual.wait_stream(other)
        return letter

    def export(self, step: dict[str, Any]) -> dict[str, Any]:
        """The message holds its `company`, an empty tensor and so many `times` the view."""
        words = self.tensors[step["tensor"]][step["start"] :: step["stride"]][: step["count"]]
        rows, kind = words.unsqueeze(1).view(getattr(torch, step["dtype"])), step.get("kind", "plain")
        trained = kind in ("parameter", "leaf") and rows.is_floating_point()
        make = torch.nn.Parameter if "parameter" in kind else torch.Tensor.requires_grad_
        layout = step.get("layout", "rows")
        view = {"rows": rows, "columns": rows.t(), "expanded": rows.expand(2, -1, -1)}[layout]
        views = [make(view.detach(), trained) for _ in range(step.get("times", 1))]
        views[:0] = [rows[:0]] * step.get("empty_view", False)
        empty = rows.new_empty(0, rows.shape[1]) if self.sends_empty else None
        company = [torch.full([1], n, device=self._card_of(n)) for n in range(step.get("company", 0))]
        message = bytes(ForkingPickler.dumps([layout, company, empty, *views]))
        return {"message": message, "handle": handle_in(message)}

    def _card_of(self, companion: int) -> int:
        return self.receiving_card if companion % 2 and self.receiving_card >= 0 else self.driver.index

    def receive(self, tensor: int, message: bytes) -> dict[str, Any]:
        try:
            return dict(self.messaging(lambda: self._receive(tensor, message)))
        except RuntimeError as error:
            first, newline, rest = str(error).partition("\n")
            # The defects of fabric handles give the same errors as a wrong fd does elsewhere.
            where = "on import, with fabric handles" if self.on_fabric else "on import"
            error.args = (f"{first} ({where}){newline}{rest}",)
            raise

    def _receive(self, tensor: int, message: bytes) -> dict[str, Any]:
        with torch.cuda.stream(self.receiving_stream), torch.cuda.device(self.receiving_card):
            before = torch.cuda.current_stream()
            layout, company, empty, *_, received = pickle.loads(message)
            seen: dict[str, Any] = {"card and stream as before": torch.cuda.current_stream() == before}
        if self.receiving_stream:
            torch.cuda.current_stream().wait_stream(self.receiving_stream)
        rows = received.t() if layout == "columns" else received[0] if layout == "expanded" else received
        # Not by view(), which would refuse wrong strides before the judge could name them.
        per_word, words = 8 // rows.element_size(), rows.new_empty(0, dtype=torch.int64)
        place = rows.storage_offset() // per_word, [len(rows)], [rows.stride(0) // per_word or 1]
        self.tensors[tensor] = words.set_(rows.untyped_storage(), *place)
        if empty is not None:
            seen["empty companion"] = [_name(empty.dtype), list(empty.shape), empty.device == received.device]
        return seen | {
            "company": [
                each.item() for n, each in enumerate(company) if each.get_device() == self._card_of(n)
            ],
            "dtype": _name(received.dtype),
            "offset": received.storage_offset(),
            "class": type(received).__name__,
            "requires_grad": received.requires_grad,
            "on its card": received.device.index == torch.cuda.current_device(),
            "shape": list(received.shape),
            "strides": [received.stride(axis) for axis, size in enumerate(received.shape) if size > 1],
            "storage": received.untyped_storage().data_ptr(),
            "storage bytes": received.untyped_storage().nbytes(),
            "can be sent on": _can_be_sent(received),
            "allocations": torch.cuda.memory_stats()["allocation.all.allocated"],
        }

    def drop(self, tensor: int) -> None:
        def drop() -> None:
            del self.tensors[tensor]
            if tensor in self.storages:
                self.storages[tensor].resize_(0)

        self.dropping(drop)

    def drop_last_import(self, tensor: int) -> dict[str, Any]:
        """Whether the driver has a mapping there, before and after. torch may keep it until it collects."""
        before = self.driver.allocation_at(address := self.tensors[tensor].data_ptr())
        self.drop(tensor)
        if self.driver.allocation_at(address):
            self.collect()
        return {"mapped": [bool(before), bool(self.driver.allocation_at(address))]}

    def run_short(self) -> None:
        """torch then collects by itself, and empties its cache. No request reaches the driver."""
        torch.cuda.set_per_process_memory_fraction(1e-9)
        with suppress(torch.cuda.OutOfMemoryError):
            torch.empty(2**40, dtype=torch.uint8, device="cuda")
        torch.cuda.set_per_process_memory_fraction(1.0)

    def fork(self) -> dict[str, Any]:
        """The child inherits every tensor, uses none and ends, as a data loader's worker does."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of the threads, which are all idle
            (child := torch.multiprocessing.get_context("fork").Process()).start()
        child.join()
        return {"exit status": child.exitcode}

    def collect(self, empty_cache: bool = True) -> None:
        torch.cuda.ipc_collect()
        if empty_cache:
            torch.cuda.empty_cache()

    def stop_writing(self) -> None:
        self.kernels = Token()

    def measure(self) -> dict[str, Any]:
        torch.cuda.synchronize()
        return held()

    def look(self, unread: Collection[int] = ()) -> dict[str, Any]:
        """Every tensor by kernel (sum, samples), copy (last word) and item() (first); then the blocks."""
        contents = []
        tensors = {name: each for name, each in self.tensors.items() if name not in unread and len(each)}
        if tensors:
            parts = [
                torch.cat([each.sum(0, keepdim=True), each[::SAMPLE_STRIDE]])
                for each in map(self.kernels.readable, tensors.values())
            ]
            by_kernel = torch.cat(parts).cpu().split([len(part) for part in parts])
            del parts
            contents = [
                {
                    "tensor": name,
                    "sum": int(read[0]) % 2**64,
                    "samples": read[1:].tolist(),
                    "copy": each[-1].cpu().tolist(),
                    "item": each[0].item(),
                }
                for (name, each), read in zip(tensors.items(), by_kernel, strict=True)
            ]
        segments = [each for each in all_segments() if each["device"] == self.driver.index]
        return {
            "contents": contents,
            "expandable": sorted({segment["is_expandable"] for segment in segments}),
            "reserved": sum(segment["total_size"] for segment in segments),
            "uncounted": sum(segment["allocated_size"] for segment in segments)
            - torch.cuda.memory_allocated(),
            "live": [
                [block["address"], block["requested_size"]]
                for segment in segments
                for block in segment["blocks"]
                if block["state"] != "inactive"
            ],
        }


def make_empty_storage(call: Call, host: Host) -> Observation:
    torch.storage.TypedStorage(0, dtype=torch.int64, _internal=True)
    return {}


def _can_be_sent(tensor: torch.Tensor) -> bool:
    try:
        return bool(ForkingPickler.dumps(tensor))
    except RuntimeError as error:
        if "received from another process" not in str(error):
            raise
        return False


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def handle_in(message: bytes) -> str:
    """A digest of the memory handle and offset in a pickled tensor, read without importing it."""

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if name == "rebuild_cuda_tensor":
                return lambda *arguments: repr((arguments[7], arguments[9]))
            return super().find_class(module, name)

    return hashlib.sha256(Reader(io.BytesIO(message)).load()[-1].encode()).hexdigest()[:12]
