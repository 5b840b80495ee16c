"""--impl and one-file operators, in real runs of the manual's examples."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpucts.engine import implementations
from gpucts.errors import BadInput
from gpucts.util.splitting import split

PAGE = (Path(__file__).parents[3] / "docs/kernels.md").read_text()
EXAMPLES = dict(re.findall(r"^`(\S+)`\n```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))
SUM = "--impl=segment_reduce=mine:segment_sum"
STABLE = "torch.logaddexp(x.double(), x.new_zeros((), dtype=torch.float64)).to(x.dtype)"


@pytest.fixture
def gpucts(tmp_path):
    def gpucts(*words, status, **files):
        for name, text in files.items():
            (tmp_path / f"{name}.py").write_text(text)
        command = [sys.executable, "-B", "-m", "gpucts", *words, "--device=cpu"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return gpucts


def cases_in(folder):
    return {case["id"]: case for case in json.loads((folder / "reports/run-cpu.json").read_text())["cases"]}


def test_the_manuals_sum_is_green_and_what_it_declines_is_counted(gpucts, tmp_path):
    ids = [f"segment_reduce.{each}" for each in ("backward.sum.bfloat16", "forward.max.float32")]
    output = gpucts("run", "-n0", SUM, *ids, status=0, mine=EXAMPLES["mine.py"])
    assert [cases_in(tmp_path)[each]["outcome"] for each in ids] == ["passed", "skipped"]
    assert re.search(r"did not run [\d,]+ inputs: mine:segment_sum declined: only sums", output)


def test_a_sum_that_drops_its_last_row_is_red_with_a_short_script(gpucts, tmp_path):
    broken, case = EXAMPLES["mine.py"].replace("rows, wide)", "rows[:-1], wide[:-1])"), "forward.sum.float32"
    gpucts("run", SUM, f"segment_reduce.{case}", status=1, mine=broken)
    saved = tmp_path / cases_in(tmp_path)[f"segment_reduce.{case}"]["replay"][0]
    script = tmp_path / "reports/failures/cpu" / saved.with_suffix(".py").name
    assert len(script.read_text().splitlines()) < 50
    assert subprocess.run([sys.executable, "-B", script], capture_output=True).returncode == 1
    assert SUM in gpucts("replay", "reports", status=4)
    gpucts("replay", "reports", SUM, status=0, mine=EXAMPLES["mine.py"])
    assert subprocess.run([sys.executable, "-B", script], capture_output=True).returncode == 0


def test_a_function_that_declines_everything_is_not_green(gpucts):
    nothing = "def igamma(a, x):\n    raise NotImplementedError"
    output = gpucts("run", "--impl=igamma=mine:igamma", "igamma.values.peak.float32", status=1, mine=nothing)
    assert "declined" in output


def test_torchs_known_defects_do_not_excuse_a_users_function(gpucts):
    case = "igamma.values.peak.float32"
    gpucts("run", case, status=0)
    gpucts("run", "--impl=igamma=torch:igamma", "--shrink-timeout=0", case, status=1)


def test_a_function_that_does_not_exist_is_one_error(gpucts):
    output = gpucts("run", "--impl=igamma=mine:gamma", status=4, mine="def igamma(a, x): ...")
    assert "has no function 'gamma'; it defines igamma" in output


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("igamma=mine", "expected NAME=MODULE:FUNCTION"),
        ("hypot=mine:f", "unknown NAME"),
        ("igamma=mine:f()", "not the name of a function"),
        ("igamma=no/such.py:f", "there is no file"),
    ],
)
def test_a_bad_option_is_refused(text, cause):
    with pytest.raises(BadInput, match=cause):
        implementations.parse([text])


def test_the_naive_softplus_is_shown_by_its_infinity_and_a_stable_one_is_green(gpucts):
    words = ["run", "-n0", "--cases=softplus.py", "--shrink-timeout=1", "softplus.values.whole_range"]
    output = gpucts(*words, status=1, softplus=EXAMPLES["softplus.py"])
    assert "result[0] = inf" in output[output.rindex("wrong result") :]
    gpucts(*words, status=0, softplus=EXAMPLES["softplus.py"].replace("torch.log(1 + torch.exp(x))", STABLE))


def test_each_interpreter_gets_only_the_imports_that_it_needs():
    kernel, reference = split(EXAMPLES["softplus.py"], "softplus.py", "kernel", "OPERATOR")
    assert re.findall(r"^(?:import|from) (\w+)", kernel, re.MULTILINE) == ["torch"]
    assert "torch" not in reference
    assert "import scipy.special" in reference
