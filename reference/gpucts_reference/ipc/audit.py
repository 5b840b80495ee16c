"""Replay the model of shared tensors over what each process saw after each step."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from gpucts_reference.allocator import LARGE_CHUNK
from gpucts_reference.allocator.spans import overlap, show
from gpucts_reference.ipc import SAMPLE_STRIDE, SIDES, Memory, Model, Step, View, right_arrival, right_reading

REGIMES = (
    *("allocate", "add", "export", "receive", "share", "drop", "collect"),
    *("import into process 0", "import into process 1", "importer has never allocated"),
    *("view at an offset", "strided view", "several chunks", "growth after export", "repeated export"),
    *("import after the owner's free", "export under a queued write", "owner writes", "importer writes"),
)
GROUP_REGIMES = (
    "import into process 2",
    "several readers",
    "discard",
    "exit",
    "kill",
    "write before an event",
)
READINGS = {"item": "the first word, by item(),", "copy": "the last word, by copy,", "sum": "the sum"}

Seen = dict[str, Any]


class Problem(NamedTuple):
    """Where one value shows it, whatever the addresses, `at` leads to that `got` and `test` is true."""

    kind: str
    text: str
    at: tuple[str | int, ...] = ()
    test: str | None = None


class Findings:
    """What an audit of a sequence found."""

    def __init__(self) -> None:
        self.problems: list[tuple[int, Problem]] = []
        """Each with the number of the step after which it showed. The opening is 0, the closing last."""
        self.regimes: Counter[str] = Counter()
        self.judged = 0
        self.tainted = False
        """A defect may have a hand in every step, also in those that show nothing wrong."""
        self.facts: dict[int, dict[str, Any]] = {}
        """By the number of a step, what the regions of known defects can ask of it."""


def difference(key: str, got: Any, right: Any) -> str:
    if key != "samples":
        return f"{READINGS[key]} is {got:#x}, not {right:#x}"
    for place, (word, right_word) in enumerate(zip(got, right, strict=False)):
        if word != right_word:
            return f"word {place * SAMPLE_STRIDE} is {word:#x}, not {right_word:#x}"
    return f"it has {len(got)} samples, not {len(right)}"


def _lacks_last_write(view: View, key: str, got: Any) -> bool:
    """Whether each word that was read is as it was just before that write, or just after."""
    earlier = replace(view, memory=replace(view.memory, additions=view.memory.additions[:-1]))
    before, after = right_reading(earlier)[key], right_reading(view)[key]
    if key == "samples":
        return len(got) == len(after) and all(g in pair for g, *pair in zip(got, before, after, strict=True))
    amount, short = view.memory.additions[-1][1], (after - got) % 2**64
    return bool(short % amount == 0 and short <= (after - before) % 2**64)


class Audit(Findings):
    def __init__(self, expandable: bool, steps: list[Step], observation: Seen) -> None:
        super().__init__()
        self.expandable, self.model, self.judged = expandable, Model(), len(steps)
        self.renamed: set[Memory] = set()
        for number, (step, seen) in enumerate(zip(steps, observation["steps"], strict=True), 1):
            self.model.apply(step)
            view = self.model.views.get(step.get("as", -1))
            again = bool(view and len(self._views_of(view, view.side)) > 1)
            self.facts[number] = {"op": step["op"], "imported_before": again}
            checks = self._step(step, seen), self._contents(step, seen), self._lifetimes(step, seen)
            self.problems += [(number, problem) for check in checks for problem in check]
            self.regimes.update(self._regimes(step, seen))
        for side, look in enumerate(observation["closing"]):
            self.problems += [(len(steps) + 1, each) for each in (self._closing(side, look) if look else ())]

    def _closing(self, side: int, look: Seen) -> Iterator[Problem]:
        lost = {each.span for each in self.model.may_keep(side) if each.unaccounted}
        if look["reserved"] and not lost:
            text = f"process {side} still reserves {look['reserved']} bytes"
            yield Problem("kept", text, (side, "reserved"), "got > 0")
        for span in sorted({(address, address + size) for address, size in look["live"]} - lost):
            yield Problem("kept", f"process {side} keeps {show(span)} that nobody uses")

    def _step(self, step: Step, seen: Seen) -> Iterator[Problem]:
        views = self.model.views
        if seen.get("exit status", 0):
            text = f"process {step['side']} was to exit with status 0, and ended with {seen['exit status']}"
            yield Problem("exit", text, ("exit status",), "got")
        if (mapped := seen.get("mapped", [True, False])) != [True, False]:
            text = f"before and after the last import goes, the driver calls it mapped: {mapped}"
            yield Problem("kept", text, ("mapped",), "got != [True, False]")
        if step["op"] == "allocate":
            memory = views[step["tensor"]].memory
            memory.address = seen["address"]
            if any(overlap(memory.span, other.span) for other in self.model.held(step["side"]) - {memory}):
                yield Problem("early", f"tensor {step['tensor']} was given memory that is still in use")
        if step["op"] in ("export", "share"):
            memory = views[step["tensor"]].memory
            if memory.handle not in (None, seen["handle"]):
                self.renamed.add(memory)
                yield Problem("handle", f"tensor {step['tensor']} was exported before, with another handle")
            memory.handle = seen["handle"]
        if step["op"] in ("receive", "share"):
            view = views[step["as" if "as" in step else "tensor"]]
            view.storage = seen["storage"]
            for key, right in right_arrival(view).items():
                if seen.get(key, right) != right:
                    text = f"it arrived with {key} = {seen[key]}, not {right}"
                    yield Problem("view", text, (key,), f"got != {right!r}")
            sent = ", having come with another handle" * (view.memory in self.renamed)
            if any(other.storage != view.storage for other in self._views_of(view, view.side)):
                yield Problem("handle", "two imports of one storage lie at different addresses" + sent)

    def _views_of(self, view: View, *sides: int | None) -> list[View]:
        """Those of the same memory on these sides."""
        return [v for v in self.model.views.values() if v.memory is view.memory and v.side in sides]

    def _contents(self, step: Step, seen: Seen) -> Iterator[Problem]:
        for side, look in enumerate(seen["sides"]):
            for place, read in enumerate(look["contents"] if look else ()):
                view = self.model.views[read["tensor"]]
                whose = f"process {side}'s {'own' if view.is_own else 'imported'} tensor {read['tensor']}"
                for key, right in right_reading(view).items():
                    if read[key] != right:
                        text = f"{whose}: {difference(key, read[key], right)}"
                        text += ", as before the queued write" * bool(
                            step.get("late_write")
                            and not view.is_own
                            and _lacks_last_write(view, key, read[key])
                        )
                        yield Problem(
                            "contents", text, ("sides", side, "contents", place, key), f"got != {right}"
                        )

    def _lifetimes(self, step: Step, seen: Seen) -> Iterator[Problem]:
        for side, look in ((side, look) for side, look in enumerate(seen["sides"]) if look):
            if any(expandable != self.expandable for expandable in look["expandable"]):
                text = f"expandable_segments:{self.expandable} is not in effect in process {side}"
                yield Problem("settings", text)
            if look.get("uncounted"):
                text = f"memory_allocated() of process {side} misses {look['uncounted']} bytes of its blocks"
                yield Problem("statistics", text, ("sides", side, "uncounted"), "got")
            live = {(address, address + size) for address, size in look["live"]}
            for span in sorted({memory.span for memory in self.model.held(side)} - live):
                yield Problem("early", f"process {side} has freed {show(span)} that are in use")
            unused = live - {memory.span for memory in self.model.may_keep(side)}
            for span in sorted(unused) if step["op"] == "collect" and step["side"] == side else ():
                yield Problem("kept", f"process {side} keeps {show(span)} that nobody uses")

    def _regimes(self, step: Step, seen: Seen) -> Iterator[str]:
        yield step["op"]
        views = self.model.views
        sent = [view for view in views.values() if not view.is_own]
        if step["op"] == "allocate" and any(view.memory.owner == step["side"] for view in sent):
            yield "growth after export"
        if step["op"] == "add":
            view = views[step["tensor"]]
            yield from ["write before an event"] * ("signal" in step)
            if self._views_of(view, *{*range(SIDES)} - {view.side}):
                yield "owner writes" if view.is_own else "importer writes"
        if step["op"] in ("receive", "share"):
            view = views[step["as" if "as" in step else "tensor"]]
            others = [other for other in self._views_of(view, *range(SIDES), None) if other is not view]
            reached = {
                f"import into process {view.side}": True,
                "importer has never allocated": seen["allocations"] == 0,
                "view at an offset": view.indices.start > 0,
                "strided view": view.indices.step > 1,
                "several chunks": 8 * view.memory.words > LARGE_CHUNK,
                "repeated export": any(not other.is_own for other in others),
                "import after the owner's free": not any(other.is_own for other in others),
                "several readers": any(not v.is_own and v.side not in (None, view.side) for v in others),
                "export under a queued write": bool(step.get("late_write")),
            }
            yield from (name for name, holds in reached.items() if holds)
