"""Calls as short scripts, in which the processes take turns, a line at a time."""

import re

from gpucts.listing import Listing, NoListing
from gpucts_cases.ipc.calls import HABITS
from gpucts_cases.kits.segments import begin_script, settings_of
from gpucts_reference.ipc import Model, Step

_OPENING = """\
from multiprocessing.reduction import ForkingPickler
import torch.multiprocessing as mp

def main(me, barrier, letters):
    on = lambda process: barrier.wait() is not None and process == me
    torch.cuda.synchronize()"""
_CLOSING = """\
    barrier.wait()

if __name__ == "__main__":
    context = mp.get_context("spawn")
    mp.spawn(main, (context.Barrier({0}), context.Manager().dict()), nprocs={0})"""
_ADDRESS_SPACE = 'int(open("/proc/self/statm").read().split()[0]) * mmap.PAGESIZE'

Lines = list[tuple[int, str]]


class _Writer:
    """Where the suite adds to a tensor, the script fills it."""

    def __init__(self) -> None:
        self.model = Model()
        self.lines: Lines = []
        self.homes: dict[int, int] = {}
        self.origins: dict[int, int] = {}
        self.values: dict[int, int] = {}

    def take(self, step: Step, number: int) -> None:
        op, name = step["op"], step.get("tensor", -1)
        if (
            op in ("fork", "exit", "kill")
            or step.get("start")
            or step.get("margin")
            or step.get("tail")
            or step.get("stride", 1) > 1
            or step.get("short")
            or step.get("company")
            or "signal" in step
            or (op == "drop" and step.get("late_write"))
        ):
            raise NoListing
        if op == "allocate":
            self.homes[name], self.origins[name], self.values[name] = step["side"], name, number
            self._add(name, f't{name} = torch.full([{step["words"]}], {number}, device="cuda")')
        elif op == "add" or step.get("late_write"):
            self.values[self.origins[name]] = number
            write = f"t{name}.fill_({number})"
            self._add(
                name,
                f"{write}; torch.cuda.synchronize()" if op == "add" else f"torch.cuda._sleep(10**9); {write}",
            )
        if "as" in step:
            self.homes[step["as"]] = step.get("to", int(self.homes[name] == 0))
            self.origins[step["as"]] = self.origins[name]
            letter = (
                f"letters[{name}]"
                if op == "forward"
                else f"bytes(ForkingPickler.dumps(t{name}[:{step['count']}]))"
            )
            self._add(name, f"letters[{step['as']}] = {letter}")
        if op in ("share", "receive"):
            received: int = step["as"] if op == "share" else step["tensor"]
            self._add(received, f"t{received} = ForkingPickler.loads(letters[{received}])")
        elif op == "drop":
            self._add(name, f"del t{name}")
        elif op == "collect":
            self.lines.append((step["side"], "torch.cuda.ipc_collect(); torch.cuda.empty_cache()"))
        self.model.apply(step)

    def _add(self, tensor: int, line: str) -> None:
        self.lines.append((self.homes[tensor], line))


def _add(listing: Listing, lines: Lines) -> None:
    steps = listing.call.get("steps", ())
    if any(map(listing.call.get, HABITS)) or any(step.get("elsewhere") for step in steps):
        raise NoListing
    begin_script(listing, str(settings_of(listing.call)))
    listing.add(_OPENING, *(f"    if on({process}): {line}" for process, line in lines))
    listing.add(_CLOSING.format(1 + max(process for process, _ in lines)))


def write_sequence(listing: Listing) -> None:
    call, mismatch, writer = listing.call, listing.mismatch, _Writer()
    steps = call["steps"][: int(mismatch.at[1]) + 1] if mismatch.at[:1] == ("steps",) else call["steps"]
    for number, step in enumerate(steps, 1):
        writer.take(step, number)
    tensor, process = (re.search(rf"{word} (\d+)", mismatch.message) for word in ("tensor", "process"))
    if mismatch.quantity == "contents" and tensor:
        name = int(tensor[1])
        right = writer.values[writer.origins[name]]
        writer.lines.append((writer.homes[name], f"assert (got := t{name}[0].item()) == {right}, got"))
    elif "has freed" in mismatch.message and process:
        held = len(writer.model.held(side := int(process[1])))
        writer.lines.append((side, f'assert torch.cuda.memory_stats()["allocation.all.current"] >= {held}'))
    elif listing.kind == "wrong":
        raise NoListing
    _add(listing, writer.lines)


def write_rounds(listing: Listing) -> None:
    call = listing.call
    if (allowed := listing.mismatch.allowed) is None:
        raise NoListing
    writer, owner, count = _Writer(), call["owner"], len(call["words"])
    writer.lines.append((1 - owner, f"before = {_ADDRESS_SPACE}"))
    for name, words in enumerate(call["words"]):
        writer.take({"op": "allocate", "tensor": name, "side": owner, "words": words}, 1)
        whole = {"start": 0, "count": words, "stride": 1, "dtype": "int64"}
        writer.take({"op": "share", "tensor": name, "as": count + name, **whole}, 1)
    writer.lines.append((1 - owner, f"assert (got := {_ADDRESS_SPACE} - before) <= {int(allowed.high)}, got"))
    _add(listing, writer.lines)
