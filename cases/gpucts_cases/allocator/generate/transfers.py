"""Plans copies between the card, its peer and pinned memory, many of them behind slow work."""

from collections.abc import Collection
from itertools import permutations
from typing import Any

from gpucts.host import Call
from gpucts_cases.allocator.worker.transfer_lines import HOMES, WAITS, Lines
from gpucts_cases.kits.sequences import Moves, StepPlanner
from gpucts_reference.allocator import LARGE_CHUNK, MIB, Step

_MOST_BUFFERS = 6


class Transfers(StepPlanner):
    peer_share = 0.5

    def __init__(self, seed: int, settings: dict[str, Any], lacking: Collection[str]) -> None:
        super().__init__(seed, settings)
        peer = "peer access" not in lacking and self.chance(self.peer_share)
        self.homes = ["card"] * 2 + [home for home in HOMES if home != "peer" or peer]
        self.bold = self.chance(0.25)
        """It may do what two known defects of default streams keep from running."""
        self.threads = self.pick([1, 3])
        self.live: dict[int, Step] = {}
        self.new(home="card")

    def plan(self, length: int) -> Call:
        call = super().plan(length)
        for name in self.live:
            self.take("read", buffer=name)
        return call

    def moves(self) -> Moves:
        return [
            self.chain,
            self.chain,
            self.use_and_free,
            self.repeat,
            self.grow,
            self.read,
            self.empty_cache,
        ]

    def take(self, op: str, **fields: Any) -> None:
        """A wait on the host ends the queued work, so it is the rarer kind."""
        wait = self.pick(WAITS if self.chance(0.4) else [*WAITS][:2])
        if op == "copy" and "peer" in self.homes and self.chance(0.7):
            fields["afar"] = self.pick([1, 2, *[0] * self.bold])
        self.steps.append({"op": op, "stream": self.pick(range(3)), "wait": wait} | self.thread() | fields)

    def thread(self) -> Step:
        return {"thread": thread} if (thread := self.random.randrange(self.threads)) else {}

    def size(self) -> int:
        return self.random.randint(1, self.pick([64, 2**12, 2**17, 3 * MIB]))

    def new(self, **like: Any) -> int:
        self.take(
            "new", buffer=len(self.steps), **{"home": self.pick(self.homes), "size": self.size()} | like
        )
        self.live[len(self.steps) - 1] = dict(self.steps[-1])
        return len(self.steps) - 1

    def free(self, name: int) -> None:
        self.steps.append({"op": "free", "buffer": self.live.pop(name)["buffer"]} | self.thread())

    def copy(self, source: int, **fields: Any) -> int:
        """To a buffer of its own, or now and then over what another stream may be reading."""
        others = self.live.keys() - {source}
        target = (
            self.pick(others) if others and self.chance(0.3) else self.new(size=self.live[source]["size"])
        )
        sizes = [self.live[name]["size"] for name in (source, target)]
        count = min(sizes) - self.random.randrange(min(sizes)) // self.pick([1, 8, min(sizes)])
        start, at = (self.random.randint(0, size - count) for size in sizes)
        ends = {"source": source, "start": start, "target": target, "at": at, "count": count}
        self.take("copy", **ends, graph=self.chance(0.3), **fields)
        return target

    def chain(self) -> None:
        """Each copy takes what the last has not written yet."""
        name, stream = self.pick(self.live) if self.chance(0.5) else self.new(), self.pick(range(3))
        for link in range(self.pick([2, 3])):
            stream = self.pick([stream, *range(3)])
            name = self.copy(name, late=not link or self.chance(0.3), stream=stream)
        self.take("read", buffer=name)
        self.thin_out()

    def use_and_free(self) -> None:
        """Streams have yet to read a buffer when the request comes that it would serve best."""
        made, streams = self.live[name := self.new()], self.random.sample(range(3), self.pick([1, 2, 3]))
        slow = self.pick(streams)
        targets = [self.copy(name, late=stream == slow, stream=stream) for stream in streams]
        self.free(name)
        if self.chance(0.2):
            self.empty_cache()
        self.new(**{key: made[key] for key in ("home", "size", "stream")})
        for target in targets:
            self.take("read", buffer=target)
        self.thin_out()

    def repeat(self) -> None:
        """An earlier copy, or its graph, runs on another stream, after a slow change of its source."""
        copies = [s for s in self.steps if {s.get("source"), s.get("target")} <= self.live.keys()]
        if copies:
            step = self.pick([each for each in copies if each["graph"]] or copies)
            whole = {"source": self.new(size=step["count"]), "start": 0, "count": step["count"]}
            self.steps += [step | {"late": True}] * self.chance(0.5)  # and is still queued the second time
            self.take("copy", **whole, target=step["source"], at=step["start"], graph=False, late=True)
            self.steps.append(step | {"stream": self.pick(range(3)), "late": False})
            self.take("read", buffer=step["target"])
            self.thin_out()

    def grow(self) -> None:
        """A buffer moves to a larger block while a write to it is queued."""
        target = self.live[name := self.copy(self.pick(self.live), late=True)]
        if target["home"] != "pinned":
            self.take("grow", buffer=name, by=(more := self.size()))
            target["size"] += more
        self.take("read", buffer=name)
        self.thin_out()

    def empty_cache(self) -> None:
        self.steps.append({"op": "empty_cache"})
        if not self.bold and Lines(self.steps, {}).unmaps_busy_from_afar:
            self.steps.pop()

    def read(self) -> None:
        self.take("read", buffer=self.pick(self.live))

    def thin_out(self) -> None:
        while len(self.live) > _MOST_BUFFERS:
            self.free(self.pick(self.live))


