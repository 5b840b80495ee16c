import json
import re
from collections import Counter
from pathlib import Path

import pytest
from lxml import etree
from made_up_reports import case, contents, error_map, failure, junit, witness, write

DAMAGED_SAMPLES = ("corrupt-xml.xml", "non-junit.xml")
ENTITIES = "".join(f'<!ENTITY e{n} "{f"&e{n - 1};" * 10}">' for n in range(1, 12))


def results(path):
    def state(testcase):
        return next(
            (tag for tag in ("error", "failure", "skipped") if testcase.find(tag) is not None), "pass"
        )

    return Counter((testcase.get("name"), state(testcase)) for testcase in etree.parse(path).iter("testcase"))


def assert_refused_everywhere(gpucts, place, *words):
    write("good", case("op.a"), device="cpu")
    before = contents(".")
    for command in (
        ["merge", "good", place, "-o", "out"],
        ["compare", "good", place, "--markdown=out.md"],
        ["compare", place, "good"],
        ["html", "good", place, "-o", "out.html"],
    ):
        printed = gpucts(*command, status=4)
        assert all(word in printed for word in words), printed
    assert contents(".") == before


def test_every_case_of_the_other_producers_samples_is_kept(gpucts, shared_junit, junit_schema):
    samples = [path for path in shared_junit.glob("samples/*.xml") if path.name not in DAMAGED_SAMPLES]
    assert len(samples) >= 8
    gpucts("merge", *samples, "-o", "out")
    for sample in samples:
        junit_schema.assertValid(etree.parse(f"out/junit-{sample.name}"))
        assert results(f"out/junit-{sample.name}") == results(sample)
        compared = gpucts("compare", sample, f"out/junit-{sample.name}", status=0 if results(sample) else 1)
        assert set(re.findall(r"^([A-Z].*): \d", compared, re.M)) <= {"Still failing", "Errors of the run"}
    gpucts("html", *samples, "-o", "page.html")


@pytest.mark.parametrize("name", DAMAGED_SAMPLES)
def test_the_damaged_samples_are_refused(gpucts, shared_junit, name):
    assert_refused_everywhere(gpucts, shared_junit / "samples" / name, name)


def test_duplicate_names_and_a_suites_own_error_are_kept(gpucts, junit_schema):
    twins = (
        "<testcase name='a'/><testcase name='a (2)'/><testcase name='a'><failure message='no'/></testcase>"
    )
    junit(
        "in/Results.XML", f"{twins}<error message='set-up'/><testcase name='off' status='notrun' time='nan'/>"
    )
    gpucts("merge", "in", "-o", "out")
    kept = {("a", "pass"), ("a (2)", "pass"), ("a (3)", "failure"), ("suite", "error"), ("off", "skipped")}
    assert results("out/junit-Results.xml") == Counter(kept)
    junit_schema.assertValid(etree.parse("out/junit-Results.xml"))


@pytest.mark.parametrize("totals", ["errors='1'", "failures='10'"])
def test_a_failure_that_only_the_totals_show_is_kept(gpucts, totals):
    junit("old/pytest.xml", "<testcase name='a'/>", "errors='0' failures=''")
    junit("new/pytest.xml", "<testcase name='a'/>", totals)
    gpucts("compare", "old", "old")
    assert "none of its cases shows" in gpucts("compare", "old", "new", status=1)


@pytest.mark.parametrize(
    ("timestamp", "title"),
    [
        ("2030-01-02T03:04:05Z", "2030-01-02 03:04 UTC"),
        ("2030-01-02T03:04:05.1234567+02:00", "2030-01-02 01:04 UTC"),
        ("2030-01-02T03:04:05.12-0100", "2030-01-02 04:04 UTC"),
        ("2030-01-02 03:04:05", "2030-01-02 03:04 UTC"),
        ("0001-01-01T00:00:00+01:00", "out"),
        ("Tuesday", "out"),
    ],
)
def test_other_producers_times_survive_a_merge(gpucts, timestamp, title):
    junit("in/pytest.xml", "<testcase name='a'/>", f"timestamp='{timestamp}'")
    gpucts("merge", "in", "-o", "out")
    gpucts("html", "out", "-o", "page.html")
    assert f"<title>gpucts, {title}</title>" in Path("page.html").read_text()


def test_other_producers_files_are_compared_and_joined_by_name(gpucts):
    junit("a/pytest.xml", "<testcase classname='A' name='x'/>")
    junit("b/pytest.xml", "<testcase classname='B' name='x'/>")
    junit(
        "today.xml", "<testcase classname='A' name='x'><failure message='3 != 4'>trace</failure></testcase>"
    )
    assert "pytest: 2 cases" in gpucts("merge", "a", "b", "-o", "out")
    assert "A::x is there twice" in gpucts("merge", "a", "a", "-o", "out", status=4)
    assert "Newly failing: 1, from 1 cause\n  N != N\n    A::x" in gpucts(
        "compare", "a/pytest.xml", "today.xml", status=1
    )


