"""A failing call as the few straight lines that a maintainer would have written."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from gpucts.host import Call, Host, Observation
from gpucts.verdict import Mismatch

_LISTED_ELEMENTS = 40
_LONGEST_TITLE = 240
_READ_INPUTS = (
    'inputs = torch.frombuffer(bytearray(open(__file__[:-3] + ".bin", "rb").read()), dtype=torch.uint8)'
)
_IN_A_CHILD = 'if __name__ == "__main__" and os.fork(): sys.exit(os.wait()[1] != 0)  # a crash gives status 1'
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
    """Straight lines cannot show this failure, so the script that holds the worker's code is kept."""


@dataclass
class Listing:
    """A property's `script` fills it. The script must end with an exception while the defect is there."""

    call: Call
    mismatch: Mismatch
    kind: str
    """wrong, exception, crash or hang."""
    observation: Observation | None
    host: Host
    ask: Callable[[Call], Observation]
    """Runs another call of the property."""
    environment: dict[str, str | None] = field(default_factory=dict)
    """Variables to set or, with None, to remove, before torch is imported."""
    lines: list[str] = field(default_factory=list)
    raises: str = "AssertionError"
    """What a wrong result ends the script with."""
    alone: bool = True
    """The script must be tried in an interpreter of its own. Otherwise a new worker will do."""
    inputs: bytearray = field(default_factory=bytearray)
    """The file beside the script."""
    run_again: Callable[[Call], Observation] = lambda more: {}
    """Runs the failing call in a new worker, with these keys added. It may raise WorkerFailure."""
    exact: bool = False
    """The lines are those that ran, so the script is kept even if the failure does not repeat in it."""
    with_checks: bool = False
    """Set for a second try at an exact script. It asks for the lines with which the suite observed, too."""

    def add(self, *lines: str) -> None:
        self.lines += lines

    def tensor(self, values: NDArray[Any], dtype: str, device: str | None = None) -> str:
        """An expression. The suite's own device is written as "cuda", which a ROCm torch takes too."""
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
        """`expression` gives what the judge compared with `verdict.within`."""
        if (allowed := self.mismatch.allowed) is None:
            raise NoListing
        low, high, value = float(allowed.low), float(allowed.high), float(allowed.value)
        tests = [f"got == {low!r}"] if low == high else [f"{low!r} <= got <= {high!r}"] * (low < high)
        index = str([*self.mismatch.index]) if self.mismatch.index else ""
        right = f"  # the right value is {value!r}" * (0 < high - low < abs(value))
        self.add(f"got = {expression}{index}.item()")
        self.add(f"assert {' or '.join(tests + ['got != got'] * bool(allowed.nan)) or 'False'}, got{right}")

    def source(self, title: str, hang_seconds: float) -> str:
        opening = setting(self.environment)
        opening += [_IN_A_CHILD] * (self.kind == "crash")
        opening += [f"faulthandler.dump_traceback_later({hang_seconds:g}, exit=True)"] * (self.kind == "hang")
        body = [*[_READ_INPUTS] * bool(self.inputs), *self.lines]
        code = "\n".join([*opening, *body])
        *modules, torch = (name * bool(re.search(rf"(?<![\w.]){name}\.", code)) for name in IMPORTED)
        imports = [f"import {', '.join(filter(None, modules))}"] * any(modules)
        imports += ["from math import inf, nan"] * bool(re.search(r"\b(inf|nan)\b", code))
        if torch and self.host.index:
            body.insert(0, f"torch.cuda.set_device({self.host.index})")
        lines = [
            comment(title[:_LONGEST_TITLE]),
            *imports,
            *opening,
            *["import torch"] * bool(torch),
            "",
            *body,
        ]
        return "\n".join(lines) + "\n"


def setting(environment: Mapping[str, str | None]) -> list[str]:
    """The lines that set these variables, or remove those that are None."""
    return [
        f"os.environ.pop({name!r}, None)" if value is None else f"os.environ[{name!r}] = {value!r}"
        for name, value in environment.items()
    ]


def comment(text: str) -> str:
    """Outside text, which must neither end the line nor declare the file's encoding."""
    line = "".join(letter if letter.isprintable() else " " for letter in text)
    return ("# " + re.sub("coding(?=[:=])", "coding ", line)).rstrip()
