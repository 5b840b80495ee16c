"""Plans experiments under options that are set at the start, at run time, or both."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, get_args

from gpucts.host import Call
from gpucts_cases.allocator.generate.options import VALUES, some_options
from gpucts_cases.allocator.steps.experiments import (
    Experiment,
    arguments,
    functions,
    history,
    options,
    pinned,
)
from gpucts_cases.allocator.steps.experiments.base import setup_of
from gpucts_cases.kits.segments import any_size
from gpucts_cases.kits.steps.planner import Moves, StepPlanner
from gpucts_cases.kits.steps.step import field_types
from gpucts_reference.allocator import MIB, QUANTUM

_LARGEST = 300 * MIB
"""Rounded up, it fits the smallest memory fraction of an 8 GiB GPU."""


class Experiments(StepPlanner[Experiment]):
    def __init__(
        self,
        seed: int,
        settings: dict[str, Any],
        lacking: Collection[str],
        names: Sequence[str] | None = None,
        at_run_time: bool = False,
    ) -> None:
        """`names` are the options to set, by default some of them. `settings` may name a backend."""
        super().__init__(seed, {name: value for name, value in settings.items() if name != "backend"})
        self.lacking, self.at_run_time = lacking, at_run_time
        self.backend = {"backend": settings["backend"]} if "backend" in settings else {}
        if names is None:
            share = self.pick([0.15, 0.4, 0.7])
            names = [name for name in VALUES if self.chance(share)]
        self.names = [name for name in names if name not in lacking]
        at_start = [name for name in self.names if not at_run_time or name in options.READ_ONCE]
        self.settings |= some_options(self.random, at_start, self.settings, switches_on=True)
        self.model = setup_of(self.call())

    def plan(self, length: int) -> Call:
        """Each kind of experiment comes up before any is repeated."""
        self.pass_odd_arguments()  # first, so that the other experiments show any damage
        length += len(self.steps)
        while len(self.steps) < length:
            if self.at_run_time:
                self.change_options(last=len(self.steps) > 0.7 * length)
            self.take(pinned.CountHostAllocs())
            for move in self.random.sample(moves := self.moves(), len(moves)):
                move()
        return self.call()

    def call(self) -> Call:
        return super().call() | self.backend

    def take(self, step: Experiment) -> None:
        if not step.objection(self.model) and not any(need in self.lacking for need in step.needs()):
            self.steps.append(step)
            step.take(self.model)

    def moves(self) -> Moves:
        return [
            *[self.request, self.reuse] * 6,
            *[self.collect, self.pin_twice, self.reuse_in_capture] * 3,
            *[self.refuse_options, self.run_out] * 2,
            *(self.pin_after_upload, self.use_functions, self.use_process_options, self.place_in_pools),
        ]

    def one_of(self, kind: type[Experiment], field: str) -> Any:
        """Any value that the field's Literal type has."""
        return self.pick(get_args(field_types(kind)[field]))

    def size(self) -> int:
        """Often near a power of two, or near a size that an option names."""
        named = [
            value * MIB for name, value in vars(self.model.settings).items() if name.endswith("_mb") and value
        ]
        edge = self.pick([2 ** self.random.randint(9, 28), self.pick(named or [MIB])])
        near = edge + self.pick([-1, 1]) * self.pick([1, QUANTUM, 3 * MIB, self.random.randint(0, edge // 2)])
        return min(max(1, self.pick([near, near, any_size(self.random, _LARGEST)])), _LARGEST)

    def pinned_size(self) -> int:
        edge = self.pick([1, 3, 8]) * MIB
        return self.pick([self.random.randint(128, 12 * MIB), edge, edge + 1, edge - 4096])

    # Moves

    def change_options(self, last: bool) -> None:
        """Options that cannot be taken back would hide others, so they come `last`."""
        unset = [name for name in options.SET_ONCE if last and not getattr(self.model.settings, name)]
        names = [
            name
            for name in self.names
            if name in unset or name not in (*options.READ_ONCE, *options.SET_ONCE)
        ]
        in_effect = {name: value for name, value in vars(self.model.settings).items() if value is not None}
        changes = some_options(self.random, names, in_effect, switches_on=last)
        if self.chance(0.3) and "expandable" not in self.lacking:
            changes["expandable_segments"] = not self.model.settings.expandable_segments
        self.take(options.ChangeOptions(settings=changes))

    def refuse_options(self) -> None:
        self.take(options.RefuseOptions(text=self.one_of(options.RefuseOptions, "text")))

    def request(self) -> None:
        self.take(options.Request(size=self.size()))

    def reuse(self) -> None:
        size, limit = max(self.size(), self.size()), self.model.settings.rounding_limit
        less = self.pick([0, limit - 5 * MIB, limit + 5 * MIB, self.random.randint(0, size)])
        self.take(options.Reuse(size=size, less=less))

    def collect(self) -> None:
        self.take(options.Collect(blocks=self.random.randint(1, 12), limited=self.chance(0.7)))

    def run_out(self) -> None:
        self.take(options.RunOut(size=self.size(), raw=self.other_spelling()))

    def reuse_in_capture(self) -> None:
        readers = self.pick([1, 2])
        joined = self.pick([readers, self.random.randrange(readers)])
        self.take(options.ReuseInCapture(size=8 + self.size() % (4 * MIB), readers=readers, joined=joined))

    def use_process_options(self) -> None:
        self.take(options.ExceedFraction())
        self.take(options.ExceedFraction(set_now=True))
        self.take(options.ReserveAddresses())

    def pin_twice(self) -> None:
        size = self.pinned_size()
        self.take(pinned.PinTwice(size=size, more=self.pick([0, self.random.randint(1, size // 4)])))

    def pin_after_upload(self) -> None:
        self.take(pinned.PinAfterUpload(size=self.random.randint(128, MIB)))
        self.take(pinned.PinInAPool(size=self.random.randint(128, MIB)))

    def use_functions(self) -> None:
        self.take(functions.ReadFigures(size=self.size(), reset=self.one_of(functions.ReadFigures, "reset")))
        self.take(functions.BypassCache(size=self.size()))
        self.take(functions.HoldMany(count=self.random.randint(1000, 5000)))
        self.take(functions.UsePool())
        self.take(functions.FreeInCapture(count=self.pick([1, 3, 40]), streams=self.pick([0, 1, 2])))
        if not self.model.native:  # torch's own allocator has cases for two GPUs
            self.take(functions.CopyThroughPeer(size=1 + self.size() % 2**24))

    def pass_odd_arguments(self) -> None:
        self.take(arguments.RequestNothing())
        for mistake in get_args(arguments.Mistake):
            self.take(arguments.MakeMistake(mistake=mistake))

    def place_in_pools(self) -> None:
        self.take(functions.PlaceAlike(seed=self.random.getrandbits(16), against="reversed addresses"))


class Observed(Experiments):
    """With the history on, in one mode after another. A process takes seconds to show its first stack."""

    def moves(self) -> Moves:
        return [*super().moves(), *[self.record_history] * 24, *[self.forget_history] * 4]

    def record_history(self) -> None:
        step = history.RecordHistory(
            context=self.pick([None, "state", "alloc", "all"]),
            stacks=self.one_of(history.RecordHistory, "stacks"),
            entries=self.pick([1, 3, *[history.ENOUGH_ENTRIES] * 4]),
        )
        if step.context != "all" and self.chance(0.25):
            self.take(replace(step, legacy=True))
            return
        skips = (
            self.pick(history.ACTIONS) if self.chance(0.5) and "skip_actions" not in self.lacking else None
        )
        annotated = self.chance(0.5) and "memory metadata" not in self.lacking
        self.take(
            replace(step, enabled=self.pick(["all", "all", "all", "state"]), skips=skips, annotated=annotated)
        )

    def forget_history(self) -> None:
        self.take(history.ForgetHistory(context=self.pick([None, "alloc", "all"]), bounded=self.chance(0.4)))
