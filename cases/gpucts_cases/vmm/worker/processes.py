"""The worker and, once a step needs it, a second process, between which fds can travel."""

from typing import Any

from gpucts.host import Call, Host
from gpucts_cases.kits.worker.remote import Remote
from gpucts_cases.vmm.worker.process import Process


class Processes:
    def __init__(self, call: Call, host: Host) -> None:
        steps = [*call["steps"], call.get("last", {})]
        host.need(*("kernels" for step in steps if step.get("by") == "kernel"))
        host.need(*("refused copies" for step in steps if step.get("op") == "trespass"))
        host.need(*("peer access" for step in steps if step.get("card")))
        self.call, self.host = call, host
        self.living: list[Any] = [Process(call, host)]

    def process(self, number: int) -> Any:
        if number == len(self.living):
            self.living.append(Remote(self.host, Process, self.call))
        return self.living[number]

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
