"""Planted faults in a runtime compiler. Those for ROCm need no GPU, and `make test-rocm` runs them."""

import re

from planting import fault

RTC = "gpucts_cases.kits.worker.rtc"


def compile_as(rtc, change):
    """Makes the real compiler build what `change(source, architecture)` returns, which may add options."""
    real = rtc.Compiler.compile
    rtc.Compiler.compile = lambda self, source, architecture: real(self, *change(source, architecture))


@fault(after=RTC, device="rocm")
def local_static_not_emitted(rtc):
    """A function-local static table gets no definition on the device, so the link fails."""
    table = re.compile(r"static const T (\w+)((?:\[\d+\])+) = [^;]*;")
    declared = r'extern __device__ __attribute__((visibility("hidden"))) const char lost[];'
    declared += r" auto& \1 = *(const T(*)\2)lost;"
    compile_as(rtc, lambda source, architecture: (table.sub(declared, source), architecture))


@fault(after=RTC, device="rocm")
def unknown_target_falls_back(rtc):
    """A compiler that predates a GPU silently builds for an older one."""
    compile_as(rtc, lambda source, architecture: (source, "gfx90a"))


@fault(after=RTC, device="cuda")
def subnormals_flushed(rtc):
    """A changed default flushes float32 subnormals to zero."""
    compile_as(rtc, lambda source, architecture: (source, architecture, ["--ftz=true"]))
