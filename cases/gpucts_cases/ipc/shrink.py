"""Simpler calls of each kind."""

from collections.abc import Iterator
from contextlib import suppress

from gpucts.host import Call
from gpucts.verdict import Mismatch
from gpucts_cases.ipc.calls import PROGRAM_OPTIONS, check_rounds
from gpucts_cases.ipc.steps import IpcStep
from gpucts_cases.kits.shrinking import with_plain_value
from gpucts_cases.kits.steps.shrink import simpler_programs
from gpucts_reference.ipc.model import Model


def simpler_sequences(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    yield from with_plain_value(call, dict.fromkeys(PROGRAM_OPTIONS, False))
    yield from simpler_programs(call, mismatch, IpcStep, Model)


def simpler_rounds(call: Call, mismatch: Mismatch) -> Iterator[Call]:
    for other in simpler_sequences(call, mismatch):
        with suppress(ValueError):
            check_rounds(other)
            yield other
