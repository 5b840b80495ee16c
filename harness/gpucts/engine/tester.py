"""The one path of a call: worker, observation, judge, known defects."""

import pickle
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from gpucts.devices import Device
from gpucts.engine.health import CROWDED, LEAST_SECONDS, Health, NoRoom, Unfit
from gpucts.engine.pool import Workers
from gpucts.engine.registry import subsystem_named
from gpucts.engine.results import CallResult, Failure
from gpucts.engine.tally import Tally
from gpucts.host import Call, Host, Observation, Unsupported
from gpucts.known.entries import KnownDefect
from gpucts.known.regions import LazyFacts
from gpucts.known.witnesses import Witnesses
from gpucts.reports.files import locked, write_atomically
from gpucts.subsystem import Property, Subsystem, Support
from gpucts.verdict import Mismatch, Verdict
from gpucts.workers import Run, WorkerFailure, WorkerSpec

FAULTS_NOT_ALLOWED = "it faults the GPU on purpose; on a dedicated machine, add --allow-gpu-faults"

_ANY_WORKER = WorkerSpec()
_TRIES_ON_A_FULL_CARD = 5
_HANGS_IN_A_ROW = 4
"""Two cases' worth. After so many, with no answer between them, the subsystem is given up."""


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
    allow_faults: bool = False
    """If not, no call faults a GPU on purpose. An entry whose witness would is taken at its word."""
    verdict_type: type[Verdict] = Verdict
    switched_off: Sequence[KnownDefect] = ()
    """Entries that excuse nothing, as under --no-known. They still tell which calls would fault the GPU."""

    def __post_init__(self) -> None:
        self._all_known = [defect for defect in self.known if defect.covers(self.device)]
        self.known = [*filter(None, (defect.as_seen_in(self.subsystem.name) for defect in self._all_known))]
        self._other_testers: dict[str, Tester] = {}
        shared = self.scratch and self.scratch / f"witnesses-{self.device.slug}-{self.subsystem.name}"
        self.witnesses = Witnesses(
            self.subsystem,
            self.known,
            self._judge_fairly,
            self.retire_worker,
            shared,
            self._granted_elsewhere,
        )
        self.health = Health(self.workers, self.device, self.call_timeout)
        self._hangs = 0

    def _granted_elsewhere(self, defect: KnownDefect) -> bool:
        """For an entry whose witness is a call of another subsystem."""
        if (name := defect.subsystem) not in self._other_testers:
            own = [each for each in self._all_known if each.subsystem == name]
            self._other_testers[name] = replace(self, subsystem=subsystem_named(name), known=own)
        other = self._other_testers[name]
        with suppress(Unfit):  # that subsystem's own cases report it
            if not other.support.unavailable:
                return other.witnesses.grants(next(each for each in other.known if each.id == defect.id))
        return True

    @cached_property
    def support(self) -> Support:
        """Raises Unfit if the survey fails."""
        if self.subsystem.needs_torch and not self.device.has_torch:
            return Support("it needs torch, which --driver-library leaves out because torch loads its own")
        support = self._shared_survey(self.scratch) if self.scratch else self._own_survey()
        if isinstance(support, WorkerFailure):
            self.health.examine()
            message = f"{self.subsystem.name} could not be surveyed: {support}\n{support.output}"
            raise Unfit(message.rstrip(), whole_device=False)
        cannot = {**support.cannot, **support.missing}
        can = support.can or [name for name in self.subsystem.features if name not in cannot]
        return replace(support, can=can, cannot=cannot, stand_in=support.stand_in or self.device.stand_in)

    def _own_survey(self) -> Support | WorkerFailure:
        try:
            return self.subsystem.survey(self.device, self.probe)
        except WorkerFailure as failure:
            return failure
        except Unsupported as reason:
            return Support(str(reason))

    def _shared_survey(self, folder: Path) -> Support | WorkerFailure:
        """A card makes few contexts a second, so one process asks it and the others read the answer."""
        path = folder / f"survey-{self.device.slug}-{self.subsystem.name}"
        with locked(path.with_suffix(".lock")):
            support = pickle.loads(path.read_bytes()) if path.exists() else self._own_survey()
            with suppress(OSError):  # on a full disk, each asks for itself
                write_atomically(path, pickle.dumps(support))
        return support

    @property
    def may_fault(self) -> bool:
        """A fault of the CPU or of a stand-in reaches no other process, unless the stand-in poses as MPS."""
        device = self.device
        return self.allow_faults or device.backend == "cpu" or bool(device.stand_in and not device.mps)

    @property
    def host(self) -> Host:
        support, known = self.support, tuple(defect.id for defect in self.known)
        return self.device.host(findings=dict(support.findings), cannot=dict(support.cannot), known=known)

    def attempt(self, checked: Property, call: Call) -> CallResult:
        """Raises Unfit, or NoRoom, where the host is to blame for a failure."""
        return self.steered(checked, call) or self._judge_fairly(checked, call, self._verdict(checked, call))

    def repeat(self, checked: Property, call: Call, seconds: float | None = None) -> CallResult:
        """For shrinking and confirming, when the host has been ruled out."""
        verdict = self._verdict(checked, call)()
        return self.steered(checked, call) or self._judge(checked, call, verdict, seconds)

    def retire_worker(self, checked: Property, call: Call) -> None:
        self.workers.retire(self.subsystem.name, checked.worker(call))

    def steered(self, checked: Property, call: Call) -> CallResult | None:
        """The result of a call that a known defect keeps from running, if this is one."""
        facts = LazyFacts(checked.facts(call))
        for defect in self.known:
            if defect.ceiling.steer and defect.region.holds(facts).any() and self.witnesses.grants(defect):
                return CallResult(Tally(steered=Counter([defect.id])))
        return None

    def _faults_gpu(self, checked: Property, call: Call) -> bool:
        def witness_faults(defect: KnownDefect) -> bool:
            return self.subsystem.property_named(defect.witness_property).faults_gpu(defect.witness, backend)

        backend = self.device.backend
        return checked.faults_gpu(call, backend) or any(
            witness_faults(defect) and defect.region.holds(LazyFacts(checked.facts(call))).any()
            for defect in self.switched_off
            if defect.ceiling.steer and defect.subsystem == self.subsystem.name and defect.covers(self.device)
        )

    def _verdict(self, checked: Property, call: Call) -> Callable[[], Verdict]:
        return partial(self.verdict_type, checked.facts(call), self.known, self.witnesses.grants)

    def _judge_fairly(self, checked: Property, call: Call, verdict: Callable[[], Verdict]) -> CallResult:
        """A full card causes errors that do not say so, and a broken one fails every call."""
        for _ in range(_TRIES_ON_A_FULL_CARD):
            result = self._judge(checked, call, verdict())
            if not result.failure or result.failure.kind in ("wrong", "unjudged"):
                return result
            if not self.health.was_full() or result.failure.kind == "hang":
                return result
        raise NoRoom(CROWDED)

    def _judge(
        self, checked: Property, call: Call, verdict: Verdict, seconds: float | None = None
    ) -> CallResult:
        if not self.may_fault and self._faults_gpu(checked, call):
            raise Unsupported(FAULTS_NOT_ALLOWED)
        if self._hangs >= _HANGS_IN_A_ROW:
            self.health.examine()
            raise Unfit(f"{self.subsystem.name} hung in {self._hangs} calls in a row", whole_device=False)
        kind, output, observation = "wrong", "", None
        try:
            observation = self._run(checked.run, call, self.host, checked.worker(call), seconds)
        except Unsupported:
            if checked.stateful:
                self.retire_worker(checked, call)
            raise
        except WorkerFailure as failure:
            kind, output = failure.kind, failure.output
            if checked.stateful:
                self.retire_worker(checked, call)
            if kind == "crash" and checked.on_crash:
                checked.on_crash(call, str(failure), verdict)
            else:
                verdict.count(verdict.fail(Mismatch(kind, f"{kind}: {failure}")), "checks")
        self._hangs = self._hangs + (seconds is None) if kind == "hang" else 0
        if observation is not None:
            try:
                checked.judge(call, observation, verdict)
            except (Unsupported, Unfit):
                raise
            except Exception as error:
                if not verdict.mismatches:
                    kind, output = "unjudged", traceback.format_exc()
                    verdict.mismatches.append(Mismatch(kind, f"the result could not be judged: {error!r}"))
        if not verdict.mismatches:
            return CallResult(verdict.tally)
        if checked.stateful:
            self.retire_worker(checked, call)
        defects = sorted(verdict.inactive), sorted(verdict.beyond_ceiling)
        return CallResult(
            verdict.tally, Failure(call, kind, verdict.mismatches, output, observation, *defects)
        )

    def probe(self, run: Run, call: Call, spec: WorkerSpec = _ANY_WORKER, /) -> Observation:
        seconds = max(LEAST_SECONDS, self.call_timeout)
        return self._run(run, call, self.device.host(), replace(spec, fresh=True), seconds)

    def _run(self, run: Run, call: Call, host: Host, spec: WorkerSpec, seconds: float | None) -> Observation:
        seconds = seconds or self.call_timeout
        arguments = run, call, host, spec, self.device.has_torch, seconds, self.subsystem.name
        try:
            return self.health.with_room(partial(self.workers.run, *arguments), spec)
        except WorkerFailure as failure:
            if failure.kind == "killed":
                raise Unfit(str(failure)) from failure
            raise
