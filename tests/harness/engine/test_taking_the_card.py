"""A call that takes the card half way, in real workers and with the real lock."""

import fcntl
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest

from gpucts.devices import Device
from gpucts.engine.gpulock import using_gpu
from gpucts.engine.health import Health
from gpucts.engine.pool import Workers
from gpucts.host import Host
from gpucts.workers import WorkerSpec

LATE = WorkerSpec(exclusive=True, shares_at_first=True)


def look_at_the_lock(call, host):
    def alone():
        with open(call["lock"]) as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
            return False

    before = alone()
    Path(call["lock"]).with_name(f"{os.getpid()}.began").touch()
    host.take_card()
    host.take_card()
    return {"alone": (before, alone()), "pid": os.getpid()}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    call = {"lock": str(tmp_path / f"gpucts-{os.getuid()}-card.lock")}
    with closing(Workers()) as workers:
        health = Health(workers, Device("cuda", uuid="card"), 60)

        def run(spec, seconds=60):
            attempt = partial(workers.run, look_at_the_lock, call, Host("cpu"), spec, False, seconds, "")
            return health.with_room(attempt, spec)

        yield run


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return found


@pytest.mark.parametrize(
    ("spec", "alone"),
    [(WorkerSpec(), (False, False)), (WorkerSpec(exclusive=True), (True, True)), (LATE, (False, True))],
)
def test_only_a_call_that_may_share_at_first_changes_its_hold(run, spec, alone):
    assert run(spec)["alone"] == alone


def test_it_leaves_only_a_dear_worker_to_end_while_another_reads_the_card(run):
    cheap, dear = (run(WorkerSpec(common=common))["pid"] for common in (False, True))
    run(LATE)
    assert [Path(f"/proc/{pid}").exists() for pid in (cheap, dear)] == [False, True]


def test_it_begins_beside_a_sharer_and_its_wait_is_no_hang(run, tmp_path):
    with ThreadPoolExecutor() as pool:
        with using_gpu("card", False):
            late = pool.submit(run, LATE, seconds=2)
            wait_for(lambda: [*tmp_path.glob("*.began")])
            time.sleep(2.5)
            assert not late.done()
        assert late.result()["alone"] == (False, True)


def test_on_a_crowded_card_it_gives_up_its_process_and_begins_again(run, tmp_path):
    with ThreadPoolExecutor() as pool:
        with using_gpu("card", False):
            late = pool.submit(run, LATE)
            (first,) = wait_for(lambda: [*tmp_path.glob("*.began")])
            next(tmp_path.glob("*.gate")).write_bytes(b"\0")  # as a holder that lacks memory does
            wait_for(lambda: not Path("/proc", first.stem).exists())
        seen = late.result()
    assert seen["alone"] == (True, True)
    assert seen["pid"] != int(first.stem)
