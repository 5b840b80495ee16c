import json
from pathlib import Path

import pytest
from lxml import etree
from made_up_reports import case, contents, error_map, excused, failure, junit, witness, write

from gpucts.record import RunRecord
from gpucts.reports import coverage, reportdir


def merged(name="cuda-0"):
    return json.loads(Path(f"out/run-{name}.json").read_text())


def outcomes(name="cuda-0"):
    return {result["id"]: result["outcome"] for result in merged(name)["cases"]}


def write_shard(folder, number, *cases, **fields):
    record = write(folder, *cases, **{"shard": (number, 2)} | fields)
    record.cases += coverage.gaps(record)
    reportdir.write(Path(folder), record)


def test_shards_become_one_run_with_usable_reproducers(gpucts, junit_schema):
    write_shard(
        "a", 1, failure("op.b"), regimes={"op": {"big": 2}}, maps={"m": error_map({"0,0": 0.5, "1,0": 0.1})}
    )
    write_shard(
        "b",
        2,
        case("op.a"),
        witness("known"),
        regimes={"op": {"big": 3}},
        maps={"m": error_map({"1,0": 7}, {"1,0": "pi"})},
        environment={"card": "B"},
    )
    assert "cuda-0: 3 cases, 1 of them red, from 2 parts" in gpucts("merge", "b", "a", "-o", "out")
    record = merged()
    assert outcomes() == {"op.a": "passed", "op.b": "failed", "op.known.pi": "known"}
    assert (record["shard"], record["regimes"]) == (None, {"op": {"big": 5}})
    assert record["environment"] == {"card": "A | B"}
    assert record["maps"]["m"]["errors"] == {"0,0": 0.5, "1,0": 7}
    junit_schema.assertValid(etree.parse("out/junit-cuda-0.xml"))
    message = etree.parse("out/junit-cuda-0.xml").find(".//failure").text
    assert message.endswith("replay: gpucts replay out/failures/cuda-0/op.b.json")
    saved = {str(path) for path, content in contents("out").items() if content and "cuda-0" in path.parts}
    assert saved == {
        "out/failures/cuda-0/op.b.json",
        "out/failures/cuda-0/op.b.py",
        "out/known/cuda-0/op.known.pi.json",
    }


def test_labels_keep_machines_apart_and_other_cases_of_one_device_join(gpucts):
    write("a", case("op.a"), label="one", seed=10**29)
    write("b", failure("op.a"), label="two")
    write("c", case("op.b"), label="one", seed=2)
    gpucts("merge", "a", "b", "c", "-o", "out")
    assert outcomes("one-cuda-0") == {"op.a": "passed", "op.b": "passed"}
    assert outcomes("two-cuda-0") == {"op.a": "failed"}
    assert merged("one-cuda-0")["environment"]["seed"] == f"{10**29} | 2"


@pytest.mark.parametrize(("output", "typed"), [("out", "out/{}"), ("a <b> & c", "'a <b> & c/{}'")])
def test_a_whole_runs_junit_points_to_the_new_place_too(gpucts, output, typed):
    write("a", case("op.a"), failure("op.b"), failure("op.c"))
    gpucts("merge", "a", "-o", output)
    failures = etree.parse(f"{output}/junit-cuda-0.xml").findall(".//failure")
    for name, element in zip("bc", failures, strict=True):
        assert element.text == element.get("message")
        assert element.text.endswith("replay " + typed.format(f"failures/cuda-0/op.{name}.json"))


def test_coverage_is_judged_on_the_whole(gpucts):
    write_shard("a", 1, case("op.a"), required=["op"], regimes={"op": {"big": 0}})
    write_shard("b", 2, case("op.b", "skipped"), required=["op"], regimes={"op": {"big": 1}})
    assert "run.judged" in Path("b/junit-cuda-0.xml").read_text()
    gpucts("merge", "a", "b", "-o", "out")
    assert outcomes() == {"op.a": "passed", "op.b": "skipped"}

    write_shard("b", 2, case("op.b"), required=["op", "absent"], regimes={"op": {"big": 0}})
    assert "absent is required" in gpucts("merge", "a", "b", "-o", "out", status=1)
    assert {"run.required.absent", "run.regimes.op"} < set(outcomes())


@pytest.mark.parametrize(("covering", "status"), [("passed", 0), ("known", 1), ("skipped", 1)])
def test_a_required_feature_is_asked_for_again(gpucts, covering, status):
    write_shard("a", 1, case("op.a", features=["classic"]), required=["op:big"])
    write_shard("b", 2, case("op.b", covering, features=["big"]), required=["op:big"])
    assert ("op:big is required" in gpucts("merge", "a", "b", "-o", "out", status=status)) == bool(status)


