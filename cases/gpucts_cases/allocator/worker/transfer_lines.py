"""Copies on several streams and cards, with no more waits than a correct program needs.

The steps become lines of Python, which the worker runs and a script prints. They hold only checked numbers.
"""

from collections import Counter, defaultdict
from typing import Any

from gpucts.host import Host

PERIOD = 251
HOMES = ("card", "peer", "pinned")
WAITS = {
    "wait_stream": "{waiter}.wait_stream({stream})",
    "wait_event": "{event}.record({stream}); {waiter}.wait_event({event})",
    "synchronize": "{stream}.synchronize()",
    "event_synchronize": "{event}.record({stream}); {event}.synchronize()",
    "device_synchronize": "torch.cuda.synchronize({stream}.device)",
    "query": "while not {stream}.query(): pass",
    "event_query": "{event}.record({stream})\nwhile not {event}.query(): pass",
}
THREADS = """\
from concurrent.futures import ThreadPoolExecutor
threads = {number: ThreadPoolExecutor(1) for number in (1, 2)}
on = lambda number, line: threads[number].submit(exec, line, globals()).result()"""
_ON_THE_HOST = {"wait_stream": "synchronize", "wait_event": "event_synchronize"}
_HOST = "host"
_BUSY_CYCLES = 3_000_000


