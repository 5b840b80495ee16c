"""The report that `make test-rocm` has just written from the unmodified runtime."""

from pathlib import Path

import pytest
from lxml import etree


@pytest.fixture(scope="module")
def report(build):
    path = Path(__file__).resolve().parents[2] / "reports/rocm/junit-rocm-0.xml"
    assert path.is_file(), "`make test-rocm` writes this report before it runs these tests"
    return etree.parse(path)


def skip_reason(report, case):
    (reason,) = report.xpath("//testcase[@name=$case]/skipped/@message", case=case)
    return reason


def test_it_is_valid_junit(report, junit_schema):
    junit_schema.assertValid(report)


def test_it_names_the_runtime_the_convention_and_the_stand_in(report):
    said = {entry.get("name"): entry.get("value") for entry in report.iter("property")}
    assert (said["runtime"], said["architecture"]) == ("6.3.42134", "gfx90a:sramecc+:xnack-")
    assert said["vmm.fd_convention"] == "pointer"
    assert "simulated HSA layer" in said["stand_in"]
    assert said["toolchain.stand_in"].startswith("compile-only")


@pytest.mark.parametrize("case", ["vmm.kernels", "toolchain.math.lgamma.float32"])
def test_cases_that_need_kernels_skip(report, case):
    assert skip_reason(report, case).startswith("kernels: ")


@pytest.mark.parametrize(
    "defect", ["retain-takes-no-reference", "imported-handle-leaks", "refused-free-forgets-reservation"]
)
def test_the_runtimes_own_breaches_are_found(report, defect):
    assert f"known defect {defect}" in skip_reason(report, f"vmm.known.{defect}")
