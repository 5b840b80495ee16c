"""Faults in the allocator's own accounts, planted in what a worker saw of the real allocator."""

from dataclasses import replace
from pathlib import Path

import pytest

from gpucts.known import entries
from gpucts_cases.allocator.generate.rounds import PLAIN_CYCLES, release_steps
from gpucts_cases.allocator.generate.saved import (
    EMPTY,
    INVALID_CAPTURE,
    OUTLIVING,
    SEQUENCES,
    allocate,
    capture,
    free,
    program,
)
from gpucts_cases.allocator.steps.blocks import FreeBusy
from gpucts_cases.allocator.steps.checkpoints import Checkpoint, Restore
from gpucts_cases.allocator.steps.graphs import Capture, DropGraph
from gpucts_cases.allocator.steps.pools import EnterPool, NewPool
from gpucts_cases.allocator.steps.process import Cap, Configure, Fork, Refuse
from gpucts_cases.allocator.subsystem import CHECKPOINTS, CYCLE, SEQUENCE, SUBSYSTEM
from gpucts_cases.kits.segments import MODES
from gpucts_cases.kits.steps.step import to_data
from gpucts_cases.kits.worker.counters import LeakResult
from gpucts_reference.allocator import LARGE_CHUNK, MIB
from gpucts_reference.allocator.observation import Ending, Holdings, PinnedStatistics, Results

CALLS = {name: (SEQUENCE, {"steps": to_data(steps)}) for name, steps in SEQUENCES.items()}
CALLS["cycle"] = CYCLE, {"steps": to_data(PLAIN_CYCLES[2]), "rounds": 20}
_BRANCH = [
    allocate(0, 1000, pool=0),
    allocate(1, 1000, pool=0),
    Checkpoint(checkpoint=0),
    *free(0),
    Restore(checkpoint=0),
]
CALLS["branch"] = CHECKPOINTS, {"steps": to_data(_BRANCH)}
CALLS["fork"] = SEQUENCE, {"steps": to_data([Fork()])}


def after(call, seen, op):
    return seen["program"].steps[index_of(call, op)]


def index_of(call, op):
    return [step["op"] for step in call["steps"]].index(op)


def step(seen, index):
    return seen["program"].steps[index]


def event(seen, action, nth=0):
    return [each for record in seen["program"].steps for each in record.snapshot.trace if each[0] == action][
        nth
    ]


def move_event(seen, action, nth, address):
    old = event(seen, action, nth)
    trace = next(record.snapshot.trace for record in seen["program"].steps if old in record.snapshot.trace)
    trace[trace.index(old)] = action, address, old[2]


def set_state(segment, place, state):
    segment.blocks[place] = *segment.blocks[place][:3], state


def as_before(seen, index):
    """The step has changed nothing."""
    before = step(seen, index - 1)
    seen["program"].steps[index] = replace(before, snapshot=replace(before.snapshot, trace=[]))


FAULTS = []


def caught_as(kind, *traces):
    def register(fault):
        FAULTS.extend(pytest.param(trace, fault, kind, id=f"{fault.__name__} in {trace}") for trace in traces)

    return register


HOLES = "expandable large holes"


@caught_as("trace", HOLES)
def map_one_chunk_off(call, seen):
    move_event(seen, "segment_map", 1, event(seen, "segment_map", 1)[1] + LARGE_CHUNK)


@caught_as("overlap", HOLES)
def unmap_one_chunk_off(call, seen):
    move_event(seen, "segment_unmap", 0, event(seen, "segment_unmap")[1] - LARGE_CHUNK)


@caught_as("driver", HOLES)
def set_access_one_chunk_off(call, seen):
    access = step(seen, 1).snapshot.access
    access.update(zip([*access][-2:], (0, 3), strict=True))


@caught_as("driver", HOLES, "expandable small holes")
def access_not_applied(call, seen):
    access = step(seen, 0).snapshot.access
    access[[*access][-2]] = 0


@caught_as("driver", HOLES, "expandable small holes")
def hole_still_mapped(call, seen):
    access = after(call, seen, "empty_cache").snapshot.access
    access[next(address for address in [*access][2:] if access[address] is None)] = 3


@caught_as("contents", HOLES, "classic large holes")
def live_block_turns_to_zeros(call, seen):
    after(call, seen, "empty_cache").contents.checksums[0] = 0


