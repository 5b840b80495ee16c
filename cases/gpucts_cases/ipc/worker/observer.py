"""Reads, inside one process, what the checkers compare with the model."""

import hashlib
import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from gpucts.host import Host
from gpucts_cases.driver import Driver
from gpucts_cases.kits.worker.counters import process_counters
from gpucts_cases.kits.worker.gpu import all_segments
from gpucts_cases.kits.worker.kernels import Kernels
from gpucts_reference.ipc.observation import (
    SAMPLE_STRIDE,
    AllocatorState,
    Arrival,
    Import,
    ProcessState,
    Reading,
)


def process_state(kernels: Kernels, tensors: dict[int, torch.Tensor], names: list[int]) -> ProcessState:
    readings = _read(kernels, [tensors[name] for name in names]) if names else []
    return ProcessState(dict(zip(names, readings, strict=True)), allocator_state())


def _read(kernels: Kernels, tensors: list[torch.Tensor]) -> list[Reading]:
    parts = [
        torch.cat([words.sum(0, keepdim=True), words[::SAMPLE_STRIDE]])
        for words in map(kernels.readable, tensors)
    ]
    by_kernel = torch.cat(parts).cpu().split([len(part) for part in parts])
    return [
        Reading(
            sum=int(read[0]) % 2**64,
            samples=read[1:].tolist(),
            last=int(each[-1].cpu()),
            first=int(each[0].item()),
        )
        for each, read in zip(tensors, by_kernel, strict=True)
    ]


def allocator_state() -> AllocatorState:
    segments = [segment for segment in all_segments() if segment["device"] == torch.cuda.current_device()]
    blocks = [block for segment in segments for block in segment["blocks"] if block["state"] != "inactive"]
    return AllocatorState(
        segment_kinds=sorted({segment["is_expandable"] for segment in segments}),
        reserved=sum(segment["total_size"] for segment in segments),
        uncounted=sum(segment["allocated_size"] for segment in segments) - torch.cuda.memory_allocated(),
        live={(block["address"], block["requested_size"]) for block in blocks},
    )


def resources_held(suffix: str = "") -> dict[str, int]:
    """This process's fds and address space. The suffix goes after the name of each."""
    torch.cuda.synchronize()
    return {name + suffix: level for name, level in process_counters().items()}


def describe_import(
    tensor: torch.Tensor,
    small: list[torch.Tensor],
    empty: torch.Tensor | None,
    gpus: list[int],
    same_stream: bool,
) -> Import:
    """`small` and `empty` came in the same message as the tensor."""
    arrival = Arrival(
        dtype=_dtype_of(tensor),
        shape=[*tensor.shape],
        strides=[tensor.stride(axis) for axis, size in enumerate(tensor.shape) if size > 1],
        offset=int(tensor.storage_offset()),
        class_name=type(tensor).__name__,
        requires_grad=tensor.requires_grad,
        empty_tensor=None
        if empty is None
        else (_dtype_of(empty), [*empty.shape], empty.device == tensor.device),
        small_tensors=[int(each) for n, each in enumerate(small) if each.get_device() == gpus[n % len(gpus)]],
        on_its_gpu=tensor.device.index == torch.cuda.current_device(),
        storage_bytes=tensor.untyped_storage().nbytes(),
        can_be_sent_on=_can_be_sent(tensor),
        keeps_current_stream=same_stream,
    )
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    return Import(arrival, tensor.untyped_storage().data_ptr(), allocations)


def _can_be_sent(tensor: torch.Tensor) -> bool:
    try:
        return bool(ForkingPickler.dumps(tensor))
    except RuntimeError as error:
        if "received from another process" not in str(error):
            raise
        return False


def _dtype_of(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def handle_in(message: bytes) -> str:
    """A digest of the memory handle and the offset of a message's last tensor, read without importing it."""

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if name == "rebuild_cuda_tensor":
                return lambda *arguments: repr((arguments[7], arguments[9]))
            return super().find_class(module, name)

    return hashlib.sha256(Reader(io.BytesIO(message)).load()[-1].encode()).hexdigest()[:12]


class MappingWatch:
    """Asks the driver whether an import is mapped, before and after it is dropped."""

    def __init__(self, host: Host) -> None:
        self._driver = Driver(host.backend, str(host.library), host.index)

    def before_drop(self, tensor: torch.Tensor) -> None:
        self._address = tensor.data_ptr()
        self._was_mapped = self._is_mapped()

    def after_drop(self) -> None:
        if self._is_mapped():  # torch may keep the mapping until it collects
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()
        self.before_and_after = self._was_mapped, self._is_mapped()

    def _is_mapped(self) -> bool:
        return self._driver.allocation_at(self._address) is not None
