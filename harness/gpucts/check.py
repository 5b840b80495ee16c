"""The `check` fixture, through which a case runs its inputs, and which assembles the case's result."""

import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import pytest
from msgspec.structs import replace as replace_fields

from gpucts.diagnosis import evidence
from gpucts.diagnosis.causes import Cause
from gpucts.diagnosis.message import annotated, error_of, explain, outcome_of
from gpucts.engine import overdue
from gpucts.engine.defect_reproducers import hiding, met_by_workaround
from gpucts.engine.results import CallResult, Failure
from gpucts.engine.search import Finding, Search
from gpucts.engine.search_pass import SearchPass
from gpucts.engine.settings import Settings
from gpucts.engine.tester import Tester
from gpucts.host import Call, Unsupported
from gpucts.known.entries import KnownDefect
from gpucts.record import TOO_LITTLE_CHECKED, CaseResult, Outcome, report_name
from gpucts.reports import replays
from gpucts.reports.causes import cause_of
from gpucts.reports.coverage import feature_name
from gpucts.reports.delivery import Delivery, Notice
from gpucts.repro.reproducer import Reproducer
from gpucts.search import Source
from gpucts.subsystem import Property, Support
from gpucts.tally import Tally
from gpucts.util.text import counted
from gpucts.verdict import Mismatch

_SECONDS_BETWEEN_REPORTS = 2
_SECONDS_FOR_A_SCRIPT = 10
_GROSS_ERROR = 0.5
_UNFINISHED = "not finished: the run ended first"
_AS_FOUND = "this is the input as found, before this was shrunk and confirmed"
_LEFT_MODE = "it was found in this case's mode, but a plain eager call fails in the same way"


@dataclass(frozen=True)
class Examples:
    """How many inputs to generate in each profile, before --scale is applied."""

    smoke: int
    nightly: int
    gpu_nightly: int | None = None


