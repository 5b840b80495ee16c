"""Worker side: fresh processes that take steps in turn."""

import os
import re
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, cast

import torch

from gpucts.host import Call, Host, Observation
from gpucts_cases.ipc.worker.side import Side
from gpucts_cases.kits.worker.card import card_gauge
from gpucts_cases.kits.worker.leaks import find_leaks, follow_up
from gpucts_cases.kits.worker.options import mode_of
from gpucts_cases.kits.worker.remote import Remote

_ENDINGS = ("exit", "kill")
_KNOWN_LEAKS = {"classic": "classic-handle-pins-memory", "expandable": "imported-handle-leaks"}
_UNREPEATABLE = ("forward", "discard", "fork", *_ENDINGS)


class Group:
    """Each side joins when a step first needs it. Side 0 is this process, unless a step ends it."""

    def __init__(self, call: Call, host: Host) -> None:
        self.call, self.host = call, host
        steps = call.get("steps", [])
        own = {0} - {step["side"] for step in steps if step["op"] in _ENDINGS}
        self._starting: dict[int, Remote] = {}
        self._start_ahead({1, *_named_sides(steps)} - own)
        self.sides: dict[int, Any] = {number: Side(call, host) for number in own}
        self.homes: dict[int, int] = {}
        self.owners: dict[int, int | None] = {}  # None once the owner has ended
        self.letters: dict[int, bytes] = {}  # exported, and not yet received
        self._left_behind: list[str] = []
        self._writing: Side | None = None  # to a tensor that it has dropped

    def side(self, number: int) -> Side:
        if number not in self.sides:
            self.sides[number] = self._starting.pop(number, None) or Remote(self.host, Side, self.call)
        return cast(Side, self.sides[number])

    def _start_ahead(self, sides: set[int]) -> None:
        """So that their contexts are made beside each other, and beside the steps before."""
        self._starting |= {number: Remote(self.host, Side, self.call) for number in sides}

    def take(self, step: dict[str, Any], number: int) -> dict[str, Any] | None:
        op, name = step["op"], step.get("tensor", -1)
        if op != "allocate":
            self._settle()
        match op:
            case "allocate":
                self.homes[name] = self.owners[name] = step["side"]
                pattern, around = (
                    None if step.get("untouched") else number,
                    (step.get("margin", 0), step.get("tail", 0)),
                )
                return self.side(step["side"]).allocate(name, step["words"], pattern, *around)
            case "add" if "signal" in step:
                waiting, writing = self._ready(step["signal"]), self.side(self.homes[name])
                for side in self.sides.values() if step.get("new_events") else ():
                    side.forget_events()
                lent = waiting.event() if step.get("borrowed") else None
                writing.add(name, number, delay=1)
                event = writing.signal(lent)
                waiting.wait(None if lent else event, step.get("wait", "wait"))
            case "add":
                self.side(self.homes[name]).add(name, number)
            case "export" | "share":
                return self._send(step, number)
            case "forward":
                self._post(step["as"], self.letters[name], self.owners[name], step["to"])
            case "receive":
                return self.side(self.homes[name]).receive(name, self.letters.pop(name))
            case "discard":
                del self.homes[name], self.letters[name]
            case "drop" if step.get("late_write"):
                owner, self._writing = self.side(self.owners[name] or 0), self.side(self.homes.pop(name))
                self._writing.add(name, number, delay=1)
                self._writing.drop(name)
                owner.collect(empty_cache=False)
            case "drop":
                return self._drop(name)
            case "collect" if step.get("short"):
                self.side(step["side"]).run_short()
            case "collect":
                self.side(step["side"]).collect()
            case "fork":
                return self.side(step["side"]).fork()
            case "exit" | "kill" if step["side"] in self.sides:
                seen = self._end(step["side"], orderly=op == "exit")
                self._start_ahead({step["side"]} & _named_sides(self.call["steps"][number:]))
                return seen
        return None

    def look(self, first: int, writer: int) -> list[dict[str, Any] | None]:
        """What an ended owner has left is not read: CUDA promises nothing of it."""
        self._settle()
        orphans = [name for name in self.homes if self.owners[name] is None]
        order = sorted(self.sides, key=lambda side: (side != first, side != writer))
        looks = {side: self.sides[side].look(orphans) for side in order}
        return [looks.get(side) for side in range(max(looks, default=0) + 1)]

    def clear(self) -> None:
        """A tensor that was sent counts as used until it has been received and dropped."""
        for name in [*self.letters]:
            self.take({"op": "receive", "tensor": name}, 0)
        for name in [*self.homes]:
            self.take({"op": "drop", "tensor": name}, 0)
        for side in self.sides.values():
            side.collect()

    def close(self) -> None:
        while self._starting:
            self._starting.popitem()[1].kill()
        for number in [number for number, side in self.sides.items() if isinstance(side, Remote)]:
            self._end(number, orderly=False)
        for path in self._left_behind + _event_files(os.getpid()):
            Path(path).unlink(missing_ok=True)

    def _drop(self, name: int) -> dict[str, Any] | None:
        """Imports from one owner may share a mapping."""
        home, owner = self.homes.pop(name), self.owners[name]
        others = (
            self.owners[other] for other in self.homes.keys() - self.letters if self.homes[other] == home
        )
        if owner not in (home, *others) and not self.call.get("brief"):
            return self.side(home).drop_last_import(name)
        self.side(home).drop(name)
        return None

    def _settle(self) -> None:
        if self._writing:
            self._writing.measure()
        self._writing = None

    def _ready(self, number: int) -> Side:
        """Starting a process would outlast the write that it is to wait for."""
        self.side(number).measure()
        return self.side(number)

    def _post(self, name: int, message: bytes, owner: int | None, reader: int) -> None:
        self.letters[name], self.owners[name], self.homes[name] = message, owner, reader

    def _send(self, step: dict[str, Any], number: int) -> dict[str, Any]:
        owner = self.homes[step["tensor"]]
        reader = step.get("to", int(owner == 0))
        if step.get("late_write"):
            self._ready(reader)
        letter = self.side(owner).send(step, number)
        self._post(step["as"], letter.pop("message"), owner, reader)
        received = step["op"] == "share" and self.take({"op": "receive", "tensor": step["as"]}, number)
        return letter | (received or {})

    def _end(self, side: int, orderly: bool) -> dict[str, Any]:
        ending = self.sides.pop(side)
        self._left_behind += _event_files(ending.pid)
        status = ending.exit() if orderly else 0
        ending.kill()
        self.owners = {name: None if owner == side else owner for name, owner in self.owners.items()}
        for name, home in list(self.homes.items()):
            if self.owners[name] is None if name in self.letters else home == side:
                del self.homes[name]
                self.letters.pop(name, None)
        return {"exit status": status}


