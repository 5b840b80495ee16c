"""The leak rule: repeat a round that should leave nothing behind until each counter is decided.

It decides as it samples, and so runs in the worker. docs/leaks.md derives its error rates.
"""

import random
import time
from collections.abc import Callable, Collection, Mapping
from statistics import median_low
from typing import Any, Literal, Protocol

from gpucts.host import Call, Host
from gpucts_cases.kits.worker.counters import DEVICE_MEMORY, FDS, LeakResult
from gpucts_cases.kits.worker.remote import Remote

LEAST_ROUNDS = 24
SCORE_TO_FAIL = 16
WORK_SHARE = 1 / 4
"""The share of a trial's slots that get a round. Noise then reaches a score of n with probability 3⁻ⁿ."""
PAIRS_TO_FAIL = 26
"""Of rounds in random order. Noise favours the doubled round of every pair with probability 2⁻²⁶."""
MOST_SECONDS = 90
_SCORE_OF_A_SHARED_GPU = -4
_RAREST = 50
"""Growth in fewer than one of so many rounds is put down to the heap."""
_LARGE_LOSS = 128
"""In fds or MiB. From there on, waiting for a cache to fill would cost too much memory."""
_ROUNDS_TO_SUSPECT, _SECONDS_TO_FOLLOW_UP = 6, 20
"""Well within a call's usual time limit."""
_UNSEEDED = random.SystemRandom()


class Rounds(Protocol):
    """Work that should leave nothing behind. Its class takes the call and the host.

    It may also have `run_doubled_round`, which does the same with twice the memory.
    """

    def run_round(self) -> None: ...

    def read_counters(self) -> Mapping[str, int]:
        """Each name begins with one of those in counters.py."""

    def close(self) -> None: ...


def _least_rise(counter: str) -> int:
    return 1 if counter.startswith(FDS) else 2**20


