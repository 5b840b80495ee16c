"""A few requests that are repeated round after round."""

from typing import Any

from hypothesis import strategies as st

from gpucts.host import Call
from gpucts_cases.allocator.generate.steps import BUDGET
from gpucts_cases.kits.segments import sizes
from gpucts_reference.allocator import MIB, Settings
from gpucts_reference.allocator.rounds import cycle_footprint


def cycles(options: dict[str, Any]) -> st.SearchStrategy[Call]:
    """As many rounds as the budget allows, up to 40."""

    def entries(sizes: st.SearchStrategy[int], spans: st.SearchStrategy[int | str]) -> st.SearchStrategy[Any]:
        rarely = st.sampled_from([0, 0, 0, 1])
        return st.fixed_dictionaries(
            {"size": sizes, "span": spans, "stream": rarely, "recorded": rarely.map(bool)}
        )

    def call(cycle: list[dict[str, Any]]) -> Call:
        rounds = min(40, BUDGET // cycle_footprint(Settings(**options), cycle))
        return {"settings": options, "cycle": list(cycle), "rounds": rounds}

    passing = st.lists(entries(sizes, st.integers(0, 4)), min_size=1, max_size=4)
    kept = st.lists(
        entries(st.integers(1, 4 * MIB) | st.integers(MIB, 4 * MIB) | sizes, st.just("kept")), max_size=2
    )
    return st.builds(list.__add__, passing, kept).flatmap(st.permutations).map(call)
