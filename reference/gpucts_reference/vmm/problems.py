"""What can be wrong with the virtual memory calls. Assertions use the names in vmm's worker/helpers.py."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from gpucts_reference.problems import Problem, ProblemOfRounds
from gpucts_reference.vmm.observation import Contents


@dataclass(frozen=True, kw_only=True)
class ProblemInProcess(Problem):
    """The base of problems that a script shows by evaluating an expression in one of the two processes."""

    process: int
    invalid_step: str = ""
    """If the problem follows an invalid step: whether that "failed" or "succeeded"."""

    def got_and_condition(self) -> tuple[str, str]:
        """Returns the expression, and a condition on its value `got` that a correct driver meets."""
        raise NotImplementedError

    def assertion(self) -> Iterator[str]:
        if self.invalid_step:
            other_outcome = "not attempt.error" if self.invalid_step == "failed" else "attempt.error"
            yield f"if {other_outcome}: sys.exit(0)  # the rest holds only if that call {self.invalid_step}"
        expression, condition = self.got_and_condition()
        yield f"got = second.evaluate({expression!r})" if self.process else f"got = {expression}"
        yield f"assert {condition}, got"


# Calls that fail


@dataclass(frozen=True, kw_only=True)
class CallFailed(Problem):
    quantity = "refusal"
    raises = "DriverError"
    error: str

    def sentence(self) -> str:
        return f"a valid call failed: {self.error}"


@dataclass(frozen=True, kw_only=True)
class CallFailedOnRepeat(ProblemOfRounds):
    quantity = "refusal"
    raises = "DriverError"
    error: str
    round: int
    planned_rounds: int

    def sentence(self) -> str:
        return f"in repeat {self.round} of the steps, a valid call failed: {self.error}"

    def loop(self, one_round: list[str], doubled_round: list[str], counters: str) -> Iterator[str]:
        # A race may take longer the next time.
        yield f"for _ in range({max(4 * self.round, self.planned_rounds)}):"
        yield from (f"    {line}" for line in one_round)


# Results


@dataclass(frozen=True, kw_only=True)
class BadGranularity(ProblemInProcess):
    quantity = "granularity"
    minimum: int
    recommended: int

    def sentence(self) -> str:
        return (
            f"the recommended granularity {self.recommended} is not a multiple of the minimum {self.minimum}"
        )

    def got_and_condition(self) -> tuple[str, str]:
        return "last.result", "0 < got[0] <= got[1] and got[1] % got[0] == 0"


@dataclass(frozen=True, kw_only=True)
class Misaligned(ProblemInProcess):
    quantity = "alignment"
    reservation: str
    address: int
    alignment: int

    def sentence(self) -> str:
        return f"the address {self.address:#x} is not a multiple of {self.alignment:#x}"

    def got_and_condition(self) -> tuple[str, str]:
        return f"reservations[{self.reservation!r}]", f"got % {self.alignment} == 0"


@dataclass(frozen=True, kw_only=True)
class ReservationsOverlap(ProblemInProcess):
    quantity = "overlap"
    reservation: str
    chunks: int
    other: str
    other_chunks: int

    def sentence(self) -> str:
        return f"the range overlaps that of {self.other}"

    def got_and_condition(self) -> tuple[str, str]:
        distance = f"(reservations[{self.reservation!r}] - reservations[{self.other!r}]) / chunk"
        return distance, f"got <= -{self.chunks} or got >= {self.other_chunks}"


@dataclass(frozen=True, kw_only=True)
class ValueInUse(ProblemInProcess):
    """A new handle or fd has the value of a live one."""

    quantity = "new value"
    table: str
    """handles or fds."""
    name: str
    other: str

    def sentence(self) -> str:
        return f"it gave the value of {self.other}, still in use"

    def got_and_condition(self) -> tuple[str, str]:
        return f"{self.table}[{self.name!r}], {self.table}[{self.other!r}]", "got[0] != got[1]"


@dataclass(frozen=True, kw_only=True)
class ValueInUseAfterChurn(ProblemInProcess):
    """One of many short-lived handles or reservations has the value of a live one."""

    quantity = "new value"
    value: str

    def sentence(self) -> str:
        return f"it gave the value of {self.value}, still in use"

    def got_and_condition(self) -> tuple[str, str]:
        return "last.result", "not got"


@dataclass(frozen=True, kw_only=True)
class WrongRetainedHandle(ProblemInProcess):
    quantity = "retained handle"
    handle: str | None
    mapped_handle: str
    got: int
    expected: int

    def sentence(self) -> str:
        return f"the handle is {self.got:#x}, but {self.expected:#x} was mapped"

    def got_and_condition(self) -> tuple[str, str]:
        retained = "last.result" if self.handle is None else f"handles[{self.handle!r}]"
        return f"{retained}, handles[{self.mapped_handle!r}]", "got[0] == got[1]"


@dataclass(frozen=True, kw_only=True)
class WrongProperty(ProblemInProcess):
    """The base of the problems with what GetAllocationPropertiesFromHandle returns."""

    key: ClassVar[str]
    got: int
    expected: int

    def sentence(self) -> str:
        return f"property {self.key} = {self.got}, expected {self.expected}"

    def got_and_condition(self) -> tuple[str, str]:
        return f"last.result[{self.key!r}]", f"got == {self.expected}"


class WrongAllocationType(WrongProperty):
    quantity, key = "property type", "type"


class WrongLocationType(WrongProperty):
    quantity, key = "property location type", "location type"


class WrongGpu(WrongProperty):
    """`got` counts from the GPU under test."""

    quantity, key = "property card", "GPU"


class WrongHandleTypes(WrongProperty):
    quantity, key = "property handle types", "handle types"


@dataclass(frozen=True, kw_only=True)
class WrongAccessReturned(ProblemInProcess):
    quantity = "access"
    got: str
    expected: str

    def sentence(self) -> str:
        return f"access = {self.got!r}, expected {self.expected!r}"

    def got_and_condition(self) -> tuple[str, str]:
        return "last.result", f"got == {self.expected!r}"


@dataclass(frozen=True, kw_only=True)
class WrongDataRead(ProblemInProcess):
    quantity = "pattern"
    index: int
    got: Contents
    expected: int

    def sentence(self) -> str:
        return f"chunk {self.index} of the read: pattern = {self.got!r}, expected {self.expected}"

    def got_and_condition(self) -> tuple[str, str]:
        return f"last.result[{self.index}]", f"got == {self.expected}"


@dataclass(frozen=True, kw_only=True)
class CopyNotDenied(ProblemInProcess):
    quantity = "enforcement"

    def sentence(self) -> str:
        return "a copy had no access, but it succeeded"

    def got_and_condition(self) -> tuple[str, str]:
        return "last.result", "got is True"


# The state after a step


@dataclass(frozen=True, kw_only=True)
class _ProblemOfChunk(ProblemInProcess):
    reservation: str
    at: int

    @property
    def place(self) -> str:
        return f"{self.reservation}[{self.at}]"

    @property
    def address(self) -> str:
        start = f"reservations[{self.reservation!r}]"
        return f"{start} + {self.at} * chunk" if self.at else start


@dataclass(frozen=True, kw_only=True)
class StillMapped(_ProblemOfChunk):
    quantity = "mapped"

    def sentence(self) -> str:
        return f"{self.place} should not be mapped, but Retain finds a handle there"

    def got_and_condition(self) -> tuple[str, str]:
        return f"is_mapped(driver, {self.address})", "not got"


@dataclass(frozen=True, kw_only=True)
class InspectionFailed(_ProblemOfChunk):
    """GetAccess, or a copy of a few bytes, fails on a mapped chunk."""

    quantity = "refusal"
    raises = "DriverError"
    error: str
    in_copy: bool

    def sentence(self) -> str:
        action = "reading the chunk's edges" if self.in_copy else "asking for the access"
        return f"{self.place}: a valid call failed: {action}: {self.error}"

    def got_and_condition(self) -> tuple[str, str]:
        access = f"access_at(driver, {self.address})"
        return f"{access} == 'none' or edges_of(driver, {self.address}, chunk)", "got"


@dataclass(frozen=True, kw_only=True)
class WrongAccess(_ProblemOfChunk):
    quantity = "access"
    got: list[str]
    expected: list[str]
    """For the GPU under test and, if the program uses one, for its peer."""

    def sentence(self) -> str:
        return f"{self.place}: access = {self.got}, expected {self.expected}"

    def got_and_condition(self) -> tuple[str, str]:
        readings = [f"access_at(driver, {self.address})", f"access_at(driver, {self.address}, peer_gpu)"]
        return f"[{', '.join(readings[: len(self.expected)])}]", f"got == {self.expected}"


@dataclass(frozen=True, kw_only=True)
class WrongContents(_ProblemOfChunk):
    """The first or the last bytes of a chunk are not those last written to its memory."""

    quantity = "pattern"
    got: Contents | None
    expected: int

    def sentence(self) -> str:
        return f"{self.place}: pattern = {self.got!r}, expected {self.expected}"

    def got_and_condition(self) -> tuple[str, str]:
        return f"edges_of(driver, {self.address}, chunk)", f"got == [{self.expected}, {self.expected}]"


# Invalid steps


@dataclass(frozen=True, kw_only=True)
class AccessNotDenied(Problem):
    """An invalid step reached memory to which it had no access."""

    quantity = "enforcement"
    reason: str

    def sentence(self) -> str:
        return f"{self.reason}, but it succeeded"

    def assertion(self) -> Iterator[str]:
        yield 'assert attempt.error, "it succeeded"'


@dataclass(frozen=True, kw_only=True)
class DiedAfterError(Problem):
    """An invalid step returned an error, and its process died in the valid calls that followed."""

    quantity = "survival"
    raises = "Died"

    def sentence(self) -> str:
        return "the invalid call failed, and the process then died"

    def assertion(self) -> Iterator[str]:
        yield "if not attempt.error: sys.exit(0)  # the rest holds only if that call failed"
        yield 'second.run("pass")'
