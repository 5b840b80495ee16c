"""Which library and which card a run takes."""

import os
from contextlib import closing

import pytest

from gpucts.engine.inventory import Request, take_inventory
from gpucts.engine.pool import Workers

# Stands in for a ROCm build of torch: it loads the real runtime and answers what discovery asks.
TORCH_OVER_HIP = """
import ctypes, os, types
from planting import fault

@fault()
def rocm_build(torch):
    hip = ctypes.CDLL(os.environ["LINKED_RUNTIME"])
    torch.__version__, torch.version.hip, torch.version.rocm = "2.7.0+rocm6.3", "6.3.42131-fa1d09cbd", None
    torch.cuda.init = lambda: hip.hipInit(0)
    torch.ones = lambda *sizes, **options: torch.zeros(1)
"""


@pytest.mark.parametrize(
    ("variables", "cards"),
    [
        ({"HIP_VISIBLE_DEVICES": "2,0"}, [2, 0]),
        ({"CUDA_VISIBLE_DEVICES": "1"}, [1]),
        ({"ROCR_VISIBLE_DEVICES": "2,1", "HIP_VISIBLE_DEVICES": "1"}, [1]),
    ],
)
def test_cards_are_numbered_as_the_runtime_numbers_them_for_torch(runtime, monkeypatch, variables, cards):
    for name, value in {"GPUCTS_STAND_IN_CARDS": "3", **variables}.items():
        monkeypatch.setenv(name, value)
    with closing(Workers()) as workers:
        found = take_inventory(workers, [Request("rocm")], runtime).cards
    assert [(card.name, card.environment["card"]) for card in found] == [
        (f"rocm:{index}", f"Stand-in card {card}") for index, card in enumerate(cards)
    ]
    assert len({card.uuid for card in found}) == len(cards)


def test_a_hidden_card_is_a_usage_error_that_names_the_variable(suite, runtime):
    suite.environment["ROCR_VISIBLE_DEVICES"] = "5"
    output = suite.gpucts("run", "--device=rocm", f"--driver-library={runtime}", status=4)
    assert "ROCR_VISIBLE_DEVICES=5" in output


def test_the_runtime_that_torch_loaded_is_the_one_under_test(suite, runtime):
    suite.environment |= {
        "GPUCTS_FAULT": f"{suite.write('rocm_torch.py', TORCH_OVER_HIP)}:rocm_build",
        "LINKED_RUNTIME": str(runtime),
        # The runtime needs a newer C++ library than the one that torch would load.
        "LD_LIBRARY_PATH": f"{os.environ['LD_LIBRARY_PATH']}:{runtime.parent}",
    }
    suite.gpucts("run", "--device=rocm", "-k", "vmm.fd_convention", status=0)
    found = suite.record("rocm-0")["environment"]
    assert found["library"] == str(runtime.resolve())
    assert (found["rocm"], found["runtime"], found["vmm.fd_convention"]) == ("6.3", "6.3.42134", "pointer")
