"""Whole runs on a shim over the real runtime, which poses as releases that cannot be had."""

import pytest

HIP_5_2, HIP_6_1, HIP_6_3, HIP_7_1 = 50221153, 60140091, 60342134, 70125424
SHARING = ("vmm.fd_convention", "vmm.two_processes")


@pytest.fixture
def run_as(suite, build):
    def run(version, fd, cases, status):
        suite.environment |= {"GPUCTS_SHIM_VERSION": str(version), "GPUCTS_SHIM_FD": fd}
        library = f"--driver-library={build / 'libhip-shim.so'}"
        selection = ["-k", " or ".join(cases)]
        suite.gpucts("run", "--device=rocm:0", library, *selection, "--scale=0.1", status=status)
        record = suite.record("rocm-0")
        assert "shim" in record["environment"]["stand_in"]
        return record["environment"].get("vmm.fd_convention"), suite.results("rocm-0")

    return run


@pytest.mark.parametrize(("version", "fd"), [(HIP_6_3, "value"), (HIP_7_1, "pointer")])
def test_a_convention_that_disagrees_with_the_version_fails_and_sharing_is_still_checked(run_as, version, fd):
    # Sequences that are generated would meet defects of 7.2, which no entry grants to 6.3.
    cases = ("vmm.fd_convention", "vmm.large_import")
    convention, results = run_as(version, fd, cases, status=1)
    assert convention == fd
    assert [results[case]["outcome"] for case in cases] == ["failed", "passed"]
    assert "chooses by version" in results["vmm.fd_convention"]["message"]


def test_an_import_that_succeeds_with_other_memory_is_no_pass(run_as):
    convention, results = run_as(HIP_7_1, "ignored", SHARING, status=1)
    assert convention == "none"
    assert [results[case]["outcome"] for case in SHARING] == ["failed", "skipped"]
    assert "other contents" in results["vmm.fd_convention"]["message"]


def test_a_wrong_guess_that_crashes_costs_only_the_probe(run_as):
    convention, results = run_as(HIP_7_1, "value, else crash", SHARING[:1], status=0)
    assert convention == "value"
    assert results["vmm.fd_convention"]["outcome"] == "passed"


def test_a_runtime_without_fd_sharing_skips_it_and_checks_the_rest(run_as):
    _, results = run_as(HIP_6_1, "pointer", [*SHARING, "vmm.peer_flags"], status=0)
    assert results["vmm.peer_flags"]["outcome"] == "passed"
    for case in SHARING:
        assert results[case]["outcome"] == "skipped"
        assert "HIP 6.2 or later; this is 6.1" in results[case]["message"]


def test_a_runtime_without_the_calls_skips_everything_and_is_not_green(run_as):
    _, results = run_as(HIP_5_2, "pointer", ["vmm"], status=1)
    assert results.pop("run.judged")["outcome"] == "error"
    assert {result["outcome"] for result in results.values()} == {"skipped"}
    assert all("HIP 6.1 or later; this is 5.2" in result["message"] for result in results.values())