def _named_sides(steps: list[dict[str, Any]]) -> set[int]:
    keys = {"side", "to", "signal"}
    return {step[key] for step in steps if step["op"] not in _ENDINGS for key in step.keys() & keys}


def _event_files(pid: int) -> list[str]:
    """The drivers and torch keep shared events and counts in files, which a killed process leaves behind."""
    with suppress(OSError):  # it may have crashed
        maps = Path(f"/proc/{pid}/maps").read_text()
        mapped: list[str] = re.findall(r"/dev/shm/(?:cuda\.shm|torch_|hip_)\S+", maps)
        # Older HIP makes up a name with mkstemp, and leaves that file too.
        stubs = [f"/tmp/{name}" for name in re.findall(r"/dev/shm/hip_(event\w{6})\b", maps)]
        return mapped + stubs
    return []


def play(call: Call, host: Host) -> Observation:
    host.need(*["second card"] * call.get("other_card", False), *["pools"] * call.get("pooling", False))
    host.need(*("orderly exits" for step in call["steps"] if step["op"] == "exit"))
    steps = []
    with closing(SequenceRounds(call, host)) as group:
        for number, step in enumerate(call["steps"], 1):
            seen = group.take(step, number) or {}
            # A reader looks first: the writer's look would finish a write that the reader must wait for.
            first = step.get("signal", group.homes.get(step.get("as", -1), 0))
            writer, queued = group.homes.get(step.get("tensor", -1), first), step.get("late_write")
            looks = [] if queued and step["op"] == "drop" else group.look(first, writer)
            steps.append(seen | {"sides": looks})
        group.clear()
        return {"steps": steps, "closing": group.look(0, 0), "leaks": group.follow_up()}


