"""Runs the lines of a sequence of transfers."""

import torch

from gpucts.host import Call, Host, Observation
from gpucts_cases.allocator.worker.transfer_lines import Lines, cards_of
from gpucts_cases.kits.worker.card import segment_kinds, select_card


def transfer(call: Call, host: Host) -> Observation:
    homes = {step.get("home") for step in call["steps"]}
    host.need("concurrency", *["peer access"] * ("peer" in homes), *["async backend"] * ("backend" in call))
    select_card(call, host)
    host.retire()  # unless all goes well
    torch.empty(1, device="cuda")  # leaves a segment, whose kind proves the mode
    proof = {
        "backend": torch.cuda.get_allocator_backend(),
        "expandable": "backend" in call or segment_kinds(),
    }
    cards, names = cards_of(host), {"torch": torch}
    exec("\n".join(Lines(call["steps"], cards).lines), names)
    for card in homes & cards.keys():
        torch.cuda.set_stream(torch.cuda.default_stream(cards[card]))
        torch.cuda.synchronize()
    seen = {name: names[name] for name in names if name.startswith("read")}
    names.clear()
    host.retired = False
    return seen | proof