def test_our_junit_without_its_record_keeps_ids_outcomes_and_shard(gpucts):
    for folder in ("whole", "bare"):
        write(folder, case("op.a"), witness("known"), failure("op.b", outcome="hung"), shard=(1, 2))
    Path("bare/run-cuda-0.json").unlink()
    for pair in (("whole", "bare"), ("bare", "whole")):
        assert [text[:16] for text in gpucts("compare", *pair).split("\n\n")[1:-1]] == ["Still failing: 1"]
    assert "missing shard 2/2" in gpucts("merge", "bare", "-o", "out", status=4)


def test_our_junit_under_another_name_keeps_its_ids_and_its_stand_in(gpucts):
    write("real", case("op.a"))
    write("mock", case("op.a", stand_in="a mock"))
    Path("mock/junit-cuda-0.xml").rename("saved.xml")
    assert gpucts("compare", "saved.xml", "mock/run-cuda-0.json").count("\n\n") == 1
    assert "Now on a stand-in: 1" in gpucts("compare", "real/junit-cuda-0.xml", "saved.xml", status=1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "truncated"),
        ("<testsuites><testsuite><testcase name='a'/>", "truncated"),
        ("<html/>", "its root is <html>"),
        (f'<!DOCTYPE t [<!ENTITY e0 "x">{ENTITIES}]><testsuite name="&e11;"/>', "never expanded"),
        ('<!DOCTYPE t [<!ENTITY e SYSTEM "good/run-cpu.json">]><testsuite>&e;</testsuite>', "never expanded"),
        ("<testsuite>" * 100_000, "nested deeper"),
        (f"<testsuite>{'<a/>' * 500_000}</testsuite>", "500,000 elements"),
        ("<?xml version='1.0' encoding='nonsense'?><testsuite/>", "nonsense"),
        ("<testsuite/>", "they are not from one run"),
    ],
    ids=lambda text: text[:24],
)
def test_a_damaged_junit_file_is_refused_even_beside_a_sound_record(gpucts, content, cause):
    write("bad", case("op.a"))
    Path("bad/junit-cuda-0.xml").write_text(content)
    assert_refused_everywhere(gpucts, "bad", "bad/junit-cuda-0.xml", cause)


@pytest.mark.parametrize("name", ["junit-cuda-0.xml", "run-cuda-0.json"])
def test_an_oversized_file_is_refused(gpucts, name):
    write("bad", case("op.a"))
    with open(f"bad/{name}", "ab") as file:
        file.truncate(65 * 2**20)
    assert f"{name}: larger than the limit of 64 MiB" in gpucts("merge", "bad", "-o", "out", status=4)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"maps"', "", "malformed"),
        ("gpucts-run", "other", '"format" is not'),
        ('"version":1,"device":"cuda-0"', '"version":2,"device":{}', "its version is 2"),
        ('"failed","message"', '"great","message"', "$.cases[1].outcome"),
        ('"seed":0', '"seed":"0"', "$.seed"),
        ('"seconds":0', '"seconds":NaN', "malformed"),
        ('"seconds":0', '"seconds":1e999', "out of range"),
        ('"shard":null', '"shard":[3,2]', "no shard 3/2"),
        ('"label":null', '"label":"../up"', "cannot name a file"),
        ('"label":null', '"label":"other"', "this device's folders"),
        ('"reproducer":"failures/cuda-0/', '"reproducer":"failures/cuda-0/../../', "this device's folders"),
        ('"id":"op.a"', '"id":"op.b"', "op.b 2 times"),
        ("2030-01-01T", "yesterday", "yesterday"),
        ('"0,0"', '"9,0"', "outside its axes"),
        ("[10,20,30]", "[10]", "rising edges"),
        ('"filtered"', f'"deep":{"[" * 100_000},"filtered"', "recursion"),
    ],
    ids=lambda text: text[:24],
)
def test_a_damaged_record_is_refused_even_beside_sound_junit(gpucts, old, new, cause):
    write("bad", case("op.a"), failure("op.b"), maps={"m": error_map({"0,0": 1})})
    path = Path("bad/run-cuda-0.json")
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))
    assert_refused_everywhere(gpucts, "bad", "bad/run-cuda-0.json", cause)


def test_a_renamed_record_is_refused(gpucts):
    write("bad", case("op.a"))
    Path("bad/run-cuda-0.json").rename("bad/run-other.json")
    assert_refused_everywhere(gpucts, "bad", "must be called run-cuda-0.json")


def test_files_as_an_editor_saves_them_read_the_same(gpucts):
    for folder in ("clean", "saved"):
        write(folder, case("op.a", message="é \udc80"))
    record, xml = Path("saved/run-cuda-0.json"), Path("saved/junit-cuda-0.xml")
    record.write_text(json.dumps(json.loads(record.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    xml.write_text(xml.read_text().replace("UTF-8", "UTF-16").replace("utf-8", "UTF-16"), "utf-16")
    assert gpucts("compare", "clean", "saved").count("\n\n") == 1
