"""How each kind of call is judged."""

import numpy as np

from gpucts.host import Call, Observation
from gpucts.verdict import Verdict
from gpucts_cases.kits.leaks import judge_leaks
from gpucts_cases.kits.segments import cover_settings, prove_settings, settings_of
from gpucts_cases.kits.sequences import report_audit
from gpucts_cases.kits.worker.options import pools_for
from gpucts_reference.allocator import checkpoints, rounds
from gpucts_reference.allocator.audit import Audit
from gpucts_reference.allocator.contents import right_stretches
from gpucts_reference.allocator.ledger import READ_WRITE, first_overlap, show
from gpucts_reference.allocator.transfers import right_readings
from gpucts_reference.interval import Interval


def _judge_steps(call: Call, observation: Observation, verdict: Verdict) -> None:
    audit = Audit(settings_of(call), call["steps"], observation)
    if call.get("crowded"):  # the limit is then the driver's, and moves when another process ends
        audit.problems = [found for found in audit.problems if found[1].kind != "cap"]
    report_audit(audit, observation, verdict)
    cover_settings(call, verdict)
    verdict.cover(*[pools_for(call["settings"])] * ("block in a pool" in audit.regimes))
    verdict.cover(*("orderly exits" for seen in observation["steps"] if "final exit status" in seen))
    verdict.cover(*["driver call counts"] * ("num_device_alloc" in observation["opening"]["statistics"]))
    verdict.cover(*["exhaustion"] * (call.get("crowded", False) and "out of memory" in audit.regimes))
    verdict.cover(*{step["kind"] for step in call["steps"] if "kind" in step})
    verdict.cover(*("refusals" for seen in observation["steps"] if seen.get("refusals")))
    verdict.cover(*("pinned statistics" for seen in observation["steps"] if "pinned bytes" in seen))


def judge_sequence(call: Call, observation: Observation, verdict: Verdict) -> None:
    _judge_steps(call, observation, verdict)
    if observation.get("leaks") and not verdict.mismatches:
        judge_leaks(observation, verdict, "leak")


def judge_repeats(call: Call, observation: Observation, verdict: Verdict) -> None:
    with verdict.aside():
        _judge_steps(call, observation, verdict)
    judge_leaks(observation, verdict, "leak")


def judge_cycle(call: Call, observation: Observation, verdict: Verdict) -> None:
    prove_settings(call, observation, verdict)
    settings, cycle, numbers = settings_of(call), call["cycle"], np.arange(1, call["rounds"] + 1)
    kept = numbers * sum(each["size"] for each in cycle if each["span"] == "kept")
    bound = np.array([rounds.cycle_bound(settings, cycle, number) for number in numbers])
    stranded = [rounds.stranded(settings, cycle, *each) for each in enumerate(observation["free"], 1)]
    facts = {
        "stranded": Interval.between(kept, kept, bound + stranded),
        "no_reuse": Interval.between(kept, kept, numbers * rounds.cycle_footprint(settings, cycle)),
    }
    allowed = Interval.between(kept, kept, bound)
    verdict.within("reserved", observation["reserved"], allowed, facts, unit="rounds", in_bytes=True)


def judge_release(call: Call, observation: Observation, verdict: Verdict) -> None:
    prove_settings(call, observation, verdict)
    fds = rounds.typical_rise(observation["process"], "fds", "holding")
    chunks = sum(map(rounds.most_chunks, call["sizes"]))
    message = f"the process holds {fds} more while its blocks are live"
    verdict.expect("fds", fds <= 0, message + (", at most one for each chunk" if fds <= chunks else ""))
    message = "empty_cache gives the card nothing back while a block beside the freed one is live"
    with verdict.aside():
        returned = observation["returned"]
        verdict.expect("returned", returned, message, at=("returned",), got=returned)
    judge_leaks(observation, verdict, "leak")


def judge_peer(call: Call, observation: Observation, verdict: Verdict) -> None:
    prove_settings(call, observation, verdict)
    entries = [entry for entry in call.get("before", ()) if entry["keep"]] + call["blocks"]
    verdict.count(len(entries), "steps")
    for place, (entry, seen) in enumerate(zip(entries, observation["blocks"], strict=True)):
        flags = [READ_WRITE] * 2 * call["settings"]["expandable_segments"]
        for key, right in ("access", flags), ("stretches", right_stretches(entry["size"], place + 1)):
            verdict.equal(key, seen[key], right, at=("blocks", place, key), context=f"block {place}")
        for at_home in seen["at home"]:
            verdict.expect("placement", at_home, f"block {place} or its source lies on another card")


