"""Programs that are only repeated, to see what sharing takes and what it leaves behind."""

from contextlib import closing

import torch

from gpucts.host import Call, Host, Observation
from gpucts_cases.ipc.worker.executor import IpcExecutor
from gpucts_cases.kits.steps.lines import for_the_checks
from gpucts_cases.kits.worker.counters import ADDRESS_SPACE, FDS
from gpucts_cases.kits.worker.leaks import find_leaks
from gpucts_reference.ipc.observation import RoundsObservation


class RepeatsExecutor(IpcExecutor):
    writes_contents = False


def repeat_sequence(call: Call, host: Host) -> Observation:
    with closing(RepeatsExecutor(call, host)) as executor:
        leaks = find_leaks(executor, call, host)
        executor.run(["""p0.run('block = torch.empty(1, device="cuda")')"""])
        return {
            "leaks": leaks,
            "segment_kinds": executor.observe("p0.evaluate('allocator_state()')").segment_kinds,
        }


class FootprintExecutor(IpcExecutor):
    """One of two processes owns all tensors. The other's resources are read before and after the steps."""

    def __init__(self, call: Call, host: Host) -> None:
        super().__init__(call, host)
        self._owner = call["steps"][0]["process"]
        self._measuring = f"p{1 - self._owner}.evaluate('resources_held()')"
        roles = {"the owner": self._owner, "the importer": 1 - self._owner}
        self.counters = self.counters_of(roles, call["whole_card"])
        self.seen = RoundsObservation([], [], torch.cuda.mem_get_info()[1], [])

    def start(self) -> None:
        super().start()
        self.run([for_the_checks(f"at_start = {self._measuring}")])

    def clean_up(self) -> None:
        self.run([for_the_checks(f"holding = {self._measuring}")])
        at_start, holding = self.recorded("at_start, holding")
        self.seen.extra_fds.append(holding[FDS] - at_start[FDS])
        self.seen.extra_address_space.append(holding[ADDRESS_SPACE] - at_start[ADDRESS_SPACE])
        if not self.seen.segment_kinds:
            self.seen.segment_kinds = self.observe(
                f"p{self._owner}.evaluate('allocator_state()')"
            ).segment_kinds
        super().clean_up()


def share_and_release(call: Call, host: Host) -> Observation:
    with closing(FootprintExecutor(call, host)) as executor:
        return {"leaks": find_leaks(executor, call, host), "rounds": executor.seen}
