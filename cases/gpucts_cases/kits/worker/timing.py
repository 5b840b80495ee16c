"""Times jobs at two sizes, each in turn with a yardstick. See docs/costs.md."""

import math
import statistics
import time
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpucts.host import Call, Host, Observation
from gpucts_cases.driver import Driver

SIZE_FACTOR = 10
"""A job is timed at its size, and at a size this many times smaller."""
PASSES = 5
"""How often each job is set up anew and timed. The passes lie apart, so a brief disturbance spoils one."""


@dataclass(frozen=True)
class Job:
    """What to time, as lines of Python. The worker runs them, and a failure's script shows them."""

    name: str
    size_unit: str
    """What `size` counts, such as "elements" or "live blocks"."""
    setup: tuple[str, ...]
    """These lines read the variable `size`. Jobs with equal setups share one."""
    work: str
    yardstick: str
    yardstick_name: str
    cleanup: tuple[str, ...] = ()
    proportional: bool = False
    """The work may take time in proportion to the size. Otherwise the size should hardly matter."""
    ratio_limit: float = math.inf
    """The work fails if it takes more than this many times as long as the yardstick."""
    waits_for_gpu: bool = True
    """Another process's kernels can delay the work."""


class Sample(NamedTuple):
    """What one pass measured for a job at one size. All are in seconds."""

    work: float
    yardstick: float
    gpu_delay: float
    """How long the GPU then took to finish a trivial operation."""


def time_in_turn(
    work: str, yardstick: str, variables: dict[str, Any], wait: Callable[[], object], turn: float = 0
) -> list[float]:
    """Returns the least seconds that each statement took. Each repeats for at least `turn` seconds."""

    def clock() -> float:
        wait()
        return time.perf_counter()

    timers = [timeit.Timer(each, timer=clock, globals=variables) for each in (work, yardstick)]
    rounds = [[timer.timeit(1) for timer in timers]]
    enough = time.perf_counter() + 0.03
    while len(rounds) < 3 or (len(rounds) < 9 and time.perf_counter() < enough):
        # Both repeat for equally long, so that other load on the machine delays them alike.
        least = [min(seconds) for seconds in zip(*rounds, strict=True)]
        repeats = [math.ceil(min(max(least[0], turn, 0.0005), 0.01) / seconds) for seconds in least]
        rounds.append([timer.timeit(count) / count for timer, count in zip(timers, repeats, strict=True)])
    return [min(seconds) for seconds in zip(*rounds[2:], strict=True)]  # the first two are a warm-up


def time_jobs(
    call: Call,
    host: Host,
    job_of: Callable[[Call, Host], Job],
    helpers: dict[str, Any],
    wait: Callable[[], object],
) -> Observation:
    """Returns, for each job, a sample from each pass: first at the smaller size, then at its own.

    `helpers` are the names that the jobs' lines use.
    """
    jobs = [job_of(parameters, host) for parameters in jobs_in(call)]
    gpu_delay = _gpu_delay_meter(host)
    sharing_a_setup: dict[tuple[Sequence[str], int], list[int]] = {}
    for number, job in enumerate(jobs):
        sharing_a_setup.setdefault((job.setup, call["jobs"][number]["size"]), []).append(number)
    samples: list[list[list[Sequence[float]]]] = [[[], []] for _ in jobs]
    host.take_card()
    for _ in range(PASSES):
        for (setup, full_size), numbers in sharing_a_setup.items():
            for place, size in enumerate(sizes_up_to(full_size)):
                variables = {**helpers, "size": size}
                exec("\n".join(setup), variables)
                for number in numbers:
                    job, large = jobs[number], samples[number][1]
                    # A busy CPU interrupts long turns more, which must not look like growth.
                    turn = large[-1][0] if large and size < full_size and host.backend == "cpu" else 0
                    seconds = time_in_turn(job.work, job.yardstick, variables, wait, turn)
                    samples[number][place].append([*seconds, gpu_delay()])
                exec("\n".join(jobs[numbers[0]].cleanup), variables)
                variables.clear()
    return {"samples": samples}


def jobs_in(call: Call) -> list[Call]:
    """Returns the parameters of each job, with the keys that the call has for all of them."""
    common = {key: value for key, value in call.items() if key != "jobs"}
    return [common | parameters for parameters in call["jobs"]]


def sizes_up_to(size: int) -> tuple[int, int]:
    return size // SIZE_FACTOR, size


def _gpu_delay_meter(host: Host) -> Callable[[], float]:
    """A GPU gives its processes turns of about 2 ms, so another's kernels show as a long delay."""
    if host.backend == "cpu":
        return lambda: 0.0
    driver = Driver(host.backend, str(host.library), host.index)
    word = driver.malloc(4)
    return lambda: statistics.median(timeit.repeat(lambda: driver.fill(word, 0, 1), number=1, repeat=3))


def torch_waiter(host: Host) -> tuple[Any, Callable[[], object]]:
    """Returns torch, and the function that waits for the device. Only a worker may import torch."""
    import torch

    if host.backend == "cpu":
        return torch, lambda: None
    torch.cuda.set_device(host.index)
    return torch, torch.cuda.synchronize
