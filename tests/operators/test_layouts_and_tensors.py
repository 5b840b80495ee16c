import numpy as np
import pytest
import torch

from gpucts_cases import layouts, tensors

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

    (result,), _ = tensors.repeated(forgetful, "cpu")
    assert result.isnan().tolist() == [False, False, False, True]
    assert not torch.are_deterministic_algorithms_enabled()


def test_repetitions_are_compared_by_their_bits():
    zeros = iter([0.0, -0.0])
    assert tensors.repeated(lambda: [torch.tensor(next(zeros))], "cpu")[1] == ["a second run gave other bits"]
    assert tensors.repeated(lambda: [torch.tensor(torch.nan)], "cpu")[1] == []
