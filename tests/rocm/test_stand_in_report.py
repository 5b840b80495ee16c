"""The reports that `make test-rocm` has just written from AMD's unmodified runtimes."""

from pathlib import Path

import pytest
from lxml import etree

REPORTS = {"7.2": "reports/rocm", "6.4": "reports/hip-6.4"}
IN_BOTH = ["retain-takes-no-reference", "refused-free-forgets-reservation", "alignment-ignored"]
IN_BOTH += ["copy-ignores-read-only", "copy-ignores-no-access"]
DEFECTS = {
    "7.2": [*IN_BOTH, "access-refused-among-unequal-sizes", "unmapped-memory-kept"],
    "6.4": [*IN_BOTH, "imported-handle-leaks"],
}


@pytest.fixture(scope="module", params=REPORTS)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def report(build, release):
    path = Path(__file__).resolve().parents[2] / REPORTS[release] / "junit-rocm-0.xml"
    assert path.is_file(), "`make test-rocm` writes this report before it runs these tests"
    return etree.parse(path)


def skip_reason(report, case):
    (reason,) = report.xpath("//testcase[@name=$case]/skipped/@message", case=case)
    return reason


def test_it_is_valid_junit(report, junit_schema):
    junit_schema.assertValid(report)


def test_it_names_the_runtime_the_convention_and_the_stand_in(report, release):
    said = {entry.get("name"): entry.get("value") for entry in report.iter("property")}
    assert said["runtime"].startswith(f"{release}."), "Debian has moved on: correct HIP_RELEASES and the docs"
    assert said["architecture"].startswith("gfx90a")
    assert said["vmm.fd_convention"] == {"7.2": "value", "6.4": "pointer"}[release]
    assert "simulated amdgpu kernel driver" in said["stand_in"]
    assert said["toolchain.stand_in"].startswith("compile-only")


@pytest.mark.parametrize("case", ["vmm.kernels", "toolchain.construct.static_table"])
def test_cases_that_need_kernels_skip(report, case):
    assert skip_reason(report, case).startswith("kernels: ")


def test_the_runtimes_own_breaches_are_found(report, release):
    for defect in DEFECTS[release]:
        assert f"known defect {defect}" in skip_reason(report, f"vmm.known.{defect}")


@pytest.mark.parametrize("release", ["7.2"], indirect=True)
def test_all_three_memory_subsystems_pass_cases_and_the_report_says_whose_branches_ran(report):
    passed = report.xpath("//testcase[not(skipped or failure or error)]/@name")
    assert {"vmm.two_processes", "allocator.steps.expandable.plain", "ipc.steps.expandable"} <= set(passed)
    assert "USE_ROCM branches did not run" in report.xpath("string(//property[@name='stand_in']/@value)")
