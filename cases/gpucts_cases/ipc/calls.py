"""The shape of each kind of call, and how it is shown."""

from typing import Annotated, Literal

from msgspec import Meta

from gpucts.host import Call
from gpucts_cases.kits.segments import SETTINGS, settings_of
from gpucts_cases.kits.sequences import show_steps
from gpucts_cases.kits.shapes import Keys, Positive, Whole, list_of, one_of, shape, step_shape
from gpucts_reference.ipc import KINDS, LAYOUTS, PER_WORD

Side = Literal[0, 1, 2]
WAITS = ("wait", "synchronize", "query")
_VIEW = {"start": Whole, "count": Positive, "stride": Positive, "dtype": one_of(PER_WORD), "to?": Side}
_VIEW |= {"kind?": one_of(KINDS), "layout?": one_of(LAYOUTS), "times?": Annotated[int, Meta(ge=1, le=2000)]}
_VIEW["empty_view?"] = bool
_LATE = {"late_write?": bool, "delay?": Literal[1, 10], "elsewhere?": bool}
_COMPANY = {"company?": Annotated[int, Meta(ge=0, le=2000)]}
_AROUND = {"margin?": Whole, "tail?": Annotated[int, Meta(ge=0, le=7)]}
_STEPS: dict[str, Keys] = {
    **{op: {"tensor": Whole} for op in ("receive", "discard")},
    "drop": {"tensor": Whole, "late_write?": bool},
    **{op: {"side": Side} for op in ("fork", "exit", "kill")},
    "collect": {"side": Side, "short?": bool},
    "add": {"tensor": Whole, "signal?": Side, "wait?": one_of(WAITS), "borrowed?": bool, "new_events?": bool},
    "forward": {"tensor": Whole, "as": Whole, "to": Side},
    "allocate": {"tensor": Whole, "side": Side, "words": Positive, "untouched?": bool, **_AROUND},
    "export": {"tensor": Whole, "as": Whole, **_VIEW},
    "share": {"tensor": Whole, "as": Whole, **_VIEW, **_LATE, **_COMPANY},
}

HABITS = {
    "side_streams": "on side streams",
    "receiving_streams": "receiving, and sending events, on other streams",
    "resizing_storages": "resizing storages in place of freeing them",
    "dropping_threads": "dropping on other threads",
    "messaging_threads": "sending and receiving on other threads",
    "pooling": "with every other tensor in a pool of its own",
    "high_descriptors": "with descriptors from 1,100 up",
    "other_card": "sending and receiving while another card is current",
}
"""How each process may differ from the plainest program."""
_SETTINGS = SETTINGS | {f"{habit}?": bool for habit in HABITS}

SEQUENCE = shape(_SETTINGS | {"steps": list_of(step_shape(_STEPS), 0)})
_ROUNDS = {"words": list_of(Positive), "owner": Literal[0, 1], "rounds": Positive, "whole_card": bool}
ROUNDS = shape(_SETTINGS | _ROUNDS)
REPEATABLE = ("allocate", "export", "share", "receive", "drop", "collect")
"""The others write, or may leave memory behind for good."""
_REPEATED = step_shape({op: _STEPS[op] for op in REPEATABLE})
REPEATS = shape(_SETTINGS | {"steps": list_of(_REPEATED), "rounds": Positive})


def _manner(call: Call) -> str:
    return ", ".join([str(settings_of(call)), *(HABITS[habit] for habit in HABITS if call.get(habit))])


def describe_sequence(call: Call) -> str:
    return show_steps(f"ipc steps{', round after round,' * ('rounds' in call)} with {_manner(call)}", call)


def describe_rounds(call: Call) -> str:
    return (
        f"ipc, at least {call['rounds']} rounds with {_manner(call)}\n"
        f"process {call['owner']} shares new tensors of {call['words']} words, then both drop them"
    )
