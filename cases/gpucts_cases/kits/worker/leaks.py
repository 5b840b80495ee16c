"""The leak rule: repeat a round that should leave nothing behind until each gauge is decided.

It decides as it samples, and so runs in the worker. docs/leaks.md derives its error rates.
"""

import random
import time
from collections.abc import Callable, Collection, Mapping
from statistics import median_low
from typing import Any, Protocol

from gpucts.host import Call, Host
from gpucts_cases.kits.worker.gauges import DEVICE_MEMORY, FDS
from gpucts_cases.kits.worker.remote import Remote

LEAST_ROUNDS = 24
LEAD_TO_FAIL = 16
WORK_SHARE = 1 / 4
"""Of the slots of a trial. Whatever ignores the draw gains a lead of n with a probability of 3⁻ⁿ at most."""
PAIRS_TO_FAIL = 26
"""Whatever ignores the draw is higher after the doubled round of each with a probability of 2⁻²⁶ at most."""
MOST_SECONDS = 90
_LEAD_OF_A_TENANT = -4
_RAREST = 50
"""Growth in fewer than one of so many rounds is put down to the heap."""
_LARGE_LOSS = 128
"""In least steps. From there on, waiting for a cache to fill would cost too much memory."""
_ROUNDS_TO_SUSPECT, _SECONDS_TO_FOLLOW_UP = 6, 20
"""Well within a call's usual time limit."""
_UNSEEDED = random.SystemRandom()


class Rounds(Protocol):
    """Work that should leave nothing behind. Its class takes the call and the host.

    It may also have `run_doubled_round`, which does the same with twice the memory.
    """

    def run_round(self) -> None: ...

    def read_gauges(self) -> Mapping[str, int]:
        """Each name begins with one of those in gauges.py."""

    def close(self) -> None: ...


def _least_rise(gauge: str) -> int:
    return 1 if gauge.startswith(FDS) else 2**20


