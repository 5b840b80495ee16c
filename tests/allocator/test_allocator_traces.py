"""The judges on traces from a real card: quiet as recorded, and loud for each fault planted in them."""

import json
import lzma
from pathlib import Path

import pytest

from gpucts import known
from gpucts.verdict import Verdict
from gpucts_cases.allocator.subsystem import SUBSYSTEM
from gpucts_reference.allocator import LARGE_CHUNK, MIB
from gpucts_reference.allocator_audit import EXPANDABLE_REGIMES, REGIMES

STORED = json.loads(lzma.decompress(Path(__file__).with_name("traces.json.xz").read_bytes()))["traces"]
DEFECTS = known.load(SUBSYSTEM.folder / known.FILE_NAME, "allocator")
SOUND = [name for name in STORED if name.startswith(("expandable", "classic"))]


def judge(name, fault=None, defects=()):
    trace = json.loads(json.dumps(STORED[name]))
    if fault:
        fault(trace["call"], trace["observation"])
    checked = SUBSYSTEM.property_named(trace["property"])
    verdict = Verdict(checked.facts(trace["call"]), defects)
    checked.judge(trace["call"], trace["observation"], verdict)
    return verdict


def after(call, seen, op, nth=0):
    return [record for step, record in zip(call["steps"], seen["steps"], strict=True) if step["op"] == op][
        nth
    ]


def event(seen, action, nth=0):
    return [entry for record in seen["steps"] for entry in record["trace"] if entry[0] == action][nth]


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_trace_passes(name):
    verdict = judge(name)
    assert verdict.mismatches == []
    assert verdict.tally.judged["steps"] or verdict.tally.judged["rounds"]


def test_the_fixed_sequences_reach_every_regime():
    reached = {regime for name in SOUND for regime in judge(name).tally.regimes}
    assert reached == {*REGIMES, *EXPANDABLE_REGIMES}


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
    seen["steps"][2]["contents"][1]["item"] -= 1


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


@caught_as("oom", "expandable cap", "classic cap")
def out_of_memory_with_room_under_the_cap(call, seen):
    call["steps"][0]["limit"] *= 4
    seen["steps"][2]["card_free"] = 2**36


@caught_as("cap", "expandable cap", "classic cap")
def cap_ignored(call, seen):
    call["steps"][0]["limit"] = 30 * MIB


@caught_as("reserved", "expandable cycle", "classic cycle")
def freed_blocks_never_reused(call, seen):
    seen["reserved"] = [size + 40 * MIB * number for number, size in enumerate(seen["reserved"])]


@caught_as("leak", "expandable release", "classic release")
def leaked_handle(call, seen):
    seen["card"] = [[2 * MIB, 0] for _ in seen["card"]]


@caught_as("leak", "expandable release")
def leaked_fd(call, seen):
    for each in seen["process"]:
        each["after"]["fds"] += 1


@caught_as("leak", "expandable release")
def leaked_reservation(call, seen):
    for each in seen["process"]:
        each["after"]["address space"] += 90 << 30


@caught_as("fds", "expandable release")
def one_fd_for_each_handle(call, seen):
    for each in seen["process"]:
        each["holding"]["fds"] += 4


@pytest.mark.parametrize(("trace", "fault", "kind"), FAULTS)
def test_a_planted_fault_is_caught(trace, fault, kind):
    assert [mismatch.quantity for mismatch in judge(trace, fault, DEFECTS).mismatches][:1] == [kind]


def test_out_of_memory_on_a_full_card_is_no_failure():
    def crowd(call, seen):
        call["steps"][0]["limit"] *= 4
        for record in seen["steps"]:
            record["card_free"] = MIB

    assert judge("classic cap", crowd).mismatches == []


@pytest.mark.parametrize(
    "defect", [each for each in DEFECTS if not each.ceiling.steer], ids=lambda each: each.id
)
def test_a_witness_fails_unless_its_entry_is_granted(defect):
    assert judge(defect.id).mismatches
    granted = judge(defect.id, defects=[defect])
    assert granted.mismatches == []
    assert set(granted.tally.excused) == {defect.id}


def test_growth_beyond_the_known_ceiling_fails():
    def worsen(call, seen):
        seen["reserved"] = [2 * size for size in seen["reserved"]]

    assert judge("max-split-growth", worsen, DEFECTS).mismatches
