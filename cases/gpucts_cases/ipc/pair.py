"""Worker side: this process and a second one, both fresh, taking steps in turn."""

import os
import re
from contextlib import closing, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from gpucts.host import Call, Host, Observation
from gpucts_cases.allocator.meters import card_losses
from gpucts_cases.ipc.side import Side


def serve(connection: Connection, host: Host, call: Call) -> None:
    side = Side(call, host)
    while request := connection.recv():
        try:
            connection.send(side.do(*request))
        except RuntimeError as error:
            connection.send({"error": f"in the second process: {error}"})


class Pair:
    """Side 0 is this process."""

    def __init__(self, call: Call, host: Host) -> None:
        self.here = Side(call, host)
        self.peer = host.spawn(serve, call)
        self.homes: dict[int, int] = {}
        self.letters: dict[int, dict[str, Any]] = {}  # exported, and not yet received

    def ask(self, side: int, action: str, **arguments: Any) -> dict[str, Any]:
        if side == 0:
            answer = self.here.do(action, arguments)
        else:
            self.peer.connection.send((action, arguments))
            answer = self.peer.connection.recv()
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer

    def take(self, step: dict[str, Any], number: int) -> dict[str, Any]:
        op, name = step["op"], step.get("tensor", -1)
        if op == "collect":
            return self.ask(step["side"], "collect")
        if op == "allocate":
            self.homes[name] = step["side"]
            return self.ask(step["side"], "allocate", tensor=name, words=step["words"], pattern=number)
        if op == "add":
            return self.ask(self.homes[name], "add", tensor=name, amount=number, late=False)
        if op == "drop":
            return self.ask(self.homes.pop(name), "drop", tensor=name)
        if op == "receive":
            return self.ask(self.homes[name], "receive", tensor=name, **self.letters.pop(name))
        if step.get("late_write"):
            self.ask(self.homes[name], "add", tensor=name, amount=number, late=True)
        view = {key: step[key] for key in ("start", "count", "stride", "dtype")}
        letter = self.ask(self.homes[name], "export", tensor=name, **view)
        seen = {"handle": letter.pop("handle")}
        self.homes[step["as"]], self.letters[step["as"]] = 1 - self.homes[name], letter
        return seen | self.take({"op": "receive", "tensor": step["as"]}, number) if op == "share" else seen

    def look(self, first: int) -> list[dict[str, Any]]:
        looks = {side: self.ask(side, "look") for side in (first, 1 - first)}
        return [looks[0], looks[1]]

    def clear(self) -> None:
        """A tensor that was sent counts as used until it has been received and dropped."""
        for name in [*self.letters]:
            self.take({"op": "receive", "tensor": name}, 0)
        for name in [*self.homes]:
            self.take({"op": "drop", "tensor": name}, 0)
        for side in 0, 1:
            self.ask(side, "collect")

    def close(self) -> None:
        """The CUDA driver keeps shared events in a file, which a process that is killed leaves behind."""
        for pid in os.getpid(), self.peer.pid:
            with suppress(OSError):  # the second process may have crashed
                for path in re.findall(r"/dev/shm/cuda\.shm\S+", Path(f"/proc/{pid}/maps").read_text()):
                    Path(path).unlink(missing_ok=True)
        self.peer.kill()


def play(call: Call, host: Host) -> Observation:
    steps = []
    with closing(Pair(call, host)) as pair:
        for number, step in enumerate(call["steps"], 1):
            seen = pair.take(step, number)
            # An importer looks first: the owner's look would finish a write that the import must wait for.
            steps.append(seen | {"sides": pair.look(first=pair.homes.get(step.get("as", -1), 0))})
        pair.clear()
        return {"steps": steps, "closing": pair.look(first=0)}


def share_and_release(call: Call, host: Host) -> Observation:
    """Each round, one side sends the other new tensors of the given sizes, and both let go of them."""
    pair, owner = Pair(call, host), call["owner"]
    rounds: list[list[dict[str, Any]]] = [[], []]
    expandable = set()

    def measure(moment: str) -> None:
        for side in 0, 1:
            rounds[side][-1][moment] = pair.ask(side, "measure")

    def one_round() -> None:
        for side in rounds:
            side.append({})
        measure("before")
        for name, words in enumerate(call["words"]):
            pair.take({"op": "allocate", "tensor": name, "side": owner, "words": words}, 1)
            whole = {"start": 0, "count": words, "stride": 1, "dtype": "int64"}
            pair.take({"op": "share", "tensor": name, "as": len(call["words"]) + name, **whole}, 1)
        measure("holding")
        expandable.update(pair.ask(owner, "look")["expandable"])
        pair.clear()
        measure("after")

    with closing(pair):
        losses = card_losses(one_round, call["rounds"]) if call["whole_card"] else []
        while len(rounds[0]) < call["rounds"]:
            one_round()
    return {
        "owner": rounds[owner],
        "importer": rounds[1 - owner],
        "card": losses,
        "capacity": torch.cuda.mem_get_info()[1],
        "expandable": sorted(expandable),
    }
