"""Faults in the allocator's own accounts, planted in what a worker saw of the real allocator."""

import pytest

from gpucts.known import entries
from gpucts_cases.allocator.generate.fixed import (
    CYCLES,
    EMPTY,
    INVALID_CAPTURE,
    OUTLIVING,
    SEQUENCES,
    allocate,
    capture,
    on,
)
from gpucts_cases.allocator.subsystem import CHECKPOINTS, CYCLE, SEQUENCE, SUBSYSTEM
from gpucts_cases.kits.segments import MODES
from gpucts_reference.allocator import LARGE_CHUNK, MIB

CALLS = {name: (SEQUENCE, {"steps": steps}) for name, steps in SEQUENCES.items()}
CALLS["cycle"] = CYCLE, {"cycle": CYCLES[2], "rounds": 20}
_BRANCH = [
    {"op": "allocate", "block": 0, "size": 1000},
    {"op": "allocate", "block": 1, "size": 1000},
    {"op": "checkpoint", "checkpoint": 0},
    {"op": "free", "block": 0},
    {"op": "restore", "checkpoint": 0},
]
CALLS["branch"] = CHECKPOINTS, {"steps": _BRANCH}


def after(call, seen, op, nth=0):
    return [record for step, record in zip(call["steps"], seen["steps"], strict=True) if step["op"] == op][
        nth
    ]


def event(seen, action, nth=0):
    return [entry for record in seen["steps"] for entry in record["trace"] if entry[0] == action][nth]


FAULTS = []


def caught_as(kind, *traces):
    def register(fault):
        FAULTS.extend(pytest.param(trace, fault, kind, id=f"{fault.__name__} in {trace}") for trace in traces)

    return register


HOLES = "expandable large holes"


@caught_as("trace", HOLES)
def map_one_chunk_off(call, seen):
    event(seen, "segment_map", 1)[1] += LARGE_CHUNK


@caught_as("overlap", HOLES)
def unmap_one_chunk_off(call, seen):
    event(seen, "segment_unmap")[1] -= LARGE_CHUNK


@caught_as("driver", HOLES)
def set_access_one_chunk_off(call, seen):
    access = seen["steps"][1]["access"]
    access[-2][1], access[-1][1] = 0, 3


@caught_as("driver", HOLES, "expandable small holes")
def access_not_applied(call, seen):
    seen["steps"][0]["access"][-2][1] = 0


@caught_as("driver", HOLES, "expandable small holes")
def hole_still_mapped(call, seen):
    access = after(call, seen, "empty_cache")["access"]
    next(answer for answer in access[2:] if answer[1] is None)[1] = 3


@caught_as("contents", HOLES, "classic large holes")
def live_block_turns_to_zeros(call, seen):
    after(call, seen, "empty_cache")["contents"][0]["checksum"] = 0


@caught_as("contents", HOLES)
def item_disagrees_with_copy(call, seen):
    seen["steps"][2]["contents"][2]["item"] -= 1


@caught_as("contents", HOLES)
def last_byte_lost(call, seen):
    seen["steps"][0]["contents"][0]["end"][-1] = 0


@caught_as("contents", HOLES)
def copy_drops_first_writes(call, seen):
    ((base, count),) = after(call, seen, "read")["stretches"]
    after(call, seen, "read")["stretches"] = [[0, 1], [base, count - 1]]


@caught_as("contents", "expandable pools and graphs")
def replay_does_nothing(call, seen):
    number = seen["steps"].index(after(call, seen, "replay"))
    seen["steps"][number]["contents"] = seen["steps"][number - 1]["contents"]


@caught_as("overlap", HOLES, "classic small holes")
def one_block_handed_out_twice(call, seen):
    seen["steps"][1]["addresses"][0] = event(seen, "alloc", 1)[1] = seen["steps"][0]["addresses"][0] + 512


@caught_as("statistics", HOLES, "classic large holes")
def statistics_miss_a_free(call, seen):
    after(call, seen, "free")["statistics"]["allocated_bytes.all.current"] += 512


