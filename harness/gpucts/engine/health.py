"""Tells what the host lacks from what is wrong with the thing under test."""

import random
import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace

from gpucts.devices import Device
from gpucts.engine import clock, machine
from gpucts.engine.cardlock import using_card
from gpucts.engine.pool import TakeCard, Workers
from gpucts.host import Observation, Unsupported
from gpucts.reports.plaintext import sized
from gpucts.worker import health
from gpucts.workers import WorkerFailure, WorkerSpec

LEAST_SECONDS = 30
"""The least that a question to a device waits: its worker has a context to make."""
SMALL_CALL = 512 * 2**20
"""What a call may take on the card without declaring it."""
CROWDED = "other processes left too little of the card's memory"

_CHEAP_CONTEXT = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
_OUT_OF_MEMORY_STATUS = 2
_EXCLUSIVE_MODES = {2: "prohibited", 3: "exclusive-process"}
# On MIG slices and Jetson, torch fails to ask NVML who holds the memory while it writes its message.
_OUT_OF_MEMORY = re.compile(r"out.?of.?memory|NVML_SUCCESS ==.*CUDACachingAllocator", re.IGNORECASE)
_NO_KERNELS = re.compile(r"no kernel image|invalid device function|NoBinaryForGpu", re.IGNORECASE)
_AMPLE = 2**30
"""Beyond a call's own need: room for a second process's context, and for what the driver keeps back."""
_TRIES_ALONE = 8
"""A tenant that comes and goes within one try in four passes for a defect once in 65,000 times."""


class NoRoom(Unsupported):
    """The card lacks the memory for this one call."""


class _InTheWay(Exception):
    """A call that waits for the card must give its contexts to another."""


class Unfit(Exception):
    """No further case can be judged on a device or, if `whole_device` is false, in one subsystem on it."""

    def __init__(self, message: str, whole_device: bool = True) -> None:
        super().__init__(message)
        self.whole_device = whole_device


def out_of_memory(failure: WorkerFailure) -> bool:
    # A second process that ended on such an error says so only in its last words.
    lost_peer = str(failure).startswith(("EOFError", "BrokenPipeError", "ConnectionResetError"))
    words = failure.output if lost_peer else str(failure)
    return failure.kind != "hang" and bool(_OUT_OF_MEMORY.search(words))


