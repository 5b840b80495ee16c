"""The one path of a call: worker, observation, judge, known defects."""

import pickle
import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from gpucts.cardlock import using_card
from gpucts.devices import Device
from gpucts.files import locked, write_atomically
from gpucts.host import Call, Host, Observation, Unsupported
from gpucts.known import KnownDefect
from gpucts.regions import LazyFacts
from gpucts.subsystem import Property, Subsystem, Support
from gpucts.tally import Tally
from gpucts.verdict import Mismatch, Verdict
from gpucts.workers import Run, WorkerFailure, Workers, WorkerSpec

_ANY_WORKER = WorkerSpec()
_SURVEY_SECONDS = 30
"""The least that a survey waits: its worker is the first to make a context."""


@dataclass(frozen=True)
class Failure:
    call: Call
    kind: str
    """wrong, exception, crash, hang, or unjudged when the judge itself raised."""
    mismatches: Sequence[Mismatch]
    output: str = ""
    observation: Observation | None = None

    @property
    def signature(self) -> tuple[str, str]:
        """Shrinking keeps this, so that it does not slip from one defect to another."""
        return self.kind, self.mismatches[0].quantity


@dataclass(frozen=True)
class Trial:
    tally: Tally
    failure: Failure | None = None


@dataclass
class Tester:
    """Tries the calls of one subsystem on one device."""

    workers: Workers
    device: Device
    subsystem: Subsystem
    known: Sequence[KnownDefect]
    call_timeout: float
    scratch: Path | None = None
    """A private folder that lasts for this run, shared by its processes on this machine."""
    _witnesses: dict[str, Trial] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.known = [d for d in self.known if d.subsystem == self.subsystem.name and d.covers(self.device)]

    @property
    def support(self) -> Support:
        """Raises WorkerFailure if the survey did, without making every case wait for it again."""
        if isinstance(self._survey, WorkerFailure):
            raise self._survey
        return self._survey

    @cached_property
    def _survey(self) -> Support | WorkerFailure:
        if self.subsystem.needs_torch and not self.device.has_torch:
            return Support("it needs torch, which --driver-library leaves out because torch loads its own")
        try:
            support = self._shared_survey(self.scratch) if self.scratch else self._own_survey()
        except WorkerFailure as failure:
            return failure
        return replace(support, stand_in=support.stand_in or self.device.stand_in)

    def _own_survey(self) -> Support:
        return self.subsystem.survey(self.device, self._probe)

    def _shared_survey(self, folder: Path) -> Support:
        """A card makes few contexts a second, so one process asks it and the others read the answer."""
        path = folder / f"survey-{self.device.slug}-{self.subsystem.name}"
        with locked(path.with_suffix(".lock")):
            if not path.exists():
                write_atomically(path, pickle.dumps(self._own_survey()))
            support: Support = pickle.loads(path.read_bytes())
        return support

    @property
    def host(self) -> Host:
        return Host(self.device.backend, self.device.index, self.device.library, dict(self.support.findings))

    def attempt(self, checked: Property, call: Call, seconds: float | None = None) -> Trial:
        facts = LazyFacts(checked.facts(call))
        for defect in self.known:
            if defect.ceiling.steer and defect.region.holds(facts).any() and self.reproduces(defect):
                trial = Trial(Tally())
                trial.tally.steered[defect.id] += 1
                return trial
        return self._judge(checked, call, Verdict(checked.facts(call), self.known, self.reproduces), seconds)

    def witness(self, defect: KnownDefect) -> Trial:
        """The witness's trial, which counts `defect` as excused if it reproduced under its ceiling."""
        if defect.id not in self._witnesses:
            # Until this is settled the entry grants nothing, so two witnesses cannot vouch for each other.
            self._witnesses[defect.id] = Trial(Tally())
            try:
                trial = self._try_witness(defect)
                if defect.ceiling.steer and not trial.failure and not trial.tally.excused:
                    # What a stray access does depends on the heap, and this worker's has a history.
                    self.workers.retire(self.subsystem.property_named(defect.witness_property).run)
                    trial = self._try_witness(defect)
                self._witnesses[defect.id] = trial
            except BaseException:
                del self._witnesses[defect.id]
                raise
        return self._witnesses[defect.id]

    def reproduces(self, defect: KnownDefect) -> bool:
        try:
            trial = self.witness(defect)
        except Unsupported:
            return False
        return trial.failure is None and defect.id in trial.tally.excused

    def _try_witness(self, defect: KnownDefect) -> Trial:
        checked = self.subsystem.property_named(defect.witness_property)
        facts = checked.facts(defect.witness)
        own_first = sorted(self.known, key=lambda other: other is not defect)
        verdict = Verdict(facts, own_first, lambda other: other is defect or self.reproduces(other))
        trial = self._judge(checked, defect.witness, verdict, None)
        steered = trial.failure and trial.failure.kind in defect.ceiling.steer
        if steered and defect.region.holds(LazyFacts(facts)).any():
            trial.tally.excused[defect.id] += 1
            return Trial(trial.tally)
        return trial

    def _judge(self, checked: Property, call: Call, verdict: Verdict, seconds: float | None) -> Trial:
        kind, output, observation = "wrong", "", None
        try:
            observation = self._run(
                checked.run, call, self.host, checked.worker(call), seconds or self.call_timeout
            )
        except WorkerFailure as failure:
            kind, output = failure.kind, failure.output
            if checked.stateful:
                self.workers.retire(checked.run)
            if kind == "crash" and checked.on_crash:
                checked.on_crash(call, str(failure), verdict)
            else:
                verdict.count(1, "checks")
                verdict.fail(Mismatch(kind, f"{kind}: {failure}"))
        if observation is not None:
            try:
                checked.judge(call, observation, verdict)
            except Unsupported:
                raise
            except Exception as error:
                if not verdict.mismatches:
                    kind, output = "unjudged", traceback.format_exc()
                    verdict.mismatches.append(Mismatch(kind, f"the result could not be judged: {error!r}"))
        if not verdict.mismatches:
            return Trial(verdict.tally)
        if checked.stateful:
            self.workers.retire(checked.run)
        return Trial(verdict.tally, Failure(call, kind, verdict.mismatches, output, observation))

    def _probe(self, run: Run, call: Call, spec: WorkerSpec = _ANY_WORKER, /) -> Observation:
        host = Host(self.device.backend, self.device.index, self.device.library)
        return self._run(run, call, host, replace(spec, fresh=True), max(_SURVEY_SECONDS, self.call_timeout))

    def _run(self, run: Run, call: Call, host: Host, spec: WorkerSpec, seconds: float) -> Observation:
        with using_card(self.device.uuid, spec.exclusive) if self.device.uuid else nullcontext():
            return self.workers.run(run, call, host, spec, self.device.has_torch, seconds)
