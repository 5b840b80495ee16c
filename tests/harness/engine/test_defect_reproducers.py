"""A known defect counts as gone only if its reproducer passes in a new worker."""

from collections import Counter

import pytest

from gpucts.engine.defect_reproducers import DefectReproducers
from gpucts.engine.results import CallResult
from gpucts.known import entries
from gpucts.tally import Tally
from gpucts_cases.vmm.subsystem import SUBSYSTEM


@pytest.mark.parametrize("in_a_new_worker", [True, False])
def test_a_used_worker_does_not_decide_that_a_defect_is_gone(in_a_new_worker):
    (defect,) = (each for each in entries.load_all([]) if each.id == "hint-without-room-is-refused")
    retired = []

    def judge(checked, call, verdict):
        shown = [defect.id] if retired and in_a_new_worker else []
        return CallResult(Tally(judged=Counter(steps=2), excused=Counter(shown)))

    reproducers = DefectReproducers(
        SUBSYSTEM, [defect], judge, lambda *call: retired.append(call), None, bool
    )
    assert reproducers.is_present(defect) == in_a_new_worker
