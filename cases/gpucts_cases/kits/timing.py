"""Timed cost cases: checks, describes, shrinks and scripts what worker/timing.py measured."""

import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import msgspec
import pytest

from gpucts.check import Check
from gpucts.figures import Figure
from gpucts.host import Call, Host, Observation
from gpucts.listing import Listing, NoListing
from gpucts.regions import Fact, Facts
from gpucts.subsystem import WHOLE_CARD, Property, Subsystem
from gpucts.verdict import Mismatch, Verdict
from gpucts.workers import Run, WorkerSpec, locate
from gpucts_cases.driver import ONE_STREAM
from gpucts_cases.kits.segments import UNSET_VARIABLES
from gpucts_cases.kits.shapes import Keys, list_of, shape
from gpucts_cases.kits.steps.bundle import helpers_for
from gpucts_cases.kits.steps.lines import indented
from gpucts_cases.kits.worker.timing import SIZE_FACTOR, Job, Sample, jobs_in, sizes_up_to
from gpucts_reference.problems import Problem

NIGHTLY_ONLY = "it measures time, with the GPU to itself, so it runs only in the nightly profile"
GROWTH_LIMIT = 4
"""A time may grow this many times more than the job needs, since caches hold less of a larger job."""
NOISE_LIMIT = 0.25
GPU_DELAY_LIMIT = 0.0003
"""A GPU that is left to one process finishes a trivial operation in a tenth of these seconds."""
WORKER = WorkerSpec(
    dict.fromkeys(UNSET_VARIABLES) | ONE_STREAM,
    exclusive=True,
    shares_at_first=True,
    patience=3,
    memory=2**30,
)

JobOf = Callable[[Call, Host], Job]
_SIZE = Annotated[int, msgspec.Meta(ge=SIZE_FACTOR, le=2**26)]
_ANY_HOST = Host("cuda")
"""A job's name and limits are the same on every device."""


@dataclass(frozen=True, kw_only=True)
class GrowsTooFast(Problem):
    quantity = "growth of time"
    growth: float
    """How many times longer the work takes at ten times the size."""
    allowed: float

    @property
    def excess(self) -> float:
        return self.growth / self.allowed

    def sentence(self) -> str:
        return (
            f"at {SIZE_FACTOR} times the size it takes {self.growth:.3g} times as long, "
            f"allowed {self.allowed:.3g}"
        )


@dataclass(frozen=True, kw_only=True)
class TooSlow(Problem):
    quantity = "time"
    ratio: float
    allowed: float
    yardstick: str

    @property
    def excess(self) -> float:
        return self.ratio / self.allowed

    def sentence(self) -> str:
        return f"it takes {self.ratio:,.0f} times as long as {self.yardstick}, allowed {self.allowed:,.0f}"


def assess(
    job: Job, size: int, samples: Sequence[Sequence[Sequence[float]]]
) -> tuple[dict[str, Figure], GrowsTooFast | TooSlow | None]:
    """Returns a job's figures by name, and any problem that shows in all passes but one."""
    small, large = ([Sample(*sample) for sample in passes] for passes in samples)
    figures = {_title(job, size): _figure(job, large)}
    if not job.proportional:  # if it is, the smaller size shows mostly the overhead of a call
        figures = {_title(job, sizes_up_to(size)[0]): _figure(job, small), **figures}
    delays = sorted(sample.gpu_delay for sample in (*small, *large))
    if job.waits_for_gpu and delays[-2] > GPU_DELAY_LIMIT:
        return _too_noisy(figures, "another process is using the GPU"), None
    growths = sorted(map(partial(_growth, job), small, large), key=lambda each: each.excess)
    if growths[1].excess > 1:
        return figures, growths[1]
    if growths[-2].excess > 1:
        return _too_noisy(figures, "only some passes show that it grows too fast"), None
    if (ratio := sorted(sample.work / sample.yardstick for sample in large)[1]) > job.ratio_limit:
        return figures, TooSlow(ratio=ratio, allowed=job.ratio_limit, yardstick=job.yardstick_name)
    return figures, None


def _figure(job: Job, samples: Sequence[Sample]) -> Figure:
    """The figure is the median of the passes. Its noise is their spread, without the two extremes."""
    ratios = sorted(sample.work / sample.yardstick for sample in samples)
    noise, too_noisy = ratios[-2] / ratios[1] - 1, ""
    if noise > NOISE_LIMIT:
        too_noisy = f"its passes differ by more than {NOISE_LIMIT:.0%}"
    seconds = statistics.median(sample.work for sample in samples)
    unit = f"times {job.yardstick_name}"
    return Figure("time", statistics.median(ratios), unit, noise, too_noisy, seconds=seconds)


def _too_noisy(figures: Mapping[str, Figure], reason: str) -> dict[str, Figure]:
    return {name: replace(figure, too_noisy=reason) for name, figure in figures.items()}


def _growth(job: Job, small: Sample, large: Sample) -> GrowsTooFast:
    needed = max(_needed_growth(job), large.yardstick / small.yardstick)
    return GrowsTooFast(growth=large.work / small.work, allowed=GROWTH_LIMIT * needed)


def _needed_growth(job: Job) -> int:
    return SIZE_FACTOR if job.proportional else 1


def _title(job: Job, size: int) -> str:
    return f"{job.name} ({job.size_unit} = {size:,})"


