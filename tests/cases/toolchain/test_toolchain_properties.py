"""Tests the kernels, inputs and checks without a GPU, by building the same source as plain C++."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

from gpucts.errors import BadInput
from gpucts.repro import codec, reproducer
from gpucts.verdict import Verdict
from gpucts_cases.toolchain import generate
from gpucts_cases.toolchain.subsystem import COMPILES, VALUES
from gpucts_cases.toolchain.worker.kernels import (
    C_TYPES,
    CONSTRUCTS,
    CONVERSIONS,
    MATH_FUNCTIONS,
    dtypes_of,
    source_of,
)

AS_PLAIN_CPP = """
#define __host__
#define __device__
#define __global__
#define __noinline__ static  // else all libraries in this process would share the local statics
#define __float_as_uint(x) __builtin_bit_cast(unsigned, float(x))
#define __uint_as_float(x) __builtin_bit_cast(float, x)
static struct { int x; } blockIdx, blockDim, threadIdx;
"""
OVERLOADS = "".join(
    f"template <class... T> static auto {name}(float x, T... y) {{ return __builtin_{name}f(x, y...); }}\n"
    f"template <class... T> static auto {name}(double x, T... y) {{ return __builtin_{name}(x, y...); }}\n"
    for name in MATH_FUNCTIONS
)
LAUNCH = """
extern "C" void launch_{dtype}({T}* x, {T}* y, {T}* result, int count) {{
  for (threadIdx.x = 0; threadIdx.x < count; threadIdx.x++) evaluate_{dtype}(x, y, result, count);
}}
"""


def calls_of(kernel):
    if kernel in CONSTRUCTS:
        return [generate.whole_domain(kernel, dtype) for dtype in C_TYPES]
    if kernel in CONVERSIONS:
        return list(generate.every_16_bit_value(kernel))
    specials = [generate.special_values(kernel, dtype) for dtype in C_TYPES]
    return specials + [
        generate.points(kernel, dtype, spread, 0) for dtype in C_TYPES for spread in generate.DISTRIBUTIONS
    ]


@pytest.fixture
def judged(tmp_path):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")

    def judge(kernel, old="", new=""):
        assert old in source_of(kernel)
        launchers = "".join(LAUNCH.format(dtype=dtype, T=C_TYPES[dtype]) for dtype in dtypes_of(kernel))
        source = AS_PLAIN_CPP + OVERLOADS + source_of(kernel).replace(old, new) + launchers
        compiler = ["c++", "-std=c++17", "-shared", "-fPIC", "-o", tmp_path / "kernel.so", "-x", "c++", "-"]
        subprocess.run(compiler, input=source, text=True, check=True)
        library, verdict = ctypes.CDLL(str(tmp_path / "kernel.so")), Verdict()
        for call in calls_of(kernel):
            reproducer.read_call(VALUES, call)
            x, y = (np.array(call.get(name, np.zeros(len(call["x"]))), call["dtype"]) for name in "xy")
            result = np.empty_like(x)
            library[f"launch_{call['dtype']}"](x.ctypes, y.ctypes, result.ctypes, len(x))
            VALUES.judge(call, {"result": result.tolist(), "backend": "rocm"}, verdict)
        return verdict

    return judge


@pytest.mark.parametrize("kernel", [*CONSTRUCTS, *CONVERSIONS, *MATH_FUNCTIONS])
def test_a_sound_compiler_passes(judged, kernel):
    verdict = judged(kernel)
    assert verdict.mismatches == []
    assert verdict.tally.judged["elements"] > 50


@pytest.mark.parametrize(
    ("kernel", "old", "new"),
    [
        ("static_scalars", "T THIRD", "float THIRD"),
        ("static_table", "T(1.0 / 50)", "T(0)"),
        ("static_matrix", "[int(y)][int(x)]", "[int(x)][int(y)]"),
        ("const_pointers", "on_stack : IN_MEMORY", "IN_MEMORY : IN_MEMORY"),
        ("to_bfloat16", "0x7fff + (bits >> 16 & 1)", "0x8000"),
        ("to_bfloat16", "x != x ? 0x7fc0", "x != x ? 0x7f80"),
        ("to_float16", "_Float16(x)", "_Float16(x > 65504 ? 65504 : x)"),
        ("from_float16", "bits = x", "bits = x < 1024 ? 0 : x"),
        ("expm1", "::expm1(x)", "::exp(x) - 1"),
        ("log", "::log(x)", "::log(x) * (1 + T(0x1p-49))"),
        ("erfc", "::erfc(x)", "x > 26 ? 0 : ::erfc(x)"),
        ("pow", "::pow(x, y)", "x > 0 && x != 1 && y ? ::exp(y * ::log(x)) : ::pow(x, y)"),
        ("lgamma", "::lgamma(x)", "x > 1 && x < 9 ? ::lgamma(x + 1) - ::log(x) : ::lgamma(x)"),
    ],
)
def test_a_miscompiled_kernel_fails(judged, kernel, old, new):
    assert judged(kernel, old, new).mismatches


def test_a_failure_shrinks_to_its_element():
    call, verdict = {"kernel": "pow", "dtype": "float32", "x": [2, 3, 4], "y": [1, 2, 3]}, Verdict()
    VALUES.judge(call, {"result": [2, 10, 64], "backend": "cuda"}, verdict)
    alone, with_its_place = VALUES.simpler(call, verdict.mismatches[0])
    assert (alone["x"], alone["y"], with_its_place["x"]) == ([3], [2], [2, 3])


def test_a_code_object_must_hold_every_kernel():
    verdict = Verdict()
    seen = {"architecture": "gfx942", "dtypes": ["float32"]}
    COMPILES.judge({"kernel": "exp", "architecture": "gfx942"}, seen, verdict)
    assert [mismatch.quantity for mismatch in verdict.mismatches] == ["dtypes"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"kernel": "tan"}, "unknown kernel"),
        ({"dtype": "float16"}, "expected float32 or float64"),
        ({"z": [1]}, "unknown key 'z'"),
        ({"x": ["1"]}, "must be a number"),
        ({"y": [1, 2]}, "differ in length"),
        ({"x": [1e9]}, "x must lie in"),
    ],
)
def test_a_call_that_was_edited_badly_is_refused(change, cause):
    call = {"kernel": "static_matrix", "dtype": "float32", "x": [1], "y": [1]}
    with pytest.raises(BadInput, match=cause):
        reproducer.read_call(VALUES, codec.encode(call | change))
