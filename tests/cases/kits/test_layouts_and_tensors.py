import numpy as np
import pytest
import torch

from gpucts.devices import Device
from gpucts.host import Host
from gpucts.verdict import Verdict
from gpucts_cases import layouts, tensors
from gpucts_cases.kits import operators
from gpucts_cases.kits.worker.modes import ask_abilities

SHAPES = [(), (0,), (5,), (3, 1), (2, 0, 3), (4, 3, 2), (2, 1, 3, 2)]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_layout_holds_its_values_and_agrees_with_torch(shape):
    rng = np.random.default_rng(0)
    for _ in range(60):
        made = layouts.make(shape, rng.choice(layouts.KINDS, 2).tolist(), rng)
        values = layouts.conform(np.asarray(rng.random(shape)), made)
        for layout in (made, *layouts.simpler(shape, made)):
            placed = tensors.Placed(torch.from_numpy(values), layout, "cpu")
            assert placed.tensor.tolist() == values.tolist()
            assert placed.tensor.is_contiguous() == layouts.is_contiguous(shape, layout)
            assert placed.damage() == []
            assert layouts.misfit(values, layout) is None


@pytest.mark.parametrize("kind", layouts.KINDS)
def test_a_layout_is_of_the_kind_asked_for(kind):
    shape = (3, 1, 2) if kind == "free_stride" else (3, 4, 2)
    for seed in range(20):
        assert kind in layouts.kinds(shape, layouts.make(shape, [kind], np.random.default_rng(seed)))


def test_sizes_straddle_each_width():
    assert {31, 32, 33, 63, 64, 65, 255, 256} <= set(layouts.boundary_sizes(256))
    assert [layouts.boundary(size) for size in (33, 63, 100, 4097)] == ["warp", "wavefront", None, "tile"]


def beside(tensor):
    return tensor.as_strided((1,), (1,), tensor.storage_offset() + 1)


@pytest.mark.parametrize(
    ("writable", "act", "found"),
    [
        (False, lambda t: t.sum(), []),
        (False, lambda t: t.data_ptr(), ["is no longer copy-on-write"]),
        (False, lambda t: t.neg_(), ["is no longer copy-on-write", "was modified"]),
        (False, lambda t: t.unsqueeze_(0), ["has another shape or other strides"]),
        (True, lambda t: t.neg_(), []),
        (True, lambda t: beside(t).zero_(), ["had the memory around it written"]),
    ],
)
def test_damage_is_named(writable, act, found):
    placed = tensors.Placed(torch.zeros(3), {"strides": [2], "offset": 1}, "cpu", writable=writable)
    act(placed.tensor)
    assert placed.damage() == found


def test_the_upstream_gradient_arrives_in_its_layout():
    leaf, upstream, arrived = torch.ones(3, requires_grad=True), torch.arange(6.0)[::2], []
    output = 2 * leaf
    output.register_hook(arrived.append)
    assert tensors.gradient(output, leaf, upstream).tolist() == [0, 4, 8]
    assert (arrived[0].stride(), arrived[0].data_ptr()) == ((2,), upstream.data_ptr())


def test_an_unwritten_element_shows():
    def forgetful():
        result = torch.empty(4)
        result[:3] = 1
        return [result]

    (result,), differences = tensors.repeated(forgetful, "cpu")
    assert differences or result[3].isnan()
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("again", [False, True])
def test_the_results_are_those_of_the_default_mode(again):
    (mode,), _ = tensors.repeated(
        lambda: [torch.tensor(torch.are_deterministic_algorithms_enabled())], "cpu", again
    )
    assert not mode


def test_repetitions_are_compared_by_their_bits():
    zeros = iter([0.0, -0.0])
    assert tensors.repeated(lambda: [torch.tensor(next(zeros))], "cpu")[1]
    assert not tensors.repeated(lambda: [torch.tensor(torch.nan)], "cpu")[1]


def test_a_torch_without_copy_on_write_loses_that_check_alone(monkeypatch):
    monkeypatch.delattr(torch, "_lazy_clone")
    placed = tensors.Placed(torch.ones(3), None, "cpu")
    placed.tensor.neg_()
    assert placed.damage() == ["was modified"]
    support = operators.survey(
        Device("cpu", environment={"torch": "2.2"}), lambda run, call: ask_abilities(call, None), ()
    )
    assert "_lazy_clone" in support.cannot["copy-on-write"]
    assert "side effects" not in support.cannot
    assert tensors.side_effects([], Host("cpu"))["also checked"] == []


def refuse(message):
    def compute():
        raise RuntimeError(message)

    verdict = Verdict()
    operators.judge_refusal(tensors.outcome(compute, Host("cpu")), verdict, required=True)
    return [mismatch.quantity for mismatch in verdict.mismatches]


@pytest.mark.parametrize(
    "message",
    [
        'false INTERNAL ASSERT FAILED at "Loops.cuh":74, please report a bug to PyTorch.',
        "CUDA error: device-side assert triggered",
        "HIP error: invalid configuration argument",
        "CUDA driver error: an illegal memory access was encountered",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes",
        "std::bad_alloc",
        "",
    ],
)
def test_an_internal_error_is_not_a_clean_rejection(message):
    assert refuse(message) == ["refusal"]


def test_a_refusal_is_clean_and_lack_of_memory_is_left_to_the_harness():
    assert refuse("\"igamma_cuda\" not implemented for 'Half'") == []
    with pytest.raises(RuntimeError, match="out of memory"):
        refuse("CUDA out of memory. Tried to allocate 2.00 MiB")
