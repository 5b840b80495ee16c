import pytest

from gpucts.errors import BadInput
from gpucts.session import selection

DEVICES = ["cpu", "cuda-0"]
NODES = [
    node.format(device)
    for device in DEVICES
    for node in (
        "op/test_a.py::test_values[{}-sum-float32]",
        "op/test_a.py::test_values[{}-max-float32]",
        "op/test_b.py::test_leaks[{}]",
        "op/test_b.py::test_leaks[{}-slow]",
        "op/known.toml::known[{}-wrong-ties]",
    )
]
INDEX = selection.Index(NODES)


def chosen(*words):
    found = {case for each in selection.parse(words) for case in INDEX.cases(each, DEVICES)}
    return sorted(f"{case.case} on {case.device}" for case in found)


@pytest.mark.parametrize(
    "words",
    [
        ["op/test_a.py::test_values[cuda-0-sum-float32]"],
        ["cases/gpucts_cases/op/test_a.py::test_values[cuda-0-sum-float32]"],
        ["test_values[cuda-0-sum-float32]"],
        ["op.values.sum.float32", "on", "cuda-0,"],
        ["op.values.sum.float32 on h100-cuda-0"],
        ["op.values.sum.float32 on cuda:0"],
        ["cuda-0.op.op.values.sum.float32"],
        ["rack.2-cuda-0.op::op.values.sum.float32"],
    ],
)
def test_every_printed_form_names_its_case_and_device(words):
    assert chosen(*words) == ["op.values.sum.float32 on cuda-0"]


def test_an_id_names_one_case_and_its_first_parts_name_several():
    assert chosen("op.leaks") == ["op.leaks on cpu", "op.leaks on cuda-0"]
    assert chosen("op.values") == chosen("OP.values.sum.float32\r\nop.values.max.float32\r\n")
    assert chosen("op.values") == chosen("op/test_a.py::test_values") == chosen("op/test_a.py")
    assert chosen("op/known.toml::known[cpu-wrong-ties]") == ["op.known.wrong-ties on cpu"]


def test_an_id_from_another_machine_runs_on_this_runs_devices():
    assert chosen("op.leaks on rocm-3") == chosen("op.leaks")


@pytest.mark.parametrize(("word", "nearest"), [("op.values.sum.float3", "op.values.sum.float32"), ("", "")])
def test_an_unknown_id_is_refused_with_the_nearest(word, nearest):
    with pytest.raises(BadInput, match=f"there is no case .*Did you mean {nearest}"):
        INDEX.require_all(selection.parse([word]))


def test_list_needs_no_torch_and_a_run_takes_its_ids(site):
    ids = site.gpucts("list", "--python=/no/such/python", "--device=cpu", "-k", "values", status=0).split()
    assert "hypot.values.float32" in ids
    assert "Did you mean hypot.values.float32" in site.run("hypot.valeus.float32", status=4)
    assert "no case hypot.valeus" in site.results()["run.started"]["message"]

    site.plant("result = result + (x.dtype == torch.float32)")
    site.run(*ids, "--scale=0.01", "--shrink-timeout=0", "-n", "2", status=1)
    assert sorted(site.outcomes()) == ids
    assert site.record()["filtered"]
    assert site.gpucts("list", "--lf", "--device=cpu", status=0).split() == ["hypot.values.float32"]