@caught_as("contents", HOLES)
def item_disagrees_with_copy(call, seen):
    step(seen, 2).contents.samples[2].item -= 1


@caught_as("contents", HOLES)
def last_byte_lost(call, seen):
    step(seen, 0).contents.samples[0].end[-1] = 0


@caught_as("contents", HOLES)
def copy_drops_first_writes(call, seen):
    ((base, count),) = after(call, seen, "read").results.copy
    after(call, seen, "read").results.copy = [[0, 1], [base, count - 1]]


@caught_as("contents", "expandable pools and graphs")
def replay_does_nothing(call, seen):
    after(call, seen, "replay").contents = step(seen, index_of(call, "replay") - 1).contents


@caught_as("outcome", HOLES)
def contents_not_read(call, seen):
    step(seen, 1).contents = None


@caught_as("outcome", HOLES)
def copy_not_made(call, seen):
    after(call, seen, "read").results.copy = None


@caught_as("outcome", "classic fork")
def child_not_waited_for(call, seen):
    step(seen, 0).results.child_status = None


@caught_as("overlap", HOLES, "classic small holes")
def one_block_handed_out_twice(call, seen):
    step(seen, 1).addresses[0] = address = step(seen, 0).addresses[0] + 512
    move_event(seen, "alloc", 1, address)


@caught_as("statistics", HOLES, "classic large holes")
def statistics_miss_a_free(call, seen):
    after(call, seen, "free").snapshot.statistics["allocated_bytes.all.current"] += 512


@caught_as("trace", HOLES)
def trace_misses_an_unmap(call, seen):
    after(call, seen, "empty_cache").snapshot.trace = []


@caught_as("snapshot", HOLES)
def snapshot_calls_a_live_block_free(call, seen):
    set_state(next(each for each in step(seen, 0).snapshot.segments if each.large), 0, "inactive")


@caught_as("kept", HOLES, "classic large holes")
def empty_cache_does_nothing(call, seen):
    as_before(seen, index_of(call, "empty_cache"))


@caught_as("release", HOLES)
def a_write_unmaps(call, seen):
    call["steps"][index_of(call, "empty_cache")] = {"op": "record_stream", "block": 0}


@caught_as("placement", HOLES)
def block_from_another_streams_segment(call, seen):
    call["steps"][1]["stream"] = 1


@caught_as("placement", "expandable pools and graphs")
def pool_ignored(call, seen):
    for segment in step(seen, 0).snapshot.segments:
        segment.pool = None


@caught_as("placement", "expandable boundaries")
def rounding_option_ignored(call, seen):
    call["settings"]["roundup_power2_divisions"] = 4


@caught_as("settings", "classic large holes")
def expandable_segments_ignored(call, seen):
    call["settings"]["expandable_segments"] = True


@caught_as("early", "expandable queued work")
def queued_work_reads_a_reused_block(call, seen):
    step(seen, 2).queued[0].checksum += 1


@caught_as("early", "expandable queued work", "classic queued work")
def record_stream_ignored(call, seen):
    call["steps"][1]["stream"] = 2


@caught_as("cap", "expandable cap", "classic cap")
def cap_ignored(call, seen):
    call["steps"][0]["limit"] = 30 * MIB


@caught_as("driver", "classic large holes")
def freed_segment_stays_with_the_driver(call, seen):
    _, address, size = event(seen, "segment_free")
    after(call, seen, "empty_cache").snapshot.not_freed.append((address, address + size))


@caught_as("snapshot", "classic pools and graphs")
def pool_lists_every_segment(call, seen):
    listed = after(call, seen, "empty_cache").snapshot.listed
    listed[1] = listed[None]


@caught_as("reserved", "expandable cycle", "classic cycle")
def freed_blocks_never_reused(call, seen):
    seen["cycle"].reserved = [size + 40 * MIB * number for number, size in enumerate(seen["cycle"].reserved)]


@caught_as("placement", "classic branch", "expandable branch")
def restored_block_stays_free(call, seen):
    as_before(seen, 4)


@caught_as("statistics", "classic branch")
def restored_block_not_counted(call, seen):
    step(seen, 4).snapshot.statistics = step(seen, 3).snapshot.statistics


@caught_as("overlap", "classic branch")
def blocks_share_an_address(call, seen):
    step(seen, 1).addresses = step(seen, 0).addresses