class ResourceCounter:
    """Follows one counter from round to round, until it has an `outcome`."""

    def __init__(self, name: str, level: int, quiet: int) -> None:
        self.shared = name == DEVICE_MEMORY
        self.step = _least_rise(name)
        self.quiet = quiet
        self.outcome: Literal["clear", "leak", "held back", "undecided"] | None = None
        self.why_undecided = ""
        self.levels = [level]
        self.gains: list[int] = []
        """By round. A process's own counter gains only above its highest level."""
        self.base = level
        self.trial_from: int | None = None
        self.score = 0

    @property
    def rises(self) -> list[int]:
        return [gain for gain in self.gains[self.trial_from :] if gain >= self.step]

    @property
    def needs_rests(self) -> bool:
        return self.shared and not self.outcome and self.trial_from is not None and not self._gpu_is_shared

    @property
    def _gpu_is_shared(self) -> bool:
        return self.score <= _SCORE_OF_A_SHARED_GPU

    def after_rest(self, level: int) -> None:
        if self.shared and not self.outcome and abs(level - self.base) >= self.step:
            self.score, self.base = self.score - 1, level

    def after_round(self, level: int, in_time: bool) -> None:
        if self.outcome:
            return
        self.gains.append(level - self.base)
        self.levels.append(level)
        if not self.shared:
            self.base = max(level, self.base)
        elif abs(level - self.base) >= self.step:  # smaller losses add up
            self.base = level
        if self.trial_from is None:
            large = len(self.rises) >= 4 and level - self.levels[0] >= _LARGE_LOSS * self.step
            self.trial_from = len(self.gains) if large or len(self.gains) >= 2 * LEAST_ROUNDS else None
        elif self.gains[-1] >= self.step and not self._gpu_is_shared and (in_time or not self.shared):
            self.score += 1
        self.outcome = self._decide()

    def _decide(self) -> Literal["clear", "leak", "undecided"] | None:
        rounds = len(self.gains)
        if self.score >= SCORE_TO_FAIL:
            return "leak"
        if rounds >= self.quiet and self._settled(max(self.quiet, 2 * rounds // 3)):
            return "clear"
        if rounds - (self.trial_from or rounds) > _RAREST * (len(self.rises) + 3):
            return "clear"
        if self._gpu_is_shared and rounds >= 2 * self.quiet:
            flat = sum(abs(gain) < self.step for gain in self.gains)
            rose = sum(gain >= self.step for gain in self.gains)
            if flat >= rounds / 2 and rose <= rounds / 4:
                return "clear"
            self.why_undecided = (
                f"another process's memory hides it: it moved in {rounds - flat} of {rounds} rounds"
            )
            return "undecided"
        return None

    def _settled(self, rounds: int) -> bool:
        if self.shared:  # a lower level could be a leak beside another process that has ended
            return abs(self.levels[-1] - self.levels[-1 - rounds]) < self.step
        return max(self.gains[-rounds:]) < self.step

    def result(self) -> LeakResult:
        rises, trial_rounds = self.rises, len(self.gains) - (self.trial_from or 0)
        why = self.why_undecided
        if not self.outcome:
            why = f"it rose in {len(rises)} of {trial_rounds} rounds, with no decision in {MOST_SECONDS} s"
        return LeakResult(
            self.outcome or "undecided", len(self.gains), trial_rounds, rises, self.levels[-64:], why
        )


def sample_counters(
    rounds: Rounds,
    quiet: int,
    clock: Any = time,
    draw: random.Random = _UNSEEDED,
    only: Collection[str] = (),
    take_card: Callable[[], None] = lambda: None,
) -> dict[str, ResourceCounter]:
    """While the GPU's counter is on trial, a draw fills each slot of fixed length with a round or a rest."""
    rounds.run_round()  # loads code and starts processes
    take_card()
    quiet = max(quiet, LEAST_ROUNDS)
    levels = rounds.read_counters()
    counters = {name: ResourceCounter(name, levels[name], quiet) for name in only or levels}
    seconds: list[float] = []
    deadline = clock.monotonic() + (_SECONDS_TO_FOLLOW_UP if only else MOST_SECONDS)
    while not all(counter.outcome for counter in counters.values()) and clock.monotonic() < deadline:
        resting = any(counter.needs_rests for counter in counters.values())
        slot = 1.5 * median_low(seconds[-9:]) if resting else 0
        working, started = not resting or draw.random() < WORK_SHARE, clock.monotonic()
        if working:
            rounds.run_round()
            seconds.append(clock.monotonic() - started)
        spare = started + slot - clock.monotonic()
        if spare > 0:
            clock.sleep(spare)
        levels = rounds.read_counters()
        for name, counter in counters.items():
            if working:  # one that overran its slot gave other processes more time than a rest does
                counter.after_round(levels[name], in_time=spare >= 0)
            else:
                counter.after_rest(levels[name])
    return counters


def find_leaks(rounds: Rounds, call: Call, host: Host, only: Collection[str] = ()) -> dict[str, LeakResult]:
    """A result for each counter. The call's "rounds" may ask for more quiet rounds, but not for fewer."""
    counters = sample_counters(rounds, call.get("rounds", 0), only=only, take_card=host.take_card)
    on_gpu = counters.get(DEVICE_MEMORY)
    if on_gpu and on_gpu.outcome == "leak":
        idle, busy = (_freed_by_exit(rounds, count, call, host) for count in (0, len(on_gpu.gains)))
        if busy - idle < min(on_gpu.rises) * SCORE_TO_FAIL / 2:
            on_gpu.outcome = "undecided"
            on_gpu.why_undecided = "it rose with our rounds, but did not come back when their process ended"
    elif (
        on_gpu
        and all(counter.outcome == "clear" for counter in counters.values())
        and _holds_back(rounds, on_gpu.step)
    ):
        on_gpu.outcome = "held back"
    return {name: counter.result() for name, counter in counters.items()}


def follow_up(
    rounds: Rounds, before: Mapping[str, int], taken: int, call: Call, host: Host
) -> dict[str, LeakResult]:
    """The leaks of work that has run once for another purpose, and has `taken` so many bytes of the GPU.

    Only a counter that rose, and goes on rising, is put to the rule. Other processes seldom move it evenly.
    """
    suspects, gpu_rises = set(before), set[int]()
    for number in range(1 + _ROUNDS_TO_SUSPECT):
        if number:
            rounds.run_round()
        levels = rounds.read_counters()
        rises, before = {name: levels[name] - before[name] for name in suspects}, levels
        gpu_rises |= {rises.get(DEVICE_MEMORY, 0)} if number else set()  # the first may load kernels
        suspects = {name for name in rises if rises[name] >= _least_rise(name)}
        if len(gpu_rises) > 1 or rises.get(DEVICE_MEMORY, 0) > taken:
            suspects.discard(DEVICE_MEMORY)
        if not suspects:
            return {}
    found = find_leaks(rounds, call, host, sorted(suspects))
    return {name: found[name] for name in found if found[name].outcome == "leak"}


def _holds_back(rounds: Rounds, step: int) -> bool:
    """A release that is put off by one round makes no counter rise, but the level follows the size."""
    if not (doubled := getattr(rounds, "run_doubled_round", None)):
        return False
    for _ in range(PAIRS_TO_FAIL):
        surplus = 0
        for sign, run in _UNSEEDED.sample([(1, doubled), (-1, rounds.run_round)], 2):
            run()
            surplus += sign * rounds.read_counters()[DEVICE_MEMORY]
        if surplus < step:
            return False
    return True


def gives_back(take: Callable[[], Callable[[], None]], read_gpu: Callable[[], int], least: int) -> bool:
    """Whether in any try the GPU's counter falls by `least` bytes at the release that `take` returns.

    Each try compares with a rest as long, in random order, so others hide the fall in half at most.
    """
    slot = 0.002
    for _ in range(PAIRS_TO_FAIL):
        fall = 0
        for sign, action in _UNSEEDED.sample([(1, take()), (-1, lambda: None)], 2):
            before, started = read_gpu(), time.monotonic()
            action()
            time.sleep(max(0, started + slot - time.monotonic()))
            fall += sign * (before - read_gpu())
        if fall >= least:
            return True
        slot = min(2 * slot, 0.1)  # a driver may free in the background
    return False


def _freed_by_exit(ours: Rounds, count: int, call: Call, host: Host) -> int:
    """Tells our own loss from the growth of another process that reacts to our work."""
    theirs = Remote(host, type(ours), call | {"journal": {}})
    try:
        for _ in range(1 + count):
            theirs.run_round()
        before: int = theirs.read_counters()[DEVICE_MEMORY]
        theirs.close()
    finally:
        theirs.kill()
    return before - ours.read_counters()[DEVICE_MEMORY]