class Check:
    """The fixture that every case takes. Call it with a property and the inputs to try."""

    def __init__(
        self,
        case: str,
        settings: Settings,
        tester: Tester,
        cpu: Callable[[], Tester | None],
        this_pass: SearchPass | None = None,
        send: Callable[[Delivery | Notice], None] = lambda delivery: None,
    ) -> None:
        """`send` passes interim results to the reports."""
        self.device, self._pass, self._send = tester.device, this_pass or SearchPass(), send
        self.profile = "smoke" if settings.duration and not self._pass.number else settings.profile
        self._began = self._last_sent = time.monotonic()
        self._waited_before = tester.health.waited
        self._settings, self._tester, self._cpu = settings, tester, cpu
        self._tally = self._pass.tally
        self._result = CaseResult(case, Outcome.PASSED)
        self.support = Support()
        self._files: dict[str, str | bytes] = {}
        self._searches = 0
        self._cause: Cause | None = None

    @property
    def seed(self) -> int:
        """A seed for the case's own random choices, derived from the run's seed and the case's id."""
        return self._settings.seed << 32 | zlib.crc32(self._result.id.encode()) + (self._pass.number << 160)

    @property
    def has_too_little(self) -> bool:
        """Whether the case, if it ended now, would be an error for having checked too little."""
        return not self._tally.suffices and _outcome_of_too_little(self._tally)[0] is Outcome.ERROR

    @property
    def unrun(self) -> list[str]:
        """The reasons why some of the inputs so far could not be run."""
        return [*self._tally.unrun]

    def begin(self) -> None:
        self.support = self._tester.support
        if self.support.unavailable:
            self._result.unavailable = True
            pytest.skip(self.support.unavailable)

    def needs(self, *features: str) -> None:
        """Skips the case, with the feature probe's reason, if the device lacks one of these features."""
        try:
            self._tester.host.need(*features)
        except Unsupported as reason:
            pytest.skip(str(reason))
        self._tally.features.update(features)

    def is_steered(self, checked: Property, call: Call) -> bool:
        """Returns whether this call would be avoided because it triggers a known defect."""
        return self._tester.steered(checked, call) is not None

    def __call__(
        self,
        checked: Property,
        source: Source | None = None,
        examples: Examples | None = None,
        *,
        fixed: Iterable[Call] = (),
        steps: int = 50,
        declined: int = 0,
    ) -> None:
        """Tries the fixed calls, then generated ones. The first failure ends the case.

        `declined` raises the limit on the generated inputs that a user's function may decline.
        """
        __tracebackhide__ = True
        report, this_pass = partial(self._report_progress, checked), self._pass
        watch = partial(self._watch, checked)
        seconds, is_first = self._settings.shrink_seconds, partial(self._is_first_of_its_cause, checked)
        search = Search(self._tester, checked, self._tally, seconds, this_pass, report, watch, is_first)
        this_pass.generates |= source is not None
        self._searches += 1
        seed = self._settings.seed << 32 | zlib.crc32(f"{self._result.id} {self._searches}".encode())
        try:
            search.try_each(fixed if this_pass.number < 2 else ())  # the second pass has the nightly ones
            if source is not None:
                assert examples, "generated calls need a number of examples"
                search.generate(
                    source, self._count(examples), steps, seed + (this_pass.number << 160), declined
                )
        except Unsupported as reason:
            pytest.skip(str(reason))
        if self._cause:
            finding = self._investigate(search, self._cause)
            self._fail(checked, finding, shrunk_in=self._cause.shrunk_in)

    def witness(self, defect: KnownDefect) -> None:
        """Runs a known defect's reproducer, to see whether the defect is still there."""
        self._result.defect = defect.id
        checked = self._tester.subsystem.property_named(defect.witness_property)
        if self._settings.profile == "smoke" and (slow := checked.slow(defect.witness)):
            pytest.skip(slow)
        applies = any(defect is entry for entry in self._tester.known)
        try:
            reproducers, attempt = self._tester.reproducers, self._tester.attempt
            result = reproducers.result(defect) if applies else attempt(checked, defect.witness)
        except Unsupported as reason:
            pytest.skip(str(reason))
        self._tally.add(
            replace(result.tally, regimes=Counter())
        )  # only generated inputs reach coverage goals
        self._result.summary = f"{defect.summary} ({defect.link})" if defect.link else defect.summary
        about = f"{defect.id}: {self._result.summary}"
        if result.failure:
            why = f"it fails because {self._why_not_expected(defect, result.failure, applies)}"
            finding = Finding(evidence.about(result.failure, defect), 1, 1)
            # One fault can hang many reproducers, and trying a script for each would take a whole timeout.
            is_repeat = result.failure.kind == "hang" and self._cause_of(checked, result.failure).shrunk_in
            self._fail(checked, finding, [f"known defect {about}"], [why], defect, try_script=not is_repeat)
        self._result.input = checked.describe(defect.witness)
        backend = self.device.backend
        if defect.id in result.tally.excused:
            first_seen = f"; not seen on {backend} before" if backend in defect.unobserved else ""
            self._check_workaround(defect)
            self._conclude(Outcome.KNOWN, f"known defect {about}{first_seen}")
            saved = self._reproducer(checked, defect.witness, self._result.message)
            self._result.reproducer = self._path_in("known")
            self._files[self._result.reproducer] = replace_fields(saved, grant_known=False).to_json()
        elif others := hiding(defect, result):
            pytest.skip(f"its reproducer is also covered by {', '.join(others)}, which would hide a fix")
        elif not (result.tally.judged or result.tally.results):
            nothing = "the known defect's reproducer checked nothing"
            if result.tally.unrun:
                pytest.skip(result.tally.unrun.most_common(1)[0][0])
            if backend in defect.unobserved:
                pytest.skip(f"{nothing}, and the defect was never seen on {backend}")
            self._conclude(Outcome.ERROR, nothing)
        elif not defect.covers(self.device):
            self._conclude(Outcome.PASSED, f"absent, as it should be in this release: {about}")
        elif backend in defect.unobserved:
            self._conclude(Outcome.PASSED, f"absent here, and not seen on {backend} yet: {about}")
        else:
            self._conclude(Outcome.FIXED, f"fixed, or absent on this device: {about}")

    def _check_workaround(self, defect: KnownDefect) -> None:
        """Runs the workaround's call, if there is one. An unrelated known defect leaves it undecided."""
        if not defect.workaround_call:
            return
        name, call = defect.workaround_call
        checked = self._tester.subsystem.property_named(name)
        if self._settings.profile == "smoke" and checked.slow(call):
            return
        broken = f"the workaround for known defect {defect.id} does not work: {defect.advice.workaround}"
        tally = Tally()
        search = Search(self._tester, checked, tally, shrink_seconds=0)
        search.try_each([call])
        if finding := search.conclude():
            self._fail(checked, finding, suite_notes=[broken])
        known, backend = self._tester.known, self.device.backend
        undoing, unrelated = met_by_workaround(defect, CallResult(tally), known, backend)
        if unrelated and not undoing:
            tally.unrun[f"it runs into known defect {', '.join(unrelated)}"] += 1
        if tally.unrun:
            self._tally.unrun.update(f"the workaround's call: {reason}" for reason in tally.unrun)
            return
        if undoing:
            problem = f"its call runs into known defect {', '.join(undoing)}"
        elif tally.too_many_weak or not (tally.results or tally.judged):
            problem = "none of its call's results could be checked"
        else:
            self._result.workaround_passed = True
            return
        self._conclude(Outcome.FAILED, f"{broken}\n{problem}:\n{checked.describe(call)}")
        pytest.fail(self._result.message, pytrace=False)

    def _why_not_expected(self, defect: KnownDefect, failure: Failure, applies: bool) -> str:
        """Explains why the failure of a known defect's reproducer is not an expected failure."""
        if not applies:
            return "--no-known is set" if defect.covers(self.device) else "this version should not have it"
        if defect.id in failure.beyond_ceiling:
            return (
                "the result is worse than this known defect allows; milder ones are still expected failures"
            )
        if self._tester.reproducers.is_present(defect):
            return "of something that this known defect does not describe, so the defect still applies"
        return "the wrong result is outside the inputs that this known defect covers"

    def deliver(self, outcome: Outcome, message: str, seconds: float) -> Delivery:
        """Completes the result. pytest's outcome and message count unless the case has reached its own."""
        result, tally = self._result, self._tally
        if result.outcome is Outcome.PASSED and outcome is not Outcome.PASSED:
            self._conclude(outcome, message)
        elif result.outcome is Outcome.PASSED and not result.defect and not tally.suffices:
            # A later pass may be cut short. Reporting it as a skip leaves the first pass's result in place.
            outcome, message = (Outcome.SKIPPED, "") if self._pass.number else _outcome_of_too_little(tally)
            self._conclude(outcome, message)
            if outcome is Outcome.ERROR:
                result.cause = TOO_LITTLE_CHECKED
        # Waiting for the GPU's lock does not count, or one slow call would make other cases look slow.
        self._pass.seconds -= min(seconds, self._tester.health.waited - self._waited_before)
        result = self._with_totals(result, seconds)
        regimes = dict.fromkeys(() if result.unavailable else self.support.regimes, 0) | tally.regimes
        lacks = {"lacks": ", ".join(self.support.cannot)} if self.support.cannot else {}
        problems = {
            f"missing.{result.subsystem}.{feature_name(feature)}": f"{feature} is missing: {reason}"
            for feature, reason in self.support.missing.items()
        }
        findings = {**self.support.findings, **lacks}
        return Delivery(result, findings, dict(regimes), tally.maps, self._files, problems)

    def _with_totals(self, result: CaseResult, seconds: float) -> CaseResult:
        tally = self._tally
        return replace(
            result,
            judged=dict(tally.judged),
            excused=dict(tally.excused),
            steered=dict(tally.steered),
            unrun=dict(tally.unrun + tally.declined),
            implementations={name: tally.implementations[name] for name in self.device.implementations},
            lacked_room=tally.lacked_room,
            seconds=round(self._pass.seconds + seconds, 3),
            examples=tally.examples,
            weak=tally.weak,
            worst=tally.worst,
            costs=dict(tally.costs),
            features=sorted(set(map(feature_name, tally.features))),
            behaviour={question: " | ".join(sorted(seen)) for question, seen in tally.behaviour.items()},
            stand_in=self.support.stand_in,
        )

    def _report_progress(self, checked: Property, failure: Failure | None) -> None:
        """Sends the totals so far, and any failure at once, so that they survive if the run is stopped."""
        now = time.monotonic()
        if failure:
            self._send(self._as_found(checked, failure))
        elif now - self._last_sent >= _SECONDS_BETWEEN_REPORTS and not self._pass.number:
            self._last_sent = now
            result = replace(self._result, outcome=Outcome.NOT_RUN, message=_UNFINISHED, cause="not run")
            self._send(Delivery(self._with_totals(result, now - self._began), interim=True))

    def _as_found(self, checked: Property, failure: Failure) -> Delivery:
        """Returns the result to keep if the run ends before this failure has been shrunk."""
        message = explain(checked, self.device, failure, [_AS_FOUND])
        path = self._path_in("failures")
        content = annotated(self._reproducer(checked, failure.call, message), checked, failure).to_json()
        result = self._with_totals(self._described(checked, failure), time.monotonic() - self._began)
        result = replace(result, outcome=outcome_of(failure), message=message, reproducer=path)
        return Delivery(result, files={path: content}, interim=True)

    def _watch(self, checked: Property, call: Call) -> AbstractContextManager[None]:
        def as_hang(seconds: float) -> Delivery:
            mismatch = Mismatch("hang", f"hang: no answer for over {seconds:.0f} s when the duration ended")
            return self._as_found(checked, Failure(call, "hang", [mismatch]))

        if not (duration := self._settings.duration):
            return nullcontext()
        return overdue.watching(self._tester, self._pass, duration, as_hang, self._send)

    def _described(self, checked: Property, failure: Failure) -> CaseResult:
        cause = f"{checked.name}: " + " ".join(dict.fromkeys(failure.signature))
        result = replace(self._result, input=checked.describe(failure.call), cause=cause)
        return replace(result, error=error_of(failure), severity=failure.mismatches[0].severity)

    def _cause_of(self, checked: Property, failure: Failure) -> Cause:
        """Splits the reports' causes further, so that defects which only look alike are each shrunk."""
        shown = cause_of(replace(self._described(checked, failure), defect=None))
        operation, problem = checked.operation(failure.call), type(failure.mismatches[0].problem).__name__
        # A crash or a hang says little about itself. In a mode, it is shrunk to an eager call if it can be.
        place = (operation or checked.name) if failure.loses_worker else operation
        in_mode = not failure.loses_worker and checked.in_eager(failure.call) is not None
        # A user's own function often has several bugs, and a rounding error must not hide a gross one.
        is_gross = bool(self.device.implementations) and failure.mismatches[0].severity > _GROSS_ERROR
        is_reproducer = bool(self._result.defect)
        where = self.device.backend, self._result.subsystem, place, in_mode, is_reproducer
        key = repr((where, shown, problem, is_gross))
        return Cause(self._tester.scratch, key, f"{self._result.id} on {self.device.slug}")

    def _is_first_of_its_cause(self, checked: Property, failure: Failure) -> bool:
        self._cause = self._cause_of(checked, failure)
        return not self._cause.shrunk_in

    def _investigate(self, search: Search, cause: Cause) -> Finding:
        """Shrinks the failure unless another case does so for its cause."""
        if cause.shrunk_in:
            finding = search.as_found(repeat_hang=not cause.always_repeats)
            if finding.tries > 1:
                cause.note(finding.flaky)
            if cause.shrunk_in:
                return finding
        shrunk = search.conclude()
        assert shrunk
        cause.note(shrunk.flaky)
        return shrunk

    def _count(self, examples: Examples) -> int:
        count = examples.smoke if self.profile == "smoke" else examples.nightly
        if self.profile == "nightly" and self.device.backend != "cpu" and not self.support.stand_in:
            count = examples.gpu_nightly or count
        return max(1, round(count * self._settings.scale))

    def _conclude(self, outcome: Outcome, message: str) -> None:
        self._result.outcome, self._result.message = outcome, message

    def _fail(
        self,
        checked: Property,
        finding: Finding,
        notes: Sequence[str] = (),
        suite_notes: Sequence[str] = (),
        defect: KnownDefect | None = None,
        *,
        shrunk_in: str = "",
        try_script: bool = True,
    ) -> None:
        """Saves the failure and its script, and ends the case. A bug report leaves out the `suite_notes`."""
        failure = finding.failure
        if shrunk_in:
            suite_notes = [f"not shrunk: {shrunk_in} has the same cause. Run this case alone to shrink it"]
        elif finding.left_mode:
            suite_notes = [_LEFT_MODE]
        notes = [*notes, *suite_notes, *self._notes_on(finding)]
        try_script = try_script and not shrunk_in
        # A flaky input may pass elsewhere by chance.
        if not finding.flaky and (try_script or not failure.loses_worker):
            notes += evidence.opinions(checked, failure, self._tester, self._cpu())
        tries = 3 if finding.flaky else 1
        if not try_script or self._pass.left <= _SECONDS_FOR_A_SCRIPT:
            tries = 0
        files, script_notes = evidence.short_script(checked, failure, self._tester, tries)
        notes += script_notes
        path = self._path_in("failures")
        replay = replays.arguments(self._settings.report_dir / path, self._settings.replay_options)
        message = explain(checked, self.device, failure, [*notes, replays.note(replay)])
        files = files or evidence.full_script(checked, failure, self._tester, message)

        saved = self._reproducer(checked, failure.call, explain(checked, self.device, failure, notes))
        saved = annotated(
            saved, checked, failure, [*suite_notes, *script_notes, replays.note(replay)], defect
        )
        if finding.flaky:
            saved = replace_fields(saved, flaky=(finding.hits, finding.tries))
        self._files[path] = saved.to_json()
        self._files |= {path.removesuffix(".json") + suffix: content for suffix, content in files.items()}
        self._result = replace(
            self._described(checked, failure), reproducer=path, replay=replay, shrunk_in=shrunk_in
        )
        self._conclude(Outcome.FLAKY if finding.flaky else outcome_of(failure), message)
        pytest.fail(message, pytrace=False)

    def _notes_on(self, finding: Finding) -> Iterator[str]:
        if finding.flaky:
            otherwise = f", and in another way in {finding.others}" if finding.others else ""
            yield f"flaky: this input failed in {finding.hits} of {finding.tries} runs{otherwise}"
        if self.support.stand_in:
            yield f"ran on a stand-in: {self.support.stand_in}"

    def _reproducer(self, checked: Property, call: Call, message: str) -> Reproducer:
        return Reproducer(
            case=self._result.id,
            subsystem=self._tester.subsystem.name,
            property=checked.name,
            device=self.device.name,
            message=message,
            environment=self.device.environment,
            grant_known=self._settings.grant_known,
            call=call,
        )

    def _path_in(self, folder: str) -> str:
        """Returns the path of this case's reproducer, relative to the report folder."""
        return f"{folder}/{report_name(self._settings.label, self.device.slug)}/{self._result.id}.json"


