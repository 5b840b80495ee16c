"""Runs the lines of a sequence of transfers."""

import itertools

import torch

from gpucts.host import Call, Host, Observation
from gpucts_cases.allocator.worker.needs import transfer_needs
from gpucts_cases.allocator.worker.transfer_lines import Lines, cards_of
from gpucts_cases.kits.worker.card import card_gauge, segment_kinds, select_card
from gpucts_cases.kits.worker.leaks import find_leaks, follow_up
from gpucts_cases.kits.worker.slow_work import linger

_CALLS_PER_WORKER = 16
"""Its resident memory grows from call to call."""
_calls = itertools.count(1)


def _take(steps: list[Call], host: Host) -> Observation:
    """Gives everything back."""
    cards, names = cards_of(host), {"torch": torch, "linger": linger}
    exec("\n".join(Lines(steps, cards, "linger").lines), names)
    for card in (card for card in reversed(cards) if card in ("card", *(step.get("home") for step in steps))):
        torch.cuda.set_stream(torch.cuda.default_stream(cards[card]))
        torch.cuda.synchronize()
    seen = {name: names[name] for name in names if name.startswith("read")}
    names.clear()
    torch.cuda.synchronize()  # cudaMallocAsync frees in order
    torch.cuda.empty_cache()
    return seen | {"left": [torch.cuda.memory_allocated(), torch.cuda.memory_reserved()]}


class TransferRounds:
    """Each takes the steps without their slow work."""

    def __init__(self, call: Call, host: Host) -> None:
        select_card(call, host)
        self._steps, self._host = [step | {"late": 0, "slow": 0} for step in call["steps"]], host

    def run_round(self) -> None:
        _take(self._steps, self._host)

    def read_gauges(self) -> dict[str, int]:
        return card_gauge()

    def close(self) -> None:
        pass


def transfer(call: Call, host: Host) -> Observation:
    host.need(*transfer_needs(call))
    rounds = TransferRounds(call, host)
    host.retire()  # unless all goes well
    before = rounds.read_gauges()
    torch.empty(1, device="cuda")  # leaves a segment, whose kind proves the mode
    seen: Observation = {
        "backend": torch.cuda.get_allocator_backend(),
        "expandable": "backend" in call or segment_kinds(),
    }
    seen |= _take(call["steps"], host)
    taken = 2**27 + sum(step.get("size", 0) for step in call["steps"])  # and a few chunks for each stream
    seen["leaks"] = follow_up(rounds, before, taken, call, host)
    host.retired = bool(seen["leaks"] or any(seen["left"]) or next(_calls) == _CALLS_PER_WORKER)
    return seen


def repeat_transfers(call: Call, host: Host) -> Observation:
    seen = transfer(call, host)
    return seen if host.retired else seen | {"leaks": find_leaks(TransferRounds(call, host), call, host)}
