"""Separates problems of the host, such as a full or dead GPU, from defects in the software under test."""

import random
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace

from gpucts.devices import Device
from gpucts.engine import clock, machine
from gpucts.engine.gpulock import using_gpu
from gpucts.engine.pool import TakeCard, Workers
from gpucts.host import Observation, Unsupported
from gpucts.util.text import sized
from gpucts.worker import health
from gpucts.workers import WorkerFailure, WorkerSpec

LEAST_SECONDS = 30
"""The shortest timeout for a query to a device, since its worker must first create a context."""
SMALL_CALL = 512 * 2**20
"""The GPU memory that a call may use without declaring it in its `WorkerSpec`."""
GPU_MEMORY_TAKEN = "other processes left too little GPU memory free"

_CHEAP_CONTEXT = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
_OUT_OF_MEMORY_STATUS = 2
_EXCLUSIVE_MODES = {2: "prohibited", 3: "exclusive-process"}
# On MIG slices and Jetson, torch fails to ask NVML who holds the memory while it writes its message.
_OUT_OF_MEMORY = re.compile(r"out.?of.?memory|NVML_SUCCESS ==.*CUDACachingAllocator", re.IGNORECASE)
_NO_KERNELS = re.compile(r"no kernel image|invalid device function|NoBinaryForGpu", re.IGNORECASE)
_MEMORY_MARGIN = 2**30
"""A margin above a call's own need, for a second process's context and the driver's reserve."""
_TRIES_ALONE = 8
"""If another process briefly fills the GPU in one try out of four, 1 call in 65,000 fails wrongly."""


class NotEnoughMemory(Unsupported):
    """The GPU has too little free memory for this call."""


class _MustFreeContexts(Exception):
    """A call that waits for the GPU must be restarted, because another needs the memory that it holds."""


class Unusable(Exception):
    """No more cases can run on a device or, if `whole_device` is false, in one subsystem on that device."""

    def __init__(self, message: str, whole_device: bool = True) -> None:
        super().__init__(message)
        self.whole_device = whole_device


def out_of_memory(failure: WorkerFailure) -> bool:
    # If a second process ran out of memory, only its output says so.
    lost_peer = str(failure).startswith(("EOFError", "BrokenPipeError", "ConnectionResetError"))
    words = failure.output if lost_peer else str(failure)
    return failure.kind != "hang" and bool(_OUT_OF_MEMORY.search(words))