@pytest.mark.parametrize("second_is_whole", [True, False])
def test_regimes_are_asked_for_only_if_every_part_ran_whole_subsystems(gpucts, second_is_whole):
    write_shard("a", 1, case("op.a"), filtered=True, whole_subsystems=True, regimes={"op": {"big": 0}})
    write_shard("b", 2, case("op.b"), filtered=True, whole_subsystems=second_is_whole)
    gpucts("merge", "a", "b", "-o", "out", status=int(second_is_whole))


def test_a_users_files_among_the_outputs_reproducers_outlive_merges(gpucts):
    write("a", failure("op.a"))
    Path("a/failures/cuda-0/notes.txt").write_text("theirs")
    Path("out/failures/cuda-0").mkdir(parents=True)
    for name in ("notes.txt", "edited.json"):
        Path("out/failures/cuda-0", name).write_text(f"my {name}")
    for _ in range(3):
        gpucts("merge", "a", "-o", "out")
        assert {b"my notes.txt", b"my edited.json", b"theirs"} < set(contents("out").values())


def test_a_folder_that_a_run_is_writing_to_is_no_output(gpucts):
    write("a", case("op.a"))
    write("out", failure("op.a"), label="busy")
    with reportdir.claimed(Path("out"), "busy"):
        before = contents(".")
        assert "another run is writing" in gpucts("merge", "a", "-o", "out", status=4)
        assert contents(".") == before


def test_a_merge_in_which_nothing_ran_has_a_gap(gpucts):
    junit("a/empty.xml", "")
    junit("a/skipped.xml", "<testcase name='a'><skipped/></testcase>")
    write("a", excused("op.a"))
    assert "no case in these reports checked anything" in gpucts("merge", "a", "-o", "out", status=1)


def test_shards_of_different_builds_are_pointed_out(gpucts):
    write_shard("a", 1, case("op.a"), environment={"torch": "2.11"})
    write_shard("b", 2, case("op.b"), environment={"torch": "2.12"})
    assert "different builds" in gpucts("merge", "a", "b", "-o", "out")


def test_shards_that_were_killed_or_never_started_stay_red(gpucts):
    for folder, number in (("a", 1), ("b", 2)):
        write(folder, coverage.run_error("finished", "killed"), shard=(number, 3), seed=5)
    never = RunRecord(
        "cuda-0", profile="nightly", shard=(3, 3), cases=[coverage.run_error("started", "no card")]
    )
    reportdir.write(Path("c"), never)
    assert "cuda-0 ERROR: killed" in gpucts("merge", "c", "a", "b", "-o", "out")
    assert merged()["seed"] == 5
    assert [result["message"] for result in merged()["cases"]] == [
        "killed\n  in shard 1/3\nkilled\n  in shard 2/3",
        "no card\n  in shard 3/3",
    ]


