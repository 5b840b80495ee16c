"""The narrowest region and ceiling that cover the wrong samples, as an entry's TOML."""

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
from gpucts.regions import Fact, OneOf, Range
from gpucts.triage.probing import Columns

_HEADROOM = 1.25
_MOST_VALUES = 6
_LEAST_GAIN = 0.02
"""A condition must keep out this share of the right samples that are still inside."""


def region(wrong: Columns, right: Columns, vocabulary: Mapping[str, Fact]) -> tuple[dict[str, Any], int]:
    """Its conditions, and how many right samples lie inside.

    It holds no choice that probing did not see wrong: a case for `sum` says nothing of `max`.
    Then come the ranges that keep out most right samples.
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
        # Of conditions that do about as well, the vocabulary's first is the plainest.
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
    """A number that was the same in all samples counts as a choice."""
    if kind is float and (np.concatenate([values, right[right == right]]) != values[0]).any():
        return Range(float(values.min()), float(values.max()))
    return OneOf(tuple(sorted(map(kind, set(values)))))


def _holds(condition: Range | OneOf, values: NDArray[Any]) -> NDArray[np.bool_]:
    if isinstance(condition, Range):
        return np.asarray(condition.holds(values))
    return np.asarray(np.any([values == choice for choice in condition.choices], axis=0))


def _rounded(hull: Range, others: NDArray[Any]) -> dict[str, float]:
    """Each bound moves outward to the shortest number that takes in no further right sample."""
    bounds = {}
    for key, edge, sign, way in ("min", hull.min, -1, ROUND_FLOOR), ("max", hull.max, 1, ROUND_CEILING):
        nearest = (sign * others)[sign * others > sign * edge].min(initial=math.inf)
        candidates = (float(Context(digits, way).create_decimal(repr(edge))) for digits in range(1, 18))
        bounds[key] = next((bound for bound in candidates if sign * bound < nearest), edge)
    return bounds


def ceiling(wrong: Columns, kind: str) -> dict[str, Any]:
    if kind in ("crash", "hang"):
        return {"steer": [kind]}
    if ".message" in wrong:
        return {
            "message": _common_words([message for message in wrong[".message"] if isinstance(message, str)])
        }
    got, value, low, high = (wrong[f".{name}"] for name in ("got", "value", "low", "high"))
    with np.errstate(all="ignore"):
        excess, width = np.maximum(low - got, got - high), np.where(got < low, value - low, high - value)
        listed = ~np.isfinite(excess) | (np.unique(got).size <= min(2, got.size // 8))
        values = np.unique(got[listed]).tolist()
        if len(values) > _MOST_VALUES:
            raise BadInput("no ceiling fits: many different numbers come where an infinity or NaN is right")
        if listed.all():
            return {"values": values}
        scales = {"relative": np.abs(value), "tolerances": width, "absolute": np.ones_like(value)}
        needs = {name: (excess / scale)[~listed] for name, scale in scales.items()}
        # The kind under which a typical error comes nearest to the ceiling leaves the least room.
        name = max(needs, key=lambda name: np.nan_to_num(np.median(needs[name]) / needs[name].max()))
    amount = _HEADROOM * needs[name].max() + (name == "tolerances")
    return {name: float(Context(2, ROUND_CEILING).create_decimal(repr(float(amount))))} | (
        {"values": values} if values else {}
    )


def _common_words(messages: list[str]) -> str:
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