def play_in_a_survey(call: Call, host: Host) -> Observation:
    """The host does not know yet what it lacks, such as kernels."""
    host.cannot = call["cannot"]
    return play(call, host)


class SharingRounds(Group):
    """In each, one side sends the other new tensors of the given sizes, and both let go of them."""

    def __init__(self, call: Call, host: Host) -> None:
        super().__init__(call, host)
        self.roles = {"owner": self.side(call["owner"]), "importer": self.side(1 - call["owner"])}
        self.moments: list[dict[str, Any]] = []
        self.expandable: list[bool] = []

    def run_doubled_round(self) -> None:
        self.run_round(scale=2)

    def run_round(self, scale: int = 1) -> None:
        owner, importer = self.roles.values()
        before = importer.measure()
        for name, words in enumerate(scale * words for words in self.call["words"]):
            self.take({"op": "allocate", "tensor": name, "side": self.call["owner"], "words": words}, 1)
            whole = {"start": 0, "count": words, "stride": 1, "dtype": "int64"}
            self.take({"op": "share", "tensor": name, "as": len(self.call["words"]) + name, **whole}, 1)
        self.moments.append({"before": before, "holding": importer.measure()})
        self.expandable = self.expandable or owner.look()["expandable"]
        self.clear()

    def read_gauges(self) -> dict[str, int]:
        return _gauges({f"the {role}": side for role, side in self.roles.items()}, self.call["whole_card"])


class SequenceRounds(Group):
    """Each takes the steps, with nothing looked at, and lets go of everything."""

    def follow_up(self) -> dict[str, Any]:
        """After a judged sequence, if that is quick to repeat. Its first round has made the contexts."""
        steps = [step | {"late_write": False} for step in self.call["steps"] if step["op"] != "add"]
        quick = all(
            step["op"] not in _UNREPEATABLE and not step.keys() & {"times", "untouched"} for step in steps
        )
        if not quick or not steps or _KNOWN_LEAKS[mode_of(self.call["settings"])] in self.host.known:
            return {}
        self.call = self.call | {"steps": steps, "brief": True}
        for side in self.sides.values():
            side.stop_writing()
        before, taken = self.read_gauges(), sum(8 * step.get("words", 0) + 2**25 for step in steps)
        self.run_round()
        return follow_up(self, before, taken, self.call, self.host)

    def run_doubled_round(self) -> None:
        self.run_round(scale=2)

    def run_round(self, scale: int = 1) -> None:
        for number, step in enumerate(self.call["steps"], 1):
            self.take(step | {key: scale * step[key] for key in step.keys() & {"words"}}, number)
        self.clear()

    def read_gauges(self) -> dict[str, int]:
        return _gauges({f"process {number}": side for number, side in self.sides.items()}, whole_card=True)


def _gauges(sides: dict[str, Side], whole_card: bool) -> dict[str, int]:
    own = {f"{gauge} of {name}": level for name in sides for gauge, level in sides[name].measure().items()}
    return own | (card_gauge() if whole_card else {})


def repeat_sequence(call: Call, host: Host) -> Observation:
    host.need(*["pools"] * call.get("pooling", False))
    with closing(SequenceRounds(call := call | {"brief": True}, host)) as rounds:
        leaks = find_leaks(rounds, call, host)
        rounds.take({"op": "allocate", "tensor": 0, "side": 0, "words": 1}, 1)
        return {"leaks": leaks, "expandable": rounds.side(0).look([0])["expandable"]}


def share_and_release(call: Call, host: Host) -> Observation:
    with closing(SharingRounds(call, host)) as rounds:
        return {
            "leaks": find_leaks(rounds, call, host),
            "importer": rounds.moments,
            "capacity": torch.cuda.mem_get_info()[1],
            "expandable": rounds.expandable,
        }
