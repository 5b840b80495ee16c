"""What all operators do differently for a user's own function: its features, its checks and its script."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import pytest

from gpucts.host import Call, Implementation, Observation
from gpucts.listing import Listing, comment
from gpucts.subsystem import TORCH_ONLY, Support
from gpucts.verdict import Verdict
from gpucts_cases.kits.shapes import without

torch_only: pytest.MarkDecorator = getattr(pytest.mark, TORCH_ONLY)

_CONVENTIONS = ("refusals", "invalid input", "copy-on-write", "overlapping out")


def support_of(of_torch: Support) -> Support:
    """Leaves out torch's conventions, and the coverage goals, which a function may decline to reach."""
    conventions = dict.fromkeys(_CONVENTIONS, "this is torch's convention, and is not demanded of others")
    return replace(of_torch, cannot={**of_torch.cannot, **conventions}, regimes=(), missing={})


def is_users(seen: Observation) -> bool:
    """Returns whether a user's function gave this observation."""
    return "implementations" in seen


def forward_alone(call: Call) -> Iterator[Call]:
    """Yields the call without its backward pass, if it has one."""
    if "upstream" in call:
        forward = without(call, "upstream")
        yield forward | {"layouts": without(call["layouts"], "upstream")} if "layouts" in call else forward


def judge_other_runs(judge: Callable[[Observation], object], seen: Observation, verdict: Verdict) -> None:
    """Checks the repetitions that gave other bits. A user's function may use atomics, but must be right."""
    for circumstance, results in seen.get("other runs", {}).items():
        if verdict.mismatches:
            return
        with verdict.aside():
            judge(seen | results)
        verdict.mismatches[:] = [
            replace(
                each, message=f"{circumstance}: {each.message}", at=("other runs", circumstance, *each.at)
            )
            for each in verdict.mismatches
        ]


def in_script(listing: Listing, name: str) -> str:
    """Adds the lines that define the user's function, and returns the name by which the script calls it."""
    implementation = listing.host.implementations[name]
    if "source" in implementation:
        lines, name = _own_source(implementation), implementation["function"]
    else:
        lines = _import(implementation, name)
    listing.add(*(line for line in lines if line not in listing.lines))
    return name


def _import(implementation: Implementation, name: str) -> list[str]:
    module, function, folder = implementation["module"], implementation["function"], implementation["folder"]
    if function.isidentifier() and module.replace(".", "_").isidentifier():
        line = f"from {module} import {function}" + ("" if function == name else f" as {name}")
    else:
        line = f"{name} = __import__({module!r}, fromlist=['_']).{function}"
    line += f"  {comment(implementation['label'])}"
    return [f"sys.path.insert(0, {folder!r})", line] if folder else [line]


def _own_source(implementation: Implementation) -> list[str]:
    source = re.sub(r"^(import torch|from __future__ .*)$", "", implementation["source"], flags=re.MULTILINE)
    lines, folder = [re.sub(r"\n{3,}", "\n\n", source).strip() + "\n"], implementation["folder"]
    imported = re.findall(r"^\s*(?:import|from) (\w+)", source, re.MULTILINE)
    if any(Path(folder, name).is_dir() or any(Path(folder).glob(f"{name}.*")) for name in imported):
        lines.insert(0, f"sys.path.insert(0, {folder!r})")
    return lines