@caught_as("trace", HOLES)
def trace_misses_an_unmap(call, seen):
    after(call, seen, "empty_cache")["trace"] = []


@caught_as("snapshot", HOLES)
def snapshot_calls_a_live_block_free(call, seen):
    next(each for each in seen["steps"][0]["segments"] if each["large"])["blocks"][0][3] = "inactive"


@caught_as("kept", HOLES, "classic large holes")
def empty_cache_does_nothing(call, seen):
    number = seen["steps"].index(after(call, seen, "empty_cache"))
    seen["steps"][number] = seen["steps"][number - 1] | {"trace": []}


@caught_as("release", HOLES)
def a_write_unmaps(call, seen):
    next(step for step in call["steps"] if step["op"] == "empty_cache").update(
        op="record_stream", block=0, stream=0
    )


@caught_as("placement", HOLES)
def block_from_another_streams_segment(call, seen):
    call["steps"][1]["stream"] = 1


@caught_as("placement", "expandable pools and graphs")
def pool_ignored(call, seen):
    for segment in seen["steps"][0]["segments"]:
        segment["pool"] = None


@caught_as("placement", "expandable boundaries")
def rounding_option_ignored(call, seen):
    call["settings"]["roundup_power2_divisions"] = 4


@caught_as("settings", "classic large holes")
def expandable_segments_ignored(call, seen):
    call["settings"]["expandable_segments"] = True


@caught_as("early", "expandable queued work")
def queued_work_reads_a_reused_block(call, seen):
    seen["steps"][2]["queued"][0]["checksum"] += 1


@caught_as("early", "expandable queued work", "classic queued work")
def record_stream_ignored(call, seen):
    call["steps"][1]["stream"] = 2


@caught_as("cap", "expandable cap", "classic cap")
def cap_ignored(call, seen):
    call["steps"][0]["limit"] = 30 * MIB


@caught_as("driver", "classic large holes")
def freed_segment_stays_with_the_driver(call, seen):
    after(call, seen, "empty_cache")["access"].append([event(seen, "segment_free")[1], 3])


@caught_as("snapshot", "classic pools and graphs")
def pool_lists_every_segment(call, seen):
    everything, of_pool = after(call, seen, "empty_cache")["listed"]
    of_pool[1] = everything[1]


@caught_as("reserved", "expandable cycle", "classic cycle")
def freed_blocks_never_reused(call, seen):
    seen["reserved"] = [size + 40 * MIB * number for number, size in enumerate(seen["reserved"])]


@caught_as("placement", "classic branch", "expandable branch")
def restored_block_stays_free(call, seen):
    seen["steps"][4] |= {key: seen["steps"][3][key] for key in ("segments", "totals")}


@caught_as("statistics", "classic branch")
def restored_block_not_counted(call, seen):
    seen["steps"][4]["totals"] = seen["steps"][3]["totals"]


@caught_as("overlap", "classic branch")
def restored_blocks_share_an_address(call, seen):
    seen["steps"][4]["live"][1] = seen["steps"][4]["live"][0]


@caught_as("snapshot", "classic branch")
def restore_loses_the_free_tail(call, seen):
    seen["steps"][4]["segments"][0][2].pop()


@caught_as("snapshot", "classic branch")
def freed_block_stays_in_use(call, seen):
    seen["steps"][3] |= {key: seen["steps"][2][key] for key in ("segments", "totals")}


@caught_as("left", "expandable branch")
def restored_pool_is_kept(call, seen):
    seen["left"][1] = 2 * MIB


@pytest.mark.parametrize(("trace", "fault", "kind"), FAULTS)
def test_a_planted_fault_is_caught(judge, trace, fault, kind):
    mode, name = trace.split(" ", 1)
    checked, call = CALLS[name]
    assert judge(SUBSYSTEM, checked, {"settings": MODES[mode]} | call, fault) == kind


def a_round_loses_one_more_block(call, seen):
    """Not in a free block that the option strands."""
    seen["reserved"] = [size + 15 * MIB * number for number, size in enumerate(seen["reserved"], 1)]


def an_earlier_empty_cache_keeps_memory(call, seen):
    seen["steps"][2] = seen["steps"][1] | {"trace": []}