class Health:
    def __init__(self, workers: Workers, device: Device, call_timeout: float) -> None:
        self._workers, self._device = workers, device
        self._seconds = max(LEAST_SECONDS, call_timeout)
        self.waited = 0.0
        """The seconds for which calls have stood in line for the card."""

    def admitted(self) -> Device:
        """The card, with what it has to offer. Raises Unfit with the cause and the remedy."""
        with using_card(self._device.uuid, False):
            seen = self._examine(second=True, kernel=True)
            if seen["free"] < SMALL_CALL:
                self._wait_for_room()
                seen = self._examine(second=True, kernel=True)
        if "second" not in seen:
            raise Unfit(self._no_room(0))
        second = seen["second"]
        if second["status"] not in (0, _OUT_OF_MEMORY_STATUS):
            raise Unfit(self._no_context(second))
        mps = bool(seen["mps"]) or (self._device.backend == "cuda" and machine.runs_mps())
        environment = self._device.environment | ({"mps": "on"} if mps else {})
        context = min(max(seen["free"] - second["free"], 2**27), 2**30)  # whatever a tenant did meanwhile
        offer = replace(self._device, room=seen["free"], context_bytes=context)
        return replace(offer, mps=mps, environment=environment)

    def examine(self) -> int:
        """The free memory. Raises Unfit if the device no longer runs the simplest call."""
        with using_card(self._device.uuid, False, self._workers.shed):
            return int(self._examine(kernel=True)["free"])

    def was_full(self) -> bool:
        """Examines the device and, if it is full, waits for room."""
        if self.examine() >= SMALL_CALL:
            return False
        with self._to_ourselves():
            self._wait_for_room()
        return True

    def with_room(self, attempt: Callable[[TakeCard], Observation], spec: WorkerSpec) -> Observation:
        """Runs a call under the card's lock. One that runs out of memory gets the card to itself."""
        device = self._device
        if spec.memory > device.room:
            raise NoRoom(f"it needs more of the card's memory than the {sized(device.room)} that are free")
        try:
            return self._in_turn(attempt, spec)
        except _InTheWay:
            return self.with_room(attempt, replace(spec, shares_at_first=False))
        except WorkerFailure as failure:
            if device.backend == "cpu" or not out_of_memory(failure):
                raise
        with self._to_ourselves():
            return self._alone(lambda: attempt(lambda: None), max(spec.memory, SMALL_CALL))

    def _in_turn(self, attempt: Callable[[TakeCard], Observation], spec: WorkerSpec) -> Observation:
        alone = spec.exclusive and not spec.shares_at_first
        alone |= spec.is_large and 8 * spec.memory > self._device.room
        # In one order everywhere, or each card of a ring could wait for the next.
        cards = sorted({self._device.uuid, self._device.peer_uuid if spec.uses_peer else ""})

        def wait(make_room: Callable[[], object]) -> None:
            asked = time.monotonic()
            for uuid in cards:
                lock.enter_context(using_card(uuid, alone, make_room))
            self.waited += time.monotonic() - asked

        def give_way() -> None:
            raise _InTheWay

        def take_card() -> None:
            nonlocal alone
            if spec.exclusive and not alone:
                alone = True
                lock.close()
                wait(give_way)

        with ExitStack() as lock:
            wait(self._workers.shed)
            if spec.exclusive and spec.shares_at_first:
                self._workers.retire_cheap()  # or they end with this process, as another reads the card
            return attempt(take_card)

    def _to_ourselves(self) -> AbstractContextManager[None]:
        self._workers.shed()
        return using_card(self._device.uuid, True, crowded=True)

    def _alone(self, attempt: Callable[[], Observation], need: int) -> Observation:
        """Running out of memory is a failure only if it always does, with ample memory before and after."""
        blamed = []
        for number in range(_TRIES_ALONE):
            time.sleep(random.uniform(0, 0.1 * number))  # out of step with any tenant
            before = self._wait_for_room()
            try:
                if before >= need:
                    return attempt()
            except WorkerFailure as failure:
                if not out_of_memory(failure):
                    raise
                self._workers.shed()
                blamed += [failure] if min(before, self._free()) >= need + _AMPLE else []
        if len(blamed) == _TRIES_ALONE:
            raise blamed[-1]
        raise NoRoom(CROWDED)

    def _wait_for_room(self) -> int:
        deadline = clock.awake() + self._seconds
        while (free := self._free()) < SMALL_CALL:
            if clock.awake() > deadline:
                raise Unfit(self._no_room(free))
            time.sleep(0.2)
        return free

    def _free(self) -> int:
        return int(self._examine()["free"])

    def _examine(self, second: bool = False, kernel: bool = False) -> Observation:
        """A full card, which may pass, has nothing free."""
        device, run = self._device, self._workers.run
        fresh = WorkerSpec({} if second else _CHEAP_CONTEXT, fresh=True)  # a second measures a usual one
        call = {"second": second, "kernel": kernel and device.has_torch}
        try:
            seen = run(health.examine, call, device.host(), fresh, device.has_torch, self._seconds)
        except WorkerFailure as failure:
            if out_of_memory(failure):
                return {"free": 0}
            raise Unfit(self._explain(failure)) from failure
        if seen["status"] not in (0, _OUT_OF_MEMORY_STATUS):
            raise Unfit(self._no_context(seen))
        return {"free": _AMPLE} | seen

    def _no_room(self, free: int) -> str:
        state = f"only {sized(free)} beside one context" if free else "no room for a context"
        return (
            f"the card's memory is taken: for {self._seconds:g} s it has had {state}. "
            "End the processes that hold it, or choose another card with --device"
        )

    def _no_context(self, seen: Observation) -> str:
        if mode := _EXCLUSIVE_MODES.get(seen["compute_mode"]):
            return (
                f"the card is in {mode} mode, and takes one context at most, where the cases need several. "
                "Have its owner run `nvidia-smi --compute-mode=DEFAULT`, or start MPS"
            )
        return (
            f"the driver refuses a context (error {seen['status']}). "
            "See the kernel's log; the card may need a reset by its owner"
        )

    def _explain(self, failure: WorkerFailure) -> str:
        about = self._device.environment
        if _NO_KERNELS.search(f"{failure}\n{failure.output}"):
            return (
                f"torch {about['torch']} has no kernels for this card, which is {about['architecture']}. "
                f"It is built for {about.get('torch_architectures') or 'others'}. Test a build that has them"
            )
        state = "does not answer" if failure.kind == "hang" else "cannot run the simplest call"
        remedy = "See the kernel's log, and `gpucts doctor`"
        return f"the device {state} ({failure}). {remedy}\n{failure.output}".rstrip()
