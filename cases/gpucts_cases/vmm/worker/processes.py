"""The worker and, once a step needs it, a second process, between which fds can travel."""

from contextlib import suppress
from typing import Any

from gpucts.host import Call, Host
from gpucts_cases.driver import DriverError
from gpucts_cases.kits.worker.remote import Died, Remote
from gpucts_cases.vmm.worker.process import Process

_spares: list[tuple[Remote, bool]] = []
"""At most one second process of an earlier call, since a new one costs a context; and if it met misuse."""


class Processes:
    def __init__(self, call: Call, host: Host) -> None:
        steps = [*call["steps"], call.get("last", {})]
        host.need(*("kernels" for step in steps if step.get("by") == "kernel"))
        host.need(*("refused copies" for step in steps if step.get("op") == "trespass"))
        host.need(*("peer access" for step in steps if step.get("card")))
        self.call, self.host, self._misuses = call, host, bool(call.keys() & {"last", "misuse"})
        self.living: list[Any] = [Process(call, host)]

    def process(self, number: int) -> Any:
        if number == len(self.living):
            self.living.append(self._spare() or Remote(self.host, Process, self.call))
        return self.living[number]

    def _spare(self) -> Remote | None:
        """What misuse has left must not be blamed on a valid sequence."""
        with suppress(IndexError):
            spare, misused = _spares.pop()
            with suppress(Died):
                if self._misuses or not misused:
                    spare.begin(self.call)
                    return spare
            spare.kill()
        return None

    def keep_second(self) -> None:
        """For the next call, if it gives everything back and its context works."""
        if len(self.living) > 1 and not _spares and "imported-handle-leaks" not in self.host.known:
            with suppress(Died, DriverError):
                if not self.living[1].tidy() and self.living[1].gauges():
                    _spares.append((self.living.pop(), self._misuses))

    def take(self, step: dict[str, Any]) -> dict[str, Any]:
        taker, outcome = self.process(step["process"]), {"refused": None, "result": None}
        if step["op"] == "send":
            self.process(1 - step["process"]).accept(step["copy"], taker.give(step["fd"]))
        elif step["op"] == "exit":
            self.close()
        else:
            outcome = taker.take(step)
        return outcome

    def state(self, whole: bool = False) -> dict[str, Any]:
        return {name: chunks for process in self.living for name, chunks in process.state(whole).items()}

    def tidy(self) -> str | None:
        return next(filter(None, (process.tidy() for process in self.living)), None)

    def close(self) -> None:
        """Ends the second process."""
        while len(self.living) > 1:
            self.living.pop().kill()
