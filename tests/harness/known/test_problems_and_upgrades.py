from dataclasses import dataclass, replace

import pytest

from gpucts.errors import BadInput
from gpucts.known import entries
from gpucts.registry import subsystem_named
from gpucts.upgrades import Upgrade
from gpucts.verdict import Mismatch, Verdict
from gpucts_reference.problems import Problem


@dataclass(frozen=True, kw_only=True)
class MemoryKept(Problem):
    quantity = "kept"
    owner: str
    size: int
    after_capture: bool = False


@dataclass(frozen=True, kw_only=True)
class StrayFree(Problem):
    quantity = "kept"


ENTRY = """
version = {version}
[[defect]]
id = "a"
subsystem = "allocator"
summary = "A defect"
scope = {{ backends = ["cuda"] }}
region = {region}
ceiling = {ceiling}
witness = {{ property = "snapshot", call = {{}} }}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    upgrade = Upgrade(facts={"roomy": "expandable"}, phrases={"went without a word": "kept its refcount"})
    subsystem = replace(subsystem_named("allocator"), problems=[MemoryKept, StrayFree], upgrade=upgrade)
    monkeypatch.setattr(entries, "subsystem_named", lambda name: subsystem)

    def load(ceiling, region='{ quantity = "kept" }', version=2):
        (path := tmp_path / "site.toml").write_text(ENTRY.format(**locals()))
        return entries.load(path)

    return load


def is_expected(known, problem=None, message="whatever", **facts):
    return not Verdict(facts, known).fail(Mismatch("kept", message, problem=problem))


def test_a_ceiling_names_a_problem_by_its_code_and_fields(load):
    known = load('{ problem = { code = "Memory_Kept", owner = "pool", size = { max = 10 } } }')
    assert is_expected(known, MemoryKept(owner="pool", size=10))
    others = MemoryKept(owner="pool", size=11), MemoryKept(owner="graph", size=1), StrayFree(), None
    assert not any(is_expected(known, other) for other in others)


def test_a_region_names_a_problem_too(load):
    known = load('{ message = "w" }', '{ problem = ["stray_free"] }')
    assert is_expected(known, StrayFree())
    assert not is_expected(known, MemoryKept(owner="pool", size=1))


@pytest.mark.parametrize(
    ("problem", "cause"),
    [
        ('"memory_lost"', "unknown ceiling.problem 'memory_lost'; expected one of memory_kept, stray_free"),
        ('{ owner = "pool" }', "needs a code"),
        ('{ code = "memory_kept", ownr = "pool" }', "memory_kept has owner, size, after_capture"),
        ('{ code = ["memory_kept", "stray_free"], size = 1 }', "stray_free has no fields"),
        ('{ code = "memory_kept", after_capture = "yes" }', "after_capture must be"),
    ],
)
def test_a_wrong_problem_is_refused_with_the_cause(load, problem, cause):
    with pytest.raises(BadInput, match=cause):
        load(f"{{ problem = {problem} }}")


def test_a_renamed_fact_is_read_only_from_version_1(load):
    known = load('{ message = "w" }', '"roomy"', version=1)
    assert is_expected(known, expandable=True)
    assert not is_expected(known, expandable=False)
    with pytest.raises(BadInput, match="unknown key 'roomy'"):
        load('{ message = "w" }', '"roomy"')


def test_any_part_of_an_earlier_message_matches_its_new_wording(load):
    old, new = "tensor 3 went without a word at exit", "tensor 3 kept its refcount at exit"
    words = old.split()
    for part in (" ".join(words[a:b]) for b in range(len(words) + 1) for a in range(b)):
        known = load(f'{{ message = "{part}" }}', version=1)
        assert is_expected(known, message=new), part
        assert not is_expected(known, message="no such thing"), part
    assert not is_expected(load('{ message = "went without" }'), message=new)
