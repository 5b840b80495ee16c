"""The keys of the toolchain's calls, their validation, and how a call is described."""

from gpucts.host import Call
from gpucts.verdict import show_number
from gpucts_cases.kits.shapes import list_of, one_of, require, shape
from gpucts_cases.toolchain.worker.kernels import COLUMNS, KERNELS, ROWS, dtypes_of

DOMAINS = {
    "static_scalars": (range(-2, 24), range(1)),
    "static_table": (range(COLUMNS), range(2)),
    "static_mutable_table": (range(COLUMNS), range(2)),
    "static_matrix": (range(COLUMNS), range(ROWS)),
    "const_pointers": (range(-4, 5), range(4)),  # every partial sum is exact, fused or not
    "from_float16": (range(2**16),),
    "from_bfloat16": (range(2**16),),
}
"""The ranges of x and y, for the kernels that take integers."""

_SHOWN = 4


def _check_kernel(call: Call) -> None:
    require(call["kernel"] in KERNELS, f"unknown kernel {call['kernel']!r}; there are {', '.join(KERNELS)}")


def _check_values(call: Call) -> None:
    dtypes = dtypes_of(call["kernel"])
    require(call["dtype"] in dtypes, f"dtype is {call['dtype']!r}; expected {' or '.join(dtypes)}")
    require("y" not in call or len(call["y"]) == len(call["x"]), "x and y differ in length")
    for name, domain in zip("xy", DOMAINS.get(call["kernel"], ()), strict=False):
        require({*call.get(name, ())} <= {*domain}, f"{name} must lie in {domain}")


COMPILE = shape({"kernel": str, "architecture": one_of(["gfx90a", "gfx942"])}, _check_kernel)
VALUES = shape(
    {"kernel": str, "dtype": str, "x": list_of(float), "y?": list[float]}, _check_kernel, _check_values
)


def describe(call: Call) -> str:
    if "architecture" in call:
        return f"{call['kernel']} for {call['architecture']}, compile-only"
    count = len(call["x"])
    columns = [
        f"{name} [{', '.join(map(show_number, call[name][:_SHOWN]))}]" for name in "xy" if name in call
    ]
    if count > _SHOWN:
        columns.append(f"and {count - _SHOWN} more")
    return f"runtime-compiled {call['kernel']}, {call['dtype']}\n{'  '.join(columns)}"
