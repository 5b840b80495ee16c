"""Plans what real programs do, on several threads. Each program mixes a few themes, or all."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from gpucts.host import Call
from gpucts_cases.allocator.generate.blocks import BUDGET, Everything
from gpucts_cases.allocator.steps import AllocatorStep
from gpucts_cases.allocator.steps.blocks import Allocate, EmptyCache, Free
from gpucts_cases.allocator.steps.graphs import CAPTURE_MODES, BeginCapture, EndCapture
from gpucts_cases.allocator.steps.interchange import (
    EXPORT_WAYS,
    RESIZE_WAYS,
    ExportDlpack,
    ImportDlpack,
    Resize,
)
from gpucts_cases.allocator.steps.pinned import Pin, Prefetch, Unpin, UnpinBusy, Upload
from gpucts_cases.allocator.steps.pools import (
    POOL_KINDS,
    DropPool,
    EnterPool,
    LeavePool,
    NewPool,
    SleepAndWake,
)
from gpucts_cases.allocator.steps.process import Cap, Configure, Fork, Refuse, Reset, Statistics
from gpucts_cases.driver import OUT_OF_MEMORY
from gpucts_cases.kits.steps.planner import Moves
from gpucts_reference.allocator import LARGE_CHUNK, MIB, Settings

THEMES = ("pools", "captures", "shortage", "threads", "settings", "pinned", "endings", "interchange")
_RISKY_HABITS = ("enters twice", "drops early", "drops anywhere", "abandons", "disturbs", "drops allocators")
"""Each may end a program on a known defect, so most programs go without."""
_OPTIONS: list[dict[str, Any]] = [{"max_split_size_mb": 24}, {"garbage_collection_threshold": 0.5}]
HOST_REGISTER = {"pinned_use_cuda_host_register": True, "pinned_num_register_threads": 2}
_CHANGES: dict[str, list[Any]] = {
    "expandable_segments": [False, True],
    "max_split_size_mb": [24, 40],
    "roundup_power2_divisions": [1, 2, 8, 64, "[4:8,32:2,>:4]"],
    "garbage_collection_threshold": [0.6, 0.8],
}


class Programs(Everything):
    most_blocks, largest = 7, 45 * MIB
    preference_for_new_moves = 0.6
    detours = True
    """Whether a move may take further steps, which let it meet other things."""

    def __init__(
        self, seed: int, settings: dict[str, Any], theme: str, lacking: Collection[str], tame: bool = False
    ) -> None:
        """A `tame` program has no risky habits, no other options and, unless it has all themes, only one."""
        super().__init__(seed, settings, lacking)
        others = 0 if tame else 0.25
        self.themes = {
            name for name in THEMES if name == theme or self.chance(others if theme in THEMES else 0.7)
        }
        self.habits = {habit for habit in _RISKY_HABITS if not tame and self.chance(0.2)}
        self.thread, self.current, self.made = 0, 0, set[object]()
        self.options: dict[str, Any] = {}
        if not tame and self.chance(0.3):
            if theme == "pinned":
                self.settings = settings | HOST_REGISTER
            else:  # by a step, since other variables would take another worker
                self.options = self.pick(_OPTIONS)
                self.take(Configure(settings=self.options))

    def plan(self, length: int) -> Call:
        call = super().plan(length)
        if "endings" not in self.themes or self.chance(0.6) or "orderly exits" in self.lacking:
            return call
        if self.model.capture:
            self.thread = self.model.capture.thread
            self.end_capture()
        return self.call() | {"exit": True}

    def take(self, step: AllocatorStep) -> None:
        in_use = (
            step.pool_name in self.model.pools
            and self.model.pools[step.pool_name] in self.model.pools_in_use()
        )
        if not in_use or isinstance(step, DropPool) or "enters twice" in self.habits:
            super().take(replace(step, thread=self.thread, current=0 if self.model.capture else self.current))

    def allows(self, step: AllocatorStep) -> bool:
        capture = self.model.capture
        disturbs = capture and capture.mode == "global" and step.thread != capture.thread
        return super().allows(step) and not (disturbs and "invalid captures" in self.lacking)

    def moves(self) -> Moves:
        """Those that it has not made yet come first, since a program is short."""
        moves = self.possible_moves()
        new = [move for move in moves if move not in self.made]
        chosen = new if new and self.chance(self.preference_for_new_moves) else moves
        return [partial(self.make, move) for move in chosen]

    def make(self, move: Callable[[], None]) -> None:
        before, capturing = len(self.steps), self.model.capture
        move()
        if len(self.steps) > before and not capturing:
            self.made.add(move)

    def possible_moves(self) -> Moves:
        model = self.model
        self._perhaps_change_thread_and_stream()
        moves: Moves = [*[self.allocate] * 6, self.allocate_raw, self.empty_cache]
        if model.blocks:
            moves += [*[self.free] * 4, self.touch, *[self.record_stream, self.free_busy] * 2]
        if "max_split_size_mb" in self.options:
            moves += [self.outgrow] * 4
        if model.capture:
            moves += [self.end_capture] * 4
        moves += [self.leave_pool] * 2 * len(model.entered[self.thread])
        if "pools" in self.themes:
            moves += [self.new_pool, self.allocate_in_pool, self.run_out_beside_a_pool, self.drop_some_pool]
            moves += [self.enter_pool, self.enter_pool, self.sleep_and_wake, self.drop_pool_under_work]
        if "captures" in self.themes:
            moves += self._capture_moves()
        if "shortage" in self.themes:
            moves += [*[self.run_out] * 4, self.run_out_while_growing, self.outgrow, self.meet_the_limit]
        if "settings" in self.themes:
            moves += [self.configure, self.reset]
        if "pinned" in self.themes:
            moves += [*[self.pin] * 3, self.empty_host_cache, self.reset, self.prefetch]
            if model.pinned:
                moves += [self.upload, self.unpin, self.unpin_busy, self.unpin_busy]
        if "interchange" in self.themes:
            moves.append(self.import_dlpack)
            if model.blocks:
                moves += [self.resize, self.resize, self.resize_in_a_shortage, self.export_dlpack]
        if "endings" in self.themes:
            moves.append(self.fork)
        return moves

    def _capture_moves(self) -> Moves:
        moves: Moves = [self.begin_capture] * 3
        if self.detours:
            moves.append(self.capture)
        if self.model.capture:
            moves.append(self.run_out)
        if self.model.graphs:
            moves += [self.replay, self.drop_graph, self.reset_graph]
        return moves

    def _perhaps_change_thread_and_stream(self) -> None:
        if "threads" in self.themes and self.chance(0.4):
            self.thread = self.pick(range(3))
        if self.detours and self.chance(0.15):
            self.current = self.pick([0, 0, 0, 1, 2])
        if self.model.capture and self.chance(0.5):
            self.thread = self.model.capture.thread

    def stream(self) -> int:
        if not (capture := self.model.capture):
            return super().stream()
        own = self.thread == capture.thread
        return self.pick(stream for stream in range(3) if own == (stream in capture.streams))

    def some_pool(self) -> int | None:
        return super().some_pool() if "pools" in self.themes else None

    def newest_block(self) -> int:
        return [*self.model.blocks][-1]

    def unused_name(self) -> int:
        """For a block that does not count against `most_blocks`."""
        return 100 + len(self.steps)

    def free_blocks_in(self, pool: int) -> None:
        if "drops early" not in self.habits:
            super().free_blocks_in(pool)

    def make_room(self) -> None:
        if len(self.model.blocks) >= self.most_blocks:
            self.take(Free(block=self.some_block()))

    def request(self, size: int, stream: int, pool: int | None) -> None:
        """Most moves show their effect only in the next request, so that is never left out."""
        self.make_room()
        super().request(size, stream, pool)

    # Blocks

    def allocate_raw(self) -> None:
        if self.has_room():
            size, stream, as_int = self.size(), self.stream(), self.other_spelling()
            self.take(
                Allocate(block=self.unused_name(), size=size, stream=stream, raw=True, stream_as_int=as_int)
            )

    def record_stream(self) -> None:
        """Often on several streams, by several threads, and then one of those has work on it as it goes."""
        name, streams = self.some_block(), self.random.sample(range(3), self.pick([1, 1, 2, 3]))
        for stream in streams:
            self.record(name, stream)
            if "threads" in self.themes and self.chance(0.3):
                self.thread = self.pick(range(3))
        if self.chance(0.5):
            block = self.model.blocks[name]
            self.free_under_work(name, self.pick(streams))
            self.request_like(block)

    def empty_cache(self) -> None:
        self.take(EmptyCache(api=self.some_api()))

    def some_api(self) -> Literal["cuda", "accelerator"]:
        return "accelerator" if self.other_spelling() else "cuda"

    # Other ways in and out

    def resize(self) -> None:
        if self.model.blocks and self.spent < BUDGET:
            self.take(Resize(block=self.some_block(), size=self.size(), way=self.pick(RESIZE_WAYS)))

    def resize_in_a_shortage(self) -> None:
        self.empty_cache()
        with self.shortage(spare=0, nth=1):
            self.resize()

    def export_dlpack(self) -> None:
        self.take(ExportDlpack(block=(name := self.some_block()), way=self.pick(EXPORT_WAYS)))
        if self.chance(0.5):
            self.take(Free(block=name))

    def import_dlpack(self) -> None:
        self.take(ImportDlpack(words=2 + self.size() % 2**18))

    # Running out of memory

    @contextmanager
    def shortage(self, spare: int, nth: int) -> Iterator[None]:
        """By a limit `spare` bytes above what is reserved, or by failing the driver's `nth` allocation."""
        by_limit = "refusals" in self.lacking or self.chance(0.7 if nth == 1 else 0.3)
        if by_limit:
            self.take(Cap(spare=spare))
        elif self.settings["expandable_segments"]:
            self.take(Refuse(function="cuMemCreate", nth=nth, error=OUT_OF_MEMORY, lasting=self.chance(0.5)))
        else:
            self.take(Refuse(function="cudaMalloc", nth=nth, error=OUT_OF_MEMORY, lasting=self.chance(0.5)))
        yield
        self.take(Cap() if by_limit else Refuse())

    def run_out(self) -> None:
        """Memory is short for a few steps, while freed blocks lie about."""
        if cut := bool(self.model.blocks) and self.chance(0.4):  # two blocks are cut from a freed one
            whole = self.model.blocks[name := self.some_block()]
            self.take(Free(block=name))
            for share in 3, 2:
                self.request(whole.size // share + 1, whole.stream, None)
            self.empty_cache()
        with self.shortage(spare=self.pick([0, 0, 2 * MIB, self.size()]), nth=self.pick([1, 1, 2])):
            if (
                cut and self.model.blocks and self.chance(0.6)
            ):  # its segment cannot go, but it can serve again
                block = self.model.blocks[name := self.newest_block()]
                self.free_under_work(name, self.pick(range(3)))
                self.request_like(block)
            for _ in range(self.pick([1, 2, 3])):
                if self.detours and self.chance(0.2):
                    self.pick(self.possible_moves())()
                self.request_in_a_shortage()

    def request_in_a_shortage(self) -> None:
        if self.model.blocks and self.chance(0.6):
            block = self.model.blocks[name := self.pick([*self.model.blocks, self.newest_block()])]
            if self.model.capture or self.chance(0.4):
                self.take(Free(block=name))
            else:
                self.free_under_work(name, self.pick([block.stream, *range(3)]))
            if self.chance(0.7):
                if self.chance(0.6):
                    self.request_like(block)
                else:  # only the same memory, moved to another stream, can serve it
                    self.request(block.size, self.stream(), None)
                return
        self.request(self.size(), self.stream(), self.some_pool())

    def run_out_while_growing(self) -> None:
        """The first chunks of a request are there, and a later one is not."""
        granted = self.details.randint(1, 3)
        size = self.details.randint((granted + 2) * LARGE_CHUNK, 6 * LARGE_CHUNK)
        self.empty_cache()
        with self.shortage(spare=granted * LARGE_CHUNK + 2 * MIB, nth=granted + 1):
            self.take(Allocate(block=(name := self.unused_name()), size=size))
        self.take(Free(block=name))

    def meet_the_limit(self) -> None:
        """A request that is just beyond it, and then one that just fits."""
        size, stream = self.pick([1, 2]) * LARGE_CHUNK, self.stream()
        self.empty_cache()
        for margin in -4096, 4096:
            self.take(Cap(spare=Settings(**self.settings).footprint(size) + margin))
            self.take(Allocate(block=(name := self.unused_name()), size=size, stream=stream))
            self.take(Free(block=name))
        self.take(Cap())

    def outgrow(self) -> None:
        """A request fits only if a smaller block goes back: one too large to be split, or one still read."""
        oversize = self.options.get("max_split_size_mb")
        size, stream = self.random.randint((oversize or 24) * MIB, self.largest), self.stream()
        self.take(Allocate(block=(name := self.unused_name()), size=size, stream=stream))
        with self.shortage(spare=size, nth=1):
            if self.model.capture or (oversize and self.chance(0.5)):
                self.take(Free(block=name))
            else:
                self.free_under_work(name, self.pick([stream, *range(3)]))
                stream = self.pick({0, 1, 2} - {stream})
            self.take(Allocate(block=name, size=size * 3 // 2, stream=stream))
        self.take(Free(block=name))

    def run_out_beside_a_pool(self) -> None:
        """Only a pool's idle memory could serve the request, and only a use_on_oom pool may give it."""
        self.new_pool()
        self.make_room()
        name, size, stream = self.vacant_name(), self.size(), self.stream()
        self.request(size, stream, self.pick(range(3)))
        if name in self.model.blocks:
            self.take(Free(block=name))
            self.empty_cache()
            self.take(Cap(spare=0))
            self.request(size, stream, None)
            self.take(Cap())

    # Pools

    def new_pool(self) -> None:
        kinds = [kind for kind in POOL_KINDS if kind not in self.lacking]
        if kinds and (names := {0, 1, 2} - self.model.pools.keys()):
            no_split = "no_split" in kinds and self.chance(0.4)
            pool = NewPool(pool=min(names), kind=self.pick(kinds), no_split=no_split)
            if pool.kind == "pluggable":
                virtual = self.other_spelling() and "sleep" not in self.lacking
                pool = replace(pool, virtual=virtual, outlives_allocator="drops allocators" in self.habits)
            self.take(pool)
            for _ in range(self.pick([0, 1, 2])):
                self.request(self.size(), self.stream(), min(names))

    def sleep_and_wake(self) -> None:
        """A pool of virtual memory gets some blocks first, if a name is free for it."""
        if "sleep" not in self.lacking and (names := {0, 1, 2} - self.model.pools.keys()):
            drops = "drops allocators" in self.habits
            self.take(NewPool(pool=min(names), kind="pluggable", virtual=True, outlives_allocator=drops))
            for _ in range(self.pick([1, 2, 3])):
                self.request(self.size(), self.stream(), min(names))
        if self.model.blocks:
            self.take(SleepAndWake(block=self.pick([self.newest_block(), self.some_block()])))

    def drop_pool_under_work(self) -> None:
        """Its last block is freed while work on it is queued, mostly on the block's own stream."""
        if not self.model.pools:
            self.new_pool()
        if self.model.pools and not self.model.pools_in_use():
            pool, name, stream = self.pick(self.model.pools), self.unused_name(), self.stream()
            self.free_blocks_in(self.model.pools[pool])
            self.take(Allocate(block=name, size=self.size(), stream=stream, pool=pool))
            self.free_under_work(name, self.pick([stream, stream, self.stream()]))
            self.take(DropPool(pool=pool))

    def enter_pool(self) -> None:
        """Now and then several at once, which may be left at once too. Other threads are in none."""
        pools = self.random.sample(range(3), self.pick([1, 1, 2, 3]) if self.detours else 1)
        for pool in pools:
            self.take(EnterPool(pool=pool))
            self.allocate()
            if self.detours and self.chance(0.6):
                own, self.thread = self.thread, self.pick({0, 1, 2} - {self.thread})
                self.allocate()
                self.thread = own
        if self.chance(0.6):
            for _ in pools[1:]:
                self.leave_pool()

    def leave_pool(self) -> None:
        if self.model.entered[self.thread]:
            self.take(LeavePool(raising=self.other_spelling()))
            self.allocate()

    def drop_some_pool(self) -> None:
        if self.model.pools and ("drops anywhere" in self.habits or not self.model.pools_in_use()):
            self.drop_pool()

    # Graphs

    def begin_capture(self) -> None:
        may_fail = "disturbs" in self.habits and "invalid captures" not in self.lacking
        modes = CAPTURE_MODES[:2] if "threads" in self.themes else CAPTURE_MODES
        mode = CAPTURE_MODES[2] if may_fail else self.pick(modes)
        if names := {0, 1, 2} - self.model.graphs.keys():
            streams = self.pick([[1], [2], [1, 2], [2, 1]])
            self.take(BeginCapture(graph=min(names), streams=streams, mode=mode, pool=self.some_pool()))
            self.allocate()
            if self.model.blocks and self.chance(0.6):
                self.reuse_across_streams(streams)

    def reuse_across_streams(self, streams: list[int]) -> None:
        """Another stream uses the newest block, which is then freed and asked for again."""
        block = self.model.blocks[name := self.newest_block()]
        self.record(name, self.pick({*streams} - {block.stream} or {0}))
        self.take(Free(block=name))
        self.request(block.size, block.stream, None)

    def end_capture(self) -> None:
        self.take(EndCapture(abandon="abandons" in self.habits and self.chance(0.5)))

    def drop_graph(self, **options: bool) -> None:
        super().drop_graph(**options, replaying=self.chance(0.3))

    def reset_graph(self) -> None:
        """Often one of two that share a pool, so that the object has something to forget."""
        if self.detours and self.chance(0.5):
            self.capture_in_anothers_pool()
        self.drop_graph(reset=True, again=(again := self.chance(0.6)))
        if again:
            self.begin_capture()

    # The process

    @contextmanager
    def perhaps_under_a_limit(self) -> Iterator[None]:
        """A step that concerns the whole process must leave the limit as it is."""
        if limited := self.model.limit is None and self.chance(0.6):
            self.take(Cap(spare=self.size()))
        yield
        if limited:
            self.take(Cap())

    def configure(self) -> None:
        known = [
            name for name in _CHANGES if name != "expandable_segments" or "expandable" not in self.lacking
        ]
        names = self.random.sample(known, self.pick([1, 1, 2, 3]))
        values = zip(*(self.random.sample(_CHANGES[name], 2) for name in names), strict=True)
        one, other = (dict(zip(names, each, strict=True)) for each in values)
        with self.perhaps_under_a_limit():
            for settings in self.pick([[one], [one, other, one]]):
                self.take(Configure(settings=settings))
                self.allocate()

    def reset(self) -> None:
        """Each kind leaves the other's figures alone, so they are made to differ first."""
        if self.model.blocks:
            self.take(Free(block=self.some_block()))
        self.empty_cache()
        kinds: list[Statistics] = ["peak", "accumulated"]
        if "pinned statistics" not in self.lacking and self.chance(0.7):
            self.pin_and_unpin()
            self.take(EmptyCache(host=True))
            kinds += ["peak_host", "accumulated_host"]
        with self.perhaps_under_a_limit():
            for statistics in self.random.sample(kinds, len(kinds)):
                self.take(Reset(statistics=statistics, api=self.some_api()))

    def fork(self) -> None:
        if orderly := self.chance(0.6) and "orderly exits" not in self.lacking:
            self.thread = 0
            self.pin()
        with self.perhaps_under_a_limit():
            self.take(Fork(orderly=orderly))
        if self.model.pinned:  # whose pages the two processes had in common
            self.upload()

    # Pinned memory

    def empty_host_cache(self) -> None:
        self.take(EmptyCache(host=True))

    def pin_and_unpin(self) -> None:
        self.take(Pin(pinned=3, size=self.random.randint(MIB, 2 * MIB), after_writing=self.other_spelling()))
        self.take(Unpin(pinned=3))

    def pin(self, size: int | None = None) -> None:
        if names := {0, 1, 2} - self.model.pinned.keys():
            size = size or 8 + self.size() % (2 * MIB)
            self.take(Pin(pinned=min(names), size=size, after_writing=self.other_spelling()))

    def prefetch(self) -> None:
        stream, other = self.random.sample(range(3), 2)
        batch, count = 8 + self.size() % MIB, self.random.randint(4, 12)
        self.take(Prefetch(batch=batch, count=count, stream=stream, slow_stream=self.pick([None, other])))

    def upload(self) -> None:
        self.take(Upload(pinned=self.pick(self.model.pinned), stream=self.pick(range(3))))

    def unpin(self) -> None:
        self.take(Unpin(pinned=self.pick(self.model.pinned)))

    def unpin_busy(self) -> None:
        block = self.model.pinned[name := self.pick(self.model.pinned)]
        stream, downloads = self.pick(range(3)), self.pick([False, True])
        self.take(UnpinBusy(pinned=name, stream=stream, copy="download" if downloads else "upload"))
        self.pin(block.size)
