"""Runs a call in a worker and checks its observation, taking known defects into account."""

import pickle
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, partial
from pathlib import Path

from gpucts.devices import Device
from gpucts.engine.declines import Declined, run_accepted_parts
from gpucts.engine.defect_reproducers import DefectReproducers
from gpucts.engine.hangs import Hangs, KnownHang
from gpucts.engine.health import GPU_MEMORY_TAKEN, LEAST_SECONDS, Health, NotEnoughMemory, Unusable
from gpucts.engine.pool import Workers
from gpucts.engine.results import CallResult, Failure
from gpucts.host import Call, Host, Observation, Unsupported
from gpucts.known.entries import KnownDefect
from gpucts.regions import LazyFacts
from gpucts.registry import cases_folder, subsystem_named
from gpucts.subsystem import Property, Subsystem, Support
from gpucts.tally import Tally
from gpucts.util.files import locked, write_atomically
from gpucts.util.text import printable
from gpucts.verdict import Mismatch, Verdict
from gpucts.workers import Run, WorkerFailure, WorkerSpec

FAULTS_NOT_ALLOWED = "it faults the GPU on purpose; on a dedicated machine, add --allow-gpu-faults"

_ANY_WORKER = WorkerSpec()
_TRIES_ON_A_FULL_GPU = 5
_HANGS_IN_A_ROW = 4
"""After this many hangs in a row, the subsystem is given up unless it still answers some other input."""
_HANG_SECONDS_WHILE_SHRINKING = 2


