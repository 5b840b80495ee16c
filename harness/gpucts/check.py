"""The `check` fixture: what a case calls, and where its result is put together."""

import shlex
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import pytest

from gpucts.diagnosis import evidence
from gpucts.diagnosis.message import explain, outcome_of
from gpucts.engine import overdue
from gpucts.engine.results import Failure
from gpucts.engine.search import Finding, Search
from gpucts.engine.search_pass import Turn
from gpucts.engine.settings import Settings
from gpucts.engine.tester import Tester
from gpucts.engine.witnesses import hiding
from gpucts.host import Call, Unsupported
from gpucts.known.entries import KnownDefect
from gpucts.record import CaseResult, Outcome, report_name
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
_UNFINISHED = "not finished: the run ended first"


@dataclass(frozen=True)
class Examples:
    """How many calls to generate, at scale 1."""

    smoke: int
    nightly: int
    gpu_nightly: int | None = None


class Check:
    def __init__(
        self,
        case: str,
        settings: Settings,
        tester: Tester,
        cpu: Callable[[], Tester | None],
        turn: Turn | None = None,
        send: Callable[[Delivery | Notice], None] = lambda delivery: None,
    ) -> None:
        """`send` takes what is known so far to the reports."""
        self.device, self._turn, self._send = tester.device, turn or Turn(), send
        self.profile = "smoke" if settings.duration and not self._turn.number else settings.profile
        self._began = self._last_sent = time.monotonic()
        self._waited_before = tester.health.waited
        self._settings, self._tester, self._cpu = settings, tester, cpu
        self._tally = self._turn.tally
        self._result = CaseResult(case, Outcome.PASSED)
        self.support = Support()
        self._files: dict[str, str | bytes] = {}
        self._searches = 0

    @property
    def seed(self) -> int:
        """For what a case chooses by itself. It follows from the run's seed and the case's id."""
        return self._settings.seed << 32 | zlib.crc32(self._result.id.encode()) + (self._turn.number << 160)

    @property
    def has_too_little(self) -> bool:
        """Whether the case, if it ended now, would be an error for having judged next to nothing."""
        return not self._tally.suffices and _no_pass(self._tally)[0] is Outcome.ERROR

    def begin(self) -> None:
        self.support = self._tester.support
        if self.support.unavailable:
            self._result.unavailable = True
            pytest.skip(self.support.unavailable)

    def needs(self, *features: str) -> None:
        """Skips the case, with the survey's reason, if the device lacks one of these."""
        try:
            self._tester.host.need(*features)
        except Unsupported as reason:
            pytest.skip(str(reason))
        self._tally.features.update(features)

    def is_steered(self, checked: Property, call: Call) -> bool:
        """Whether a known defect keeps this call from running, so that a planner can do without its like."""
        return self._tester.steered(checked, call) is not None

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
        report, turn = partial(self._report_progress, checked), self._turn
        watch = partial(self._watch, checked)
        search = Search(
            self._tester, checked, self._tally, self._settings.shrink_seconds, turn, report, watch
        )
        turn.generates |= source is not None
        self._searches += 1
        seed = self._settings.seed << 32 | zlib.crc32(f"{self._result.id} {self._searches}".encode())
        try:
            search.try_each(fixed if turn.number < 2 else ())  # the second turn has the profile's own
            if source is not None:
                assert examples, "generated calls need a number of examples"
                search.generate(source, self._count(examples), steps, seed + (turn.number << 160))
        except Unsupported as reason:
            pytest.skip(str(reason))
        if finding := search.conclude():
            self._fail(checked, finding, [])

    def witness(self, defect: KnownDefect) -> None:
        self._result.defect = defect.id
        checked = self._tester.subsystem.property_named(defect.witness_property)
        if self._settings.profile == "smoke" and (slow := checked.slow(defect.witness)):
            pytest.skip(slow)
        granted = any(defect is entry for entry in self._tester.known)
        try:
            witnesses, attempt = self._tester.witnesses, self._tester.attempt
            result = witnesses.result(defect) if granted else attempt(checked, defect.witness)
        except Unsupported as reason:
            pytest.skip(str(reason))
        self._tally.add(replace(result.tally, regimes=Counter()))  # a regime is the generators' to reach
        about = f"{defect.id}: {defect.summary}" + (f" ({defect.link})" if defect.link else "")
        if result.failure:
            if not granted:
                why = "--no-known is set" if defect.covers(self.device) else "this version should not have it"
            elif defect.id in result.failure.beyond_ceiling:
                why = "its witness is beyond the entry's ceiling; results under it stay excused"
            elif witnesses.grants(defect):
                why = "of something else than the entry describes, so the entry stays in force"
            else:
                why = "its witness is outside the entry's region"
            notes = [f"known defect {about}", f"it fails because {why}"]
            self._fail(checked, Finding(evidence.about(result.failure, defect), 1, 1), notes)
        self._result.input = checked.describe(defect.witness)
        if defect.id in result.tally.excused:
            backend = self.device.backend
            first_seen = f"; not seen on {backend} before" * (backend in defect.unobserved)
            self._conclude(Outcome.KNOWN, f"known defect {about}{first_seen}")
            self._save(checked, defect.witness, "known", self._result.message)
        elif others := hiding(defect, result):
            pytest.skip(f"the witness lies in the region of {', '.join(others)}, which would hide a fix")
        elif not (result.tally.judged or result.tally.results):
            if self.device.backend in defect.unobserved:
                pytest.skip(
                    f"the witness judged nothing, and the defect was never seen on {self.device.backend}"
                )
            self._conclude(Outcome.ERROR, "the witness judged nothing")
        elif not defect.covers(self.device):
            self._conclude(Outcome.PASSED, f"absent, as it should be in this release: {about}")
        elif self.device.backend in defect.unobserved:
            self._conclude(Outcome.PASSED, f"absent here, and not seen on {self.device.backend} yet: {about}")
        else:
            self._conclude(Outcome.FIXED, f"fixed, or absent on this device: {about}")

    def deliver(self, outcome: Outcome, message: str, seconds: float) -> Delivery:
        """Completes the result. pytest's outcome and message count unless the case has reached its own."""
        result, tally = self._result, self._tally
        if result.outcome is Outcome.PASSED and outcome is not Outcome.PASSED:
            self._conclude(outcome, message)
        elif result.outcome is Outcome.PASSED and not result.defect and not tally.suffices:
            # A later turn may be cut short, and the first has had its say.
            self._conclude(*((Outcome.SKIPPED, "") if self._turn.number else _no_pass(tally)))
        # Or one slow call would make every case that waited for it look slow.
        self._turn.seconds -= min(seconds, self._tester.health.waited - self._waited_before)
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
            unrun=dict(tally.unrun),
            lacked_room=tally.lacked_room,
            seconds=round(self._turn.seconds + seconds, 3),
            examples=tally.examples,
            weak=tally.weak,
            worst=tally.worst,
            features=sorted(set(map(feature_name, tally.features))),
            behaviour={question: " | ".join(sorted(seen)) for question, seen in tally.behaviour.items()},
            stand_in=self.support.stand_in,
        )

    def _report_progress(self, checked: Property, failure: Failure | None) -> None:
        """So that a run which is stopped keeps what this case has judged, and a failure that it has met."""
        now = time.monotonic()
        if failure:
            self._send(self._as_found(checked, failure))
        elif now - self._last_sent >= _SECONDS_BETWEEN_REPORTS and not self._turn.number:
            self._last_sent = now
            result = replace(self._result, outcome=Outcome.NOT_RUN, message=_UNFINISHED, cause="not run")
            self._send(Delivery(self._with_totals(result, now - self._began), interim=True))

    def _as_found(self, checked: Property, failure: Failure) -> Delivery:
        """What stands in the reports if nothing more is heard of this case."""
        message = explain(
            checked, self.device, failure, ["the run ended before this was shrunk and confirmed"]
        )
        path, content = self._reproducer(checked, failure.call, "failures", message)
        result = self._with_totals(self._described(checked, failure), time.monotonic() - self._began)
        result = replace(result, outcome=outcome_of(failure), message=message, reproducer=path)
        return Delivery(result, files={path: content}, interim=True)

    def _watch(self, checked: Property, call: Call) -> AbstractContextManager[None]:
        def as_hang(seconds: float) -> Delivery:
            mismatch = Mismatch("hang", f"hang: no answer for over {seconds:.0f} s when the duration ended")
            return self._as_found(checked, Failure(call, "hang", [mismatch]))

        if not (duration := self._settings.duration):
            return nullcontext()
        return overdue.watching(self._tester, self._turn, duration, as_hang, self._send)

    def _described(self, checked: Property, failure: Failure) -> CaseResult:
        cause = f"{checked.name}: " + " ".join(dict.fromkeys(failure.signature))
        return replace(self._result, input=checked.describe(failure.call), cause=cause)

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
            otherwise = f", and in another way in {finding.others}" * bool(finding.others)
            notes.append(f"flaky: this input failed in {finding.hits} of {finding.tries} runs{otherwise}")
        if self.support.stand_in:
            notes.append(f"ran on a stand-in: {self.support.stand_in}")
        if not finding.flaky:  # one right result elsewhere would say nothing
            notes += evidence.opinions(checked, failure, self._tester, self._cpu())
        tries = (3 if finding.flaky else 1) * (self._turn.left > _SECONDS_FOR_A_SCRIPT)
        files, drift = evidence.short_script(checked, failure, self._tester, tries)
        notes += drift
        diagnosis = explain(checked, self.device, failure, notes)
        hit_rate = (finding.hits, finding.tries) if finding.flaky else None
        stem = self._save(checked, failure.call, "failures", diagnosis, hit_rate)
        words = shlex.join([str(self._settings.report_dir / f"{stem}.json"), *self._settings.replay_options])
        message = explain(checked, self.device, failure, [*notes, f"replay: gpucts replay {words}"])
        files = files or evidence.full_script(checked, failure, self._tester, message)
        self._files |= {stem + suffix: content for suffix, content in files.items()}
        self._result = self._described(checked, failure)
        self._conclude(Outcome.FLAKY if finding.flaky else outcome_of(failure), message)
        pytest.fail(message, pytrace=False)

    def _save(
        self, checked: Property, call: Call, folder: str, message: str, flaky: tuple[int, int] | None = None
    ) -> str:
        path, content = self._reproducer(checked, call, folder, message, flaky)
        self._result.reproducer, self._files[path] = path, content
        return path.removesuffix(".json")

    def _reproducer(
        self, checked: Property, call: Call, folder: str, message: str, flaky: tuple[int, int] | None = None
    ) -> tuple[str, str]:
        """Its path in the report folder, and its content."""
        case, device = self._result.id, self.device
        grant_known = self._settings.grant_known and self._result.outcome is not Outcome.KNOWN
        names = case, self._tester.subsystem.name, checked.name, device.name
        saved = Reproducer(*names, message, device.environment, grant_known, call, flaky)
        return f"{folder}/{report_name(self._settings.label, device.slug)}/{case}.json", saved.to_json()


def _no_pass(tally: Tally) -> tuple[Outcome, str]:
    """The outcome of a case that found nothing wrong, having judged too little to tell."""
    share = "nearly every" if tally.calls_judged else "every"
    unjudged = tally.examples - tally.calls_judged
    if tally.excused and unjudged >= tally.steered.total() + tally.unrun.total():
        return Outcome.KNOWN, f"{share} result was excused by known defect {', '.join(tally.excused)}"
    if tally.steered.total() > max(unjudged, tally.unrun.total()):
        return Outcome.SKIPPED, f"{share} call was steered around {', '.join(tally.steered)}"
    if tally.unrun and tally.unrun.total() >= unjudged:
        return Outcome.SKIPPED, tally.unrun.most_common(1)[0][0]
    if not tally.results:
        return Outcome.ERROR, "the case judged nothing"
    amounts = f"{counted(tally.results, 'result')} from {counted(tally.examples, 'call')}"
    return Outcome.ERROR, f"the case judged next to nothing: {amounts}, and {tally.weak:,} weak"
