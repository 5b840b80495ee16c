"""Calls and known defects in files of version 1 mean what they did."""

import pytest

from gpucts.known import entries
from gpucts.regions import LazyFacts
from gpucts.repro.reproducer import read_call
from gpucts_cases.vmm.subsystem import ENFORCEMENT, LEAKS, SEQUENCE
from gpucts_cases.vmm.upgrade import UPGRADE
from gpucts_reference.vmm import problems

RANGE = {"process": 1, "reservation": "r", "at": 0, "chunks": 1}
MAPPED = [
    {"op": "reserve", "process": 1, "reservation": "r", "chunks": 1},
    {"op": "create", "process": 1, "handle": "h", "chunks": 1, "shareable": False},
    {"op": "map", "handle": "h", **RANGE},
]
WRITE = {"op": "write", "pattern": 1, "by": "copy", **RANGE}
FREE = {"op": "address_free", "process": 1, "reservation": "r", "chunks": 1}
DENIED = {"process": 1, "reservation": "r", "at": 0, "to": "read"}


def access(name, **more):
    return {"op": "set_access", "access": name, **RANGE, **more}


REVOKED = [*MAPPED, access("read-write"), WRITE, access("read")]


@pytest.mark.parametrize(
    ("checked", "old", "new"),
    [
        (
            SEQUENCE,
            {
                "steps": [
                    *MAPPED,
                    {"op": "trespass", **DENIED},
                    access("read", card=1),
                    access("read", card=0),
                ]
            },
            {
                "steps": [
                    *MAPPED,
                    {"op": "expect_access_denied", **DENIED},
                    access("read", peer=True),
                    access("read"),
                ]
            },
        ),
        (
            SEQUENCE,
            {"steps": [{"op": "turn_over", "process": 0, "times": 3}], "rivals": 2},
            {"steps": [{"op": "churn", "process": 0, "times": 3}], "concurrent_threads": 2},
        ),
        (
            LEAKS,
            {"steps": MAPPED, "misuse": [FREE], "gauges": ["fds"]},
            {"steps": [*MAPPED, FREE | {"invalid": True}], "gauges": ["fds"]},
        ),
        (
            ENFORCEMENT,
            {"steps": REVOKED, "last": WRITE},
            {"steps": [*REVOKED, WRITE | {"invalid": True}, {"op": "exit"}]},
        ),
    ],
)
def test_a_call_is_rewritten(checked, old, new):
    assert read_call(checked, old | {"least_chunk": 1}, upgrade=UPGRADE) == new | {"least_chunk": 1}


@pytest.mark.parametrize(
    ("old", "problem"),
    [
        ("is no multiple of", problems.Misaligned(process=0, reservation="r", address=1, alignment=2)),
        ("refusal = 'cuMemMap returned 1", problems.CallFailed(error="cuMemMap returned 1 (invalid)")),
        ("mapped = True", problems.StillMapped(process=0, reservation="r", at=0)),
        ("granted: it succeeded", problems.AccessNotDenied(reason="access to read was not granted")),
        ("enforcement = 'it succeeded'", problems.CopyNotDenied(process=0)),
        ("property card = 1", problems.WrongGpu(process=0, got=1, expected=0)),
    ],
)
def test_an_earlier_message_still_matches(old, problem):
    assert any(text in problem.sentence() for text in UPGRADE.wordings_of(old))


def test_a_region_follows_a_renamed_step(tmp_path):
    (tmp_path / "known.toml").write_text("""
        version = 1
        [[defect]]
        id = "ours"
        summary = "A copy is let through"
        scope = { backends = ["cuda"] }
        region = { op = ["trespass", "read"] }
        ceiling = { message = "it succeeded" }
        witness = { property = "sequence", call = { least_chunk = 1, steps = [] } }
    """)
    (defect,) = entries.load(tmp_path / "known.toml", "vmm")
    inside = [
        op for op in ("expect_access_denied", "read", "map") if defect.region.holds(LazyFacts({"op": op}))
    ]
    assert inside == ["expect_access_denied", "read"]
