"""Plans what real programs do, on several threads: each sequence mixes a few themes, or all."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from gpucts.host import Call
from gpucts_cases.allocator.calls import CAPTURE_MODES, POOL_KINDS
from gpucts_cases.allocator.generate.steps import Everything
from gpucts_cases.driver import OUT_OF_MEMORY
from gpucts_cases.kits.sequences import Moves
from gpucts_reference.allocator import LARGE_CHUNK, MIB, Settings, Step

THEMES = ("pools", "captures", "shortage", "threads", "settings", "pinned", "endings")
_HABITS = ("enters twice", "drops early", "drops anywhere", "abandons", "disturbs")
"""Each may end a sequence on a known defect, so most sequences go without."""
_OPTIONS: list[dict[str, Any]] = [{"max_split_size_mb": 24}, {"garbage_collection_threshold": 0.5}]
REGISTERING = {"pinned_use_cuda_host_register": True, "pinned_num_register_threads": 2}
_CHANGES: dict[str, list[Any]] = {
    "expandable_segments": [False, True],
    "max_split_size_mb": [24, 40],
    "roundup_power2_divisions": [2, 8],
    "garbage_collection_threshold": [0.6, 0.8],
}


class Programs(Everything):
    most_blocks, largest, curiosity = 7, 45 * MIB, 0.6
    detours = True
    """Whether a move may take further steps, which let it meet other things."""

    def __init__(
        self, seed: int, settings: dict[str, Any], theme: str, lacking: Collection[str], tame: bool = False
    ) -> None:
        super().__init__(seed, settings, lacking)
        others = 0 if tame else 0.25
        self.themes = {
            name for name in THEMES if name == theme or self.chance(others if theme in THEMES else 0.7)
        }
        self.habits = {habit for habit in _HABITS if not tame and self.chance(0.2)}
        self.thread, self.current, self.made = 0, 0, set[object]()
        self.options: dict[str, Any] = {}
        if not tame and self.chance(0.3):
            if theme == "pinned":
                self.settings = settings | REGISTERING
            else:  # by a step, since other variables would take another worker
                self.options = self.pick(_OPTIONS)
                self.take("configure", settings=self.options)

    def plan(self, length: int) -> Call:
        call = super().plan(length)
        if "endings" not in self.themes or self.chance(0.6) or "orderly exits" in self.lacking:
            return call
        if self.model.capture:
            self.thread = self.model.capture.step.get("thread", 0)
            self.end_capture()
        return call | {"exit": True}

    def take(self, op: str, **fields: Any) -> None:
        pool = self.model.pools.get(fields.get("pool", -1))
        if op == "drop_pool" or pool not in self.model.pools_in_use() or "enters twice" in self.habits:
            manner = {"thread": self.thread, "current": 0 if self.model.capture else self.current}
            super().take(op, **fields, **{key: value for key, value in manner.items() if value})

    def allows(self, step: Step) -> bool:
        capture = self.model.capture.step if self.model.capture else {}
        disturbs = capture.get("mode") == "global" and step.get("thread", 0) != capture.get("thread", 0)
        return super().allows(step) and not (disturbs and "invalid captures" in self.lacking)

    def moves(self) -> Moves:
        """Those that it has not made yet come first, since a sequence is short."""
        moves = self.possible_moves()
        new = [move for move in moves if move not in self.made]
        return [partial(self.make, move) for move in (new if new and self.chance(self.curiosity) else moves)]

    def make(self, move: Callable[[], None]) -> None:
        before, capturing = len(self.steps), self.model.capture
        move()
        if len(self.steps) > before and not capturing:
            self.made.add(move)

    def possible_moves(self) -> Moves:
        model = self.model
        if "threads" in self.themes and self.chance(0.4):
            self.thread = self.pick(range(3))
        if self.detours and self.chance(0.15):
            self.current = self.pick([0, 0, 0, 1, 2])
        if model.capture and self.chance(0.5):
            self.thread = model.capture.step.get("thread", 0)
        by_theme: dict[str, Moves] = {
            "pools": [self.new_pool, self.allocate_in_pool, self.run_short_beside_a_pool, self.drop_some_pool]
            + [self.enter_pool] * 2,
            "captures": [self.begin_capture] * 3
            + [self.capture] * self.detours
            + [self.run_short] * bool(model.capture)
            + [self.replay, self.drop_graph, self.reset_graph] * bool(model.graphs),
            "shortage": [*[self.run_short] * 4, self.run_short_in_growth, self.outgrow, self.meet_the_cap],
            "threads": [],
            "settings": [self.configure, self.reset],
            "pinned": [*[self.pin] * 3, self.empty_host_cache, self.reset]
            + [self.upload, self.unpin, *[self.unpin_busy] * 2] * bool(model.pinned),
            "endings": [self.fork],
        }
        moves: Moves = [self.allocate] * 6 + [self.allocate_raw, self.empty_cache]
        moves += [*[self.free] * 4, self.touch, *[self.record_stream, self.free_busy] * 2] * bool(
            model.blocks
        )
        moves += [self.outgrow] * 4 * ("max_split_size_mb" in self.options)
        moves += [self.end_capture] * 4 * bool(model.capture)
        moves += [self.leave_pool] * 2 * len(model.entered[self.thread])
        return moves + [move for theme in THEMES if theme in self.themes for move in by_theme[theme]]

    def stream(self) -> int:
        if not (capture := self.model.capture):
            return super().stream()
        own = self.thread == capture.step.get("thread", 0)
        return self.pick(stream for stream in range(3) if own == (stream in capture.step["streams"]))

    def some_pool(self) -> int | None:
        return super().some_pool() if "pools" in self.themes else None

    def vacate(self, pool: int) -> None:
        if "drops early" not in self.habits:
            super().vacate(pool)

    def make_room(self) -> None:
        if len(self.model.blocks) >= self.most_blocks:
            self.take("free", block=self.pick(self.model.blocks))

    def request(self, size: int, stream: int, pool: int | None) -> None:
        """Most moves show their effect only in the next request, so that is never left out."""
        self.make_room()
        super().request(size, stream, pool)

    def allocate_raw(self) -> None:
        if self.has_room():
            self.take(
                "allocate", block=100 + len(self.steps), size=self.size(), stream=self.stream(), raw=True
            )

    def record_stream(self) -> None:
        """Often on several streams, by several threads, and then one of those has work on it as it goes."""
        name, streams = self.pick(self.model.blocks), self.random.sample(range(3), self.pick([1, 1, 2, 3]))
        for stream in streams:
            self.take("record_stream", block=name, stream=stream)
            if "threads" in self.themes and self.chance(0.3):
                self.thread = self.pick(range(3))
        if self.chance(0.5):
            block = self.model.blocks[name]
            self.take("free_busy", block=name, stream=self.pick(streams))
            self.request_like(block)

    def drop_graph(self, **manner: bool) -> None:
        super().drop_graph(**manner, **({"replaying": True} if self.chance(0.3) else {}))

    def run_short_in_growth(self) -> None:
        """The first chunk of a request is there, and a later one is not."""
        self.empty_cache()
        with self.shortage(spare=LARGE_CHUNK + 2 * MIB, nth=2):
            self.take("allocate", block=(name := 100 + len(self.steps)), size=5 * LARGE_CHUNK, stream=0)
        self.take("free", block=name)

    def meet_the_cap(self) -> None:
        """A request that is just beyond it, and then one that just fits."""
        size, stream = self.pick([1, 2]) * LARGE_CHUNK, self.stream()
        self.empty_cache()
        for margin in -4096, 4096:
            self.take("cap", spare=Settings(**self.settings).footprint(size) + margin)
            self.take("allocate", block=(name := 100 + len(self.steps)), size=size, stream=stream)
            self.take("free", block=name)
        self.take("cap")

    def outgrow(self) -> None:
        """A request fits only if a smaller block goes back: one too large to be split, or one still read."""
        oversize = self.options.get("max_split_size_mb")
        size, stream = self.random.randint((oversize or 24) * MIB, self.largest), self.stream()
        self.take("allocate", block=(name := 100 + len(self.steps)), size=size, stream=stream)
        with self.shortage(spare=size, nth=1):
            if self.model.capture or (oversize and self.chance(0.5)):
                self.take("free", block=name)
            else:
                self.take("free_busy", block=name, stream=self.pick([stream, *range(3)]))
                stream = self.pick({0, 1, 2} - {stream})
            self.take("allocate", block=name, size=size * 3 // 2, stream=stream)
        self.take("free", block=name)

    def reset(self) -> None:
        """Each kind leaves the other's figures alone, so they are made to differ first."""
        if self.model.blocks:
            self.take("free", block=self.pick(self.model.blocks))
        self.empty_cache()
        kinds = ["peak", "accumulated"]
        if "pinned statistics" not in self.lacking and self.chance(0.7):
            self.pin_and_unpin()
            self.take("empty_cache", host=True)
            kinds += [f"{kind}_host" for kind in kinds]
        with self.perhaps_capped():
            for statistics in self.random.sample(kinds, len(kinds)):
                self.take("reset", statistics=statistics)

    def new_pool(self) -> None:
        kinds = [kind for kind in POOL_KINDS if kind not in self.lacking]
        if kinds and (names := {0, 1, 2} - self.model.pools.keys()):
            also = {"no_split": True} if "no_split" in kinds and self.chance(0.4) else {}
            self.take("new_pool", pool=min(names), kind=self.pick(kinds), **also)
            for _ in range(self.pick([0, 1, 2])):
                self.request(self.size(), self.stream(), min(names))

    def enter_pool(self) -> None:
        """Now and then several at once, which may be left at once too. Other threads are in none."""
        pools = self.random.sample(range(3), self.pick([1, 1, 2, 3]) if self.detours else 1)
        for pool in pools:
            self.take("enter_pool", pool=pool)
            self.allocate()
            if self.detours and self.chance(0.6):
                own, self.thread = self.thread, self.pick({0, 1, 2} - {self.thread})
                self.allocate()
                self.thread = own
        for _ in pools[1:] if self.chance(0.6) else ():
            self.leave_pool()

    def leave_pool(self) -> None:
        if self.model.entered[self.thread]:
            self.take("leave_pool", **({"raising": True} if len(self.steps) % 2 else {}))
            self.allocate()

    def drop_some_pool(self) -> None:
        if self.model.pools and ("drops anywhere" in self.habits or not self.model.pools_in_use()):
            self.drop_pool()

    def begin_capture(self) -> None:
        may_fail = "disturbs" in self.habits and "invalid captures" not in self.lacking
        modes = CAPTURE_MODES if may_fail or "threads" not in self.themes else CAPTURE_MODES[:2]
        mode = "global" if may_fail else self.pick(modes)
        if names := {0, 1, 2} - self.model.graphs.keys():
            streams = self.pick([[1], [2], [1, 2], [2, 1]])
            self.take("begin_capture", graph=min(names), streams=streams, mode=mode, pool=self.some_pool())
            self.allocate()
            if self.model.blocks and self.chance(0.6):
                self.hand_over(streams)

    def hand_over(self, streams: list[int]) -> None:
        """Another stream uses the newest block, which is then freed and asked for again."""
        block = self.model.blocks[name := [*self.model.blocks][-1]]
        self.take("record_stream", block=name, stream=self.pick({*streams} - {block.stream} or {0}))
        self.take("free", block=name)
        self.request(block.size, block.stream, None)

    def reset_graph(self) -> None:
        """Often one of two that share a pool, so that the object has something to forget."""
        if self.detours and self.chance(0.5):
            self.borrow_a_pool()
        self.drop_graph(reset=True, again=(again := self.chance(0.6)))
        if again:
            self.begin_capture()

    def run_short_beside_a_pool(self) -> None:
        """Only a pool's idle memory could serve the request, and only one kind of pool may lend it."""
        self.new_pool()
        self.make_room()
        name, size, stream = self.vacancy(), self.size(), self.stream()
        self.request(size, stream, self.pick(range(3)))
        if name in self.model.blocks:
            self.take("free", block=name)
            self.empty_cache()
            self.take("cap", spare=0)
            self.request(size, stream, None)
            self.take("cap")

    def end_capture(self) -> None:
        self.take(
            "end_capture", **({"abandon": True} if "abandons" in self.habits and self.chance(0.5) else {})
        )

    def run_short(self) -> None:
        """Memory is short for a few steps, by the cap or in the driver, while freed blocks lie about."""
        if cut := bool(self.model.blocks) and self.chance(0.4):  # two blocks are cut from a freed one
            whole = self.model.blocks[name := self.pick(self.model.blocks)]
            self.take("free", block=name)
            for share in 3, 2:
                self.request(whole.size // share + 1, whole.stream, None)
            self.empty_cache()
        with self.shortage(spare=self.pick([0, 0, 2 * MIB, self.size()]), nth=self.pick([1, 1, 2])):
            if (
                cut and self.model.blocks and self.chance(0.6)
            ):  # its segment cannot go, but it can serve again
                block = self.model.blocks[name := [*self.model.blocks][-1]]
                self.take("free_busy", block=name, stream=self.pick(range(3)))
                self.request_like(block)
            for _ in range(self.pick([1, 2, 3])):
                if self.detours and self.chance(0.2):
                    self.pick(self.possible_moves())()
                self.request_when_short()

    @contextmanager
    def shortage(self, spare: int, nth: int) -> Iterator[None]:
        by_cap = "refusals" in self.lacking or self.chance(0.7 if nth == 1 else 0.3)
        if by_cap:
            self.take("cap", spare=spare)
        else:
            function = "cuMemCreate" if self.settings["expandable_segments"] else "cudaMalloc"
            self.take("refuse", function=function, nth=nth, error=OUT_OF_MEMORY, lasting=self.chance(0.5))
        yield
        self.take("cap" if by_cap else "refuse")

    def request_when_short(self) -> None:
        if self.model.blocks and self.chance(0.6):
            block = self.model.blocks[name := self.pick([*self.model.blocks, [*self.model.blocks][-1]])]
            if self.model.capture or self.chance(0.4):
                self.take("free", block=name)
            else:
                self.take("free_busy", block=name, stream=self.pick([block.stream, *range(3)]))
            if self.chance(0.7):  # the same again, or what only the same memory elsewhere can serve
                self.request_like(block) if self.chance(0.6) else self.request(
                    block.size, self.stream(), None
                )
                return
        self.request(self.size(), self.stream(), self.some_pool())

    def configure(self) -> None:
        known = [
            name for name in _CHANGES if name != "expandable_segments" or "expandable" not in self.lacking
        ]
        names = self.random.sample(known, self.pick([1, 1, 2, 3]))
        values = zip(*(self.random.sample(_CHANGES[name], 2) for name in names), strict=True)
        one, other = (dict(zip(names, each, strict=True)) for each in values)
        with self.perhaps_capped():
            for settings in self.pick([[one], [one, other, one]]):
                self.take("configure", settings=settings)
                self.allocate()

    @contextmanager
    def perhaps_capped(self) -> Iterator[None]:
        """A step that concerns the whole process must leave the cap as it is."""
        if capped := self.model.limit is None and self.chance(0.6):
            self.take("cap", spare=self.size())
        yield
        if capped:
            self.take("cap")

    def fork(self) -> None:
        if orderly := self.chance(0.6) and "orderly exits" not in self.lacking:
            self.thread = 0
            self.pin()
        with self.perhaps_capped():
            self.take("fork", orderly=orderly)
        if self.model.pinned:  # whose pages the two processes had in common
            self.upload()

    def empty_host_cache(self) -> None:
        self.take("empty_cache", host=True)

    def pin_and_unpin(self) -> None:
        self.take("pin", pinned=3, size=self.random.randint(MIB, 2 * MIB))
        self.take("unpin", pinned=3)

    def pin(self, size: int | None = None) -> None:
        if names := {0, 1, 2} - self.model.pinned.keys():
            self.take("pin", pinned=min(names), size=size or 8 + self.size() % (2 * MIB))

    def upload(self) -> None:
        self.take("upload", pinned=self.pick(self.model.pinned), stream=self.pick(range(3)))

    def unpin(self) -> None:
        self.take("unpin", pinned=self.pick(self.model.pinned))

    def unpin_busy(self) -> None:
        block = self.model.pinned[name := self.pick(self.model.pinned)]
        self.take(
            "unpin_busy", pinned=name, stream=self.pick(range(3)), copy=self.pick(["upload", "download"])
        )
        self.pin(block.size)