class Lines:
    """A stream is named for its card and its number, as in peer2."""

    def __init__(
        self, steps: list[dict[str, Any]], cards: dict[str, int], slow_work: str = "torch.cuda._sleep"
    ) -> None:
        self._slow_work = slow_work
        self.lines: list[str] = []
        self._homes: dict[int, str] = {}
        self._born_on: dict[int, str] = {}
        self._uses: defaultdict[int, list[tuple[str, int, bool]]] = defaultdict(list)
        """By buffer: the stream, the step, and whether it wrote."""
        self._awaited = Counter[tuple[str, str]]()
        """By waiter and stream: the work of all steps before this one is done."""
        self._graphs: dict[str, str] = {}
        self._captured: set[int] = set()
        self._card = "card"
        """The main thread's current one."""
        self._last_freed_use: dict[str, int] = {}
        """By stream: the last step in which it used a buffer of its own that is now freed."""
        self.unmaps_busy_from_afar = self.records_other_default_stream = False
        for self._number, self._step in enumerate(steps, 1):
            start, card = len(self.lines), self._card
            getattr(self, f"_{self._step['op']}")()
            if thread := self._step.get("thread"):
                self.lines[start:], self._card = (
                    [f"on({thread}, {line!r})" for line in self.lines[start:]],
                    card,
                )
        self.lines[:0] = self._opening(cards, max((step.get("size", 0) for step in steps), default=0))
        self.lines[:0] = [THREADS] * any(step.get("thread") for step in steps)

    def _opening(self, cards: dict[str, int], largest: int) -> list[str]:
        lines = [f"noise = torch.arange({PERIOD}, dtype=torch.uint8).repeat({largest // PERIOD + 2})"]
        for card in (card for card in cards if card in ("card", *self._homes.values())):
            index = cards[card]
            lines += [
                f"{card}0, {card}_event = torch.cuda.default_stream({index}), torch.cuda.Event()",
                f"{card}1, {card}2, {card}3 = (torch.cuda.Stream({index}, rank) for rank in (0, -1, 0))",
                f"{card}_noise = noise.cuda({index}); torch.cuda.synchronize({index})",
            ]
        return lines

    def _stream_for(self, buffer: int) -> str:
        home = self._homes[buffer]
        return _HOST if home == "pinned" else f"{home}{self._step['stream']}"

    def _use(self, buffer: int, user: str, writes: bool, part: str = "", guard: str = "") -> None:
        """The `guard` is a stream that will wait for the user, and is recorded in its place."""
        for stream, number, wrote in self._uses[buffer]:
            pending = number >= max(self._awaited[user, stream], self._awaited[_HOST, stream])
            if pending and stream != user and (wrote or writes):
                self._wait(user, stream)
        if user != _HOST:
            self._uses[buffer].append((user, self._number, writes))
            if self._born_on[buffer] not in (user, _HOST):  # torch follows pinned memory by itself
                self.lines.append(f"b{buffer}{part}.record_stream({guard or user})")
                self.records_other_default_stream |= guard[-1:] == self._born_on[buffer][-1] == "0"

    def _wait(self, waiter: str, stream: str) -> None:
        way = self._step.get("wait", "synchronize")
        way = _ON_THE_HOST.get(way, way) if waiter == _HOST else way
        self.lines.append(WAITS[way].format(waiter=waiter, stream=stream, event=f"{stream[:-1]}_event"))
        self._awaited[waiter if way in _ON_THE_HOST else _HOST, stream] = self._number

    def _run(self, statement: str, *streams: str) -> None:
        """A copy between cards runs on the source's current stream, in step with the target's."""
        chosen = [f"torch.cuda.set_stream({each})" for each in dict.fromkeys(streams) if each != _HOST]
        self._card = next((each[:-1] for each in reversed(streams) if each != _HOST), self._card)
        self.lines.append("; ".join([*chosen, *self._delay("late") * bool(chosen), statement]))

    def _delay(self, key: str) -> list[str]:
        return [f"{self._slow_work}({_BUSY_CYCLES * self._step[key]})"] if self._step.get(key) else []

    def _new(self) -> None:
        name, home, size = self._step["buffer"], self._step["home"], self._step["size"]
        self._homes[name] = home
        self._born_on[name] = stream = self._stream_for(name)
        where, noise = ("pin_memory=True", "noise") if stream == _HOST else ('device="cuda"', f"{home}_noise")
        empty = f"torch.empty({size}, dtype=torch.uint8, {where})"
        self._use(name, stream, writes=True)
        self._run(f"b{name} = {empty}.copy_({noise}[{self._number % PERIOD}:][:{size}])", stream)

    def _copy(self) -> None:
        step = self._step
        source, target = step["source"], step["target"]
        read, written = (f"[{step[key]}:{step[key] + step['count']}]" for key in ("start", "at"))
        reader, writer = self._stream_for(source), self._stream_for(target)
        reader, writer = (writer if reader == _HOST else reader), (reader if writer == _HOST else writer)
        afar = "afar" in step and reader[:-1] != writer[:-1]
        writer = f"{writer[:-1]}{step['afar']}" if afar else writer
        self._use(source, reader, writes=False, part=read, guard=writer * afar)
        self._use(target, writer, writes=True, part=written)
        statement = f"b{target}{written}.copy_(b{source}{read}, non_blocking=True)"
        if step.get("graph") and reader == writer != _HOST:
            self._captured |= {source, target}
            captured = "; ".join([*self._delay("slow"), statement])
            statement = f"{self._graph(captured, f'{reader[:-1]}3')}.replay()"
        self._run(statement, writer, reader)

    def _graph(self, statement: str, stream: str) -> str:
        if statement not in self._graphs:
            self._graphs[statement] = graph = f"g{self._number}"
            begin = f'({graph} := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="relaxed")'
            self.lines.append(f"torch.cuda.set_stream({stream}); {begin}; {statement}; {graph}.capture_end()")
        return self._graphs[statement]

    def _read(self) -> None:
        name = self._step["buffer"]
        self._use(name, stream := self._stream_for(name), writes=False)
        self._run(f'read{self._number} = b{name}.to("cpu", copy=True)', stream)
        self._awaited[_HOST, stream] = self._number + 1

    def _free(self) -> None:
        if (name := self._step["buffer"]) in self._captured and self._homes[name] == "pinned":
            self._use(name, _HOST, writes=True)  # torch cannot know of a replay's copy
        self._note_freed(name)
        self.lines.append(f"del b{name}")

    def _note_freed(self, name: int) -> None:
        for stream, number, _ in self._uses[name]:
            if stream == self._born_on[name]:
                self._last_freed_use[stream] = max(number, self._last_freed_use.get(stream, 0))

    def _grow(self) -> None:
        name, more = self._step["buffer"], self._step["by"]
        self._use(name, stream := self._stream_for(name), writes=True)
        self._run(f"b{name}.resize_(len(b{name}) + {more})[-{more}:].zero_()", stream)
        self._note_freed(name)
        self._born_on[name] = stream
        self._graphs = {copy: graph for copy, graph in self._graphs.items() if f"b{name}[" not in copy}

    def _record_idle(self) -> None:
        if self._homes[name := self._step["buffer"]] != "pinned":
            stream = f"torch.cuda.Stream(b{name}.device, {self._step['priority']})"
            self.lines.append(f"for _ in range({self._step['streams']}): b{name}.record_stream({stream})")

    def _pause(self) -> None:
        self._run("card3.synchronize()", "card3")

    def _empty_cache(self) -> None:
        afar = "peer0" if self._card == "card" else "card0"
        self.unmaps_busy_from_afar |= self._last_freed_use.get(afar, -1) >= self._awaited[_HOST, afar]
        self.lines.append("torch.cuda.empty_cache()")


def cards_of(host: Host) -> dict[str, int]:
    return {"card": host.index} | ({} if host.peer is None else {"peer": host.peer})
