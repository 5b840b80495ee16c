"""How each kind of call is judged."""

from gpucts.host import Call, Observation
from gpucts.verdict import Verdict
from gpucts_cases.kits.leaks import judge_leaks
from gpucts_cases.kits.segments import cover_settings, prove_settings, settings_of
from gpucts_cases.kits.sequences import report_audit
from gpucts_reference.allocator import rounds
from gpucts_reference.interval import Interval
from gpucts_reference.ipc import import_space, whole_card_space
from gpucts_reference.ipc.audit import Audit


def judge_sequence(call: Call, observation: Observation, verdict: Verdict) -> None:
    cover_settings(call, verdict)
    verdict.cover(*("empty tensors" for seen in observation["steps"] if "empty companion" in seen))
    audit = Audit(settings_of(call).expandable_segments, call["steps"], observation)
    report_audit(audit, observation, verdict)
    verdict.cover(*("orderly exits" for step in call["steps"] if step["op"] == "exit"))
    verdict.cover(*["pools"] * call.get("pooling", False))
    if observation["leaks"] and not verdict.mismatches:
        judge_leaks(observation, verdict, "leak")


def judge_rounds(call: Call, observation: Observation, verdict: Verdict) -> None:
    prove_settings(call, observation["expandable"], verdict)
    fds = rounds.typical_rise(observation["importer"], "fds", "holding")
    chunks = sum(rounds.most_chunks(8 * words) for words in call["words"])
    message = f"the importer holds {fds} more while it has the tensors"
    verdict.expect("fds", fds <= 0, message + (", at most one for each chunk" if fds <= chunks else ""))
    taken = rounds.typical_rise(observation["importer"], "address space", "holding")
    sizes = [8 * words for words in call["words"]]
    facts = {"whole_card_each": Interval.between(0, 0, whole_card_space(sizes, observation["capacity"]))}
    allowed = Interval.between(sum(sizes), 0, import_space(sizes))
    verdict.within("address space of the imports", max(0, taken), allowed, facts, unit=None, in_bytes=True)
    exported = sum(map(settings_of(call).footprint, sizes))
    judge_leaks(observation, verdict, "leak", lambda gauge, loss: {"share_of_exports": loss / exported})


def judge_repeats(call: Call, observation: Observation, verdict: Verdict) -> None:
    prove_settings(call, observation["expandable"], verdict)
    judge_leaks(observation, verdict, "leak")


def judge_handles(call: Call, observation: Observation, verdict: Verdict) -> None:
    count = observation["differing bytes"]
    message = f"the same memory is exported with another handle: {count} bytes differ"
    verdict.expect("handle", not count, message, at=("differing bytes",), got=count)