class Gauge:
    """Its `outcome` becomes "clear" or "leak", or else stays the reason why nothing can be said."""

    def __init__(self, name: str, level: int, quiet: int) -> None:
        self.shared = name == DEVICE_MEMORY
        self.step = _least_rise(name)
        self.quiet = quiet
        self.outcome: str | None = None
        self.levels = [level]
        self.gains: list[int] = []
        """By round. A process's own gauge gains only above its highest level."""
        self.base = level
        self.trial_from: int | None = None
        self.lead = 0

    @property
    def rises(self) -> list[int]:
        return [gain for gain in self.gains[self.trial_from :] if gain >= self.step]

    @property
    def needs_rests(self) -> bool:
        return self.shared and not self.outcome and self.trial_from is not None and not self._has_tenant

    @property
    def _has_tenant(self) -> bool:
        return self.lead <= _LEAD_OF_A_TENANT

    def after_rest(self, level: int) -> None:
        if self.shared and not self.outcome and abs(level - self.base) >= self.step:
            self.lead, self.base = self.lead - 1, level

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
        elif self.gains[-1] >= self.step and not self._has_tenant and (in_time or not self.shared):
            self.lead += 1
        self.outcome = self._decide()

    def _decide(self) -> str | None:
        rounds = len(self.gains)
        if self.lead >= LEAD_TO_FAIL:
            return "leak"
        if rounds >= self.quiet and self._settled(max(self.quiet, 2 * rounds // 3)):
            return "clear"
        if rounds - (self.trial_from or rounds) > _RAREST * (len(self.rises) + 3):
            return "clear"
        if self._has_tenant and rounds >= 2 * self.quiet:
            flat = sum(abs(gain) < self.step for gain in self.gains)
            rose = sum(gain >= self.step for gain in self.gains)
            if flat >= rounds / 2 and rose <= rounds / 4:
                return "clear"
            return f"another tenant's memory hides it: it moved in {rounds - flat} of {rounds} rounds"
        return None

    def _settled(self, rounds: int) -> bool:
        if self.shared:  # a lower level could be a leak beside a tenant that left
            return abs(self.levels[-1] - self.levels[-1 - rounds]) < self.step
        return max(self.gains[-rounds:]) < self.step

    def summary(self) -> dict[str, Any]:
        rises, rounds = self.rises, len(self.gains) - (self.trial_from or 0)
        unsettled = f"it rose in {len(rises)} of {rounds} rounds, with no decision in {MOST_SECONDS} s"
        return {
            "outcome": self.outcome or unsettled,
            "rounds": len(self.gains),
            "confirming rounds": rounds,
            "rises": rises,
            "last levels": self.levels[-64:],
        }


def sample_gauges(
    rounds: Rounds,
    quiet: int,
    clock: Any = time,
    draw: random.Random = _UNSEEDED,
    only: Collection[str] = (),
    take_card: Callable[[], None] = lambda: None,
) -> dict[str, Gauge]:
    """While the card's gauge is on trial, a draw fills each slot of fixed length with a round or a rest."""
    rounds.run_round()  # loads code and starts processes
    take_card()
    quiet = max(quiet, LEAST_ROUNDS)
    levels = rounds.read_gauges()
    gauges = {name: Gauge(name, levels[name], quiet) for name in only or levels}
    seconds: list[float] = []
    deadline = clock.monotonic() + (_SECONDS_TO_FOLLOW_UP if only else MOST_SECONDS)
    while not all(gauge.outcome for gauge in gauges.values()) and clock.monotonic() < deadline:
        resting = any(gauge.needs_rests for gauge in gauges.values())
        slot = 1.5 * median_low(seconds[-9:]) if resting else 0
        working, started = not resting or draw.random() < WORK_SHARE, clock.monotonic()
        if working:
            rounds.run_round()
            seconds.append(clock.monotonic() - started)
        spare = started + slot - clock.monotonic()
        if spare > 0:
            clock.sleep(spare)
        levels = rounds.read_gauges()
        for name, gauge in gauges.items():
            if working:  # one that overran its slot gave a tenant more time than a rest does
                gauge.after_round(levels[name], in_time=spare >= 0)
            else:
                gauge.after_rest(levels[name])
    return gauges


def find_leaks(
    rounds: Rounds, call: Call, host: Host, only: Collection[str] = ()
) -> dict[str, dict[str, Any]]:
    """A summary for each gauge. The call's "rounds" may ask for more quiet rounds, but not for fewer."""
    gauges = sample_gauges(rounds, call.get("rounds", 0), only=only, take_card=host.take_card)
    card = gauges.get(DEVICE_MEMORY)
    if card and card.outcome == "leak":
        idle, busy = (_freed_by_exit(rounds, count, call, host) for count in (0, len(card.gains)))
        if busy - idle < min(card.rises) * LEAD_TO_FAIL / 2:
            card.outcome = "it rose in step with our rounds, but did not come back when their process ended"
    elif (
        card and all(gauge.outcome == "clear" for gauge in gauges.values()) and _holds_back(rounds, card.step)
    ):
        card.outcome = "held back"
    return {name: gauge.summary() for name, gauge in gauges.items()}


def follow_up(
    rounds: Rounds, before: Mapping[str, int], taken: int, call: Call, host: Host
) -> dict[str, dict[str, Any]]:
    """The leaks of work that has run once for another purpose, and has `taken` so many bytes of the card.

    Only a gauge that rose, and goes on rising, is put to the rule. Tenants seldom move the card evenly.
    """
    suspects, card_rises = set(before), set[int]()
    for number in range(1 + _ROUNDS_TO_SUSPECT):
        if number:
            rounds.run_round()
        levels = rounds.read_gauges()
        rises, before = {name: levels[name] - before[name] for name in suspects}, levels
        card_rises |= {rises.get(DEVICE_MEMORY, 0)} if number else set()  # the first may load kernels
        suspects = {name for name in rises if rises[name] >= _least_rise(name)}
        if len(card_rises) > 1 or rises.get(DEVICE_MEMORY, 0) > taken:
            suspects.discard(DEVICE_MEMORY)
        if not suspects:
            return {}
    found = find_leaks(rounds, call, host, sorted(suspects))
    return {name: found[name] for name in found if found[name]["outcome"] == "leak"}


def _holds_back(rounds: Rounds, step: int) -> bool:
    """A release that is put off until the next round makes no gauge rise, but the level follows the size."""
    if not (doubled := getattr(rounds, "run_doubled_round", None)):
        return False
    for _ in range(PAIRS_TO_FAIL):
        surplus = 0
        for sign, run in _UNSEEDED.sample([(1, doubled), (-1, rounds.run_round)], 2):
            run()
            surplus += sign * rounds.read_gauges()[DEVICE_MEMORY]
        if surplus < step:
            return False
    return True


def gives_back(take: Callable[[], Callable[[], None]], read_card: Callable[[], int], least: int) -> bool:
    """Whether in any try the card's gauge falls by `least` bytes at the release that `take` returns.

    Each try compares with a rest as long, in random order, so a tenant hides the fall in half at most.
    """
    slot = 0.002
    for _ in range(PAIRS_TO_FAIL):
        fall = 0
        for sign, action in _UNSEEDED.sample([(1, take()), (-1, lambda: None)], 2):
            before, started = read_card(), time.monotonic()
            action()
            time.sleep(max(0, started + slot - time.monotonic()))
            fall += sign * (before - read_card())
        if fall >= least:
            return True
        slot = min(2 * slot, 0.1)  # a driver may free in the background
    return False


def _freed_by_exit(ours: Rounds, count: int, call: Call, host: Host) -> int:
    """Tells our own loss from that to a tenant which reacts to our work."""
    theirs = Remote(host, type(ours), call)
    try:
        for _ in range(1 + count):
            theirs.run_round()
        before: int = theirs.read_gauges()[DEVICE_MEMORY]
        theirs.close()
    finally:
        theirs.kill()
    return before - ours.read_gauges()[DEVICE_MEMORY]
