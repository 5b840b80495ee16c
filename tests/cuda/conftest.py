import copy
import os
import textwrap
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from gpucts.engine.inventory import Request, take_inventory
from gpucts.engine.pool import Workers
from gpucts.engine.tester import Tester
from gpucts.known import entries
from gpucts.verdict import Verdict

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def python():
    """The stock torch that `make build-cuda` fetched. Under `make test-cuda` nothing skips."""
    if "GPUCTS_CUDA_BUILD" not in os.environ:
        pytest.skip("needs a CUDA build of torch on the stand-in: run `make test-cuda`")
    return str(Path(os.environ["GPUCTS_CUDA_BUILD"], "env/bin/python"))


@pytest.fixture
def tester_of(python, tmp_path, monkeypatch):
    """A subsystem with its known defects, on a torch that `fault`, some lines of Python, has patched."""
    with ExitStack() as stack:

        def tester_of(subsystem, fault="pass", card=0, **variables):
            body = textwrap.indent(textwrap.dedent(fault), "    ")
            (tmp_path / "fault.py").write_text(f"from planting import *\n@fault()\ndef it(torch):\n{body}")
            variables |= {"GPUCTS_FAULT": f"{tmp_path}/fault.py:it", "PYTHONPATH": f"{ROOT}/mutants/site"}
            for name, value in variables.items():
                monkeypatch.setenv(name, value)
            workers, requests = (
                stack.enter_context(closing(Workers(python=python))),
                [Request.parse(f"cuda:{card}")],
            )
            (device,) = take_inventory(workers, requests, None).select(requests)
            return Tester(workers, device, subsystem, entries.load_all([]), 60)

        yield tester_of


@pytest.fixture(scope="session")
def judge(python):
    """Runs a call once, and judges what it showed after `fault` has changed a copy of that.

    The known defects are those of the `backend`, for any release.
    """
    with closing(Workers(python=python)) as workers:
        requests = [Request.parse("cuda:0")]
        (device,) = take_inventory(workers, requests, None).select(requests)
        hosts, observations, shipped = {}, {}, entries.load_all([])

        def judge(subsystem, checked, call, fault, without=(), backend="cuda"):
            if subsystem.name not in hosts:
                hosts[subsystem.name] = Tester(workers, device, subsystem, [], 60).host
            if (key := repr((checked.name, call))) not in observations:
                observations[key] = workers.run(
                    checked.run, call, hosts[subsystem.name], checked.worker(call), True, 60
                )
            call, seen = copy.deepcopy((call, observations[key]))
            defects = [each.as_seen_in(subsystem.name) for each in shipped if backend in each.backends]
            defects = [defect for defect in defects if defect and defect.id not in without]

            def first_mismatch():
                checked.judge(call, seen, verdict := Verdict(checked.facts(call), defects))
                return verdict.mismatches[0].quantity if verdict.mismatches else None

            assert first_mismatch() is None
            fault(call, seen)
            return first_mismatch()

        yield judge