def _outcome_of_too_little(tally: Tally) -> tuple[Outcome, str]:
    """Returns the outcome of a case that found nothing wrong, but checked too little to pass."""
    share = "nearly every" if tally.calls_judged else "every"
    unchecked = tally.examples - tally.calls_judged
    if tally.excused and unchecked >= tally.steered.total() + tally.unrun.total():
        defects = ", ".join(tally.excused)
        return Outcome.KNOWN, f"{share} result was an expected failure, covered by known defect {defects}"
    if tally.steered.total() > max(unchecked, tally.unrun.total()):
        defects = ", ".join(tally.steered)
        return Outcome.SKIPPED, f"not run, because {share} input would trigger known defect {defects}"
    if tally.unrun and tally.unrun.total() >= unchecked:
        return Outcome.SKIPPED, tally.unrun.most_common(1)[0][0]
    if tally.declined and not tally.results:
        return Outcome.SKIPPED, tally.declined.most_common(1)[0][0]
    if not tally.results:
        return Outcome.ERROR, "the case checked nothing"
    if tally.too_many_weak:
        return Outcome.ERROR, (
            f"the case checked too little: {counted(tally.results, 'result')}, against {tally.weak:,} whose "
            "tolerance is too wide to count. A case passes only if at least 1% of its results count"
        )
    return Outcome.ERROR, (
        f"the case checked too little: {tally.calls_judged:,} of {counted(tally.inputs, 'input')}. "
        "A case passes only if at least 10% of its inputs could be checked"
    )
