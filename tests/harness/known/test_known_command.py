"""`gpucts known`, and the scripts that it writes without running anything."""

import json
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

from gpucts import cli
from gpucts.known import absent_torch, advice, entries, scripts

STORED = Path(__file__).parents[2] / "stored/b92b7c4"
WITHOUT_SCRIPT = {
    "backward-copies-inputs",
    "classic-handle-varies",
    "many-segments-lose-output",
    "stream-unusable-after-invalid-capture",
}
# Each runs in a process of its own, since one of them crashes.
RUN_EACH = """
import json, os, sys, torch
torch.ones(1, requires_grad=True).backward(torch.ones(1))  # its first use imports much
for name, script in json.load(sys.stdin).items():
    if not os.fork():
        try:
            exec(script, {})
        except Exception as error:
            print(name, type(error).__name__, flush=True)
        os._exit(0)
    if os.wait()[1]:
        print(name, "crash", flush=True)
"""


@pytest.fixture
def known(capsys):
    def known(*words, status=0):
        assert cli.main(["known", *map(str, words)]) == status
        output = capsys.readouterr()
        return json.loads(output.out) if "--json" in words else " ".join((output.out + output.err).split())

    return known


def ids(listed):
    return {each["id"] for each in listed}


def test_all_are_listed_worst_first(known):
    listed = known("--json")
    assert len(listed) == len(entries.load_own_advice())
    impacts = [each["impact"] for each in listed]
    assert impacts == sorted(impacts, key=advice.IMPACTS.index)
    assert {"id", "case", "impact", "uses", "example", "workaround"} <= listed[0].keys()


@pytest.mark.parametrize(
    ("words", "kept", "dropped"),
    [
        (["--torch", "2.11"], "running-total-16-bit", "traced-shape-of-negative-axis"),
        (["--torch", "2.16.0.dev20260101+cu130"], "running-total-16-bit", "traced-shape-of-last-axis"),
        (["--torch", "2.16"], "rank-1-mean-16-bit", "running-total-16-bit"),
        (["--backend", "CUDA"], "ten-place-pi", "float32-pi"),
        (["--uses", "Graphs, IPC"], "safe-mode-ruins-capture", "no-segments"),
        (["--impact", "slow", "--impact", "crash"], "lengths-sum-wraps", "no-segments"),
    ],
)
def test_each_filter_narrows_the_list(known, words, kept, dropped):
    assert ids(known(*words, "--json")) & {kept, dropped} == {kept}


def test_what_can_hit_a_program_comes_first_with_its_workaround(known):
    direct, _, rest = known("--uses", "segment_reduce,bfloat16").partition("more, if it also uses")
    assert "ties-negative-gradient" in direct
    assert "Workaround: Reduce data.float()" in direct
    assert "free-stride-of-data" in rest
    assert "free-stride-of-data" not in direct
    assert "Workaround: Reduce data.float()" in known("--uses", "bfloat16")


def test_a_released_record_gets_todays_advice(known):
    record = STORED / "run-cuda-0.json"
    cases = json.loads(record.read_text())["cases"]
    reproduced = {case["defect"] for case in cases if case["outcome"] == "known" and case["defect"]}
    listed = known(record, "--json")
    assert ids(listed) == reproduced != set()
    assert any(each["impact"] for each in listed)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["no-segment"], "Did you mean no-segments"),
        (["graphs"], "Did you mean --uses graphs?"),
        (["--uses", "grahps"], "Did you mean 'graphs'?"),
        (["--uses", ","], "--uses is empty"),
        (["--impact", "bad"], "The impacts are wrong-result"),
        (["--torch", "2"], "expected a release such as 2.11"),
        (["traced-integers-accepted", "--script"], "needs the id of one defect: "),
        (["no/such/reports"], "no/such/reports"),
    ],
)
def test_bad_words_are_named(known, words, cause):
    assert cause in known(*words, status=4)


def test_one_in_full_needs_no_torch():
    program = "import sys; sys.modules['torch'] = None; from gpucts.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "known", "Running-Total-16-Bit"]
    output = " ".join(subprocess.check_output(command, text=True).split())
    assert "Impact: silently wrong result" in output
    assert "4,096 ones is 256" in output
    assert "Releases: torch <2.16.0rc1" in output
    assert "assert got == 4096.0" in output


@pytest.fixture(scope="module")
def shipped_scripts():
    defects = entries.load_all([])
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), absent_torch.install) as process:
        written = process.map(scripts._write, defects, [defect.backends[0] for defect in defects])
        return [*zip(defects, written, strict=True)]


def test_shipped_entries_have_scripts_with_no_undefined_name(shipped_scripts, tmp_path):
    assert {defect.id for defect, script in shipped_scripts if not script} == WITHOUT_SCRIPT
    for defect, script in shipped_scripts:
        (tmp_path / f"{defect.advice.case_id}.py").write_text(script or "")
    subprocess.run(
        [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F82", tmp_path], check=True
    )


def test_the_operators_scripts_show_their_defects(shipped_scripts):
    """It takes the defects that all releases have on the CPU, and that need no tracing."""
    chosen = {
        defect.id: script
        for defect, script in shipped_scripts
        if defect.backends[0] == "cpu" and not defect.versions and "compile" not in defect.advice.uses
    }
    run = subprocess.run(
        [sys.executable, "-c", RUN_EACH], input=json.dumps(chosen), capture_output=True, text=True, check=True
    )
    assert len(chosen) > 30
    assert dict(map(str.split, run.stdout.splitlines())) == dict.fromkeys(chosen, "AssertionError") | {
        "lengths-sum-wraps": "crash",
        "no-segments": "RuntimeError",
        "mapped-in-place-gradient": "NotImplementedError",
    }
