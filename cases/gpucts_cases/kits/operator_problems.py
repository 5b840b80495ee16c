"""The ways in which any operator can go wrong besides returning a wrong number.

Known defects name these problems by code and field, and scripts.py chooses its assertion by their class.
"""

import reprlib
from dataclasses import dataclass

from gpucts.upgrades import Upgrade
from gpucts.verdict import Mismatch, Path, Verdict
from gpucts_reference.problems import Problem

_SHORT = reprlib.Repr()
_SHORT.maxlist, _SHORT.maxstring = 16, 200


@dataclass(frozen=True, kw_only=True)
class UnexpectedSideEffect(Problem):
    """The operator did something besides computing its result, which none of the subclasses describes."""

    quantity = "side effects"
    tensor: str
    """The name of the affected tensor, or empty if the effect concerns no single tensor."""
    kind: str
    """What happened, such as wrote_outside, reshaped, not_repeatable or wrong_device."""
    description: object
    """The sentence. It is not typed as `str`, so that known defects cannot come to depend on its wording."""

    def sentence(self) -> str:
        return f"side effects: {self.description}"


class LostCopyOnWrite(UnexpectedSideEffect):
    """The operator took a mutable pointer to a copy-on-write input, which forced a copy."""


class InputModified(UnexpectedSideEffect):
    """The operator changed the values of an input."""


class AcceptedWithoutData(Problem):
    """Eager raises an exception for this input, but meta or fake tensors give a result."""

    quantity = "traced outcome"

    def sentence(self) -> str:
        return "traced outcome = 'a result', expected 'an exception'"


class RejectedWithoutData(Problem):
    """Eager gives a result for this input, but meta or fake tensors raise an exception."""

    quantity = "traced outcome"

    def sentence(self) -> str:
        return "traced outcome = 'an exception', expected 'a result'"


@dataclass(frozen=True, kw_only=True)
class WrongMetadata(Problem):
    """A result or gradient has other metadata with meta or fake tensors than in eager."""

    position: int
    """0 for the result, 1 for the first gradient, and so on."""
    traced: object
    eager: object

    @property
    def tensor(self) -> str:
        return "gradient" if self.position else "result"

    def sentence(self) -> str:
        traced, eager = _SHORT.repr(self.traced), _SHORT.repr(self.eager)
        return f"{self.tensor}: {self.quantity} = {traced}, expected {eager}"


class WrongTracedShape(WrongMetadata):
    """The shape differs between meta or fake tensors and eager."""

    quantity = "traced shape"


class WrongTracedDtype(WrongMetadata):
    """The dtype differs between meta or fake tensors and eager."""

    quantity = "traced dtype"


class WrongTracedStrides(WrongMetadata):
    """The strides differ between meta or fake tensors and eager."""

    quantity = "traced strides"


@dataclass(frozen=True, kw_only=True)
class TracingRaised(WrongMetadata):
    """A valid input raises an exception with meta or fake tensors, so there is no shape to compare."""

    quantity = "traced shape"
    exception: str
    """The name of the exception's type."""


@dataclass(frozen=True, kw_only=True)
class CaptureInvalidated(Problem):
    """The operator made a call that is illegal during graph capture, where it should have raised first."""

    quantity = "capture"
    error: str

    def sentence(self) -> str:
        return f"capture: the operator invalidated the graph capture: {self.error}"


@dataclass(frozen=True, kw_only=True)
class CaptureHitInternalAssert(Problem):
    """The operator failed an internal assert during graph capture."""

    quantity = "capture"
    error: str

    def sentence(self) -> str:
        return f"capture: the operator failed an internal assert: {self.error}"


PROBLEMS = (
    UnexpectedSideEffect,
    LostCopyOnWrite,
    InputModified,
    AcceptedWithoutData,
    RejectedWithoutData,
    WrongTracedShape,
    WrongTracedDtype,
    WrongTracedStrides,
    TracingRaised,
    CaptureInvalidated,
    CaptureHitInternalAssert,
)

UPGRADE = Upgrade(
    phrases={
        "it was ruined, not refused": "the operator invalidated the graph capture",
        "it was not refused cleanly": "the operator failed an internal assert",
        "not a clean one": "an internal error, where a clear rejection is expected",
        "without a word": "silently",
    }
)


def report(
    verdict: Verdict,
    problem: Problem,
    *,
    tensor: str | None = None,
    at: Path = (),
    got: object = None,
    still_wrong: str | None = None,
) -> None:
    """Fails the input, unless a known defect covers the problem.

    `tensor` is the fact of that name. The other arguments are for the full script, as in `Mismatch`.
    """
    mismatch = Mismatch(
        problem.quantity, problem.sentence(), at, got=got, still_wrong=still_wrong, problem=problem
    )
    if verdict.fail(mismatch, {"tensor": tensor}):
        verdict.count(1, "checks")