class BetweenCards(Transfers):
    peer_share = 1.0

    def plan(self, length: int) -> Call:
        """A copy each way comes first, so that each card is let into the other's memory."""
        for source, target in permutations([self.new(home=home, size=8) for home in ("card", "peer")]):
            self.take("copy", source=source, start=0, target=target, at=0, count=8, graph=False)
        return super().plan(length)


class Reuse(Transfers):
    """Memory changes hands while the work of its last owner is queued, or after its chunks have changed."""

    peer_share = 0.8

    def moves(self) -> Moves:
        return [self.backlog, self.backlog, self.release_under_work, self.refill]

    def part(self, source: int, target: int, at: int, **fields: Any) -> None:
        ends = {
            "source": source,
            "start": self.random.randrange(self.live[source]["size"] - 8),
            "target": target,
        }
        self.take("copy", **ends, at=8 * at, count=8, **{"graph": False, "wait": "wait_stream"} | fields)

    def backlog(self, depth: int = 0) -> None:
        """A stream has yet to read several freed buffers, and requests keep coming while it catches up."""
        deep, depth = depth > 0, depth or self.pick([1, 2, 3])
        born, reader = self.random.sample(range(3), 2)
        like = {"home": "card" if deep else self.pick(self.homes), "stream": born}
        like["size"] = 512 if deep else 16 + self.size()
        home = self.pick(dict.fromkeys(home for home in self.homes if home != "pinned"))
        target = self.new(home=home, size=8 * depth, stream=reader)
        sources, graph = [self.new(**like) for _ in range(depth)], not deep and self.chance(0.4)
        for at, source in enumerate(sources):
            if not deep and self.chance(0.5):
                idle = {"streams": self.pick([3, 32]), "priority": -1 if reader != 2 else 0}
                self.steps.append({"op": "record_idle", "buffer": source, **idle})
            delay = (0 if at else depth // 8) if deep else 2
            self.part(source, target, at, stream=reader, graph=graph, **{"slow" if graph else "late": delay})
            self.free(source)
        burst = 1 if deep else self.pick([1, depth])  # enough to take any that is free too early
        for _ in range(depth):
            for _ in range(burst):
                self.new(**like)
            self.steps += [{"op": "pause", "late": 2}] * (not deep)
        self.new(**like)
        self.take("read", buffer=target)
        self.thin_out()

    def release_under_work(self) -> None:
        """A segment goes back to the driver while it is being read, and another stream asks for as much."""
        first, second = self.pick([(0, 1), (0, 2), self.random.sample(range(3), 2)])
        size, target = self.random.randint(10 * MIB, 12 * MIB), self.new(home="card", size=8, stream=first)
        self.empty_cache()
        self.part(source := self.new(home="card", size=size, stream=first), target, 0, stream=first, late=3)
        self.free(source)
        self.empty_cache()
        successor = self.new(home="card", size=size, stream=second)
        self.take("read", buffer=target)
        self.free(successor)

    def refill(self) -> None:
        """A copy crosses from a new chunk into an older one, which a neighbour has kept mapped."""
        like = {"home": "card", "stream": self.pick(range(3)), "size": LARGE_CHUNK + MIB + self.size()}
        self.empty_cache()
        first, keeper = self.new(**like), self.new(**like | {"size": 2 * MIB})
        self.free(first)
        self.empty_cache()
        self.take("read", buffer=(second := self.new(**like)), stream=like["stream"])
        self.free(second)
        self.free(keeper)


def deep_backlog(settings: dict[str, Any], depth: int, seed: int) -> Call:
    (planner := Reuse(seed, settings, ["peer access"])).backlog(depth)
    return planner.plan(0)


def freed_under_a_read(settings: dict[str, Any], reader: int, asker: int) -> Call:
    """A block of stream 1 is freed while stream `reader` has yet to read it, and `asker` wants as much."""
    new = {"op": "new", "home": "card", "size": MIB, "stream": 1, "wait": "wait_stream"}
    whole = {"start": 0, "at": 0, "count": MIB, "graph": False, "wait": "wait_stream"}
    steps = [
        *(new | {"buffer": name} for name in (0, 1)),
        {"op": "copy", "source": 0, "target": 1, "stream": reader, "late": 100, **whole},
        {"op": "free", "buffer": 0},
        new | {"buffer": 2, "stream": asker},
        {"op": "read", "buffer": 1, "stream": reader, "wait": "wait_stream"},
    ]
    return {"settings": settings, "steps": steps}


def on_one_stream(call: Call) -> Call:
    steps = [step for step in call["steps"] if step["op"] != "record_idle"]
    return call | {"steps": [step | {"stream": 1} if "stream" in step else step for step in steps]}
