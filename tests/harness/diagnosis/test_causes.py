"""One failure is shrunk for each cause, and the others still fail."""

import json

from gpucts.diagnosis.causes import Cause

MANY_CASES = """
import pytest
from gpucts_cases.hypot.test_values import VALUES, points

@pytest.mark.parametrize("number", range(3))
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_many(check, dtype, number):
    check(VALUES, fixed=[points(dtype, 32, number)])
"""


def test_two_causes_are_each_shrunk_once_among_all_processes(site):
    site.write("cases/gpucts_cases/hypot/test_many.py", MANY_CASES)
    site.plant("if x.dtype == torch.float32: raise RuntimeError('no kernel')\nresult += 1")
    site.run("-n2", "-k", "many", status=1)
    results = site.results()
    assert [result["outcome"] for result in results.values()] == ["failed"] * 6
    shrunk = [case for case, result in results.items() if "shrunk_in" not in result]
    assert len(shrunk) == 2
    for case, result in results.items():
        saved = site.reports / result["reproducer"]
        assert len(json.loads(saved.read_text())["call"]["x"]["array"]) == (1 if case in shrunk else 32)
        assert saved.with_suffix(".py").exists()
        if case not in shrunk:
            (first,) = [other for other in shrunk if results[other]["cause"] == result["cause"]]
            assert result["shrunk_in"] == f"{first} on cpu"
            assert f"not shrunk: {first} on cpu" in result["message"]
    as_found = next(result for result in results.values() if "shrunk_in" in result)
    site.gpucts("replay", *as_found["replay"], status=1)


def test_a_failure_that_is_not_shrunk_is_still_found_to_be_flaky(site):
    site.write("cases/gpucts_cases/hypot/test_many.py", MANY_CASES)
    once = "not os.path.exists('seen') and not pathlib.Path('seen').touch()"
    site.plant(f"if x.dtype == torch.float32 or {once}: result += 1")
    site.run("-n0", "-k", "many", status=1)
    assert sorted(site.outcomes().values()) == [*["failed"] * 3, "flaky", "passed", "passed"]
    assert sum("shrunk_in" in result for result in site.results().values()) == 3


def test_a_steady_failure_takes_over_from_a_flaky_one(tmp_path):
    Cause(tmp_path, "key", "a").note(flaky=True)
    for case, flaky, shrunk_in in ("b", True, "a"), ("c", False, ""), ("d", False, "c"):
        (cause := Cause(tmp_path, "key", case)).note(flaky)
        assert cause.shrunk_in == shrunk_in


def test_hangs_are_repeated_until_several_were_steady_and_none_flaky(tmp_path):
    for case in "abc":
        cause = Cause(tmp_path, "key", case)
        assert not cause.always_repeats
        cause.note(flaky=False)
    cause = Cause(tmp_path, "key", "d")
    assert cause.always_repeats
    cause.note(flaky=True)
    assert not Cause(tmp_path, "key", "e").always_repeats


def test_every_case_shrinks_if_nothing_can_be_shared(tmp_path):
    for folder in None, tmp_path / "missing":
        assert [Cause(folder, "key", case).shrunk_in for case in "ab"] == ["", ""]
