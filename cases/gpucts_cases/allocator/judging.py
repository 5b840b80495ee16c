"""What the properties of memory that torch manages have in common."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from gpucts.host import Call, Observation
from gpucts.machine import ALLOCATOR_VARIABLES
from gpucts.verdict import Mismatch, Path, Verdict
from gpucts.workers import WorkerSpec
from gpucts_reference.allocator import MIB, Settings, Step
from gpucts_reference.allocator_books import Problem

_SHARING_LIMIT = 4096 * MIB
_SHOWN_STEPS = 12


class Audited(Protocol):
    @property
    def problems(self) -> Sequence[tuple[int, Problem]]: ...
    @property
    def regimes(self) -> Mapping[str, int]: ...
    @property
    def judged(self) -> int: ...


def settings_of(call: Call) -> Settings:
    return Settings(**call["settings"])


def needs_the_card(call: Call, requests: Iterable[int]) -> bool:
    """Whether these could take more than 4 GiB, were nothing reused."""
    return sum(map(settings_of(call).footprint, requests)) > _SHARING_LIMIT


def worker_for(call: Call, exclusive: bool = False) -> WorkerSpec:
    return WorkerSpec(dict.fromkeys(ALLOCATOR_VARIABLES, str(settings_of(call))), exclusive=exclusive)


def report(
    problem: Problem, observation: Observation, verdict: Verdict, base: Path = (), prefix: str = ""
) -> None:
    got: Any = observation
    try:
        for key in (*base, *problem.at):
            got = got[key]
    except LookupError:
        got = None
    verdict.fail(Mismatch(problem.kind, prefix + problem.text, (*base, *problem.at), (), got, problem.test))


def report_audit(audit: Audited, observation: Observation, verdict: Verdict) -> None:
    """Stops at the first problem that no known defect excuses: what follows is mostly its consequence."""
    verdict.count(audit.judged, "steps")
    for regime, times in audit.regimes.items():
        verdict.reach(regime, times)
    for number, problem in audit.problems:
        if number == 0:
            report(problem, observation, verdict, ("opening",), "before the first step: ")
        elif number > len(observation["steps"]):
            report(problem, observation, verdict, ("closing",), "after everything was freed: ")
        else:
            report(problem, observation, verdict, ("steps", number - 1), f"after step {number}: ")
        if verdict.mismatches:
            return


def prove_settings(call: Call, observation: Observation, verdict: Verdict) -> None:
    """torch may ignore the option with no more than a warning."""
    verdict.equal("expandable", observation["expandable"], [call["settings"]["expandable_segments"]])


def show_fields(fields: Mapping[str, Any]) -> str:
    return ", ".join(f"{key} {value}" for key, value in fields.items() if key != "op" and value is not None)


def show_steps(title: str, call: Call) -> str:
    lines = [
        f"{number}. {step['op']} {show_fields(step)}".rstrip() for number, step in enumerate(call["steps"], 1)
    ]
    if len(lines) > _SHOWN_STEPS:
        lines[: -_SHOWN_STEPS + 1] = [f"{len(lines) - _SHOWN_STEPS + 1} steps, then:"]
    return "\n".join([f"{title} with {settings_of(call)}", *lines])


def simpler_lists(items: list[Any], plainer: Callable[[Any], Iterable[Any]]) -> Iterator[list[Any]]:
    """Without runs of items, the longest first; then with one item made plainer."""
    length = len(items) // 2 or len(items)
    while length:
        for start in range(0, len(items), length):
            yield items[:start] + items[start + length :]
        length //= 2
    for place, item in enumerate(items):
        for other in plainer(item):
            yield [*items[:place], other, *items[place + 1 :]]


def simpler_steps(
    call: Call, mismatch: Mismatch, plainer: Callable[[Step], Iterable[Step]]
) -> Iterator[list[Step]]:
    match mismatch.at:
        case ("steps", int(failed), *_) if failed + 1 < len(call["steps"]):
            yield call["steps"][: failed + 1]
    yield from simpler_lists(call["steps"], plainer)


def fewer_options(call: Call) -> Iterator[Call]:
    for name in sorted(call["settings"].keys() - {"expandable_segments"}):
        yield call | {"settings": {key: value for key, value in call["settings"].items() if key != name}}


def rounder_sizes(size: int) -> list[int]:
    return [other for other in (8, 2 * MIB, 20 * MIB, size // MIB * MIB) if 0 < other < size]
