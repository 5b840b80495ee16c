"""The kit for programs of steps, on a toy language of files."""

import gc
import subprocess
import sys
import textwrap
import weakref
from dataclasses import dataclass
from typing import Annotated

import pytest

from gpucts.errors import BadInput
from gpucts.host import Host
from gpucts.listing import Listing
from gpucts.repro.validation import validated
from gpucts.verdict import Mismatch
from gpucts_cases.kits.leaks import Leak
from gpucts_cases.kits.shrinking import simpler_lists
from gpucts_cases.kits.steps import journal
from gpucts_cases.kits.steps.bundle import helpers_for
from gpucts_cases.kits.steps.calls import shape_of_steps
from gpucts_cases.kits.steps.executor import Executor
from gpucts_cases.kits.steps.lines import for_the_checks, on_thread
from gpucts_cases.kits.steps.script import write_script
from gpucts_cases.kits.steps.shrink import simpler_programs
from gpucts_cases.kits.steps.step import Between, Creates, Step, Uses, runnable, to_data
from gpucts_reference.problems import Problem

HELPERS = """
import os
from gpucts_cases.kits.steps.threads import Threads
from gpucts_cases.kits.worker.counters import process_counters

BROKEN = "TOY_FAULT"

class Files:
    def __init__(self):
        self.open = {}

    def add(self, name, size):
        if os.environ.get(BROKEN) == "raises" and size > 5:
            raise RuntimeError("planted")
        self.open[name] = os.open("/dev/null", os.O_RDONLY)

    def remove(self, name):
        if os.environ.get(BROKEN) != "leaks":
            os.close(self.open.pop(name))

    def count(self):
        return len(self.open)

def never_used():
    pass
"""


class Model:
    def __init__(self):
        self.files = set()


@dataclass(frozen=True, kw_only=True)
class FileStep(Step):
    pass


@dataclass(frozen=True, kw_only=True)
class OpenFile(FileStep):
    file: Annotated[int, Creates("files")]
    size: Annotated[int, Between(1, 9)] = 1

    def apply(self, model):
        model.files.add(self.file)

    def code(self, model):
        yield f"files.add({self.file}, {self.size})"


@dataclass(frozen=True, kw_only=True)
class Close(FileStep):
    file: Annotated[int, Uses("files")]

    def apply(self, model):
        model.files.remove(self.file)

    def code(self, model):
        yield f"files.remove({self.file})"


@dataclass(frozen=True, kw_only=True)
class StillOpen(Problem):
    quantity = "files"

    def assertion(self):
        yield "assert not files.open"


class FileExecutor(Executor):
    helpers, counters = "gpucts_toy_helpers", "process_counters()"

    def __init__(self, call, host):
        super().__init__(FileStep.parse(call["steps"]), call, host)
        self.set_up(["files = Files()", for_the_checks("threads = Threads()")])

    def take(self, step):
        self.run(on_thread(step.thread, step.code(None)))
        self.observe("files.count()")


@pytest.fixture(autouse=True)
def toy_helpers(tmp_path, monkeypatch):
    (tmp_path / "gpucts_toy_helpers.py").write_text(HELPERS)
    monkeypatch.syspath_prepend(tmp_path)


def test_a_step_is_stored_without_its_defaults_and_read_back_whole():
    steps = [OpenFile(file=0), OpenFile(file=1, size=3, thread=2)]
    assert to_data(steps) == [
        {"op": "open_file", "file": 0},
        {"op": "open_file", "file": 1, "thread": 2, "size": 3},
    ]
    assert FileStep.parse(to_data(steps)) == steps


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        ({"op": "open_file", "file": 0, "size": 10}, "size"),
        ({"op": "open_file", "file": "0)"}, "file"),
        ({"op": "open_file"}, "file"),
        ({"op": "close", "file": 0, "size": 1}, "size"),
        ({"op": "truncate"}, "op"),
    ],
)
def test_the_shape_of_a_stored_step_follows_from_its_class(step, cause):
    with pytest.raises(BadInput, match=cause):
        validated(step, shape_of_steps(FileStep.kinds.values()), "step")


