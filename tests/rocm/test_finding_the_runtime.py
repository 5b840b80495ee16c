"""Which library and which card a run takes."""

from contextlib import closing

import pytest

from gpucts.engine.inventory import Request, take_inventory
from gpucts.engine.pool import Workers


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
    # HIP's UUID spells the unique id in hexadecimal, and that ends in the card's node.
    nodes = {card.name: int(bytes.fromhex(card.uuid)[-2:], 16) for card in found}
    assert nodes == {f"rocm:{index}": card + 1 for index, card in enumerate(cards)}


def test_a_hidden_card_is_a_usage_error_that_names_the_variable(suite, runtime):
    suite.environment["ROCR_VISIBLE_DEVICES"] = "5"
    output = suite.gpucts("run", "--device=rocm", f"--driver-library={runtime}", status=4)
    assert "ROCR_VISIBLE_DEVICES=5" in output


def test_the_runtime_that_torch_loaded_is_the_one_under_test(suite, runtime, bridged):
    suite.gpucts("run", "--device=rocm:0", f"--python={bridged}", "-k", "vmm.fd_convention", status=0)
    found = suite.record("rocm-0")["environment"]
    assert found["library"] == str(runtime.resolve())
    assert found["runtime"] == found["torch_toolkit"]
    assert (found["rocm"], found["vmm.fd_convention"]) == ("7.2", "value")
    assert "USE_ROCM branches did not run" in found["stand_in"]
