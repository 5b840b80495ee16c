"""The judges on traces from a real card, which tests/allocator/record_traces.py records."""

import copy
import json
import lzma
from pathlib import Path

import pytest

from gpucts import known
from gpucts.verdict import Verdict
from gpucts_cases.ipc.subsystem import SUBSYSTEM
from gpucts_reference.ipc_audit import REGIMES

TRACES = json.loads(lzma.decompress(Path(__file__).with_name("traces.json.xz").read_bytes()))["traces"]
DEFECTS = known.load(SUBSYSTEM.folder / known.FILE_NAME, "ipc")


def verdict_on(trace, defects=DEFECTS):
    checked = SUBSYSTEM.property_named(trace["property"])
    checked.judge(
        trace["call"], trace["observation"], verdict := Verdict(checked.facts(trace["call"]), defects)
    )
    return verdict


@pytest.mark.parametrize("mode", ["expandable", "classic"])
def test_the_tour_passes_and_reaches_every_regime(mode):
    verdict = verdict_on(TRACES[f"{mode} tour"], [])
    assert verdict.mismatches == []
    assert set(verdict.tally.regimes) == set(REGIMES)


def test_only_expandable_imports_take_too_much_address_space():
    assert verdict_on(TRACES["classic rounds"], []).mismatches == []
    for name in "expandable rounds", "import-address-space":
        assert [each.quantity for each in verdict_on(TRACES[name], []).mismatches] == [
            "address space of the imports"
        ]
        assert verdict_on(TRACES[name]).mismatches == []


def imported(seen, step):
    return seen["steps"][step]["sides"][1]["contents"][0]


def wrong_fd_imported(seen):
    """The second chunk of the import is the first one again."""
    samples = imported(seen, 2)["samples"]
    samples[10:20] = samples[:10]


def import_one_word_off(seen):
    imported(seen, 2)["item"] += 1


def owners_write_not_seen(seen):
    seen["steps"][3]["sides"][1] = seen["steps"][2]["sides"][1]


def importers_write_not_seen(seen):
    seen["steps"][4]["sides"][0] = seen["steps"][3]["sides"][0]


def handles_differ(seen):
    seen["steps"][5]["handle"] = "another"


def storage_mapped_twice(seen):
    seen["steps"][5]["storage"] += 1 << 30


def view_loses_its_type(seen):
    seen["steps"][5]["dtype"] = "float16"


def freed_under_the_importer(seen):
    seen["steps"][11]["sides"][0]["live"].pop()


def memory_of_a_shared_tensor_reused(seen):
    seen["steps"][14]["address"] = seen["steps"][1]["address"]


def never_collected(seen):
    seen["steps"][18]["sides"][0]["live"] = seen["steps"][15]["sides"][0]["live"]


def reserved_at_the_end(seen):
    seen["closing"][1]["reserved"] = 2 << 20


def raising(who, moment, measure, amount):
    def fault(seen):
        for each in seen[who]:
            each[moment][measure] += amount

    return fault


@pytest.mark.parametrize("mode", ["expandable", "classic"])
@pytest.mark.parametrize(
    ("name", "fault", "kind"),
    [
        ("tour", wrong_fd_imported, "contents"),
        ("tour", import_one_word_off, "contents"),
        ("tour", owners_write_not_seen, "contents"),
        ("tour", importers_write_not_seen, "contents"),
        ("tour", handles_differ, "handle"),
        ("tour", storage_mapped_twice, "handle"),
        ("tour", view_loses_its_type, "view"),
        ("tour", freed_under_the_importer, "early"),
        ("tour", memory_of_a_shared_tensor_reused, "early"),
        ("tour", never_collected, "kept"),
        ("tour", reserved_at_the_end, "kept"),
        ("rounds", raising("owner", "after", "fds", 1), "leak"),
        ("rounds", raising("importer", "after", "fds", 1), "leak"),
        ("rounds", raising("importer", "after", "address space", 40 << 20), "leak"),
        ("rounds", raising("importer", "holding", "fds", 2), "fds"),
        ("rounds", raising("importer", "holding", "address space", 20 << 30), "address space of the imports"),
        ("rounds", lambda seen: seen.update(card=[[20 << 20, 0]] * 14), "leak"),
    ],
)
def test_a_planted_fault_is_caught_despite_the_known_defect(mode, name, fault, kind):
    trace = copy.deepcopy(TRACES[f"{mode} {name}"])
    fault(trace["observation"])
    assert [mismatch.quantity for mismatch in verdict_on(trace).mismatches][:1] == [kind]