def test_a_step_goes_with_the_one_that_it_depends_on():
    steps = [Close(file=0), OpenFile(file=1), OpenFile(file=1), Close(file=1), Close(file=1)]
    assert runnable(steps, Model()) == [OpenFile(file=1), Close(file=1)]


@pytest.mark.parametrize("length", range(3, 20))
def test_every_adjacent_pair_is_left_out_at_every_length(length):
    items = [*range(length)]
    candidates = [*simpler_lists(items, lambda item: ())]
    assert all(items[:at] + items[at + 2 :] in candidates for at in range(length - 1))


def test_a_program_shrinks_to_the_steps_and_fields_that_matter():
    def fails(call):
        steps = FileStep.parse(call["steps"])
        return any(
            OpenFile(file=s.file, size=7, thread=t) in steps for s in steps if s.op == "close" for t in (0, 1)
        )

    steps = [OpenFile(file=n, size=n + 1, thread=1) for n in range(9)] + [
        Close(file=n, thread=2) for n in range(9)
    ]
    call = {"steps": to_data(steps)}
    while simpler := next(filter(fails, simpler_programs(call, Mismatch("", ""), FileStep, Model)), None):
        call = simpler
    assert FileStep.parse(call["steps"]) == [OpenFile(file=6, size=7), Close(file=6)]


def test_a_script_has_only_the_helpers_and_methods_that_it_uses():
    source = "\n".join(helpers_for("files = Files()\nfiles.remove(0)  # never_used", "gpucts_toy_helpers"))
    defined = {
        line.split("(")[0].split()[-1] for line in textwrap.dedent(source).splitlines() if "def " in line
    }
    assert (defined, "BROKEN =" in source, "Threads" in source) == ({"__init__", "remove"}, True, False)


def test_a_call_that_is_tried_again_leaves_only_its_last_try_in_the_journal(tmp_path):
    path = tmp_path / "journal"
    journal.append(str(path), journal.Entry(journal.Part.STEPS, 1, 0, "from_an_earlier_worker()"))
    FileExecutor({"steps": [], "journal": {"path": str(path)}}, Host("cpu"))
    assert [entry.part for entry in journal.read(path)] == [journal.Part.SETUP]


@pytest.mark.parametrize("stops", [True, False])
def test_only_a_pass_that_ends_early_keeps_its_variables(stops):
    executor = FileExecutor({"steps": to_data([OpenFile(file=0), Close(file=0)])}, Host("cpu"))
    files, executor.stopped = weakref.ref(executor.observe("files")), stops
    executor.play()
    del executor
    gc.collect()
    assert (files() is not None) == stops


LEAK = Leak(resource="fds", counter="fds", typical_rise=1, rises=20, rounds=20, warm_up=2)


@pytest.mark.parametrize(
    ("fault", "kind", "mismatch"),
    [
        ("raises", "exception", Mismatch("exception", "")),
        ("leaks", "wrong", Mismatch("files", "", ("steps", 1), problem=StillOpen())),
        ("leaks", "wrong", Mismatch("leak", "", problem=LEAK)),
    ],
)
def test_a_script_fails_with_the_fault_and_passes_without_it(tmp_path, monkeypatch, fault, kind, mismatch):
    call = {
        "steps": to_data([OpenFile(file=0, size=7, thread=1), Close(file=0), OpenFile(file=5), Close(file=5)])
    }

    def run_again(more):
        executor = FileExecutor(call | more, Host("cpu"))
        if fault == "raises":
            with pytest.raises(RuntimeError, match="planted"):
                executor.play()
        else:
            executor.play()
            executor.run_round()

    monkeypatch.setenv("TOY_FAULT", fault)
    write_script(
        listing := Listing(call, mismatch, kind, None, Host("cpu"), dict, run_again=run_again),
        FileExecutor.helpers,
    )
    (script := tmp_path / "script.py").write_text(listing.source("a title", 60))
    assert "def count" not in script.read_text()
    assert ("files.add(5, 1)" in script.read_text()) is (mismatch.problem is LEAK)
    for variables, status in ({"TOY_FAULT": fault}, 1), ({}, 0):
        run = subprocess.run(
            [sys.executable, "-I", "-S", script], env=variables, capture_output=True, text=True
        )
        assert (run.returncode, "NameError" in run.stderr) == (status, False), run.stderr