@caught_as("snapshot", "classic branch")
def restore_loses_the_free_tail(call, seen):
    next(each for each in step(seen, 4).snapshot.segments if each.pool).blocks.pop()


@caught_as("snapshot", "classic branch")
def freed_block_stays_in_use(call, seen):
    as_before(seen, 3)


@caught_as("left", "expandable branch")
def restored_pool_is_kept(call, seen):
    pooled = next(each for each in step(seen, 4).snapshot.segments if each.pool)
    cleanup = seen["program"].cleanup.snapshot
    cleanup.segments = [replace(pooled, blocks=[(pooled.address, pooled.size, 0, "inactive")])]
    cleanup.statistics["reserved_bytes.all.current"] = pooled.size


@pytest.mark.parametrize(("trace", "fault", "kind"), FAULTS)
def test_a_planted_fault_is_caught(judge, trace, fault, kind):
    mode, name = trace.split(" ", 1)
    checked, call = CALLS[name]
    assert judge(SUBSYSTEM, checked, {"settings": MODES[mode]} | call, fault) == kind


def a_round_loses_one_more_block(call, seen):
    """Not in a free block that the option strands."""
    seen["cycle"].reserved = [
        size + 15 * MIB * number for number, size in enumerate(seen["cycle"].reserved, 1)
    ]


def an_earlier_empty_cache_keeps_memory(call, seen):
    as_before(seen, 2)


def another_assert(call, seen):
    step(seen, 1).ending.internal_assert = "!handles_.at(i) INTERNAL ASSERT FAILED"


def changed(index, **fields):
    return lambda call, seen: vars(step(seen, index)).update(fields)


def widen_the_limit(call, seen, index):
    call["steps"][index]["spare"] = 100 * MIB
    for record in seen["program"].steps[index:]:
        record.limit += 100 * MIB


def refused_under_a_wide_cap(call, seen):
    widen_the_limit(call, seen, 4)


def the_last_empty_cache_keeps_memory(call, seen):
    """After the pool was left."""
    kept, cleanup = step(seen, -1).snapshot, seen["program"].cleanup.snapshot
    sums = next(each for each in kept.segments if not each.large)
    address, _, requested, _ = sums.blocks[0]
    sums = replace(sums, blocks=[(address, sums.size, 0, "inactive")])
    cleanup.segments = [sums, *(each for each in kept.segments if each.large)]
    cleanup.listed = {None: sorted(each.address for each in cleanup.segments)}
    cleanup.trace = [(action, address, requested) for action in ("free_requested", "free_completed")]
    cleanup.statistics, cleanup.not_freed = {}, []


def one_more_reservation_is_kept(call, seen):
    seen["program"].cleanup.holdings.reservations += 1


def test_one_refusal_under_a_wide_cap_does_not_excuse_out_of_memory(judge):
    steps = [Cap(spare=100 * MIB), Refuse(function="cudaMalloc", lasting=True), allocate(0, 30 * MIB)]
    call = program(MODES["classic"], steps)
    only_once = lambda call, seen: call["steps"][1].update(lasting=False)  # noqa: E731
    assert judge(SUBSYSTEM, SEQUENCE, call, only_once) == "out of memory"


def the_default_pool_is_classic(call, seen):
    start = seen["program"].start.snapshot
    start.segments[0].expandable = False
    start.statistics, start.access = {}, {}


def the_default_pool_had_room_too(call, seen):
    widen_the_limit(call, seen, 3)


def the_program_itself_aborts(call, seen):
    step(seen, 2).results.child_status, seen["program"].exit_status = 0, -6


def freed_by_the_capturing_thread(call, seen):
    """Another thread's empty_cache comes later."""
    snapshot = step(seen, 3).snapshot
    snapshot.trace.append(("free_completed", *snapshot.trace[0][1:]))
    for segment in snapshot.segments:
        for place in (place for place, block in enumerate(segment.blocks) if "free" in block[3]):
            set_state(segment, place, "inactive")
    snapshot.statistics = {}


def nothing_pinned_is_counted(call, seen):
    step(seen, 2).pinned_statistics = PinnedStatistics(0, step(seen, 2).pinned_statistics.held)