class Health:
    """Runs calls on one device under its lock, and finds out whether an error is the host's fault."""

    def __init__(self, workers: Workers, device: Device, call_timeout: float) -> None:
        self._workers, self._device = workers, device
        self._seconds = max(LEAST_SECONDS, call_timeout)
        self.waited = 0.0
        """The seconds that calls have spent waiting for the GPU's lock."""

    def admitted(self) -> Device:
        """Returns the device with its free memory filled in. Raises Unusable if it cannot be used."""
        with using_gpu(self._device.uuid, False):
            seen = self._examine(second=True, kernel=True)
            if seen["free"] < SMALL_CALL:
                self._wait_for_room()
                seen = self._examine(second=True, kernel=True)
        if "second" not in seen:
            raise Unusable(self._no_room(0))
        second = seen["second"]
        if second["status"] not in (0, _OUT_OF_MEMORY_STATUS):
            raise Unusable(self._no_context(second))
        mps = bool(seen["mps"]) or (self._device.backend == "cuda" and machine.runs_mps())
        environment = self._device.environment | ({"mps": "on"} if mps else {})
        # Clamped, since another process may have allocated or freed between the two readings.
        context = min(max(seen["free"] - second["free"], 2**27), 2**30)
        return replace(
            self._device, room=seen["free"], context_bytes=context, mps=mps, environment=environment
        )

    def examine(self) -> int:
        """Returns the free memory. Raises Unusable if the device no longer works."""
        with using_gpu(self._device.uuid, False, self._workers.shed):
            return int(self._examine(kernel=True)["free"])

    def was_full(self) -> bool:
        """Returns whether the GPU's memory was full. If so, it first waits until some is free."""
        if self.examine() >= SMALL_CALL:
            return False
        with self._exclusive_lock():
            self._wait_for_room()
        return True

    def with_room(self, attempt: Callable[[TakeCard], Observation], spec: WorkerSpec) -> Observation:
        """Runs a call under the GPU's lock. If it runs out of memory, retries with the GPU to itself."""
        device = self._device
        if spec.memory > device.room:
            raise NotEnoughMemory(f"it needs more GPU memory than the {sized(device.room)} that are free")
        try:
            return self._under_lock(attempt, spec)
        except _MustFreeContexts:
            return self.with_room(attempt, replace(spec, shares_at_first=False))
        except WorkerFailure as failure:
            if device.backend == "cpu" or not out_of_memory(failure):
                raise
        with self._exclusive_lock():
            return self._retry_alone(lambda: attempt(lambda: None), max(spec.memory, SMALL_CALL))

    def _under_lock(self, attempt: Callable[[TakeCard], Observation], spec: WorkerSpec) -> Observation:
        alone = spec.exclusive and not spec.shares_at_first
        alone |= spec.is_large and 8 * spec.memory > self._device.room
        # Always locked in sorted order, so that calls which use two GPUs cannot deadlock.
        gpus = sorted({self._device.uuid, self._device.peer_uuid if spec.uses_peer else ""})

        def wait(free_memory: Callable[[], object]) -> None:
            asked = time.monotonic()
            for uuid in gpus:
                lock.enter_context(using_gpu(uuid, alone, free_memory))
            self.waited += time.monotonic() - asked

        def give_way() -> None:
            raise _MustFreeContexts

        def take_card() -> None:
            nonlocal alone
            if spec.exclusive and not alone:
                alone = True
                lock.close()
                wait(give_way)

        with ExitStack() as lock:
            wait(self._workers.shed)
            if spec.exclusive and spec.shares_at_first:
                # Otherwise they could exit while another process is measuring the GPU's free memory.
                self._workers.retire_cheap()
            return attempt(take_card)

    def _exclusive_lock(self) -> AbstractContextManager[None]:
        self._workers.shed()
        return using_gpu(self._device.uuid, True, low_on_memory=True)

    def _retry_alone(self, attempt: Callable[[], Observation], need: int) -> Observation:
        """Running out of memory is a failure only if every try does, with enough free before and after it."""
        blamed = []
        for number in range(_TRIES_ALONE):
            time.sleep(random.uniform(0, 0.1 * number))  # so as not to keep in step with another process
            before = self._wait_for_room()
            try:
                if before >= need:
                    return attempt()
            except WorkerFailure as failure:
                if not out_of_memory(failure):
                    raise
                self._workers.shed()
                if min(before, self._free()) >= need + _MEMORY_MARGIN:
                    blamed.append(failure)
        if len(blamed) == _TRIES_ALONE:
            raise blamed[-1]
        raise NotEnoughMemory(GPU_MEMORY_TAKEN)

    def _wait_for_room(self) -> int:
        deadline = clock.awake() + self._seconds
        while (free := self._free()) < SMALL_CALL:
            if clock.awake() > deadline:
                raise Unusable(self._no_room(free))
            time.sleep(0.2)
        return free

    def _free(self) -> int:
        return int(self._examine()["free"])

    def _examine(self, second: bool = False, kernel: bool = False) -> Observation:
        """Runs the health check. A GPU that is too full for it counts as having 0 bytes free."""
        device, run = self._device, self._workers.run
        # The second context is there to measure the size of an ordinary one.
        fresh = WorkerSpec({} if second else _CHEAP_CONTEXT, fresh=True)
        call = {"second": second, "kernel": kernel and device.has_torch}
        try:
            seen = run(health.examine, call, device.host(), fresh, device.has_torch, self._seconds)
        except WorkerFailure as failure:
            if out_of_memory(failure):
                return {"free": 0}
            raise Unusable(self._explain(failure)) from failure
        if seen["status"] not in (0, _OUT_OF_MEMORY_STATUS):
            raise Unusable(self._no_context(seen))
        return {"free": _MEMORY_MARGIN} | seen

    def _no_room(self, free: int) -> str:
        state = f"only {sized(free)} free" if free else "no room for a context"
        return (
            f"the GPU's memory is full: for {self._seconds:g} s it has had {state}. "
            "End the processes that hold it, or choose another GPU with --device"
        )

    def _no_context(self, seen: Observation) -> str:
        if mode := _EXCLUSIVE_MODES.get(seen["compute_mode"]):
            return (
                f"the GPU is in {mode} mode, which allows at most one context, and the cases need several. "
                "Have its owner run `nvidia-smi --compute-mode=DEFAULT`, or start MPS"
            )
        return (
            f"the driver cannot create a context (error {seen['status']}). "
            "See the kernel's log; the GPU may need a reset by its owner"
        )

    def _explain(self, failure: WorkerFailure) -> str:
        about = self._device.environment
        if _NO_KERNELS.search(f"{failure}\n{failure.output}"):
            return (
                f"torch {about['torch']} has no kernels for this GPU, which is {about['architecture']}. "
                f"It is built for {about.get('torch_architectures') or 'others'}. Test a build that has them"
            )
        state = "does not answer" if failure.kind == "hang" else "cannot run a trivial operation"
        remedy = "See the kernel's log, and `gpucts doctor`"
        return f"the device {state} ({failure}). {remedy}\n{failure.output}".rstrip()
