"""Finds the narrowest region and ceiling that cover the wrong samples, and writes them as TOML."""

import difflib
import math
import re
from collections.abc import Collection, Mapping
from decimal import ROUND_CEILING, ROUND_FLOOR, Context
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from gpucts.errors import BadInput
from gpucts.known.entries import fields_of
from gpucts.regions import Fact, OneOf, Range
from gpucts.triage.probing import Columns
from gpucts.verdict import Mismatch
from gpucts_reference.problems import Problem

_HEADROOM = 1.25
_MOST_VALUES = 6
_LEAST_GAIN = 0.02
"""A condition must keep out this share of the right samples that are still inside."""


def region(wrong: Columns, right: Columns, vocabulary: Mapping[str, Fact]) -> tuple[dict[str, Any], int]:
    """Returns the region's conditions, and how many right samples are inside it.

    The region allows only choices that were seen to fail, since a failure of `sum` says nothing about `max`.
    It then adds the ranges that exclude the most right samples.
    """
    kinds = {"quantity": str} | {name: fact.kind for name, fact in vocabulary.items()}
    hulls = {
        name: _hull(wrong[name], right.get(name, np.empty(0)), kinds[name])
        for name in kinds
        if name in wrong and (wrong[name] == wrong[name]).all()
    }
    count = right["quantity"].size if right else 0
    inside = {name: _holds(hull, right.get(name, np.full(count, np.nan))) for name, hull in hulls.items()}
    inside["quantity"] = np.ones(count, bool)
    chosen = [
        name
        for name, hull in hulls.items()
        if isinstance(hull, OneOf) and (kinds[name] is not bool or len(hull.choices) == 1)
    ]

    def remaining(names: Collection[str]) -> NDArray[np.bool_]:
        return np.asarray(np.all([inside[name] for name in names], axis=0))

    while left := remaining(chosen).sum():
        gains = {name: left - remaining([*chosen, name]).sum() for name in hulls}
        if max(gains.values()) < _LEAST_GAIN * left:
            break
        # Of conditions that do about as well, take the first, since subsystems list simple facts first.
        chosen.append(next(name for name in gains if gains[name] >= 0.9 * max(gains.values())))
    conditions: dict[str, Any] = {}
    for name in chosen:
        hull = hulls[name]
        if isinstance(hull, Range):
            others = (
                right[name][remaining([other for other in chosen if other != name])]
                if name in right
                else np.empty(0)
            )
            conditions[name] = _rounded(hull, others)
            inside[name] = _holds(Range(**conditions[name]), right.get(name, np.full(count, np.nan)))
        else:
            conditions[name] = [*hull.choices] if len(hull.choices) > 1 else hull.choices[0]
    return conditions, int(remaining(chosen).sum())


def _hull(values: NDArray[Any], right: NDArray[Any], kind: type) -> Range | OneOf:
    """Returns the tightest condition that holds for these values. A constant number counts as a choice."""
    if kind is float and (np.concatenate([values, right[right == right]]) != values[0]).any():
        return Range(float(values.min()), float(values.max()))
    return OneOf(tuple(sorted(map(kind, set(values)))))


def _holds(condition: Range | OneOf, values: NDArray[Any]) -> NDArray[np.bool_]:
    if isinstance(condition, Range):
        return np.asarray(condition.holds(values))
    return np.asarray(np.any([values == choice for choice in condition.choices], axis=0))


def _rounded(hull: Range, others: NDArray[Any]) -> dict[str, float]:
    """Rounds each bound outward to the fewest digits that include no further right sample."""
    bounds = {}
    for key, edge, sign, way in ("min", hull.min, -1, ROUND_FLOOR), ("max", hull.max, 1, ROUND_CEILING):
        nearest = (sign * others)[sign * others > sign * edge].min(initial=math.inf)
        candidates = (float(Context(digits, way).create_decimal(repr(edge))) for digits in range(1, 18))
        bounds[key] = next((bound for bound in candidates if sign * bound < nearest), edge)
    return bounds


def ceiling(wrong: Columns, kind: str) -> dict[str, Any]:
    if kind in ("crash", "hang"):
        return {"steer": [kind]}
    if ".mismatch" in wrong:
        return _ceiling_without_numbers([each for each in wrong[".mismatch"] if isinstance(each, Mismatch)])
    got, value, low, high = (wrong[f".{name}"] for name in ("got", "value", "low", "high"))
    with np.errstate(all="ignore"):
        excess, width = np.maximum(low - got, got - high), np.where(got < low, value - low, high - value)
        listed = ~np.isfinite(excess) | (np.unique(got).size <= min(2, got.size // 8))
        values = np.unique(got[listed]).tolist()
        if len(values) > _MOST_VALUES:
            raise BadInput("no ceiling fits: the results vary too much where an infinity or NaN is expected")
        if listed.all():
            return {"values": values}
        scales = {"relative": np.abs(value), "tolerances": width, "absolute": np.ones_like(value)}
        needs = {name: (excess / scale)[~listed] for name, scale in scales.items()}
        # Choose the kind that is tightest: where the median error is closest to the largest.
        name = max(needs, key=lambda name: np.nan_to_num(np.median(needs[name]) / needs[name].max()))
    amount = _HEADROOM * needs[name].max()
    if name == "tolerances":
        amount += 1  # this kind counts the normal tolerance too
    return {name: float(Context(2, ROUND_CEILING).create_decimal(repr(float(amount))))} | (
        {"values": values} if values else {}
    )


def _ceiling_without_numbers(mismatches: list[Mismatch]) -> dict[str, Any]:
    """Names problems by their codes. Only other failures, such as torch's errors, are matched by text."""
    found: dict[str, Any] = {}
    if problems := [mismatch.problem for mismatch in mismatches if mismatch.problem]:
        found["problem"] = _problem_condition(problems)
    if messages := [mismatch.message for mismatch in mismatches if not mismatch.problem]:
        found["message"] = _common_words(messages)
    return found


def _problem_condition(problems: list[Problem]) -> str | list[str] | dict[str, Any]:
    """Returns the codes. A single code is narrowed by the flags and words that all samples share."""
    codes = sorted({problem.code() for problem in problems})
    if len(codes) > 1:
        return codes
    shared = {}
    for name, fact in fields_of(type(problems[0])).items():
        first, *others = {getattr(problem, name) for problem in problems}
        # Sizes and addresses vary with the input, even if these few samples agree.
        if not others and fact.kind is not float and not re.search(r"\d", str(first)):
            shared[name] = first
    return {"code": codes[0], **shared} if shared else codes[0]


def _common_words(messages: list[str]) -> str:
    """Returns the longest text without numbers or paths that all the messages contain."""
    common = messages[0].partition("\n")[0].removeprefix("exception: ")
    for other in messages[1:]:
        match = difflib.SequenceMatcher(None, common, other, autojunk=False).find_longest_match()
        common = common[match.a : match.a + match.size]
    words: str = max(re.split(r"\S*[\d/]\S*", common), key=len)
    return words.strip()[:120]


def as_toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {as_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(as_toml, value))}]"
    return repr(value) if isinstance(value, float) else msgspec.json.encode(value).decode()