@pytest.mark.parametrize(
    ("case_id", "fields", "cause"),
    [
        ("op.b", {"device": "rocm-0"}, "cuda-0: missing shard 2/2"),
        ("op.a", {}, "op.a is there twice, in a/run-cuda-0.json and in b/run-cuda-0.json"),
        ("op.b", {"shard": (1, 2)}, "shard 1/2 is there twice"),
        ("op.b", {"shard": (2, 3)}, "number of shards is 2 in a/run-cuda-0.json, 3 in b"),
        ("op.b", {"shard": None}, "number of shards"),
        ("op.b", {"seed": 9}, "seed is 0 in a/run-cuda-0.json, 9 in b"),
        ("op.b", {"profile": "smoke"}, "profile is nightly"),
        ("op.b", {"scale": 2}, "scale is 1"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_the_output_untouched(gpucts, case_id, fields, cause):
    write("out", failure("op.earlier"))
    write("a", failure("op.fine"), device="cpu")
    write_shard("a", 1, case("op.a"))
    write_shard("b", 2, case(case_id), **fields)
    before = contents(".")
    assert cause in gpucts("merge", "a", "b", "-o", "out", status=4)
    assert cause in gpucts("merge", "a", "b", "-o", "new/folder", status=4)
    assert contents(".") == before


def test_no_file_of_an_earlier_merge_speaks_for_tonight(gpucts):
    write("out", case("op.a"), device="rocm-0")
    write("out", failure("op.a"))
    Path("out/junit-alone.xml").write_text("<testsuite/>")
    Path("out/notes.txt").write_text("mine")
    Path("out/run-settings.json").write_text("{}")
    write("a", case("op.a"))
    gpucts("merge", "a", "-o", "out")
    files = {str(path) for path, content in contents("out").items() if content}
    assert {path for path in files if "previous" not in path} == {
        "out/junit-cuda-0.xml",
        "out/run-cuda-0.json",
        "out/notes.txt",
        "out/run-settings.json",
    }
    assert {"out/previous/run-rocm-0.json", "out/previous/junit-alone.xml.old"} < files


def test_the_output_cannot_be_an_input_or_a_file(gpucts):
    inputs = ("a", "a/previous", "a/previous/failures/cuda-0", "a/failures/cuda-0/saved")
    for folder in inputs:
        write(folder, case("op.a"))
    Path("link.xml").symlink_to("a/junit-cuda-0.xml")
    before = contents(".")
    for place in (*inputs, "link.xml"):
        assert "another folder" in gpucts("merge", place, "-o", "./a/", status=4)
    assert "cannot merge into" in gpucts("merge", "a", "-o", "a/junit-cuda-0.xml", status=4)
    assert contents(".") == before


def test_each_result_keeps_its_own_reproducer_and_older_ones_come_along(gpucts):
    write_shard("a", 1, failure("op.a"), failure("op.lost"))
    write_shard("b", 2, failure("op.b"))
    Path("a/failures/cuda-0/op.lost.json").unlink()
    for name in ("op.a", "op.older"):
        Path(f"b/failures/cuda-0/{name}.json").write_text("last night's")
    assert "reproducers not found: 1" in gpucts("merge", "a", "b", "-o", "out")
    assert Path("out/failures/cuda-0/op.a.json").read_text() == "input from a"
    assert Path("out/failures/cuda-0/op.older.json").exists()
    assert outcomes()["op.lost"] == "failed"


def test_a_link_among_the_reproducers_is_not_followed(gpucts):
    write("a", failure("op.a"))
    Path("private").write_text("not a report")
    Path("a/failures/cuda-0/link.json").symlink_to(Path("private").absolute())
    assert "link.json: a symbolic link" in gpucts("merge", "a", "-o", "out", status=4)


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({"selection": "aa"}, {"selection": "bb"}, "selection of cases is aa in a/run-cuda-0.json, bb in b"),
        ({}, {"filtered": True}, "selection of cases is all in a/run-cuda-0.json, some in b"),
        ({"selection": "aa", "filtered": True}, {}, "selection of cases is some in a"),
        ({"environment": {"gpucts": "1"}}, {"environment": {"gpucts": "2"}}, "version of gpucts is 1 in a"),
    ],
)
def test_shards_that_may_leave_cases_out_between_them_are_refused(gpucts, first, second, cause):
    write_shard("a", 1, case("op.a"), **first)
    write_shard("b", 2, case("op.b"), **second)
    assert cause in gpucts("merge", "a", "b", "-o", "out", status=4)


def test_shards_of_one_selection_merge_and_those_that_record_none_are_pointed_out(gpucts):
    write_shard("a", 1, case("op.a"), selection="aa", filtered=True)
    write_shard("b", 2, case("op.b"), selection="aa")
    assert "record" not in gpucts("merge", "a", "b", "-o", "out")
    write_shard("b", 2, case("op.b"), filtered=True)
    assert "shards that do not record their selection" in gpucts("merge", "a", "b", "-o", "out")
    assert "shards that do not record their selection" in gpucts("compare", "out", "out")


@pytest.mark.parametrize(
    ("fields", "caveat"),
    [
        ({"environment": {"torch_commit": "b", "driver": "1"}}, "tested different builds"),
        ({"environment": {"torch_commit": "a", "driver": "2"}}, "tested different drivers"),
        ({"day": 8}, "ran on different nights"),
    ],
)
def test_shards_that_tested_different_things_are_pointed_out(gpucts, fields, caveat):
    alike = {"environment": {"torch_commit": "a", "driver": "1"}}
    write_shard("a", 1, case("op.a"), **alike)
    write_shard("b", 2, case("op.b"), **alike | fields)
    assert f"one device's parts {caveat}" in gpucts("merge", "a", "b", "-o", "out")


def test_what_is_set_aside_in_the_output_is_never_replaced(gpucts):
    write("a", failure("op.a"))
    Path("a/failures/cuda-0/notes.txt").write_text("theirs")
    Path("out/failures/cuda-0").mkdir(parents=True)
    mine = set()
    for night in range(3):
        for name in ("junit-pytest.xml", "failures/cuda-0/notes.txt", *["run-cuda-0.json"] * (night == 0)):
            Path("out", name).write_text(f"my {name} of night {night}")
            mine.add(Path("out", name).read_bytes())
        gpucts("merge", "a", "-o", "out")
    assert mine < set(contents("out").values())


def test_a_shard_is_empty_only_if_there_are_fewer_cases_than_shards(gpucts):
    write_shard("a", 1, case("op.a"), filtered=True)
    write_shard("b", 2, filtered=True)
    gpucts("merge", "a", "b", "-o", "out")
    write_shard("a", 1, case("op.a"), case("op.b"), filtered=True)
    assert "b/run-cuda-0.json got no case" in gpucts("merge", "a", "b", "-o", "out", status=4)