@pytest.mark.parametrize(
    ("entry", "changes", "fault", "kind"),
    [
        ("max-split-growth", {"rounds": 30}, a_round_loses_one_more_block, "reserved"),
        ("max-split-rounding", {"rounds": 30}, a_round_loses_one_more_block, "reserved"),
        (
            "invalid-capture-keeps-memory",
            {"steps": to_data(INVALID_CAPTURE)},
            an_earlier_empty_cache_keeps_memory,
            "kept",
        ),
        (
            "dropped-pool-keeps-memory",
            {"steps": to_data([*INVALID_CAPTURE[:3], *OUTLIVING])},
            an_earlier_empty_cache_keeps_memory,
            "kept",
        ),
        ("graphs-not-expandable", {}, the_default_pool_is_classic, "settings"),
        ("out-of-memory-asserts", {}, another_assert, "refusal"),
        ("pending-free-not-reused", {}, refused_under_a_wide_cap, "out of memory"),
        ("pool-gives-up-at-once", {}, changed(3, oom_observer_calls=2), "observer"),
        ("pool-defers-frees", {}, changed(3, holdings=Holdings(1, None, None, 0)), "holdings"),
        ("pool-stops-empty-cache", {}, the_last_empty_cache_keeps_memory, "kept"),
        ("abandoned-capture-goes-on", {}, changed(2, ending=Ending("capture failed")), "outcome"),
        ("one-option-resets-the-rest", {}, changed(0, options={"max_split_size_mb": 32}), "settings"),
        ("forked-child-aborts", {}, changed(2, results=Results(child_status=-11)), "exit"),
        ("forked-child-aborts", {}, the_program_itself_aborts, "exit"),
        ("failed-request-keeps-address-space", {}, one_more_reservation_is_kept, "holdings"),
        ("expandable-pool-lends-nothing", {}, the_default_pool_had_room_too, "out of memory"),
        ("cap-changes-the-card", {}, changed(0, ending=Ending("skipped")), "outcome"),
        (
            "cap-changes-the-card",
            {},
            changed(0, side_effects=["current_stream"]),
            "outcome",
        ),
        ("release-frees-a-captures-block", {}, freed_by_the_capturing_thread, "early"),
        ("pinned-statistics-miss-frees", {}, nothing_pinned_is_counted, "pinned statistics"),
    ],
)
def test_a_fault_inside_a_known_region_still_fails(judge, entry, changes, fault, kind):
    defects = entries.load(SUBSYSTEM.folder / entries.FILE_NAME, SUBSYSTEM.name)
    (defect,) = (each for each in defects if each.id == entry)
    checked = SUBSYSTEM.property_named(defect.witness_property)
    assert judge(SUBSYSTEM, checked, defect.witness | changes, fault) == kind


@pytest.mark.parametrize("mode", MODES)
def test_a_graph_that_is_dropped_from_another_card_is_replayed_on_its_own(judge, mode):
    steps = [
        Capture(graph=0, block=0, size=MIB, pool=0),
        allocate(1, MIB, pool=0),
        DropGraph(graph=0, replaying=True),
    ]
    call = program(MODES[mode], steps, other_card=True)

    def lose_the_write(call, seen):
        step(seen, 2).contents.checksums[1] = step(seen, 1).contents.checksums[1]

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
    steps = [capture(0, 0, 8, failure="synchronize"), allocate(0, 40 * MIB), *free(0)]
    steps += [Cap(spare=0), allocate(0, 100 * MIB)]
    call = program(MODES["classic"] | option, steps)

    def released_without_the_option(call, seen):
        call["settings"] = MODES["classic"] | instead

    assert judge(SUBSYSTEM, SEQUENCE, call, released_without_the_option) == "kept"


@pytest.mark.parametrize(
    "option", [{"max_split_size_mb": 24}, {"garbage_collection_threshold": 0.1}], ids=str
)
def test_no_option_excuses_an_empty_cache_that_frees_one_segment_and_keeps_another(judge, option):
    steps = [capture(0, 0, 8, failure="synchronize"), allocate(0, 40 * MIB), allocate(1, MIB)]
    steps += [*free(0), *free(1), Cap(spare=0), allocate(0, 100 * MIB)]
    call = program(MODES["classic"] | option, steps)

    def released_by_empty_cache(call, seen):
        call["steps"][-1] = {"op": "empty_cache"}
        last = step(seen, -1)
        last.ending, last.oom_observer_calls, last.snapshot.trace = Ending(), 0, [event(seen, "segment_free")]
        del last.snapshot.statistics["num_ooms"]

    assert judge(SUBSYSTEM, SEQUENCE, call, released_by_empty_cache) == "kept"


