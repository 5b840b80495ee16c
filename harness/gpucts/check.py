"""The `check` fixture: what a case calls, and where its result is put together."""

import shlex
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

import pytest

from gpucts import script
from gpucts.diagnosis import explain, outcome_of
from gpucts.host import Call, Unsupported
from gpucts.known import KnownDefect
from gpucts.record import CaseResult, ErrorMap, Outcome, report_name
from gpucts.reproducer import Reproducer
from gpucts.search import Finding, Search, Source
from gpucts.settings import Settings
from gpucts.subsystem import Property, Support
from gpucts.tally import Tally
from gpucts.trials import Failure, Tester
from gpucts.workers import WorkerFailure


@dataclass(frozen=True)
class Examples:
    """How many calls to generate, at scale 1."""

    smoke: int
    nightly: int
    gpu_nightly: int | None = None


@dataclass
class Delivery:
    """All that the controller needs to know of a case, since it may share no disk with the case's process."""

    result: CaseResult
    findings: dict[str, str] = field(default_factory=dict)
    regimes: dict[str, int] = field(default_factory=dict)
    maps: dict[str, ErrorMap] = field(default_factory=dict)
    files: dict[str, str] = field(default_factory=dict)


class Check:
    def __init__(
        self, case: str, settings: Settings, tester: Tester, cpu: Callable[[], Tester | None]
    ) -> None:
        self.device = tester.device
        self.profile = settings.profile
        self._settings, self._tester, self._cpu = settings, tester, cpu
        self._tally = Tally()
        self._result = CaseResult(case, Outcome.PASSED)
        self.support = Support()
        self._files: dict[str, str] = {}
        self._searches = 0

    def begin(self) -> None:
        try:
            self.support = self._tester.support
        except WorkerFailure as failure:
            self._result.cause = "survey"
            self._conclude(Outcome.ERROR, f"{self.device} could not be surveyed: {failure}\n{failure.output}")
            raise pytest.fail.Exception(self._result.message, pytrace=False) from None
        if self.support.unavailable:
            self._result.unavailable = True
            pytest.skip(self.support.unavailable)

    def needs(self, *features: str) -> None:
        """Skips the case, with the survey's reason, if the device lacks one of these."""
        for feature in features:
            if feature in self.support.cannot:
                pytest.skip(f"{feature}: {self.support.cannot[feature]}")

    def __call__(
        self,
        checked: Property,
        source: Source | None = None,
        examples: Examples | None = None,
        *,
        fixed: Iterable[Call] = (),
        steps: int = 50,
    ) -> None:
        """Tries the fixed calls, then generated ones. The first failure ends the case."""
        __tracebackhide__ = True
        search = Search(self._tester, checked, self._tally, self._settings.shrink_seconds)
        self._searches += 1
        seed = self._settings.seed << 32 | zlib.crc32(f"{self._result.id} {self._searches}".encode())
        try:
            search.try_each(fixed)
            if source is not None:
                assert examples, "generated calls need a number of examples"
                search.generate(source, self._count(examples), steps, seed)
        except Unsupported as reason:
            pytest.skip(str(reason))
        if finding := search.conclude():
            self._fail(checked, finding, [])

    def witness(self, defect: KnownDefect) -> None:
        self._result.defect = defect.id
        checked = self._tester.subsystem.property_named(defect.witness_property)
        granted = any(defect is entry for entry in self._tester.known)
        try:
            trial = self._tester.witness(defect) if granted else self._tester.attempt(checked, defect.witness)
        except Unsupported as reason:
            pytest.skip(str(reason))
        self._tally.add(replace(trial.tally, regimes=Tally().regimes))  # a regime is the generators' to reach
        about = f"{defect.id}: {defect.summary}" + (f" ({defect.link})" if defect.link else "")
        if trial.failure:
            if granted:
                why = "its witness is outside the entry's region or beyond its ceiling"
            else:
                why = "--no-known is set" if defect.covers(self.device) else "this version should not have it"
            self._fail(
                checked, Finding(trial.failure, 1, 1), [f"known defect {about}", f"it fails because {why}"]
            )
        self._result.input = checked.describe(defect.witness)
        if defect.id in trial.tally.excused:
            first_seen = f"; not seen on {self.device.backend} before" * (
                self.device.backend in defect.unobserved
            )
            self._conclude(Outcome.KNOWN, f"known defect {about}{first_seen}")
            self._save(checked, defect.witness, "known", self._result.message)
            pytest.xfail(self._result.message)
        if trial.tally.steered:
            pytest.skip(f"the witness lies in the region of {', '.join(trial.tally.steered)}")
        self._conclude(Outcome.FIXED, f"fixed, or absent on this device: {about}")

    def deliver(self, outcome: Outcome, message: str, seconds: float) -> Delivery:
        """Completes the result. pytest's outcome and message count unless the case has reached its own."""
        result, tally = self._result, self._tally
        if result.outcome is Outcome.PASSED:
            self._conclude(outcome, message)
        if result.outcome in (Outcome.PASSED, Outcome.FIXED) and not (tally.judged or tally.behaviour):
            if tally.steered:
                self._conclude(Outcome.SKIPPED, f"every call was steered around {', '.join(tally.steered)}")
            else:
                self._conclude(Outcome.ERROR, "the case judged nothing")
        result.seconds = round(seconds, 3)
        result.examples, result.weak, result.worst = tally.examples, tally.weak, tally.worst
        result.judged, result.excused, result.steered = (
            dict(tally.judged),
            dict(tally.excused),
            dict(tally.steered),
        )
        result.behaviour = {question: " | ".join(sorted(seen)) for question, seen in tally.behaviour.items()}
        result.stand_in = self.support.stand_in
        regimes = dict.fromkeys(() if result.unavailable else self.support.regimes, 0) | tally.regimes
        return Delivery(result, dict(self.support.findings), dict(regimes), tally.maps, self._files)

    def _count(self, examples: Examples) -> int:
        count = examples.smoke if self.profile == "smoke" else examples.nightly
        if self.profile == "nightly" and self.device.backend != "cpu" and not self.support.stand_in:
            count = examples.gpu_nightly or count
        return max(1, round(count * self._settings.scale))

    def _conclude(self, outcome: Outcome, message: str) -> None:
        self._result.outcome, self._result.message = outcome, message

    def _fail(self, checked: Property, finding: Finding, notes: list[str]) -> None:
        failure = finding.failure
        if finding.flaky:
            notes.append(f"flaky: this input failed in {finding.hits} of {finding.tries} runs")
        if self.support.stand_in:
            notes.append(f"ran on a stand-in: {self.support.stand_in}")
        notes += self._second_opinion(checked, failure)
        stem = self._save(checked, failure.call, "failures", explain(checked, self.device, failure, notes))
        path = shlex.quote(str(self._settings.report_dir / f"{stem}.json"))
        message = explain(checked, self.device, failure, [*notes, f"replay: gpucts replay {path}"])
        self._files[f"{stem}.py"] = script.write(
            checked.run,
            failure.call,
            self._tester.host,
            checked.worker(failure.call),
            message,
            failure.mismatches[0],
            failure.observation,
        )
        self._result.input = checked.describe(failure.call)
        self._result.cause = f"{checked.name}: " + " ".join(dict.fromkeys(failure.signature))
        self._conclude(Outcome.FLAKY if finding.flaky else outcome_of(failure), message)
        pytest.fail(message, pytrace=False)

    def _second_opinion(self, checked: Property, failure: Failure) -> list[str]:
        cpu = self._cpu() if checked.ask_cpu and self.device.backend != "cpu" else None
        if cpu is None or checked.worker(failure.call).exclusive:
            return []
        try:
            wrong_too = cpu.attempt(checked, failure.call).failure
        except Unsupported as reason:
            return [f"torch on the CPU cannot run this: {reason}"]
        if wrong_too:
            return ["torch on the CPU is wrong too: the defect is not particular to this device"]
        return ["torch on the CPU is right: the defect is particular to this device"]

    def _save(self, checked: Property, call: Call, folder: str, message: str) -> str:
        case, device = self._result.id, self.device
        stem = f"{folder}/{report_name(self._settings.label, device.slug)}/{case}"
        grant_known = self._settings.grant_known and self._result.outcome is not Outcome.KNOWN
        saved = Reproducer(
            case,
            self._tester.subsystem.name,
            checked.name,
            device.name,
            message,
            device.environment,
            grant_known,
            call,
        )
        self._result.reproducer = f"{stem}.json"
        self._files[self._result.reproducer] = saved.to_json()
        return stem