def another_assert(call, seen):
    seen["steps"][1]["refusal"] = "!handles_.at(i) INTERNAL ASSERT FAILED"


def changed(number, key, value):
    return lambda call, seen: seen["steps"][number].update({key: value})


def refused_under_a_wide_cap(call, seen):
    call["steps"][4]["spare"] = 100 * MIB
    for after in seen["steps"][4:]:
        after["cap"] += 100 * MIB


def the_last_empty_cache_keeps_memory(call, seen):
    """After the pool was left."""
    kept = seen["steps"][-1]
    reader = next(each for each in kept["segments"] if not each["large"])
    address, _, requested, _ = reader["blocks"][0]
    reader = reader | {"blocks": [[address, reader["size"], 0, "inactive"]]}
    segments = [reader, *(each for each in kept["segments"] if each["large"])]
    seen["closing"] |= {
        "segments": segments,
        "listed": [[None, sorted(each["address"] for each in segments)]],
        "trace": [[action, address, requested] for action in ("free_requested", "free_completed")],
        "statistics": {},
    }


def one_more_reservation_is_kept(call, seen):
    seen["closing"]["holds"]["reservations"] += 1


def test_one_refusal_under_a_wide_cap_does_not_excuse_out_of_memory(judge):
    refuse = {"op": "refuse", "function": "cudaMalloc", "nth": 1, "error": 2, "lasting": True}
    steps = [{"op": "cap", "spare": 100 * MIB}, refuse, allocate(0, 30 * MIB)]
    call = {"settings": MODES["classic"], "steps": steps}
    only_once = lambda call, seen: call["steps"][1].update(lasting=False)  # noqa: E731
    assert judge(SUBSYSTEM, SEQUENCE, call, only_once) == "out of memory"


def the_default_pool_is_classic(call, seen):
    seen["opening"]["segments"][0]["expandable"] = False
    seen["opening"] |= {"statistics": {}, "access": []}


def the_default_pool_had_room_too(call, seen):
    call["steps"][3]["spare"] = 100 * MIB
    for after in seen["steps"][3:]:
        after["cap"] += 100 * MIB


def the_program_itself_aborts(call, seen):
    seen["steps"][2] |= {"exit status": 0, "final exit status": -6}


def freed_by_the_capturing_thread(call, seen):
    """Another thread's empty_cache comes later."""
    seen["steps"][3]["trace"].append(["free_completed", *seen["steps"][3]["trace"][0][1:]])
    for segment in seen["steps"][3]["segments"]:
        for block in (block for block in segment["blocks"] if "free" in block[3]):
            block[3] = "inactive"
    seen["steps"][3] |= {"statistics": {}}


@pytest.mark.parametrize(
    ("entry", "changes", "fault", "kind"),
    [
        ("max-split-growth", {"rounds": 30}, a_round_loses_one_more_block, "reserved"),
        ("max-split-rounding", {"rounds": 30}, a_round_loses_one_more_block, "reserved"),
        (
            "invalid-capture-keeps-memory",
            {"steps": INVALID_CAPTURE},
            an_earlier_empty_cache_keeps_memory,
            "kept",
        ),
        (
            "dropped-pool-keeps-memory",
            {"steps": [*INVALID_CAPTURE[:3], *OUTLIVING]},
            an_earlier_empty_cache_keeps_memory,
            "kept",
        ),
        ("graphs-not-expandable", {}, the_default_pool_is_classic, "settings"),
        ("out-of-memory-asserts", {}, another_assert, "refusal"),
        ("pending-free-not-reused", {}, refused_under_a_wide_cap, "out of memory"),
        ("pool-gives-up-at-once", {}, changed(3, "observed", 2), "observer"),
        ("pool-defers-frees", {}, changed(3, "holds", {"the driver's memory": 1}), "holdings"),
        ("pool-stops-empty-cache", {}, the_last_empty_cache_keeps_memory, "kept"),
        ("abandoned-capture-goes-on", {}, changed(2, "outcome", "capture failed"), "outcome"),
        ("one-option-resets-the-rest", {}, changed(0, "settings", {"max_split_size_mb": 32}), "settings"),
        ("forked-child-aborts", {}, changed(2, "exit status", -11), "exit"),
        ("forked-child-aborts", {}, the_program_itself_aborts, "exit"),
        ("failed-request-keeps-address-space", {}, one_more_reservation_is_kept, "holdings"),
        ("expandable-pool-lends-nothing", {}, the_default_pool_had_room_too, "out of memory"),
        ("cap-changes-the-card", {}, changed(0, "outcome", "skipped"), "outcome"),
        (
            "cap-changes-the-card",
            {},
            changed(0, "side effect", "another card or stream is left current (the stream)"),
            "outcome",
        ),
        ("release-frees-a-captures-block", {}, freed_by_the_capturing_thread, "early"),
        ("pinned-statistics-miss-frees", {}, changed(2, "pinned bytes", [0, 4096]), "pinned statistics"),
    ],
)
def test_a_fault_inside_a_known_region_still_fails(judge, entry, changes, fault, kind):
    defects = entries.load(SUBSYSTEM.folder / entries.FILE_NAME, SUBSYSTEM.name)
    (defect,) = (each for each in defects if each.id == entry)
    checked = SUBSYSTEM.property_named(defect.witness_property)
    assert judge(SUBSYSTEM, checked, defect.witness | changes, fault) == kind


