"""Programs for one purpose: fixed and long ones, those on a full GPU, and the rounds of leak checks."""

from collections.abc import Collection
from random import Random
from typing import Any

from gpucts.host import Call
from gpucts_cases.allocator.generate.options import VALUES, some_options
from gpucts_cases.allocator.generate.programs import THEMES, Programs
from gpucts_cases.allocator.steps import AllocatorStep
from gpucts_cases.allocator.steps.blocks import Allocate, EmptyCache, Free, Write
from gpucts_cases.allocator.steps.pinned import Pin
from gpucts_cases.allocator.triggers import Tracker
from gpucts_cases.kits.steps.planner import Moves
from gpucts_reference.allocator import LARGE_CHUNK, MIB

_MILD_TRIGGERS = ("nests_pools", "oom_in_a_pool", "oom_in_capture", "releases_beside_capture")
"""Those that most releases come through."""
_FOR_EXPERIMENTS_ONLY = (
    *("per_process_memory_fraction", "throw_on_cudamalloc_oom"),  # programs set their own limits
    "pinned_use_background_threads",  # what is cached then depends on timing
    "pinned_reserve_segment_size_mb",  # that memory stays pinned
    "pinned_max_round_threshold_mb",  # with the known defect pinned-block-too-small, a write would overflow
)


class AvoidingKnownDefects(Programs):
    preference_for_new_moves = 0.95
    allowed_triggers: Collection[str] = ()
    _tracker: Tracker | None = None

    def allows(self, step: AllocatorStep) -> bool:
        """A step that is allowed must then be taken."""
        if not super().allows(step):
            return False
        tracker = self._tracker or Tracker(self.call() | {"other_card": True})
        tracker.take(step)
        self._tracker = None if tracker.triggers().difference(self.allowed_triggers) else tracker
        return self._tracker is not None


class Long(AvoidingKnownDefects):
    """Nothing is read, so steps are cheap, and many meet what others have left."""

    preference_for_new_moves = 0.3

    def __init__(self, seed: int, settings: dict[str, Any], lacking: Collection[str]) -> None:
        super().__init__(seed, settings, "everything", lacking)
        self.themes = {name for name in THEMES if name != "endings" and self.chance(0.55)}
        self.themes, self.habits = self.themes | {self.pick(["pools", "captures"])}, set()
        self.allowed_triggers = {trigger for trigger in _MILD_TRIGGERS if self.chance(0.5)}

    def plan(self, length: int) -> Call:
        return super().plan(length) | {"untouched": True}

    def possible_moves(self) -> Moves:
        """Pools and graphs take few steps, and have many ways to come and go."""
        moves = super().possible_moves()
        lives: Moves = [self.new_pool, self.allocate_in_pool, self.drop_some_pool, self.leave_pool]
        lives += [self.capture, self.replay, self.drop_graph, self.reset_graph]
        return moves + [move for move in moves if move in lives] * 2

    def touch(self) -> None:
        self.take(Write(block=self.some_block()))


class Tuned(Programs):
    """Under any options. It leaves to the experiments what the model of programs cannot follow."""

    def __init__(
        self, seed: int, settings: dict[str, Any], lacking: Collection[str], adds: bool = True
    ) -> None:
        """With `adds`, it sets some more options."""
        random = Random(f"options of {seed}")
        names = [name for name in VALUES if adds and name not in lacking and random.random() < 0.4]
        chosen = settings | some_options(random, names, settings)
        followed = {name: value for name, value in chosen.items() if name not in _FOR_EXPERIMENTS_ONLY}
        super().__init__(seed, followed, "everything", lacking, tame=True)
        self.themes -= {"settings"}


def plain_program(settings: dict[str, Any], theme: str, lacking: Collection[str]) -> Call:
    """The same in every run. Together the themes take every kind of step, and trigger no known defect."""
    return AvoidingKnownDefects(11, settings, theme, lacking, tame=True).plan(40)


class OnAFullGpu(Programs):
    """In place of each memory limit, the GPU itself is filled."""

    def plan(self, length: int) -> Call:
        self.lacking, self.themes = {*self.lacking, "refusals"}, self.themes - {"endings"}
        return super().plan(length) | {"crowded": True}

    def possible_moves(self) -> Moves:
        return super().possible_moves() + [self.run_out] * 8 + [self.outgrow] * 3


class LeakRound(AvoidingKnownDefects):
    """For rounds that must leave nothing behind. They are short, and each should make every move."""

    detours = False

    def __init__(self, seed: int, settings: dict[str, Any], lacking: Collection[str]) -> None:
        if "dropped lenders" in lacking:
            lacking = {*lacking, "use_on_oom"}
        super().__init__(seed, settings, "everything", lacking, tame=True)
        self.themes = {"pools", "captures", "shortage", "threads", "pinned"}
        self.refill_a_hole()  # first, since later the cache may have a better place

    def possible_moves(self) -> Moves:
        """No capture may begin inside a pool, so one comes first. A reset takes no memory."""
        if self.begin_capture not in self.made:
            return [self.begin_capture]
        left_out: Moves = [self.reset, self.outgrow, self.meet_the_limit, self.drop_pool_under_work]
        left_out += [self.sleep_and_wake, self.prefetch]  # too slow to repeat
        return [move for move in super().possible_moves() if move not in left_out]

    def pin(self, size: int | None = None) -> None:
        """The first is large, so that the rounds add up to what a data loader pins."""
        first = not any(isinstance(step, Pin) for step in self.steps)
        super().pin(self.random.randint(12 * MIB, 16 * MIB) if first else size)

    def refill_a_hole(self) -> None:
        """Whole chunks between two live blocks go back to the driver, and are asked for again."""
        size, stream = self.random.randint(2 * LARGE_CHUNK, self.largest), self.stream()
        names = range(first := self.unused_name(), first + 4)
        for name in names:
            if name == names[-1]:
                self.take(Free(block=names[1]))
                self.empty_cache()
            self.take(Allocate(block=name, size=size, stream=stream))
        for name in self.random.sample([names[0], *names[2:]], 3):
            self.take(Free(block=name))

    def empty_host_cache(self) -> None:
        """With something in it, and under queued work."""
        for stream in 0, self.pick([1, 2]):
            self.pin_and_unpin()
            self.take(Allocate(block=(name := self.unused_name()), size=MIB, stream=2 - stream))
            self.free_under_work(name, stream)
            self.take(EmptyCache(host=True))
