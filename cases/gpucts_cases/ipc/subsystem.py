"""What can be checked of shared tensors on a device, and the vocabulary of their known defects."""

from gpucts.devices import Device
from gpucts.regions import Fact
from gpucts.subsystem import Prober, Subsystem, Support
from gpucts_cases.allocator.findings import OBSTACLE
from gpucts_cases.allocator.subsystem import card_findings
from gpucts_cases.ipc.properties import ROUNDS, SEQUENCE
from gpucts_reference.interval import Interval
from gpucts_reference.ipc_audit import REGIMES

REMEDY = (
    "it needs Linux 5.6 and the right to trace the other process: give the container CAP_SYS_PTRACE "
    "(docker run --cap-add=SYS_PTRACE), or have the host's owner set kernel.yama.ptrace_scope=0"
)


def survey(device: Device, probe: Prober) -> Support:
    if device.backend == "cpu":
        return Support("torch shares device memory only on a GPU")
    obstacle = card_findings(device, probe).get(OBSTACLE)
    if not obstacle and (refusal := probe("gpucts_cases.ipc.permission:fetch_both_ways", {})["refusal"]):
        obstacle = f"this host forbids sharing expandable segments ({refusal}); {REMEDY}"
    if obstacle:
        cannot = {"expandable segments": obstacle}
        return Support(can=["classic handles"], cannot=cannot, findings={OBSTACLE: obstacle}, regimes=REGIMES)
    return Support(can=["classic handles", "expandable segments"], regimes=REGIMES)


SUBSYSTEM = Subsystem(
    "ipc",
    [SEQUENCE, ROUNDS],
    survey,
    {
        "expandable": Fact(bool, "expandable segments are on"),
        "whole_card_each": Fact(
            Interval, "at most 9/8 of the card's memory in address space for each import"
        ),
    },
)
