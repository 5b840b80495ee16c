"""The vocabulary of known.toml."""

from gpucts.host import Call
from gpucts.regions import Fact, Facts

FACTS = {
    "kernel": Fact(str, "the construct, conversion or math function"),
    "dtype": Fact(str, "the precision in which it runs"),
    "architecture": Fact(str, "the target of a compile-only call"),
    "x": Fact(float, "an element's first argument"),
    "y": Fact(float, "its second"),
}


def of_call(call: Call) -> Facts:
    return {name: call.get(name) for name in ("kernel", "dtype", "architecture")}