@pytest.mark.parametrize("mode", MODES)
def test_a_graph_that_is_dropped_from_another_card_is_replayed_on_its_own(judge, mode):
    capture = {"op": "capture", "graph": 0, "block": 0, "size": MIB, "extra": 0, "stream": 1, "pool": 0}
    steps = [capture, allocate(1, MIB) | {"pool": 0}, {"op": "drop_graph", "graph": 0, "replaying": True}]
    call = {"settings": MODES[mode], "steps": steps, "other_card": True}

    def lose_the_write(call, seen):
        seen["steps"][2]["contents"][1] = seen["steps"][1]["contents"][1]

    assert judge(SUBSYSTEM, SEQUENCE, call, lose_the_write) == "contents"


@pytest.mark.parametrize(
    ("option", "instead"),
    [
        ({"max_split_size_mb": 24}, {}),
        ({"max_split_size_mb": 24}, {"max_split_size_mb": 64}),
        ({"garbage_collection_threshold": 0.1}, {}),
    ],
    ids=str,
)
def test_what_an_option_releases_after_an_invalid_capture_is_not_taken_for_the_cache(judge, option, instead):
    steps = [capture(0, 0, 8, failure="synchronize"), allocate(0, 40 * MIB), on(0, "free")]
    steps += [{"op": "cap", "spare": 0}, allocate(0, 100 * MIB)]
    call = {"settings": MODES["classic"] | option, "steps": steps}

    def released_without_the_option(call, seen):
        call["settings"] = MODES["classic"] | instead

    assert judge(SUBSYSTEM, SEQUENCE, call, released_without_the_option) == "kept"


@pytest.mark.parametrize(
    "option", [{"max_split_size_mb": 24}, {"garbage_collection_threshold": 0.1}], ids=str
)
def test_no_option_excuses_an_empty_cache_that_frees_one_segment_and_keeps_another(judge, option):
    steps = [capture(0, 0, 8, failure="synchronize"), allocate(0, 40 * MIB), allocate(1, MIB)]
    steps += [on(0, "free"), on(1, "free"), {"op": "cap", "spare": 0}, allocate(0, 100 * MIB)]
    call = {"settings": MODES["classic"] | option, "steps": steps}

    def released_by_empty_cache(call, seen):
        call["steps"][-1] = {"op": "empty_cache"}
        seen["steps"][-1] |= {"outcome": "done", "observed": 0, "trace": [event(seen, "segment_free")]}
        del seen["steps"][-1]["statistics"]["num_ooms"]

    assert judge(SUBSYSTEM, SEQUENCE, call, released_by_empty_cache) == "kept"


