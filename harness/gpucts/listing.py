"""Builds the short script for a failure: a few plain lines, as a maintainer would write them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from numpy.typing import NDArray

from gpucts.host import Call, Host, Observation
from gpucts.verdict import Mismatch
from gpucts_reference.interval import Interval

_LISTED_ELEMENTS = 40
_LONGEST_TITLE = 240
_READ_INPUTS = (
    'inputs = torch.frombuffer(bytearray(open(__file__[:-3] + ".bin", "rb").read()), dtype=torch.uint8)'
)
NOT_DEBUGGED = r'"TracerPid:\t0" in open("/proc/self/status").read()'
"""A script's test that no debugger is attached. A debugger would stay in the parent of a fork."""
_IN_A_CHILD = (
    f'if __name__ == "__main__" and {NOT_DEBUGGED}:  # no debugger\n'
    "    if os.fork(): sys.exit(os.wait()[1] != 0)  # a crash gives status 1"
)
IMPORTED = (
    "contextlib",
    "ctypes",
    "faulthandler",
    "mmap",
    "os",
    "random",
    "socket",
    "struct",
    "sys",
    "unittest",
    "torch",
)
"""A script imports each of these that its lines use."""


class NoListing(Exception):
    """Raised if no short script can show this failure. The failure then gets the full script."""


@dataclass
class Listing:
    """The short script that `Property.script` writes. It must raise while the defect is present."""

    call: Call
    mismatch: Mismatch
    kind: str
    """One of "wrong", "exception", "crash" and "hang"."""
    observation: Observation | None
    host: Host
    ask: Callable[[Call], Observation]
    """Runs another call of the property."""
    environment: dict[str, str | None] = field(default_factory=dict)
    """Variables to set or, with None, to remove, before torch is imported."""
    lines: list[str] = field(default_factory=list)
    raises: str = "AssertionError"
    """The type of the exception that the script raises for a wrong result."""
    alone: bool = True
    """Whether the script must be tried in a new interpreter. Otherwise a new worker is used."""
    inputs: bytearray = field(default_factory=bytearray)
    """The content of the .bin file beside the script, which holds large inputs."""
    run_again: Callable[[Call], Observation] = lambda more: {}
    """Runs the failing call in a new worker, with these keys added. It may raise WorkerFailure."""
    exact: bool = False
    """The lines are those that ran, so the script is kept even if the failure does not repeat in it."""
    with_checks: bool = False
    """Set for a second try at an exact script. It asks for the lines with which the suite observed, too."""
    offline: bool = False
    """Nothing has run, and torch is only a placeholder. `mismatch` has what the entry implies."""
    notes: list[str] = field(default_factory=list)
    """For an offline script: sentences for the comment at its top."""

    def add(self, *lines: str) -> None:
        self.lines += lines

    def tensor(self, values: NDArray[Any], dtype: str, device: str | None = None) -> str:
        """Returns an expression for a tensor. A GPU is written as "cuda", which a ROCm torch accepts too."""
        on = "" if (device or self.host.backend) == "cpu" else ', device="cuda"'
        options, items = f"dtype=torch.{dtype}{on}", values.reshape(-1)
        if not values.size:
            return f"torch.empty({values.shape}, {options})"
        if values.size <= _LISTED_ELEMENTS:
            return f"torch.tensor({values.tolist()!r}, {options})"
        if items.tobytes() == items[:1].tobytes() * values.size:
            return f"torch.full({values.shape}, {items[0].item()!r}, {options})"
        start = len(self.inputs)
        self.inputs += items.tobytes() + bytes(-values.nbytes % 8)
        stored = f"inputs[{start}:{start + values.nbytes}].view(torch.{values.dtype.name})"
        return f"{stored}.view({values.shape}).to({options}, copy=True)"

    def assert_allowed(self, expression: str) -> None:
        """Adds an assertion on the wrong element of `expression`, which `verdict.within` checked."""
        if (allowed := self.mismatch.allowed) is None:
            raise NoListing
        if allowed.value.ndim:  # offline, nobody knows which element is wrong
            self._assert_all_allowed(expression, allowed)
            return
        low, high, value = float(allowed.low), float(allowed.high), float(allowed.value)
        tests = []
        if low == high:
            tests.append(f"got == {low!r}")
        elif low < high:
            tests.append(f"{low!r} <= got <= {high!r}")
        if allowed.nan:
            tests.append("got != got")
        index = str([*self.mismatch.index]) if self.mismatch.index else ""
        right = f"  # the right value is {value!r}" if 0 < high - low < abs(value) else ""
        self.add(f"got = {expression}{index}.item()")
        self.add(f"assert {' or '.join(tests) or 'False'}, got{right}")

    def _assert_all_allowed(self, expression: str, allowed: Interval) -> None:
        if allowed.value.size == 1:
            self.mismatch = replace(self.mismatch, allowed=allowed[(0,) * allowed.value.ndim])
            self.assert_allowed(expression)
            return
        low, high = (self.tensor(bound, "float64", "cpu") for bound in (allowed.low, allowed.high))
        test = "(low <= got) & (got <= high)"
        if allowed.nan.any():
            test += f" | got.isnan() & {self.tensor(allowed.nan, 'bool', 'cpu')}"
        self.add(f"got = {expression}.detach().double().cpu()", f"low = {low}", f"high = {high}")
        self.add(f"assert ({test}).all(), got")

    def source(self, title: str, hang_seconds: float) -> str:
        """Returns the whole script: the title, the imports that the lines need, and the lines."""
        before_torch = setting(self.environment)
        if self.kind == "crash":
            before_torch.append(_IN_A_CHILD)
        body = [_READ_INPUTS, *self.lines] if self.inputs else [*self.lines]
        if self.kind == "hang":
            body.insert(0, f"faulthandler.dump_traceback_later({hang_seconds:g}, exit=True)")
        code = "\n".join([*before_torch, *body])
        used = [name for name in IMPORTED if re.search(rf"(?<![\w.]){name}\.\w", code)]
        lines = [comment(title[:_LONGEST_TITLE])]
        if standard := [name for name in used if name != "torch"]:
            lines.append(f"import {', '.join(standard)}")
        if re.search(r"\b(inf|nan)\b", code):
            lines.append("from math import inf, nan")
        lines += before_torch
        if "torch" in used:
            lines.append("import torch")
            if self.host.index:
                body.insert(0, f"torch.cuda.set_device({self.host.index})")
        return "\n".join([*lines, "", *body]) + "\n"


def setting(environment: Mapping[str, str | None]) -> list[str]:
    """Returns the lines that set these variables, or remove those that are None."""
    return [
        f"os.environ.pop({name!r}, None)" if value is None else f"os.environ[{name!r}] = {value!r}"
        for name, value in environment.items()
    ]


def comment(text: str) -> str:
    """Returns any text as a one-line comment, which cannot be mistaken for an encoding declaration."""
    line = "".join(letter if letter.isprintable() else " " for letter in text)
    return ("# " + re.sub("coding(?=[:=])", "coding ", line)).rstrip()
