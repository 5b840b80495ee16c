"""Runs that are spread over processes, machines and shards."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import execnet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpucts.engine import limits
from gpucts.engine.gpulock import using_gpu
from gpucts.session import caseid, scheduling
from gpucts.session.caseid import CaseId

MORE_CASES = """
import os, pathlib, time
import pytest
from gpucts_cases.hypot.subsystem import VALUES
from gpucts_cases.hypot.test_values import points

@pytest.mark.parametrize("number", range(8))
def test_more(check, number):
    if number == 2 and "STALL" in os.environ:
        pathlib.Path(os.environ["STALL"]).write_text(str(os.getpid()))
        time.sleep(600)
    check(VALUES, fixed=[points("float32", 40 + number, number)])
"""


@pytest.fixture
def larger_site(site):
    site.write("cases/gpucts_cases/hypot/test_more.py", MORE_CASES)
    return site


def test_ids_and_results_are_the_same_serially_under_xdist_and_in_shards(larger_site):
    def judged(*options):
        larger_site.run(*options, status=0)
        return [(case, result["examples"]) for case, result in larger_site.results().items()]

    serial = judged("-n0")
    assert len(serial) == 10
    assert judged("-n2") == serial
    assert sorted(judged("--shard=1/2", "--require=hypot") + judged("--shard=2/2", "-n2")) == serial


@pytest.mark.parametrize("prefix", ["", "cases/gpucts_cases/", "lib/site-packages/gpucts_cases/"])
def test_ids_do_not_depend_on_where_the_suite_is(prefix):
    assert caseid.from_node_id(f"{prefix}op/test_a.py::test_b[cuda-10-x-y]") == ("cuda-10", "op.b.x.y")
    assert caseid.from_node_id(f"{prefix}op/known.toml::known[cpu-short-pi]") == ("cpu", "op.known.short-pi")
    assert caseid.from_node_id("tests/op/test_a.py::test_b[cpu-x]") is None


@given(st.integers(1, 12), st.lists(st.text("abc", min_size=1), unique=True), st.randoms())
def test_shards_are_disjoint_and_complete_in_any_order(total, names, random):
    cases = [CaseId(device, name) for name in names for device in ("cpu", "cuda-0")]
    slices = [scheduling.shard(random.sample(cases, len(cases)), "smoke", n + 1, total) for n in range(total)]
    assert sorted(case for part in slices for case in part) == sorted(cases)


def test_a_process_keeps_to_its_lane_and_the_whole_card_comes_last():
    names = ["allocator.release.classic", "vmm.ranges", "vmm.wide", "igamma.mode.fake"]
    names.append("segment_reduce.mode.meta")
    waiting = [CaseId("cuda-0", name) for name in names]
    dealer, dealt = scheduling.Dispatcher(waiting, "smoke"), []
    for process in "ababa":
        case = dealer.take(process)
        dealt.append("mode" if ".mode." in case.case else case.subsystem)
    assert dealt[0] == dealt[2] != dealt[1] == dealt[3]
    assert dealt[4] == "allocator"


def test_socket_workers_deliver_everything_though_one_is_killed(larger_site):
    site, stalled = larger_site, larger_site.folder / "stalled"
    site.plant("if x.numel() > 44: result += 1")
    server = Path(execnet.__file__).parent / "script/socketserver.py"
    with ExitStack() as stack:
        options, machines = [], {}
        for name in ("left", "right"):
            with socket.create_server(("127.0.0.1", 0)) as probe:
                address = f"127.0.0.1:{probe.getsockname()[1]}"
            (site.folder / name).mkdir()
            machine = stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-u", server, address],
                    cwd=site.folder / name,
                    env=site.environment | {"STALL": str(stalled)},
                    stdout=subprocess.PIPE,
                )
            )
            stack.callback(machine.kill)
            machine.stdout.readline()
            machines[machine.pid] = machine
            options.append(f"--tx=socket={address}")
        run = site.start("run", "--device=cpu", "--shrink-timeout=1", *options)
        stack.callback(run.kill)
        while not (stalled.exists() and stalled.read_text()):
            assert run.poll() is None, run.communicate()[0]
            time.sleep(0.05)
        machines[int(stalled.read_text())].send_signal(signal.SIGKILL)
        output, _ = run.communicate(timeout=300)
    assert run.returncode == 1, output
    outcomes = [site.outcomes()[f"hypot.more.{number}"] for number in range(8)]
    assert outcomes == ["passed"] * 2 + ["crashed"] + ["passed"] * 2 + ["failed"] * 3, output
    assert (site.reports / "failures/cpu/hypot.more.7.py").exists()
    assert not list(site.folder.glob("*/reports"))


def test_an_exclusive_call_waits_for_sharers_and_shuts_out_later_ones():
    card, events = f"test{os.getpid()}", []

    def use(name, exclusive):
        with using_gpu(card, exclusive):
            events.append(name)

    users = ("exclusive", True), ("late sharer", False), ("exclusive", True)
    threads = [threading.Thread(target=use, args=user) for user in users]
    with using_gpu(card, exclusive=False):
        use("sharer", False)
        for thread in threads:
            thread.start()
            thread.join(0.5)
        assert events == ["sharer"]
    for thread in threads:
        thread.join()
    assert events == ["sharer", "exclusive", "exclusive", "late sharer"]


def test_local_processes_share_one_import_of_torch(larger_site):
    larger_site.plant("pathlib.Path(f'server-{os.getppid()}').touch()")
    larger_site.run("-n2", status=0)
    assert len(list(larger_site.folder.glob("server-*"))) == 1


@pytest.mark.skipif(limits.cores() < 2, reason="one core gets one process")
@pytest.mark.parametrize(("options", "processes"), [([], 2), (["-n0"], 1), (["-k", "more.1 or more.2"], 1)])
def test_a_run_is_parallel_by_default_if_that_is_worth_it(larger_site, options, processes):
    larger_site.edit(
        "test_more.py", "    check(", "    pathlib.Path(f'process-{os.getpid()}').touch()\n    check("
    )
    larger_site.gpucts("run", "--device=cpu", *options, status=0)
    assert min(2, len(list(larger_site.folder.glob("process-*")))) == processes
    assert set(larger_site.outcomes().values()) <= {"passed", "known", "fixed"}
