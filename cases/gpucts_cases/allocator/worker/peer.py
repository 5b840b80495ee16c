"""Runs a program in which a second GPU uses the blocks."""

from gpucts.host import Call, Host, Observation
from gpucts_cases.allocator.steps import AllocatorStep
from gpucts_cases.allocator.steps.peer import PassThroughPeer
from gpucts_cases.allocator.worker.executor import AllocatorExecutor
from gpucts_reference.allocator.observation import PeerObservation


class PeerExecutor(AllocatorExecutor):
    def __init__(self, call: Call, host: Host) -> None:
        super().__init__(call, host)
        self.set_up([f"peer = {host.peer}", self.kernels_line(reads_contents=True)])
        self.seen: dict[int, PeerObservation] = {}

    def take(self, step: AllocatorStep) -> None:
        super().take(step)
        if isinstance(step, PassThroughPeer):
            self.seen[self.number] = PeerObservation(*self.observe("results.peer_view, results.copy"))


def pass_through(call: Call, host: Host) -> Observation:
    (executor := PeerExecutor(call, host)).play()
    return {"steps": executor.seen}