def test_a_pending_free_does_not_excuse_a_pool_that_lends_nothing(judge):
    """A classic use_on_oom pool does lend, so the refusal is taken from a pool of another kind."""
    steps = [{"op": "new_pool", "pool": 0, "kind": "no_split"}, allocate(0, 30 * MIB, pool=0), on(0, "free")]
    steps += [allocate(1, 8), {"op": "cap", "spare": 0}, on(1, "free_busy", stream=1), allocate(0, 30 * MIB)]

    def it_was_to_lend(call, seen):
        call["steps"][0] |= {"kind": "use_on_oom", "no_split": True}

    call = {"settings": MODES["classic"], "steps": steps}
    assert judge(SUBSYSTEM, SEQUENCE, call, it_was_to_lend) == "out of memory"


def test_nor_do_expandable_segments_that_have_been_switched_off(judge):
    steps = [{"op": "new_pool", "pool": 0, "kind": "no_split"}, allocate(0, 30 * MIB, pool=0), on(0, "free")]
    steps += [{"op": "cap", "spare": 0}, allocate(0, 30 * MIB)]
    switch = {"op": "configure", "settings": MODES["classic"]}

    def it_was_to_lend(call, seen):
        call["steps"][1] |= {"kind": "use_on_oom", "no_split": True}

    call = {"settings": MODES["expandable"], "steps": [switch, *steps]}
    assert judge(SUBSYSTEM, SEQUENCE, call, it_was_to_lend) == "out of memory"


def _a_dropped_graph_keeps_its_memory(call, seen):
    """The graph of the first step was alive, and now goes in the step before the last."""
    call["steps"][-2] = {"op": "drop_graph", "graph": 0}


def test_an_entered_pool_does_not_excuse_the_memory_of_a_dropped_graph(judge):
    steps = [capture(0, 0, 30 * MIB), on(0, "free"), {"op": "enter_pool", "pool": 0}, {"op": "cap"}, EMPTY]
    call = {"settings": MODES["classic"], "steps": steps}
    assert judge(SUBSYSTEM, SEQUENCE, call, _a_dropped_graph_keeps_its_memory) == "kept"


def test_nor_does_the_invalid_capture_of_another_graph(judge):
    steps = [capture(0, 0, 30 * MIB), on(0, "free"), {"op": "cap"}, EMPTY]

    def and_later_a_capture_fails(call, seen):
        _a_dropped_graph_keeps_its_memory(call, seen)
        call["steps"].append(capture(1, 1, 8, failure="synchronize"))

    call = {"settings": MODES["classic"], "steps": steps}
    assert judge(SUBSYSTEM, SEQUENCE, call, and_later_a_capture_fails) == "kept"


def it_returns_nothing_and_leaks(call, seen):
    found = {
        "outcome": "leak",
        "rises": [MIB] * 16,
        "confirming rounds": 16,
        "last levels": [0, MIB, 2 * MIB],
    }
    seen |= {"returned": False, "leaks": {"device memory": found}}


def five_fds_for_four_chunks(call, seen):
    for each in seen["process"]:
        each["holding"]["fds"] += 5


@pytest.mark.parametrize(
    ("entry", "fault", "kind"),
    [
        ("forked-child-crashes-in-hip", the_program_itself_aborts, "exit"),
        (
            "graph-destructor-changes-the-card",
            changed(1, "side effect", "is left current (the stream)"),
            "outcome",
        ),
        ("one-fd-for-each-handle", five_fds_for_four_chunks, "fds"),
    ],
)
def test_a_fault_inside_a_region_of_rocm_still_fails(judge, entry, fault, kind):
    (defect,) = (each for each in entries.load_all([]) if each.id == entry)
    checked = SUBSYSTEM.property_named(defect.witness_property)
    assert judge(SUBSYSTEM, checked, defect.witness, fault, backend="rocm") == kind


def test_memory_that_hip_keeps_with_its_address_range_excuses_no_leak(judge):
    call = {"settings": MODES["expandable"], "sizes": [2**21], "rounds": 1}
    checked = SUBSYSTEM.property_named("release")
    assert judge(SUBSYSTEM, checked, call, it_returns_nothing_and_leaks, backend="rocm") == "leak"
