"""Whole runs on a shim over the real runtime, which poses as other releases."""

from pathlib import Path

import pytest

HIP_5_2, HIP_6_1, HIP_6_3, HIP_7_0, HIP_7_1 = 50221153, 60140091, 60342134, 70051831, 70125424
SHARING = ("vmm.fd_convention", "vmm.two_processes")


@pytest.fixture
def run_as(suite, build):
    def run(version, fd, cases, *options, status):
        suite.environment |= {"GPUCTS_SHIM_VERSION": str(version), "GPUCTS_SHIM_FD": fd}
        library = f"--driver-library={build / 'libhip-shim.so'}"
        selection = ["-k", " or ".join(cases)]
        suite.gpucts("run", "--device=rocm", library, *selection, "--scale=0.1", *options, status=status)
        record = suite.record("rocm-0")
        assert "shim" in record["environment"]["stand_in"]
        return record["environment"].get("vmm.fd_convention"), suite.results("rocm-0")

    return run


def test_by_value_from_7_1(run_as):
    convention, results = run_as(HIP_7_1, "value", SHARING, status=0)
    assert convention == "value"
    assert [results[case]["outcome"] for case in SHARING] == ["passed", "passed"]


@pytest.mark.parametrize(("version", "fd"), [(HIP_7_0, "value"), (HIP_7_1, "pointer")])
def test_a_convention_that_disagrees_with_the_version_fails_and_sharing_is_still_checked(run_as, version, fd):
    convention, results = run_as(version, fd, SHARING, status=1)
    assert convention == fd
    assert [results[case]["outcome"] for case in SHARING] == ["failed", "passed"]
    assert "chooses by version" in results["vmm.fd_convention"]["message"]


def test_an_import_that_succeeds_with_other_memory_is_no_pass(run_as):
    convention, results = run_as(HIP_6_3, "ignored", SHARING, status=1)
    assert convention == "none"
    assert [results[case]["outcome"] for case in SHARING] == ["failed", "skipped"]
    assert "other contents" in results["vmm.fd_convention"]["message"]


def test_a_wrong_guess_that_crashes_costs_only_the_probe(run_as):
    convention, results = run_as(HIP_7_1, "value, else crash", SHARING[:1], status=0)
    assert convention == "value"
    assert results["vmm.fd_convention"]["outcome"] == "passed"


def test_a_runtime_without_fd_sharing_skips_it_and_checks_the_rest(run_as):
    _, results = run_as(HIP_6_1, "pointer", [*SHARING, "vmm.ranges"], status=0)
    assert results["vmm.ranges"]["outcome"] == "passed"
    for case in SHARING:
        assert results[case]["outcome"] == "skipped"
        assert "HIP 6.2 or later; this is 6.1" in results[case]["message"]


def test_a_runtime_without_the_calls_skips_everything_and_is_not_green(run_as):
    _, results = run_as(HIP_5_2, "pointer", ["vmm"], status=1)
    assert results.pop("run.judged")["outcome"] == "error"
    assert {result["outcome"] for result in results.values()} == {"skipped"}
    assert all("HIP 6.1 or later; this is 5.2" in result["message"] for result in results.values())


def test_coverage_is_whole_where_set_access_adds_up_sizes_and_nothing_is_enforced(run_as, suite):
    quick = "vmm and not (rare_leaks or 1100 or crowds or wide)"
    _, results = run_as(HIP_7_1, "value", [quick], "-n2", status=0)
    assert results["vmm.known.access-refused-among-unequal-sizes"]["outcome"] == "known"
    assert min(suite.record("rocm-0")["regimes"]["vmm"].values()) > 0
    copies = {case: result["outcome"] for case, result in results.items() if "enforced.copy" in case}
    assert copies.pop("vmm.enforced.copy.read.unmapped") == "passed"
    assert set(copies.values()) == {"known"}

    ranges = results["vmm.ranges"]
    assert ranges["excused"]["access-refused-among-unequal-sizes"]
    _, without_the_defect = run_as(HIP_6_3, "pointer", ["vmm.ranges"], status=0)
    assert ranges["judged"]["steps"] > 0.75 * without_the_defect["vmm.ranges"]["judged"]["steps"]


@pytest.mark.parametrize(
    ("fault", "case", "text"),
    [
        ("refuses_several_equal_mappings", "ranges", "returned 1"),
        ("refuses_all_of_unequal_mappings", "ranges", "returned 1"),
        ("refuses_with_another_status", "ranges", "returned 999"),
        ("refusal_records_the_access", "ranges", "access = "),
        ("forbidden_write_lands_in_part", "enforced.copy.write.read_only", "pattern = "),
        ("forbidden_read_gives_other_memory", "enforced.copy.read.no_access", "pattern = "),
        ("aligned_reservation_overlaps", "known.alignment-ignored", "overlaps"),
        ("retain_gives_another_handle", "retain", "was mapped"),
        ("release_of_a_retained_handle_hangs", "known.retain-takes-no-reference", "no answer"),
        ("second_use_of_an_address_hangs", "known.reused-address-forgotten", "no answer"),
        ("refused_free_hangs", "known.refused-free-forgets-reservation", "no answer"),
    ],
)
def test_no_entry_excuses_another_fault_in_or_beside_its_region(run_as, suite, fault, case, text):
    suite.environment["GPUCTS_FAULT"] = f"{Path(__file__).with_name('faults_in_regions.py')}:{fault}"
    options = ["--shrink-timeout=0.1", *["--call-timeout=5"] * (text == "no answer")]
    _, results = run_as(HIP_7_1, "value", [f"vmm.{case}"], *options, status=1)
    assert text in results[f"vmm.{case}"]["message"]
