"""How each kind of call is judged, shown and shrunk."""

from collections.abc import Iterator

from gpucts.host import Call, Observation
from gpucts.regions import Facts
from gpucts.subsystem import Property
from gpucts.verdict import Mismatch, Verdict
from gpucts.workers import WorkerSpec
from gpucts_cases.allocator.judging import (
    needs_the_card,
    prove_settings,
    report,
    report_audit,
    rounder_sizes,
    settings_of,
    show_steps,
    simpler_lists,
    simpler_steps,
    worker_for,
)
from gpucts_cases.driver import ONE_STREAM
from gpucts_reference import allocator_rounds as rounds
from gpucts_reference.interval import Interval
from gpucts_reference.ipc import Model, Step, import_space, possible_steps, whole_card_space
from gpucts_reference.ipc_audit import Audit

_PLAIN = {"start": 0, "stride": 1, "dtype": "int64", "late_write": False}


def _fresh_worker(call: Call, exclusive: bool) -> WorkerSpec:
    return WorkerSpec({**worker_for(call).environment, **ONE_STREAM}, fresh=True, exclusive=exclusive)


def _facts(call: Call) -> Facts:
    return {"expandable": settings_of(call).expandable_segments}


def _fewer_words(words: int) -> list[int]:
    return [size // 8 for size in rounder_sizes(8 * words)]


# A sequence of steps


def _judge_sequence(call: Call, observation: Observation, verdict: Verdict) -> None:
    report_audit(
        Audit(settings_of(call).expandable_segments, call["steps"], observation), observation, verdict
    )


def _plainer(step: Step) -> Iterator[Step]:
    yield from (step | {key: value} for key, value in _PLAIN.items() if step.get(key, value) != value)
    yield from (step | {"words": words} for words in _fewer_words(step.get("words", 0)))


def _simpler_sequences(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    """Each try costs a new process, so those that come to the same are made once."""
    tried = []
    for steps in map(possible_steps, simpler_steps(call, mismatch, _plainer)):
        if steps and steps not in tried:
            tried.append(steps)
            yield call | {"steps": steps}


def _sequence_worker(call: Call) -> WorkerSpec:
    model = Model()
    for step in call["steps"]:
        model.apply(step)  # refuses a stored call whose steps make no sense
    sizes = [8 * step["words"] for step in call["steps"] if step["op"] == "allocate"]
    return _fresh_worker(call, exclusive=needs_the_card(call, sizes))


SEQUENCE = Property(
    "sequence",
    "gpucts_cases.ipc.pair:play",
    _judge_sequence,
    lambda call: show_steps("ipc steps", call),
    _simpler_sequences,
    _facts,
    _sequence_worker,
)


# Tensors, shared and given back round after round


def _judge_rounds(call: Call, observation: Observation, verdict: Verdict) -> None:
    prove_settings(call, observation, verdict)
    verdict.count(call["rounds"], "rounds")
    problems = [*rounds.process_leaks(observation, "owner"), *rounds.process_leaks(observation, "importer")]
    for problem in (*problems, *(rounds.card_leaks(observation["card"]) if call["whole_card"] else ())):
        report(problem, observation, verdict)
    fds = rounds.typical_rise(observation["importer"], "fds", "holding")
    verdict.expect("fds", fds <= 0, f"the importer holds {fds} more while it has the tensors")
    taken = rounds.typical_rise(observation["importer"], "address space", "holding")
    sizes = [8 * words for words in call["words"]]
    facts = {"whole_card_each": Interval.between(0, 0, whole_card_space(sizes, observation["capacity"]))}
    allowed = Interval.between(sum(sizes), 0, import_space(sizes))
    verdict.within("address space of the imports", max(0, taken), allowed, facts, unit=None)


def _describe_rounds(call: Call) -> str:
    return (
        f"ipc, {call['rounds']} rounds with {settings_of(call)}\n"
        f"process {call['owner']} shares new tensors of {call['words']} words, then both drop them"
    )


ROUNDS = Property(
    "rounds",
    "gpucts_cases.ipc.pair:share_and_release",
    _judge_rounds,
    _describe_rounds,
    lambda call, mismatch: (
        call | {"words": words} for words in simpler_lists(call["words"], _fewer_words) if words
    ),
    _facts,
    lambda call: _fresh_worker(call, exclusive=call["whole_card"]),
)
