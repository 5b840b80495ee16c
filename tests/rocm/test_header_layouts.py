"""The binding's tables against the vendors' real headers, as a C++ compiler reads them."""

import ctypes
import subprocess

import pytest

from gpucts_cases import driver

HEADERS = {
    "cuda-13.0": ("cuda", "nvidia/cu13/include", "cuda.h"),
    "7.2": ("rocm", "usr/include", "hip/hip_runtime_api.h"),
}

PRELUDE = """
#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <cstddef>
#include <iostream>
#include <tuple>
#define QUOTED(name) #name
#define SYMBOL(name) QUOTED(name)
template <class R, class... A> std::tuple<A...> arguments(R (*)(A...));
#define ARITY(f) std::tuple_size_v<decltype(arguments(f))>
#define ARGUMENT(f, i) std::tuple_element_t<i, decltype(arguments(f))>
"""


def struct_claims(struct, name, path=""):
    for field, kind in struct._fields_:
        member = f"{path}{field}"
        start = f" - offsetof({name}, {path[:-1]})" if path else ""
        yield f"offsetof({name}, {member}){start}", getattr(struct, field).offset
        if issubclass(kind, ctypes.Structure):
            yield from struct_claims(kind, name, f"{member}.")
        else:
            yield f"sizeof({name}().{member})", ctypes.sizeof(kind)


def function_claims(symbol, arguments):
    yield f"SYMBOL({symbol})", symbol  # a name that the header redirects is an older call
    yield f"ARITY({symbol})", len(arguments)
    for index, kind in enumerate(arguments):
        yield f"sizeof(ARGUMENT({symbol}, {index}))", ctypes.sizeof(kind)
        # An exported fd is stored through a void pointer.
        if issubclass(kind, ctypes._Pointer) and not symbol.endswith("ExportToShareableHandle"):
            yield f"sizeof(*ARGUMENT({symbol}, {index})())", ctypes.sizeof(kind._type_)


def claims(backend):
    """C++ expressions, and the value that the binding takes each to have."""
    yield from driver.CONSTANTS[backend].items()
    for struct, names in driver.STRUCTS.items():
        yield f"sizeof({names[backend]})", ctypes.sizeof(struct)
        yield from struct_claims(struct, names[backend])
    for function in driver.FUNCTIONS.values():
        if symbol := getattr(function, backend):
            yield from function_claims(symbol, function.arguments)


def disagreements(release, build, folder):
    backend, include, header = HEADERS[release]
    claimed = dict(claims(backend))
    lines = "".join(f'std::cout << ({expression}) << "\\n";\n' for expression in claimed)
    source = f"{PRELUDE}#include <{header}>\nint main() {{\n{lines}}}\n"
    compiler = [
        "c++",
        "-std=c++17",
        "-I",
        build / release / include,
        "-o",
        folder / "probe",
        "-x",
        "c++",
        "-",
    ]
    subprocess.run(compiler, input=source, text=True, check=True)
    found = subprocess.check_output(folder / "probe", text=True).split()
    pairs = zip(claimed.items(), found, strict=True)
    return {expression: (ours, theirs) for (expression, ours), theirs in pairs if str(ours) != theirs}


@pytest.mark.parametrize("release", HEADERS)
def test_every_size_offset_constant_and_signature_agrees(release, build, tmp_path):
    assert disagreements(release, build, tmp_path) == {}


def test_each_kind_of_mistake_would_show(build, tmp_path, monkeypatch):
    class Swapped(ctypes.Structure):
        _fields_ = (("id", ctypes.c_int), ("type", ctypes.c_int))

    narrow = driver.Function("cuMemFree", "", (ctypes.c_uint,))
    monkeypatch.setattr(driver, "STRUCTS", {Swapped: {"cuda": "CUmemLocation"}})
    monkeypatch.setattr(driver, "CONSTANTS", {"cuda": {"CU_MEM_ACCESS_FLAGS_PROT_READWRITE": 2}})
    monkeypatch.setattr(driver, "FUNCTIONS", {"free": narrow})
    assert disagreements("cuda-13.0", build, tmp_path) == {
        "CU_MEM_ACCESS_FLAGS_PROT_READWRITE": (2, "3"),
        "offsetof(CUmemLocation, id)": (0, "4"),
        "offsetof(CUmemLocation, type)": (4, "0"),
        "SYMBOL(cuMemFree)": ("cuMemFree", "cuMemFree_v2"),
        "sizeof(ARGUMENT(cuMemFree, 0))": (4, "8"),
    }
