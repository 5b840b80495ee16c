"""Replay the model of shared tensors over what both processes saw after each step."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from gpucts_reference.allocator import LARGE_CHUNK
from gpucts_reference.allocator_books import Problem, overlap
from gpucts_reference.ipc import PER_WORD, SAMPLE_STRIDE, Model, Step, right_reading

REGIMES = (
    *("allocate", "add", "export", "receive", "share", "drop", "collect"),
    *("import into process 0", "import into process 1", "importer has never allocated"),
    *("view at an offset", "strided view", "several chunks", "growth after export", "repeated export"),
    *("import after the owner's free", "export under a queued write", "owner writes", "importer writes"),
)
READINGS = {
    "item": "the first word, by item(),",
    "copy": "the last word, by copy,",
    "sum": "the sum, by kernel,",
}

Seen = dict[str, Any]


def difference(key: str, got: Any, right: Any) -> str:
    if key != "samples":
        return f"{READINGS[key]} is {got:#x}, not {right:#x}"
    for place, (word, right_word) in enumerate(zip(got, right, strict=False)):
        if word != right_word:
            return f"word {place * SAMPLE_STRIDE}, by kernel, is {word:#x}, not {right_word:#x}"
    return f"it has {len(got)} samples, not {len(right)}"


class Audit:
    """`problems` pairs the number of a step, from 1, with what was wrong after it. The closing comes last."""

    def __init__(self, expandable: bool, steps: list[Step], observation: Seen) -> None:
        self.expandable, self.model = expandable, Model()
        self.problems: list[tuple[int, Problem]] = []
        self.regimes: Counter[str] = Counter()
        self.judged = len(steps)
        for number, (step, seen) in enumerate(zip(steps, observation["steps"], strict=True), 1):
            self.model.apply(step)
            checks = self._step(step, seen), self._contents(seen), self._lifetimes(step, seen)
            self.problems += [(number, problem) for check in checks for problem in check]
            self.regimes.update(self._regimes(step, seen))
        for side, look in enumerate(observation["closing"]):
            if look["reserved"]:
                text = f"process {side} still reserves {look['reserved']} bytes"
                self.problems.append((len(steps) + 1, Problem("kept", text, (side, "reserved"), "got > 0")))

    def _step(self, step: Step, seen: Seen) -> Iterator[Problem]:
        views = self.model.views
        if step["op"] == "allocate":
            memory = views[step["tensor"]].memory
            memory.address = seen["address"]
            if any(overlap(memory.span, other.span) for other in self.model.held(step["side"]) - {memory}):
                yield Problem("early", f"tensor {step['tensor']} was given memory that is still in use")
        if step["op"] in ("export", "share"):
            memory = views[step["tensor"]].memory
            if memory.handle not in (None, seen["handle"]):
                yield Problem("handle", f"tensor {step['tensor']} was exported before, with another handle")
            memory.handle = seen["handle"]
        if step["op"] in ("receive", "share"):
            view = views[step["as" if "as" in step else "tensor"]]
            view.storage = seen["storage"]
            right = view.dtype, [len(view.indices), PER_WORD[view.dtype]]
            if (seen["dtype"], seen["shape"]) != right:
                yield Problem("view", f"{right[0]} {right[1]} arrived as {seen['dtype']} {seen['shape']}")
            same = (
                other for other in views.values() if other.memory is view.memory and other.side == view.side
            )
            if any(other.storage != view.storage for other in same):
                yield Problem("handle", "two imports of one storage lie at different addresses")

    def _contents(self, seen: Seen) -> Iterator[Problem]:
        for side, look in enumerate(seen["sides"]):
            for place, read in enumerate(look["contents"]):
                view = self.model.views[read["tensor"]]
                whose = f"process {side}'s {'own' if view.is_own else 'imported'} tensor {read['tensor']}"
                for key, right in right_reading(view).items():
                    if read[key] != right:
                        text = f"{whose}: {difference(key, read[key], right)}"
                        yield Problem(
                            "contents", text, ("sides", side, "contents", place, key), f"got != {right}"
                        )

    def _lifetimes(self, step: Step, seen: Seen) -> Iterator[Problem]:
        for side, look in enumerate(seen["sides"]):
            if any(expandable != self.expandable for expandable in look["expandable"]):
                yield Problem(
                    "settings", f"expandable_segments:{self.expandable} is not in effect in process {side}"
                )
            live = {(address, address + size) for address, size in look["live"]}
            held = {memory.span for memory in self.model.held(side)}
            for start, end in sorted(held - live):
                yield Problem(
                    "early", f"process {side} has freed {end - start} bytes at {start:#x} that are in use"
                )
            if step["op"] == "collect" and step["side"] == side:
                for start, end in sorted(live - held):
                    yield Problem(
                        "kept", f"process {side} keeps {end - start} bytes at {start:#x} that nobody uses"
                    )

    def _regimes(self, step: Step, seen: Seen) -> Iterator[str]:
        yield step["op"]
        views = self.model.views
        sent = [view for view in views.values() if not view.is_own]
        if step["op"] == "allocate" and any(view.memory.owner == step["side"] for view in sent):
            yield "growth after export"
        if step["op"] == "add":
            view = views[step["tensor"]]
            if any(
                other.memory is view.memory and other.side == 1 - (view.side or 0) for other in views.values()
            ):
                yield "owner writes" if view.is_own else "importer writes"
        if step["op"] in ("receive", "share"):
            view = views[step["as" if "as" in step else "tensor"]]
            others = [other for other in views.values() if other.memory is view.memory and other is not view]
            reached = {
                f"import into process {view.side}": True,
                "importer has never allocated": seen["allocations"] == 0,
                "view at an offset": view.indices.start > 0,
                "strided view": view.indices.step > 1,
                "several chunks": 8 * view.memory.words > LARGE_CHUNK,
                "repeated export": any(not other.is_own for other in others),
                "import after the owner's free": not any(other.is_own for other in others),
                "export under a queued write": bool(step.get("late_write")),
            }
            yield from (name for name, holds in reached.items() if holds)