class Wait(Enum):
    """How long a call may go unanswered before it counts as a hang."""

    USUAL = auto()
    """The call timeout, or less if it is stuck at a `KnownHang`."""
    WHOLE = auto()
    """The call timeout, as in a replay."""
    BRIEF = auto()
    """For shrinking a hang."""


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
    """Whether calls may fault a GPU on purpose. If not, a known defect that faults is assumed present."""
    verdict_type: type[Verdict] = Verdict
    switched_off: Sequence[KnownDefect] = ()
    """Known defects that are disabled, as by --no-known. They still tell which calls would fault the GPU."""

    def __post_init__(self) -> None:
        self._keep_own_implementations()
        self._all_known = [defect for defect in self.known if defect.covers(self.device)]
        self.known = self._known_in_this_subsystem()
        self.reproducers = self._reproducers_of_known_defects()
        self.health = Health(self.workers, self.device, self.call_timeout)
        self._other_testers: dict[str, Tester] = {}
        self._hangs_in_a_row = 0
        self._hangs = Hangs(self.scratch and self.scratch / f"hangs-{self.device.slug}-{self.subsystem.name}")

    def _keep_own_implementations(self) -> None:
        """Finds the user's functions that this subsystem checks. torch's known defects do not cover those."""
        given = self.device.implementations
        own = {name: given[name] for name in self.subsystem.replaceable if name in given}
        self.device = replace(self.device, implementations={**self.subsystem.implementations, **own})
        if self.device.implementations:
            of_torch = {d.source for d in self.known if Path(d.source).is_relative_to(cases_folder())}
            self.switched_off = [*self.switched_off, *(d for d in self.known if d.source in of_torch)]
            self.known = [defect for defect in self.known if defect.source not in of_torch]

    def _known_in_this_subsystem(self) -> list[KnownDefect]:
        """Returns its own known defects, and those of other subsystems that also show in this one."""
        return [seen for defect in self._all_known if (seen := defect.as_seen_in(self.subsystem.name))]

    def _reproducers_of_known_defects(self) -> DefectReproducers:
        shared_results = self.scratch and self.scratch / f"known-{self.device.slug}-{self.subsystem.name}"
        return DefectReproducers(
            self.subsystem,
            self.known,
            self._check_ruling_out_host,
            self.retire_worker,
            shared_results,
            self._present_in_other_subsystem,
        )

    def _present_in_other_subsystem(self, defect: KnownDefect) -> bool:
        """Returns whether a known defect is present, if its reproducer belongs to another subsystem."""
        if (name := defect.subsystem) not in self._other_testers:
            own = [each for each in self._all_known if each.subsystem == name]
            self._other_testers[name] = replace(self, subsystem=subsystem_named(name), known=own)
        other = self._other_testers[name]
        with suppress(Unusable):  # that subsystem's own cases report it
            if not other.support.unavailable:
                return other.reproducers.is_present(
                    next(each for each in other.known if each.id == defect.id)
                )
        return True

    @cached_property
    def support(self) -> Support:
        """The result of the subsystem's feature probe. Raises Unusable if the probe fails."""
        if self.subsystem.needs_torch and not self.device.has_torch:
            return Support("it needs torch, which --driver-library leaves out because torch loads its own")
        support = self._probe_features_once(self.scratch) if self.scratch else self._probe_features()
        if isinstance(support, WorkerFailure):
            self.health.examine()
            message = f"the feature probe of {self.subsystem.name} failed: {support}\n{support.output}"
            raise Unusable(message.rstrip(), whole_device=False)
        cannot = {**support.cannot, **support.missing}
        can = support.can or [name for name in self.subsystem.features if name not in cannot]
        return replace(support, can=can, cannot=cannot, stand_in=support.stand_in or self.device.stand_in)

    def _probe_features(self) -> Support | WorkerFailure:
        try:
            return self.subsystem.survey(self.device, self.probe)
        except WorkerFailure as failure:
            return failure
        except Unsupported as reason:
            return Support(str(reason))

    def _probe_features_once(self, folder: Path) -> Support | WorkerFailure:
        """Creating a context is slow, so one process runs the probe and the others read its result."""
        path = folder / f"features-{self.device.slug}-{self.subsystem.name}"
        with locked(path.with_suffix(".lock")):
            support = pickle.loads(path.read_bytes()) if path.exists() else self._probe_features()
            with suppress(OSError):  # on a full disk, each process runs its own probe
                write_atomically(path, pickle.dumps(support))
        return support

    @property
    def may_fault(self) -> bool:
        """Whether calls may fault on purpose. That is always safe on the CPU, or a stand-in without MPS."""
        device = self.device
        return self.allow_faults or device.backend == "cpu" or bool(device.stand_in and not device.mps)

    @property
    def host(self) -> Host:
        support, known = self.support, tuple(defect.id for defect in self.known)
        return self.device.host(findings=dict(support.findings), cannot=dict(support.cannot), known=known)

    def attempt(self, checked: Property, call: Call) -> CallResult:
        """Runs and checks a call. Raises Unusable or NotEnoughMemory if a failure is the host's fault."""

        def run(call: Call) -> CallResult:
            return self.steered(checked, call) or self._check_ruling_out_host(
                checked, call, self._verdict(checked, call)
            )

        return run_accepted_parts(checked, call, self.device.implementations, run)

    def repeat(self, checked: Property, call: Call, wait: Wait = Wait.WHOLE) -> CallResult:
        """Like `attempt`, but without the health check after an error. For shrinking and confirming."""

        def run(call: Call) -> CallResult:
            verdict = self._verdict(checked, call)()
            return self.steered(checked, call) or self._check(checked, call, verdict, wait)

        return run_accepted_parts(checked, call, self.device.implementations, run)

    def retire_worker(self, checked: Property, call: Call) -> None:
        self.workers.retire(self.subsystem.name, checked.worker(call))

    def steered(self, checked: Property, call: Call) -> CallResult | None:
        """Returns a result if the call must not run, because it would trigger a known defect."""
        facts = LazyFacts(checked.facts(call))
        for defect in self.known:
            if (
                defect.ceiling.steer
                and defect.region.holds(facts).any()
                and self.reproducers.is_present(defect)
            ):
                return CallResult(Tally(steered=Counter([defect.id])))
        return None

    def _faults_gpu(self, checked: Property, call: Call) -> bool:
        def reproducer_faults(defect: KnownDefect) -> bool:
            return self.subsystem.property_named(defect.witness_property).faults_gpu(defect.witness, backend)

        backend = self.device.backend
        return checked.faults_gpu(call, backend) or any(
            reproducer_faults(defect) and defect.region.holds(LazyFacts(checked.facts(call))).any()
            for defect in self.switched_off
            if defect.ceiling.steer and defect.subsystem == self.subsystem.name and defect.covers(self.device)
        )

    def _verdict(self, checked: Property, call: Call) -> Callable[[], Verdict]:
        return partial(self.verdict_type, checked.facts(call), self.known, self.reproducers.is_present)

    def _check_ruling_out_host(
        self, checked: Property, call: Call, verdict: Callable[[], Verdict]
    ) -> CallResult:
        """Checks the device after an error: a full GPU causes unrelated errors, and a dead one fails all."""
        for _ in range(_TRIES_ON_A_FULL_GPU):
            result = self._check(checked, call, verdict())
            if not result.failure or result.failure.kind in ("wrong", "unjudged"):
                return result
            if not self.health.was_full() or result.failure.kind == "hang":
                return result
        raise NotEnoughMemory(GPU_MEMORY_TAKEN)

    def _check(self, checked: Property, call: Call, verdict: Verdict, wait: Wait = Wait.USUAL) -> CallResult:
        if not self.may_fault and self._faults_gpu(checked, call):
            raise Unsupported(FAULTS_NOT_ALLOWED)
        if self._hangs_in_a_row >= _HANGS_IN_A_ROW:
            self._give_up_unless_it_answers()
        kind, output, observation = "wrong", "", None
        try:
            observation = self._run_waiting(checked, call, wait)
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
        if kind != "hang":
            self._hangs_in_a_row = 0
        elif wait is not Wait.BRIEF:
            self._hangs_in_a_row += 1
            self._hangs.note_hang(checked.operation(call), output)
        if observation is not None and self.device.implementations:
            if "declined" in observation:
                raise Declined(printable(observation["declined"]))
            verdict.tally.implementations.update(observation["implementations"])
        if observation is not None:
            try:
                checked.judge(call, observation, verdict)
            except (Unsupported, Unusable):
                raise
            except Exception as error:
                if not verdict.mismatches:
                    kind, output = "unjudged", traceback.format_exc()
                    verdict.mismatches.append(Mismatch(kind, f"the result could not be checked: {error!r}"))
        if not verdict.mismatches:
            if not self._hangs.has_passing_input and observation and self._is_plain(checked, call):
                self._hangs.note_pass(checked.name, call)
            return CallResult(verdict.tally)
        if checked.stateful:
            self.retire_worker(checked, call)
        defects = sorted(verdict.inactive), sorted(verdict.beyond_ceiling)
        return CallResult(
            verdict.tally, Failure(call, kind, verdict.mismatches, output, observation, *defects)
        )

    def _run_waiting(self, checked: Property, call: Call, wait: Wait) -> Observation:
        spec, operation = checked.worker(call), checked.operation(call)
        seconds, known_hang = self.call_timeout, None
        if wait is Wait.BRIEF:
            seconds = min(seconds, _HANG_SECONDS_WHILE_SHRINKING)
            known_hang = self._hangs.known_while_shrinking(operation, self.device.backend != "cpu")
        elif wait is Wait.USUAL and not spec.exclusive and not spec.is_large:
            known_hang = self._hangs.known(operation, seconds)
        return self._run(checked.run, call, self.host, spec, seconds, known_hang)

    def _give_up_unless_it_answers(self) -> None:
        """Raises Unusable if all of the subsystem hangs, and not only the inputs of the last few cases."""
        self.health.examine()
        for checked, call in self._control_inputs():
            try:
                self.run_unchecked(checked, call)
            except Unsupported:
                continue
            except WorkerFailure as failure:
                if failure.kind == "hang":
                    continue
            self._hangs_in_a_row = 0
            return
        message = f"{self.subsystem.name} hung on {self._hangs_in_a_row} inputs in a row"
        raise Unusable(message, whole_device=False)

    def _control_inputs(self) -> Iterator[tuple[Property, Call]]:
        """Yields an input that passed earlier, then one for each operation that has not hung.

        No input need have passed yet, so the latter are reproducers of harmless known defects.
        """
        if passed := self._hangs.passing_input():
            yield self.subsystem.property_named(passed[0]), passed[1]
        by_operation: dict[str, tuple[Property, Call]] = {}
        for defect in (*self.known, *self.switched_off):
            if defect.subsystem == self.subsystem.name and not defect.ceiling.steer:
                checked, call = self.subsystem.property_named(defect.witness_property), defect.witness
                operation = checked.operation(call)
                if operation and not self._hangs.lines(operation) and self._is_plain(checked, call):
                    by_operation.setdefault(operation, (checked, call))
        yield from by_operation.values()

    def _is_plain(self, checked: Property, call: Call) -> bool:
        """Returns whether this is an eager call that does not fault on purpose."""
        return checked.in_eager(call) is None and not checked.faults_gpu(call, self.device.backend)

    def run_unchecked(self, checked: Property, call: Call) -> Observation:
        """Runs a call that has run before, in a new worker. It may raise WorkerFailure."""
        return self._run(checked.run, call, self.host, replace(checked.worker(call), fresh=True), None)

    def probe(self, run: Run, call: Call, spec: WorkerSpec = _ANY_WORKER, /) -> Observation:
        seconds = max(LEAST_SECONDS, self.call_timeout)
        return self._run(run, call, self.device.host(), replace(spec, fresh=True), seconds)

    def _run(
        self,
        run: Run,
        call: Call,
        host: Host,
        spec: WorkerSpec,
        seconds: float | None,
        known_hang: KnownHang | None = None,
    ) -> Observation:
        seconds = seconds or self.call_timeout
        arguments = run, call, host, spec, self.device.has_torch, seconds, self.subsystem.name
        try:
            return self.health.with_room(partial(self.workers.run, *arguments, known_hang=known_hang), spec)
        except WorkerFailure as failure:
            if failure.kind == "killed":
                raise Unusable(str(failure)) from failure
            raise
