"""Tells a leak, which scales with the number of repeats, from caches and from other tenants of the card."""

from collections.abc import Sequence

from gpucts.host import Call, Observation
from gpucts.verdict import Mismatch, Verdict
from gpucts_cases.vmm.judge import Referee
from gpucts_cases.vmm.run import REPEATS
from gpucts_reference.vmm import Model

OF_THE_PROCESS = ("fds", "address space")
OF_THE_CARD = ("device memory",)


def leak_per_repeat(growth: Sequence[int], unit: int) -> float:
    """0, unless every round grew by half a unit a repeat or more, and all at much the same rate."""
    rates = [amount / repeats for amount, repeats in zip(growth, REPEATS, strict=False)]
    steady = len(rates) == len(REPEATS) and unit / 2 <= min(rates) and max(rates) <= 2 * min(rates)
    return min(rates) if steady else 0


def judge_leaks(call: Call, observation: Observation, verdict: Verdict) -> None:
    if not Referee(call, observation, verdict).follow():
        return
    chunk, imports = observation["chunk"], _imported_sizes(call)
    for gauge, growth in observation["growth"].items():
        unit, imported = (1, len(imports)) if gauge == "fds" else (chunk, sum(imports) * chunk)
        verdict.count(1, "checks")
        if leak := leak_per_repeat(growth, unit):
            amount = f"{leak:g}" if gauge == "fds" else f"{leak / 2**20:.4g} MiB"
            message = f"leak of {gauge}: {amount} for each repeat (grew by {growth} in rounds of {REPEATS})"
            test = f"len(got) == {len(REPEATS)} and min(got) >= {unit}"
            facts = {"share_of_imports": leak / imported} if imported else {}
            verdict.fail(Mismatch(gauge, message, ("growth", gauge), (), growth, test), facts)


def _imported_sizes(call: Call) -> list[int]:
    model, sizes = Model(), []
    for step in call["steps"]:
        model.apply(step)
        if step["op"] == "import":
            sizes.append(model.handles[step["handle"]].memory.chunks)
    return sizes
