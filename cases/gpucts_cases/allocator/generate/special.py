"""Programs for one purpose: fixed and long ones, those on a full card, and the rounds of leak cases."""

from collections.abc import Collection
from typing import Any

from gpucts.host import Call
from gpucts_cases.allocator.facts import Tracker
from gpucts_cases.allocator.generate.programs import THEMES, Programs
from gpucts_cases.kits.sequences import Moves
from gpucts_reference.allocator import LARGE_CHUNK, MIB, Step

_RISKS = ("nests_pools", "short_in_a_pool", "short_in_capture", "releases_beside_capture")
"""Those that most releases come through."""


class Careful(Programs):
    """It stays clear of every known defect's region."""

    curiosity = 0.95
    dares: Collection[str] = ()
    _tracker: Tracker | None = None

    def allows(self, step: Step) -> bool:
        """A step that is allowed must then be taken."""
        if not super().allows(step):
            return False
        tracker = self._tracker or Tracker(
            {"settings": self.settings, "steps": self.steps, "other_card": True}
        )
        tracker.take(step)
        self._tracker = None if tracker.risks().difference(self.dares) else tracker
        return self._tracker is not None


class Long(Careful):
    """Nothing is read, so steps are cheap, and many meet what others have left."""

    curiosity = 0.3

    def __init__(self, seed: int, settings: dict[str, Any], lacking: Collection[str]) -> None:
        super().__init__(seed, settings, "everything", lacking)
        self.themes = {name for name in THEMES if name != "endings" and self.chance(0.55)}
        self.themes, self.habits = self.themes | {self.pick(["pools", "captures"])}, set()
        self.dares = {risk for risk in _RISKS if self.chance(0.5)}

    def plan(self, length: int) -> Call:
        return super().plan(length) | {"untouched": True}

    def possible_moves(self) -> Moves:
        """Pools and graphs take few steps, and have many ways to come and go."""
        moves = super().possible_moves()
        lives: Moves = [self.new_pool, self.allocate_in_pool, self.drop_some_pool, self.leave_pool]
        lives += [self.capture, self.replay, self.drop_graph, self.reset_graph]
        return moves + [move for move in moves if move in lives] * 2

    def touch(self) -> None:
        self.take("write", block=self.pick(self.model.blocks))


def plain_program(settings: dict[str, Any], theme: str, lacking: Collection[str]) -> Call:
    """The same in every run. Between them, the themes take every kind of step without being steered away."""
    return Careful(11, settings, theme, lacking, tame=True).plan(40)


class Crowded(Programs):
    """Another tenant fills the card, in place of each cap."""

    def plan(self, length: int) -> Call:
        self.lacking, self.themes = {*self.lacking, "refusals"}, self.themes - {"endings"}
        return super().plan(length) | {"crowded": True}

    def possible_moves(self) -> Moves:
        return super().possible_moves() + [self.run_short] * 8 + [self.outgrow] * 3


class Thorough(Careful):
    """For rounds that must leave nothing behind. They are short, and each should make every move."""

    detours = False

    def __init__(self, seed: int, settings: dict[str, Any], lacking: Collection[str]) -> None:
        lacking = {*lacking, *["use_on_oom"] * ("dropped lenders" in lacking)}
        super().__init__(seed, settings, "everything", lacking, tame=True)
        self.themes = {"pools", "captures", "shortage", "threads", "pinned"}
        self.refill_a_hole()  # first, since later the cache may have a better place

    def possible_moves(self) -> Moves:
        """No capture may begin inside a pool, so one comes first. A reset takes no memory."""
        if self.begin_capture not in self.made:
            return [self.begin_capture]
        left_out = self.reset, self.outgrow, self.meet_the_cap
        return [move for move in super().possible_moves() if move not in left_out]

    def pin(self, size: int | None = None) -> None:
        """The first is large, so that the rounds add up to what a data loader pins."""
        first = all(step["op"] != "pin" for step in self.steps)
        super().pin(self.random.randint(12 * MIB, 16 * MIB) if first else size)

    def refill_a_hole(self) -> None:
        """Whole chunks between two live blocks go back to the driver, and are asked for again."""
        size, stream = self.random.randint(2 * LARGE_CHUNK, self.largest), self.stream()
        names = range(first := 100 + len(self.steps), first + 4)
        for name in names:
            if name == names[-1]:
                self.take("free", block=names[1])
                self.empty_cache()
            self.take("allocate", block=name, size=size, stream=stream)
        for name in self.random.sample([names[0], *names[2:]], 3):
            self.take("free", block=name)

    def empty_host_cache(self) -> None:
        """With something in it, and under queued work."""
        for stream in 0, self.pick([1, 2]):
            self.pin_and_unpin()
            self.take("allocate", block=(name := 100 + len(self.steps)), size=MIB, stream=2 - stream)
            self.take("free_busy", block=name, stream=stream)
            self.take("empty_cache", host=True)
