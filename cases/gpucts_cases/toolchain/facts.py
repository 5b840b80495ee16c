"""The facts that the toolchain's known defects can ask about."""

from gpucts.host import Call
from gpucts.regions import Fact, Facts

FACTS = {
    "kernel": Fact(str, "the construct, conversion or math function"),
    "dtype": Fact(str, "the dtype in which the kernel runs"),
    "architecture": Fact(str, "the GPU architecture, if the kernel is only compiled"),
    "x": Fact(float, "an element's first argument"),
    "y": Fact(float, "an element's second argument"),
}


def of_call(call: Call) -> Facts:
    return {name: call.get(name) for name in ("kernel", "dtype", "architecture")}
