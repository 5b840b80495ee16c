"""Replays the model over the observation of a sequence."""

from functools import partial
from typing import Any

from gpucts.host import Call, Observation
from gpucts.regions import Facts
from gpucts.verdict import Mismatch, Path, Verdict
from gpucts_cases.driver import NOT_SHAREABLE, ON_DEVICE, PINNED, POSIX_FD
from gpucts_cases.kits.leaks import judge_leaks
from gpucts_cases.vmm.calls import show_step
from gpucts_cases.vmm.facts import of_leak, of_step
from gpucts_cases.vmm.regimes import reached
from gpucts_cases.vmm.worker.process import FEW_MAPPINGS
from gpucts_reference.vmm import Model, Reservation, Step
from gpucts_reference.vmm.contract import Kind, objection


class SequenceJudge:
    def __init__(self, call: Call, observation: Observation, verdict: Verdict) -> None:
        self.model = Model()
        self._steps: list[Step] = call["steps"]
        self._observation, self._verdict = observation, verdict
        self._chunk: int = observation["chunk"]
        self._values: dict[str, int] = {}
        """The address, handle or fd that the driver gave for each name."""
        self._context = ""
        self._facts: Facts = {}

    def follow(self) -> bool:
        """Judges each step. Returns whether the driver and the model agree at the end."""
        refused_later = self._observation["refused on repeat"]
        for number, (step, outcome) in enumerate(zip(self._steps, self._observation["steps"], strict=False)):
            objected = objection(self.model, step)
            if objected and objected.kind is Kind.FORBIDDEN:
                continue  # the worker left it out, since its access had been refused
            regimes = list(reached(self.model, step, self._steps[:number], self._chunk))
            context = f"step {number + 1}, {show_step(step)}"
            if number in refused_later:
                self._context, self._facts = f"{context}, on being repeated", of_step(self.model, step)
                self._equal("refusal", refused_later[number], None, ("refused on repeat", number))
            if not self.judge_step(step, outcome, ("steps", number), context):
                return False
            if not outcome["refused"]:
                self._verdict.count(1, "steps")
                for regime in regimes:
                    self._verdict.reach(regime)
        self._context, self._facts = "in tidying up or repeating", {}
        return self._equal("refusal", self._observation["ended by"], None, ("ended by",))

    def judge_step(self, step: Step, outcome: dict[str, Any], at: Path, context: str) -> bool:
        """Returns whether judging can go on. A refusal that is excused must have changed nothing."""
        self._context, self._facts = context, of_step(self.model, step)
        if self._equal("refusal", outcome["refused"], None, (*at, "refused")):
            self._judge_result(step, outcome["result"], (*at, "result"))
            self.model.apply(step)
        if self._verdict.mismatches or (outcome["refused"] and step["op"] != "set_access"):
            return False
        return self.judge_state(outcome["state"], (*at, "state"), context)

    def _equal(self, quantity: str, got: object, expected: object, at: Path, where: str = "") -> bool:
        return self._verdict.equal(quantity, got, expected, self._facts, at=at, context=self._context + where)

    def _expect(
        self, quantity: str, holds: bool, message: str, got: object, at: Path, test: str | None
    ) -> None:
        """`test` is for the reproducer script, where addresses and handles differ from ours."""
        mismatch = Mismatch(quantity, f"{self._context}: {message}", at, (), got, test)
        self._verdict.count(holds or self._verdict.fail(mismatch, self._facts), "checks")

    def _judge_result(self, step: Step, result: Any, at: Path) -> None:
        model, op = self.model, step["op"]
        if op == "granularity":
            least, recommended = result
            usable = least > 0 and recommended >= least and recommended % least == 0
            message = f"the recommended {recommended} is no multiple of the minimum {least}"
            self._expect("granularity", usable, message, result, at, f"got == {result}")
        elif op == "reserve":
            self._judge_reservation(step, result, at)
        elif op in ("create", "import", "export"):
            self._judge_new_value(step, result, at)
        elif op == "properties":
            handle = model.handles[step["handle"]]
            expected = {"type": PINNED, "location type": ON_DEVICE, "card": 0}
            if not handle.imported:
                expected["handle types"] = POSIX_FD if handle.memory.shareable else NOT_SHAREABLE
            for key, value in expected.items():
                self._equal(f"property {key}", result[key], value, (*at, key))
        elif op in ("retain", "get_access"):
            mapping = model.reservations[step["reservation"]].within(int(step["at"]), 1)[0]
            if op == "get_access":
                self._equal("access", result, mapping.access[0], at)
            else:
                used = self._values[mapping.handle.origin]
                message = f"the handle is {result:#x}, but {used:#x} was mapped"
                self._expect("retained handle", result == used, message, result, at, None)
        elif op == "turn_over":
            self._expect(
                "new value", not result, f"it gave the value of {result}, still in use", result, at, "got"
            )
        elif op == "trespass":
            self._equal("enforcement", result, "refused", at)
        elif op == "read":
            reservation = model.reservations[step["reservation"]]
            written = map(reservation.pattern_at, range(step["at"], step["at"] + step["chunks"]))
            # A chunk is unwritten only where a refused SetAccess kept a write out.
            right = [got if ours is None else ours for got, ours in zip(result, written, strict=True)]
            self._equal("pattern", result, right, at)

    def _judge_reservation(self, step: Step, start: int, at: Path) -> None:
        alignment = step.get("alignment") or 1
        message = f"the address {start:#x} is no multiple of {alignment:#x}"
        self._expect("alignment", start % alignment == 0, message, start, at, f"got % {alignment}")
        for name, other in self.model.reservations.items():
            distance = start - self._values[name]
            apart = not -step["chunks"] * self._chunk < distance < other.chunks * self._chunk
            if other.process == step["process"]:
                self._expect("overlap", apart, f"the range overlaps that of {name}", start, at, None)
        self._values[step["reservation"]] = start

    def _judge_new_value(self, step: Step, value: int, at: Path) -> None:
        """Two imports of one memory may give one handle, but nothing else may repeat while it is in use."""
        if step["op"] == "export":
            name, in_use = step["fd"], {name: fd.process for name, fd in self.model.fds.items()}
        else:
            same = self.model.fds[step["fd"]].memory if step["op"] == "import" else None
            name, handles = step["handle"], self.model.handles.values()
            in_use = {held.origin: held.process for held in handles if held.memory is not same}
        own = (other for other in in_use if in_use[other] == step["process"])
        twins = [other for other in own if self._values.get(other) == value]
        self._expect("new value", not twins, f"it gave the value of {twins}, still in use", value, at, None)
        self._values[name] = value

    def judge_state(self, state: dict[str, Any], at: Path, context: str, process: int | None = None) -> bool:
        """Every watched chunk of `process`, or of both, must be as the model says."""
        self._context = f"after {context}"
        for name, reservation in self.model.reservations.items():
            if process in (None, reservation.process):
                few = reservation.mappings if len(reservation.mappings) <= FEW_MAPPINGS else ()
                ends = {end for mapping in few for end in (mapping.at, mapping.end - 1)}
                for chunk in sorted(ends | state[name].keys()):
                    found = state[name][chunk]
                    for key, quantity, expected in _expectations(reservation, chunk, found):
                        path, where = (*at, name, chunk, key), f", {name}[{chunk}]"
                        if not self._equal(quantity, found.get(key), expected, path, where):
                            return False
        return True


def _expectations(
    reservation: Reservation, chunk: int, found: dict[str, Any]
) -> list[tuple[str, str, object]]:
    """The key in the observation, the name of the quantity, and its right value."""
    mapping = reservation.mapping_at(chunk)
    if mapping is None:
        return [("mapped", "mapped", False)]
    access = mapping.access[: max(len(found.get("access", ())), 1)]
    rights: list[tuple[str, str, object]] = [("refused", "refusal", None), ("access", "access", access)]
    pattern = reservation.pattern_at(chunk)
    if access[0] == "none" or pattern is None:
        return rights
    return [*rights, ("head", "pattern", pattern), ("tail", "pattern", pattern)]


def judge_sequence(call: Call, observation: Observation, verdict: Verdict) -> None:
    if SequenceJudge(call, observation, verdict).follow() and "leaks" in observation:
        with verdict.aside():
            judge_leaks(observation, verdict)


def judge_repeats(call: Call, observation: Observation, verdict: Verdict) -> None:
    with verdict.aside():
        sound = SequenceJudge(call, observation, verdict).follow()
    if sound:
        judge_leaks(observation, verdict, facts=partial(of_leak, call, observation["chunk"]))
