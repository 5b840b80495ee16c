"""The fork server that the command line starts before it has imported the rest of gpucts."""

import sys
from contextlib import closing

import pytest

from gpucts.engine import servers
from gpucts.engine.pool import Workers
from gpucts.engine.scratch import scratch_folder


@pytest.mark.parametrize(("python", "is_used"), [(None, True), (sys.executable, False)])
def test_it_is_used_only_if_it_has_the_interpreter_that_is_asked_for(monkeypatch, python, is_used):
    monkeypatch.setattr("gpucts.engine.pool.added_packages", dict)  # other tests add subsystems
    with servers.starting_early(None), scratch_folder() as scratch:
        [early] = servers._started_early
        with closing(Workers(python=python, scratch=scratch)) as workers:
            workers.warm_up(with_torch=True)
            assert (early.address in workers.addresses().values()) == is_used
            assert (early.process.poll() is None) == is_used
    assert not scratch.exists()


def test_it_ends_with_a_command_that_never_asked_for_it():
    with servers.starting_early(None):
        [early] = servers._started_early
    assert early.process.poll() is not None