def _prove_backend(call: Call, observation: Observation, verdict: Verdict) -> None:
    with verdict.aside():
        verdict.equal("backend", observation["backend"].replace("hip", "cuda"), call.get("backend", "native"))
    if "backend" in call:
        verdict.cover("async backend")
    else:
        prove_settings(call, observation, verdict)


def judge_churn(call: Call, observation: Observation, verdict: Verdict) -> None:
    _prove_backend(call, observation, verdict)
    live, allocated = observation["live"], observation["allocated"]
    verdict.expect("statistics", allocated >= live, f"{live} bytes are live, and {allocated} are counted")
    if "history" in call:
        last = [
            [action, size] for size in (16, 24) for action in ("alloc", "free_requested", "free_completed")
        ]
        right = {"entries": call["history"], "last": last}
        verdict.equal("history", observation["history"], right, context="a history that has overflowed")
    if "backend" in call:
        context = "requests beyond the cap, within it, beyond it and without it"
        verdict.equal("cap", observation["granted"], [False, True, False, True], context=context)
    twice = first_overlap(observation["events"])
    verdict.expect("overlap", not twice, " and ".join(map(show, twice or ())) + " were live at once")
    numbers = np.arange(1, call["threads"] * call["requests"] + 1)
    verdict.within(
        "ends", observation["ends"], Interval.exactly(np.outer(numbers, [1, -1]).ravel()), unit=None
    )
    verdict.equal("untiled", observation["untiled"], 0, context="segments that their blocks do not fill")
    verdict.equal("left", observation["left"], [0, 0], context="bytes allocated and reserved at the end")
    verdict.count(len(observation["events"]), "concurrent steps")


def _judge_copies(call: Call, observation: Observation, verdict: Verdict) -> None:
    _prove_backend(call, observation, verdict)
    for number, right in (readings := right_readings(call["steps"])).items():
        got = observation[name := f"read{number}"]
        at = int(np.argmax(got != right))
        context = f"step {number}, byte {at} of buffer {call['steps'][number - 1]['buffer']}"
        if not verdict.equal("contents", int(got[at]), int(right[at]), at=(name, at), context=context):
            return
    verdict.count(max(readings, default=0), "steps")  # nothing looks at those after the last read
    with verdict.aside():
        verdict.equal("left", observation["left"], [0, 0], context="bytes allocated and reserved at the end")


def judge_transfers(call: Call, observation: Observation, verdict: Verdict) -> None:
    _judge_copies(call, observation, verdict)
    if not verdict.mismatches:
        judge_leaks(observation, verdict, "leak")


def judge_transfer_repeats(call: Call, observation: Observation, verdict: Verdict) -> None:
    with verdict.aside():
        _judge_copies(call, observation, verdict)
    judge_leaks(observation, verdict, "leak")


def judge_checkpoints(call: Call, observation: Observation, verdict: Verdict) -> None:
    prove_settings(call, observation, verdict)
    report_audit(checkpoints.audit(settings_of(call), observation), observation, verdict)


def judge_streams(call: Call, observation: Observation, verdict: Verdict) -> None:
    cards = round(4 * observation["cards for each stream"]) / 4
    verdict.record("address space for a small and a large block on a new stream", f"{cards:g} cards")
    verdict.count(1, "checks")


def judge_first_use(call: Call, observation: Observation, verdict: Verdict) -> None:
    verdict.equal("contents", observation["word"], call["word"], at=("word",))
    verdict.equal("exit", observation["exit status"], 0, at=("exit status",))


def judge_stream_after_capture(call: Call, observation: Observation, verdict: Verdict) -> None:
    error = observation["stream error"]
    message = f"a stream is unusable after its capture was invalidated and ended: {error}"
    verdict.expect("stream", not error, message, at=("stream error",), got=error)


def judge_snapshot(call: Call, observation: Observation, verdict: Verdict) -> None:
    verdict.equal("references lost", observation["lost"], 0, at=("lost",))
