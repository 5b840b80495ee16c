"""Writes the short script of a known defect's reproducer, without torch and without running anything."""

import dataclasses
import multiprocessing
import pkgutil
import textwrap
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from gpucts.host import Call, Host, Observation
from gpucts.known import absent_torch
from gpucts.known.entries import KnownDefect
from gpucts.listing import Listing, comment
from gpucts.regions import OneOf, Region
from gpucts.registry import subsystem_named
from gpucts.subsystem import Property
from gpucts.verdict import Mismatch, Verdict
from gpucts.workers import locate
from gpucts_reference.interval import Bools, Interval
from gpucts_reference.problems import Problem

_LIBRARIES = {"cuda": "libcuda.so.1", "rocm": "libamdhip64.so"}
_WIDTH = 98


def without_running(defect: KnownDefect, backend: str | None = None) -> str | None:
    """Returns None if the reproducer has no short script. By default it is for where the defect was seen."""
    if backend not in defect.backends:
        backend = defect.backends[0]
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), absent_torch.install) as process:
        return process.submit(_write, defect, backend).result()


def _write(defect: KnownDefect, backend: str) -> str | None:
    checked = subsystem_named(defect.subsystem).property_named(defect.witness_property)
    if checked.script is None:
        return None
    uses_peer = checked.worker(defect.witness).uses_peer
    host = Host(backend, library=_LIBRARIES.get(backend), peer=1 if uses_peer else None)

    def ask(call: Call) -> Observation:
        answer: Observation = pkgutil.resolve_name(":".join(locate(checked.run)))(call, host)
        return answer

    steer = defect.ceiling.steer
    kind = "wrong"
    if defect.ceiling.messages or (steer and "wrong" not in steer):
        kind = "exception"  # like a crash, it ends the script by itself
    listing = Listing(
        defect.witness, _expected(defect, checked, backend), kind, None, host, ask, offline=True
    )
    try:
        checked.script(listing)
    except Exception:  # NoListing, or a site's own code that needs the real torch or other packages
        return None
    notes = [f"What goes wrong: {defect.advice.example or defect.summary}"]
    if checked.faults_gpu(defect.witness, backend):
        notes.append("It faults the GPU on purpose.")
    first, *lines = [line for note in (*notes, *listing.notes) for line in textwrap.wrap(note, _WIDTH)]
    title, _, body = listing.source(first, hang_seconds=0).partition("\n")
    return "\n".join([title, *map(comment, lines), body]).rstrip()


def _expected(defect: KnownDefect, checked: Property, backend: str) -> Mismatch:
    """Returns as much of the reproducer's failure as follows from the entry and the reference."""
    if problem := _problem_of(defect):
        return Mismatch(problem.quantity, defect.summary, problem=problem)
    if defect.ceiling.is_for_numbers and (allowed := _allowed_results(defect, checked, backend)):
        # If the region names no quantity, take the last: a reproducer has a gradient only if that is wrong.
        quantity = [*allowed][0 if "quantity" in defect.region.boxes[0] else -1]
        return Mismatch(quantity, defect.summary, allowed=allowed[quantity])
    return Mismatch("", defect.summary)


def _problem_of(defect: KnownDefect) -> Problem | None:
    """Returns the first problem that the ceiling names. Its fields come from the region, or are empty."""
    code = defect.ceiling.problem and _first_choice(defect.ceiling.problem, "problem.code")
    for kind in subsystem_named(defect.subsystem).problems:
        if kind.code() == code:
            fields = dataclasses.fields(kind)
            return kind(**{field.name: _first_choice(defect.region, field.name) for field in fields})
    return None


def _first_choice(region: Region, fact: str) -> Any:
    condition = region.boxes[0].get(fact)
    return condition.choices[0] if isinstance(condition, OneOf) else ""


class _Reference(Verdict):
    """Checks nothing, but notes the results that the checking code would allow."""

    def __init__(self) -> None:
        super().__init__()
        self.allowed: dict[str, Interval] = {}

    def within(self, quantity: str, got: Any, allowed: Interval, *rest: Any, **options: Any) -> Bools:
        self.allowed[quantity] = allowed
        return np.ones(allowed.value.shape, dtype=bool)


def _allowed_results(defect: KnownDefect, checked: Property, backend: str) -> dict[str, Interval]:
    """Runs the checking code on a made-up observation. The second time, that has the right results."""
    verdict = _Reference()
    arrays = (value for value in defect.witness.values() if isinstance(value, np.ndarray))
    blank = np.full(next(arrays, np.zeros(())).shape, np.nan)
    for _ in range(2):
        right = {quantity: allowed.value for quantity, allowed in verdict.allowed.items()}
        observation: Observation = defaultdict(lambda: blank, right, backend=backend)
        with suppress(Exception):  # at the latest when it comes to something other than numbers
            checked.judge(defect.witness, observation, verdict)
    return {name: allowed for name, allowed in verdict.allowed.items() if defect.region.concerns(name)}
