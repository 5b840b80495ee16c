"""Reading the snapshots of --trace. tests/cuda/test_traces.py replays some."""

import gzip
import io
import lzma
import os
import pickle
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpucts.errors import BadInput
from gpucts.session.traces import names_of
from gpucts_cases.allocator.replays import snapshots
from gpucts_cases.allocator.replays.pickles import load_plain
from gpucts_cases.allocator.replays.property import memory_needed
from gpucts_cases.allocator.replays.traces import read_trace
from gpucts_reference.allocator.replays import ALLOCATE, EMPTY_CACHE, FREE, FREE_RECORDED

CARD = Path(__file__).parents[2] / "cuda/card"
MIB = 2**20
KEYS = ["a", "b", "c"]
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.sampled_from(KEYS), inner),
)


def event(action, address, size=MIB, stream=0):
    return {"action": action, "addr": address, "size": size, "stream": stream, "frames": [{"line": 1}]}


def freed(address):
    return [event("free_requested", address), event("free_completed", address)]


@pytest.fixture
def saved(tmp_path):
    def saved(*histories, **keys):
        (path := tmp_path / "job.pickle").write_bytes(pickle.dumps({"device_traces": [*histories], **keys}))
        return path

    return saved


@settings(max_examples=150)
@given(PLAIN, st.integers(2, 5))
def test_plain_data_loads_as_pickle_would(data, protocol):
    assert load_plain(io.BytesIO(pickle.dumps([data, data], protocol)), KEYS, 10**6) == [data, data]


@settings(max_examples=300)
@given(st.data())
def test_a_damaged_snapshot_is_read_or_refused_and_nothing_else(tmp_path_factory, data):
    content = bytearray(pickle.dumps({"device_traces": [[event("alloc", 512), *freed(512)]]}))
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    (path := tmp_path_factory.getbasetemp() / "damaged.pickle").write_bytes(content)
    try:
        outcome = read_trace(path)
    except BadInput as error:
        outcome = str(error)
    assert outcome.startswith(str(path)) if isinstance(outcome, str) else "classic" in outcome


def test_a_pickle_that_would_run_code_is_refused_and_runs_none(saved, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(BadInput, match="more than plain data"):
        read_trace(saved([event("alloc", 512)], extra=MakesAFolder()))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (gzip.compress(b"."), "unpack it first"),
        (pickle.dumps({"device_traces": [[event("alloc", 512)]]})[:-9], "cut short"),
        (pickle.dumps({"weights": [1]}), "not a memory snapshot"),
        (pickle.dumps({"segments": [], "device_traces": [[]]}), "no history.*_record_memory_history"),
        (pickle.dumps([]), "no history.*_record_memory_history"),
        (pickle.dumps({"device_traces": [[event("alloc", 512)] * 2]}), "without skip_actions"),
        (pickle.dumps({"device_traces": [[event("alloc", 512, "big")]]}), r"device_traces\[0\].*size"),
    ],
    ids=["empty", "gzip", "cut", "other data", "no history", "segments alone", "no frees", "wrong type"],
)
def test_a_file_that_cannot_be_replayed_is_refused_with_the_cause(tmp_path, content, cause):
    (path := tmp_path / "job.pickle").write_bytes(content)
    with pytest.raises(BadInput, match=cause):
        read_trace(path)


def test_too_many_events_are_refused_before_they_are_converted(saved):
    with pytest.raises(BadInput, match="limit of 3,000,000 events"):
        read_trace(saved(*[[event("alloc", 512)] * 2000] * 2000))


def test_requests_frees_and_streams_are_read_for_each_gpu(saved):
    requested, completed = freed(MIB)
    first = [event("alloc", MIB, stream=77), requested, event("alloc", 0), completed, *freed(0)]
    job = snapshots.read_snapshot(saved(first, [], [event("alloc", 0), event("segment_free", 8 * MIB)]))
    assert [history.gpu for history in job.histories] == [0, 2]
    assert [history.events[:, [0, 1, 3]].tolist() for history in job.histories] == [
        [[ALLOCATE, 0, 1], [ALLOCATE, 1, 0], [FREE_RECORDED, 0, 1], [FREE, 1, 0]],
        [[ALLOCATE, 0, 0], [EMPTY_CACHE, 0, 0]],
    ]


def test_a_late_history_starts_with_the_blocks_that_it_frees_or_never_mentions(saved):
    blocks = [{"size": MIB, "state": state} for state in ("inactive", "active_allocated", "active_allocated")]
    segments = [{"address": 0, "total_size": 20 * MIB, "blocks": blocks}]
    trace = read_trace(saved([event("alloc", 2 * MIB), *freed(0)], segments=segments))["expandable"]
    [call] = trace.calls({"expandable_segments": True})
    assert (memory_needed(call), call["recorded_peak"]) == (3 * MIB, 20 * MIB)


def test_own_settings_are_the_runs_or_else_the_jobs(saved, monkeypatch):
    for name in "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF":
        monkeypatch.delenv(name, raising=False)
    history = [event("alloc", 0)]
    assert [*read_trace(saved(history))] == ["classic", "expandable"]
    path = saved(history, allocator_settings={"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64"})
    assert read_trace(path)["own_settings"].options == "max_split_size_mb:64"
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "max_split_size_mb:32")
    assert read_trace(path)["own_settings"].options == "max_split_size_mb:32"


@pytest.mark.parametrize(("name", "peak"), [("expandable", 1700790272), ("wrapped", 2464153600)])
def test_the_peak_of_a_real_job_follows_from_its_snapshot(tmp_path, name, peak):
    """The peaks are those that training_job.py printed on an H100."""
    path = tmp_path / "job.pickle"
    path.write_bytes(lzma.decompress((CARD / f"training-{name}.pickle.xz").read_bytes()))
    assert [history.peak_reserved for history in snapshots.read_snapshot(path).histories] == [peak]


def test_each_file_gets_a_name_of_its_own_that_is_safe_in_an_id():
    paths = ["/a/rank0.pickle", "/b/rank0.pickle", "/a/my job;$(x).pickle", "/a/rank0.pickle"]
    assert [*names_of([*map(Path, paths)])] == ["a_rank0", "b_rank0", "my_job_x_"]