def test_a_pending_free_does_not_excuse_a_pool_that_lends_nothing(judge):
    """A classic use_on_oom pool does lend, so the refusal is taken from a pool of another kind."""
    steps = [NewPool(pool=0, kind="no_split"), allocate(0, 30 * MIB, pool=0), *free(0)]
    steps += [allocate(1, 8), Cap(spare=0), FreeBusy(block=1, stream=1), allocate(0, 30 * MIB)]

    def it_was_to_lend(call, seen):
        call["steps"][0] |= {"kind": "use_on_oom", "no_split": True}

    call = program(MODES["classic"], steps)
    assert judge(SUBSYSTEM, SEQUENCE, call, it_was_to_lend) == "out of memory"


def test_nor_do_expandable_segments_that_have_been_switched_off(judge):
    steps = [NewPool(pool=0, kind="no_split"), allocate(0, 30 * MIB, pool=0), *free(0)]
    steps += [Cap(spare=0), allocate(0, 30 * MIB)]
    switch = Configure(settings=MODES["classic"])

    def it_was_to_lend(call, seen):
        call["steps"][1] |= {"kind": "use_on_oom", "no_split": True}

    call = program(MODES["expandable"], [switch, *steps])
    assert judge(SUBSYSTEM, SEQUENCE, call, it_was_to_lend) == "out of memory"


def _a_dropped_graph_keeps_its_memory(call, seen):
    """The graph of the first step was alive, and now goes in the step before the last."""
    call["steps"][-2] = {"op": "drop_graph", "graph": 0}


def test_an_entered_pool_does_not_excuse_the_memory_of_a_dropped_graph(judge):
    steps = [capture(0, 0, 30 * MIB), *free(0), EnterPool(pool=0), Cap(), EMPTY]
    call = program(MODES["classic"], steps)
    assert judge(SUBSYSTEM, SEQUENCE, call, _a_dropped_graph_keeps_its_memory) == "kept"


def test_nor_does_the_invalid_capture_of_another_graph(judge):
    steps = [capture(0, 0, 30 * MIB), *free(0), Cap(), EMPTY]

    def and_later_a_capture_fails(call, seen):
        _a_dropped_graph_keeps_its_memory(call, seen)
        call["steps"].append(capture(1, 1, 8, failure="synchronize").to_data())

    call = program(MODES["classic"], steps)
    assert judge(SUBSYSTEM, SEQUENCE, call, and_later_a_capture_fails) == "kept"


def it_returns_nothing_and_leaks(call, seen):
    found = LeakResult("leak", 20, 16, [MIB] * 16, [0, MIB, 2 * MIB])
    seen["release"].returned, seen["leaks"] = False, {"device memory": found}


def five_fds_for_four_chunks(call, seen):
    for counts in seen["release"].fd_counts:
        counts[1] += 5


@pytest.mark.parametrize(
    ("entry", "fault", "kind"),
    [
        ("forked-child-crashes-in-hip", the_program_itself_aborts, "exit"),
        (
            "graph-destructor-changes-the-card",
            changed(1, side_effects=["current_stream"]),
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
    call = program(MODES["expandable"], release_steps([2**21]), rounds=1)
    checked = SUBSYSTEM.property_named("release")
    assert judge(SUBSYSTEM, checked, call, it_returns_nothing_and_leaks, backend="rocm") == "leak"


def test_known_defects_of_version_1_still_cover_their_failures(tester_of):
    """Their ceilings match sentences, and their regions use the earlier names of facts."""
    tester = tester_of(SUBSYSTEM)
    stored = entries.load(Path(__file__).parents[1] / "stored/b92b7c4/allocator.toml", "allocator")
    chosen = {
        "pool-gives-up-at-once",
        "expandable-pool-lends-nothing",
        "max-split-growth",
        "forked-child-aborts",
    }
    chosen |= {"invalid-capture-keeps-memory", "failed-request-keeps-address-space"}
    newer = [each for each in tester.known if each.id not in {old.id for old in stored}]
    tester = replace(tester, known=[*stored, *newer])
    for defect in (each for each in stored if each.id in chosen):
        result = tester.reproducers.result(defect)
        assert (result.failure, defect.id in result.tally.excused) == (None, True), defect.id
