"""What can be checked of the allocator on a device, and the vocabulary of its known defects."""

from gpucts.devices import Device
from gpucts.regions import Fact
from gpucts.subsystem import Prober, Subsystem, Support
from gpucts_cases.allocator.findings import NEIGHBOUR, OBSTACLE
from gpucts_cases.allocator.judging import worker_for
from gpucts_cases.allocator.properties import CYCLE, PEER, RELEASE, SEQUENCE
from gpucts_reference.allocator_audit import EXPANDABLE_REGIMES, REGIMES
from gpucts_reference.interval import Interval


def card_findings(device: Device, probe: Prober) -> dict[str, str]:
    """On CUDA, expandable segments that are not in effect are a failure, and so no obstacle."""
    if device.backend == "cuda" and not device.siblings:
        return {}
    call = {"settings": {"expandable_segments": True}}
    seen = probe("gpucts_cases.allocator.card:look_around", call, worker_for(call))
    findings = {NEIGHBOUR: str(seen["reachable_from"][0])} if seen["reachable_from"] else {}
    if device.backend == "rocm" and not seen["expandable"]:
        findings[OBSTACLE] = "this torch ignores expandable_segments:True; it needs ROCm 7.0 and a 2026 torch"
    return findings


def survey(device: Device, probe: Prober) -> Support:
    if device.backend == "cpu":
        return Support("torch has no caching allocator on the CPU")
    findings = card_findings(device, probe)
    obstacles = {
        "classic segments": None,
        "expandable segments": findings.get(OBSTACLE),
        "peer access": None if NEIGHBOUR in findings else "it needs a second card that can reach this one",
    }
    return Support(
        can=[feature for feature, reason in obstacles.items() if not reason],
        cannot={feature: reason for feature, reason in obstacles.items() if reason},
        findings=findings,
        regimes=REGIMES if OBSTACLE in findings else REGIMES + EXPANDABLE_REGIMES,
    )


SUBSYSTEM = Subsystem(
    "allocator",
    [SEQUENCE, CYCLE, RELEASE, PEER],
    survey,
    {
        "expandable": Fact(bool, "expandable segments are on"),
        "max_split_size_mb": Fact(float, "that option, where it is set"),
        "spans_max_split": Fact(bool, "a cycle's large blocks, in whole chunks, add up to max_split_size_mb"),
        "just_under_max_split": Fact(bool, "a cycle frees a block less than 2 MiB under that option"),
        "invalid_capture": Fact(bool, "the sequence synchronizes inside a graph capture"),
        "outlives_shared_pool": Fact(bool, "a block outlives a private pool that has held another block"),
        "no_reuse": Fact(Interval, "at most what a cycle would reserve if no block were ever reused"),
    },
)
