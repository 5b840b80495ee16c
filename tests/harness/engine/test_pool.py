"""Which calls share a process."""

from contextlib import closing

from gpucts.engine.pool import Workers
from gpucts.host import Host
from gpucts.workers import WorkerSpec


def own_pid(call, host):
    import os

    return {"pid": os.getpid()}


def test_only_a_common_worker_serves_several_subsystems_and_it_outlasts_the_others():
    with closing(Workers()) as workers:

        def pid(owner, common=False):
            return workers.run(own_pid, {}, Host("cpu"), WorkerSpec(common=common), False, 60, owner)["pid"]

        first = pid("a", common=True)
        assert len({first, *map(pid, "abcde")}) == 6
        assert pid("b", common=True) == first
