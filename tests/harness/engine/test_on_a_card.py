"""Isolation from failures that only a real GPU has."""

import json

import pytest

from gpucts.engine import machine

pytestmark = pytest.mark.skipif(not machine.has_driver("cuda"), reason="needs an NVIDIA card")

SINGLE, DOUBLE = "hypot.values.float32", "hypot.values.float64"
TRIGGER = "x.is_cuda and x.dtype == torch.float32 and (x > 900).any()"


def test_a_device_assert_is_blamed_on_its_own_input(site):
    site.plant(f"if {TRIGGER}: torch._assert_async(x.new_zeros(1))")
    site.gpucts("run", "--device=cuda:0", "--shrink-timeout=15", status=1)
    assert site.outcomes("cuda-0") == {SINGLE: "crashed", DOUBLE: "passed"}
    result = site.results("cuda-0")[SINGLE]
    assert "context is dead" in result["message"]
    assert "torch on the CPU is right" in result["message"]
    x = json.loads((site.reports / result["reproducer"]).read_text())["call"]["x"]["array"]
    assert len(x) < 32
    assert max(x) > 900
    assert site.processes() == []


def test_a_kernel_that_does_not_return_is_a_hang(site):
    site.plant(f"if {TRIGGER}: torch.cuda._sleep(30_000_000_000)")
    site.gpucts("run", "--device=cuda:0", "--call-timeout=5", "--shrink-timeout=0", status=1)
    assert site.outcomes("cuda-0") == {SINGLE: "hung", DOUBLE: "passed"}
    assert site.processes() == []


def test_a_shared_defect_is_said_to_be_shared(site):
    site.plant("result[x > 900] *= 1.001")
    assert "torch on the CPU is wrong too" in site.gpucts("run", "--device=cuda:0", "-k", SINGLE, status=1)