def _judge(
    job_of: JobOf, facts_of: Callable[[Call], Facts], call: Call, seen: Observation, verdict: Verdict
) -> None:
    failing = []
    for number, (parameters, samples) in enumerate(zip(jobs_in(call), seen["samples"], strict=True)):
        job, size = job_of(parameters, _ANY_HOST), parameters["size"]
        figures, problem = assess(job, size, samples)
        for name, figure in figures.items():
            verdict.cost(name, figure)
        if problem:
            message = f"{_title(job, size)}: {problem.sentence()}"
            mismatch = Mismatch(problem.quantity, message, ("samples", number), problem=problem)
            failing.append((problem.excess, mismatch, facts_of(parameters)))
    # The first is the one that gets shrunk, and a job near its limit would fail only now and then.
    for _, mismatch, facts in sorted(failing, key=lambda each: -each[0]):
        verdict.count(verdict.fail(mismatch, facts), "checks")
    reasons = [figure.too_noisy for figure in verdict.tally.costs.values()]
    if all(reasons):  # Unsupported would also skip the case, but lose its figures
        verdict.tally.unrun[f"too noisy to time: {reasons[0]}"] += 1


def _describe(job_of: JobOf, subject: str, call: Call) -> str:
    if len(call["jobs"]) > 1:
        return f"{subject}, the times of {len(call['jobs'])} jobs"
    (parameters,) = jobs_in(call)
    job = job_of(parameters, _ANY_HOST)
    return f"{subject}, the time of one job\n{job.work}"


def _simpler(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    """Tries the failing job alone, and then at half its size, unless that would leave it near the limit."""
    jobs, problem = call["jobs"], mismatch.problem
    if len(jobs) > 1:
        for parameters in [jobs[int(mismatch.at[1])]] if problem else jobs:
            yield call | {"jobs": [parameters]}
        return
    if isinstance(problem, GrowsTooFast) and problem.excess < 1.6:
        return
    if isinstance(problem, TooSlow) and problem.excess < 3:
        return
    if half := jobs[0]["size"] // (2 * SIZE_FACTOR) * SIZE_FACTOR:
        yield call | {"jobs": [jobs[0] | {"size": half}]}


def _write_script(job_of: JobOf, module: str, opening: Callable[[Listing], str], listing: Listing) -> None:
    jobs, problem = jobs_in(listing.call), listing.mismatch.problem
    if len(jobs) > 1 and not problem:
        raise NoListing
    parameters = jobs[int(listing.mismatch.at[1])] if len(jobs) > 1 else jobs[0]
    job, wait = job_of(parameters, listing.host), opening(listing)
    measurement = f"times.append(time_in_turn({job.work!r}, {job.yardstick!r}, globals(), {wait}))"
    lines = [*listing.lines, "times = []", f"for size in {sizes_up_to(parameters['size'])}:"]
    lines += indented([*job.setup, measurement, *job.cleanup])
    lines.append("(small, small_yardstick), (large, large_yardstick) = times")
    if job.ratio_limit < math.inf and not isinstance(problem, GrowsTooFast):
        lines.append(f"assert large / large_yardstick <= {job.ratio_limit:g}, large / large_yardstick")
    if not isinstance(problem, TooSlow):
        lines.append(f"needed = max({_needed_growth(job)}, large_yardstick / small_yardstick)")
        lines.append(f"assert large / small <= {GROWTH_LIMIT} * needed, large / small")
    listing.lines = [*helpers_for("\n".join(lines), module), "", "", *lines]


def driver_line(host: Host) -> str:
    """Returns the line that opens the driver in a script. The script's argument, if any, is the library."""
    library = f"sys.argv[1] if sys.argv[1:] else {host.library!r}"
    return f"driver = Driver({host.backend!r}, {library}, {host.index})"


def torch_opening(listing: Listing) -> str:
    return "lambda: None" if listing.host.backend == "cpu" else "torch.cuda.synchronize"


def timed_property(
    subject: str,
    run: Run,
    job_of: JobOf,
    keys: Keys,
    facts_of: Callable[[Call], Facts] = lambda parameters: parameters,
    opening: Callable[[Listing], str] = torch_opening,
    call_keys: Keys | None = None,
    **options: Any,
) -> Property:
    """Returns the property whose call is a list of jobs, each with a size and these `keys`.

    `job_of` turns a job's keys into its lines, which may use the names in the module of `run`. `opening`
    begins a script, and returns the code of a function that waits for the device.
    """
    default = Property(
        "timed",
        run,
        judge=partial(_judge, job_of, facts_of),
        describe=partial(_describe, job_of, subject),
        simpler=_simpler,
        facts=lambda call: facts_of(jobs_in(call)[0]) if len(call["jobs"]) == 1 else {},
        worker=lambda call: WORKER,
        shape=shape({"jobs": list_of(shape({"size": _SIZE, **keys})), **(call_keys or {})}),
        script=partial(_write_script, job_of, locate(run)[0], opening),
        slow=lambda call: NIGHTLY_ONLY,
    )
    return replace(default, **options)


def with_timing(subsystem: Subsystem, timed: Property, facts: Mapping[str, Fact]) -> Subsystem:
    """Adds a timed property to a subsystem. `facts` declares what known defects can ask about its jobs."""

    def worker_group(case: str, profile: str) -> str:
        is_timed = case.startswith("cost.time.") and profile == "nightly"
        return WHOLE_CARD if is_timed else subsystem.lane(case, profile)

    return replace(
        subsystem,
        properties=[*subsystem.properties, timed],
        facts={"size": Fact(float, "the size of a timed job"), **facts, **subsystem.facts},
        quantities=[*subsystem.quantities, TooSlow.quantity, GrowsTooFast.quantity],
        problems=[*subsystem.problems, TooSlow, GrowsTooFast],
        lane=worker_group,
    )


def check_times(check: Check, timed: Property, *calls: Call) -> None:
    """Runs the calls of a timed case, or skips it in smoke."""
    if check.profile != "nightly":
        pytest.skip(NIGHTLY_ONLY)
    check(timed, fixed=calls)
