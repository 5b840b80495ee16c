"""Report ids, which stay the same wherever the suite is installed and however it is run."""

import re
from typing import NamedTuple

from gpucts.devices import SLUG

HYPHEN = "~"
"""Stands for a hyphen within a parameter's id, since pytest puts one between the parameters."""
_NODE_ID = re.compile(
    rf"(?:.*gpucts_cases/)?(?P<subsystem>\w+)/[\w.]+::(?P<function>\w+)\[(?P<device>{SLUG})(?:-(?P<rest>.*))?\]"
)


class CaseId(NamedTuple):
    device: str
    case: str

    @property
    def subsystem(self) -> str:
        return self.case.partition(".")[0]


def from_node_id(node_id: str) -> CaseId | None:
    """`op/test_a.py::test_b[cuda-0-x-y]` is `op.b.x.y` on `cuda-0`. None for other tests."""
    match = _NODE_ID.match(node_id)
    if match is None:
        return None
    name = [match["subsystem"], match["function"].removeprefix("test_")]
    if rest := match["rest"]:
        name += [rest] if match["function"] == "known" else rest.split("-")
    return CaseId(match["device"], ".".join(name).replace(HYPHEN, "-"))
