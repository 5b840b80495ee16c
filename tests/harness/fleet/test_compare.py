import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from made_up_reports import as_revision_1, case, excused, failure, junit, witness, write

from gpucts.record import WorstError
from gpucts.reports.coverage import run_error


def raising(case_id, text):
    return failure(case_id, "values: exception", error=f"exception: RuntimeError: {text}")


@pytest.mark.parametrize(
    ("old", "new", "section", "status"),
    [
        (case("op.a"), failure("op.a"), "Newly failing: 1", 1),
        (None, failure("op.a"), "Newly failing: 1", 1),
        (case("op.a", "skipped"), failure("op.a"), "Newly failing: 1", 1),
        (case("op.a", "not_run"), failure("op.a"), "Newly failing: 1", 1),
        (failure("op.a"), failure("op.a", outcome="crashed"), "Newly failing: 1", 1),
        (failure("op.a"), failure("op.a", "values: wrong Q"), "Newly failing: 1", 1),
        (raising("op.a", "no 512 bytes"), raising("op.a", "bad index"), "Newly failing: 1", 1),
        (raising("op.a", "no 512 bytes"), raising("op.a", "no 64 bytes"), "Still failing: 1", 0),
        (failure("op.a", outcome="hung"), failure("op.a", outcome="flaky"), "Still failing: 1", 0),
        (case("op.a", "not_run"), case("op.a", "not_run"), "Did not run: 1", 1),
        (None, run_error("device", "no answer"), "Errors of the run: 1", 1),
        (run_error("deadline", "late"), run_error("deadline", "late"), "Errors of the run: 1", 1),
        (case("op.a"), excused("op.a"), "Now only expected failures: 1", 1),
        (failure("op.a"), excused("op.a"), "Newly listed as known defects: 1", 0),
        (excused("op.a"), failure("op.a"), "Newly failing: 1", 1),
        (excused("op.a"), case("op.a"), "New coverage: 1", 0),
        (excused("op.a"), excused("op.a"), None, 0),
        (excused("op.a"), case("op.a", "skipped"), None, 0),
        (case("op.a", "skipped"), excused("op.a"), None, 0),
        (case("op.a", "skipped"), None, None, 0),
        (witness("known"), witness("failed"), "Newly failing: 1", 1),
        (witness("fixed"), witness("known"), "A fixed defect came back: 1", 1),
        (witness("fixed"), witness("failed"), "A fixed defect came back: 1", 1),
        (witness("passed"), witness("known"), "Known defects that the old release did not have: 1", 1),
        (witness("passed"), witness("failed"), "Newly failing: 1", 1),
        (witness("known"), witness("passed"), "Fixed: 1", 0),
        (failure("op.a"), case("op.a", excused={"pi": 3}), "Newly listed as known defects: 1", 0),
        (case("op.a"), None, "Cases that vanished: 1", 1),
        (failure("op.a"), None, "Cases that vanished: 1", 1),
        (failure("op.a"), case("op.a", "not_run"), "Did not run: 1", 1),
        (case("op.a"), case("op.a", "skipped"), "Began to skip: 1", 1),
        (failure("op.a"), case("op.a", "skipped"), "Began to skip: 1", 1),
        (witness("known"), witness("skipped"), "Began to skip: 1", 1),
        (case("op.a"), case("op.a", stand_in="a mock"), "Now on a stand-in: 1", 1),
        (failure("op.a"), failure("op.a"), "Still failing: 1", 0),
        (failure("op.a"), failure("op.a", outcome="flaky"), "Still failing: 1", 0),
        (failure("op.a"), case("op.a"), "Fixed: 1", 0),
        (witness("known"), witness("fixed"), "Fixed: 1", 0),
        (run_error("required.op", "op is required"), None, "Fixed: 1", 0),
        (witness("failed"), witness("known"), "Newly listed as known defects: 1", 0),
        (None, witness("known"), "Newly listed as known defects: 1", 0),
        (case("op.a", "skipped"), case("op.a"), "New coverage: 1", 0),
        (witness("known"), witness("known"), None, 0),
        (case("op.a", "skipped"), case("op.a", "skipped"), None, 0),
    ],
)
def test_each_change_of_outcome_has_one_section(gpucts, old, new, section, status):
    write("old", case("op.steady"), *filter(None, [old]))
    write("new", case("op.steady"), *filter(None, [new]))
    _, *sections, _ = gpucts("compare", "old", "new", status=status).split("\n\n")
    assert [text.splitlines()[0].split(",")[0] for text in sections] == [section] * bool(section)


def test_a_vanished_device_is_lost_coverage_and_a_new_one_is_not(gpucts):
    write("one", case("op.a"))
    write("two", case("op.a"))
    write("two", case("op.a"), device="rocm-0")
    assert "Devices that vanished: 1\n  no report\n    on rocm-0" in gpucts("compare", "two", "one", status=1)
    assert "new device" in gpucts("compare", "one", "two")
    write("two", failure("op.a"), device="rocm-0")
    assert "Newly failing" in gpucts("compare", "one", "two", status=1)


@pytest.mark.parametrize("body", ["", "<testcase name='a'><skipped/></testcase>"])
def test_a_junit_file_in_which_nothing_ran_is_red(gpucts, body):
    junit("new/pytest.xml", body)
    write("new", case("op.a"))
    write("old", case("op.a"))
    for old in ("old", "new"):
        assert "run.judged on pytest" in gpucts("compare", old, "new", status=1)


def test_another_producers_failure_with_a_new_cause_is_new(gpucts):
    for name, message in (("a", "3 != 4"), ("b", "5 != 6"), ("c", "KeyError")):
        junit(f"{name}.xml", f"<testcase name='x'><failure message='{message}'/></testcase>")
    assert gpucts("compare", "a.xml", "b.xml").endswith("no lost coverage; 1 still failing\n")
    assert "Newly failing" in gpucts("compare", "b.xml", "c.xml", status=1)


@pytest.mark.parametrize(
    ("fields", "caveat"), [({"shard": (1, 4)}, "only one shard"), ({"filtered": True}, "only selected cases")]
)
def test_like_parts_of_two_nights_compare_and_the_last_line_says_so(gpucts, fields, caveat):
    write("old", case("op.a"), **fields)
    write("new", case("op.a"), day=2, **fields)
    assert gpucts("compare", "old", "new").endswith(f"no lost coverage; {caveat}\n")


def test_last_nights_report_left_in_tonights_folder_is_no_report(gpucts):
    for folder, day in (("old", 1), ("new", 2)):
        write(folder, case("op.a"), day=day)
        write(folder, case("op.a"), device="rocm-0", day=1)
    assert "the old one is still there\n    on rocm-0\n" in gpucts("compare", "old", "new", status=1)
    write("new", case("op.a"), device="rocm-0", day=3)  # a retry, long after the other machines
    assert gpucts("compare", "old", "new").endswith("some runs are from an earlier night\n")


def test_another_seed_alone_changes_nothing(gpucts):
    write(
        "old", case("op.a", worst=WorstError(0.2, "x"), judged={"elements": 900}, excused={"pi": 5}), seed=1
    )
    write("new", case("op.a", worst=WorstError(0.45, "y"), judged={"elements": 20}), seed=2)
    assert gpucts("compare", "old", "new").split("\n\n")[1:] == ["no regression and no lost coverage\n"]


@pytest.mark.parametrize(
    ("old", "new", "seed", "shown"),
    [
        (0.2, 0.45, 0, True),
        (0.2, 0.9, 1, True),
        (0.001, 0.05, 0, False),
        (0.7, 0.95, 0, False),
        (0.9, 0.1, 0, False),
    ],
)
def test_a_worst_error_that_grew_markedly_is_shown_but_not_red(gpucts, old, new, seed, shown):
    write("old", case("op.a", worst=WorstError(old, "here")))
    write("new", case("op.a", worst=WorstError(new, "there")), seed=seed, environment={"torch": "next"})
    assert (f"op.a: {old:.0%} → {new:.0%} of its tolerance" in gpucts("compare", "old", "new")) == shown


@pytest.mark.parametrize(("where", "seed"), [("P = 0.5, allowed 0.4", 1), ("P = 0, allowed 1e-39 within", 0)])
def test_other_seeds_of_one_build_and_errors_at_zero_are_not_worth_a_word(gpucts, where, seed):
    write("old", case("op.a", worst=WorstError(0.05, "here")))
    write("new", case("op.a", worst=WorstError(1, where)), seed=seed)
    as_revision_1("new")  # later revisions record no error at zero
    assert gpucts("compare", "old", "new").split("\n\n")[1:] == ["no regression and no lost coverage\n"]


def test_two_builds_with_a_label_each_are_put_side_by_side(gpucts):
    for device in ("cuda-0", "cuda-1"):
        write("old", case("op.a"), device=device, label="stable")
        write("new", failure("op.a") if device == "cuda-1" else case("op.a"), device=device, label="rc-cpu")
    printed = gpucts("compare", "old", "new", status=1)
    assert "label: stable → rc-cpu" in printed
    assert printed.endswith("\n1 regression\n")


def test_behaviour_and_environment_are_told_once_for_all_devices(gpucts):
    for device in ("cuda-0", "cuda-1"):
        for night, answer, driver in (("old", "refused", "570"), ("new", "accepted", "580")):
            result = case("op.a", behaviour={"mapping twice": answer})
            write(night, result, device=device, environment={"driver": driver, "card": "A"})
    printed = gpucts("compare", "old", "new")
    assert "mapping twice: refused → accepted\n    op.a on cuda-0, cuda-1" in printed
    assert "Environment: 2\n  driver: 570 → 580\n    on cuda-0, cuda-1\n\n" in printed


def test_failures_are_grouped_by_cause_and_replay_from_where_they_now_lie(gpucts):
    for device in ("cuda-0", "rocm-0"):
        write("old", device=device)
        wrong = failure("op.a"), failure("op.b")
        raised = (
            raising("op.c", "no 512 bytes"),
            raising("other.d", "no 64 bytes"),
            raising("op.e", "bad index"),
        )
        write("last night", *wrong, *raised, device=device)
    printed = gpucts("compare", "old", "last night", status=1)
    assert "Newly failing: 10, from 3 causes" in printed
    assert "op.c on cuda-0, rocm-0\n    other.d on cuda-0, rocm-0" in printed
    assert "replay: gpucts replay 'last night/failures/cuda-0/op.a.json'" in printed
    assert "/on/the/runner" not in printed


def test_a_pass_on_other_inputs_is_not_taken_for_proof(gpucts):
    write("old", failure("op.a"))
    write("new", case("op.a"), seed=1)
    assert "to be sure\n    replay: gpucts replay old/failures" in gpucts("compare", "old", "new")


def test_long_lists_are_cut_unless_all_is_asked_for(gpucts):
    write("old", *(case(f"op.a{number:02}") for number in range(30)))
    write("new")
    assert "and 20 more" in gpucts("compare", "old", "new", status=1)
    assert "op.a29" in gpucts("compare", "old", "new", "--all", status=1)


def test_outside_text_stays_text_in_the_terminal_and_in_markdown(gpucts):
    write("old")
    write("new", failure("op.a", message="\x1b[2J\n```\n<img src=x>\n::error::no"))
    printed = gpucts("compare", "old", "new", "--markdown=out/summary.md", status=1)
    assert "\x1b" not in printed
    heading, block = Path("out/summary.md").read_text().split("````text\n")
    assert "## gpucts: 1 regression" in heading
    assert "<img src=x>" in block
    assert block.endswith("\n````\n")


def test_markdown_fits_a_job_summary(gpucts):
    write("old")
    write("new", *(failure(f"op.a{number}", f"cause {number}", "é" * 7000) for number in range(100)))
    gpucts("compare", "old", "new", "--all", "--markdown=summary.md", status=1)
    assert Path("summary.md").stat().st_size < 2**20
    assert "does not fit" in Path("summary.md").read_text()


def test_a_missing_or_empty_night_is_bad_usage(gpucts):
    write("new", case("op.a"))
    Path("empty").mkdir()
    assert "absent: No such file" in gpucts("compare", "absent", "new", status=4)
    assert "empty: holds no" in gpucts("compare", "new", "empty", status=4)


def test_one_pass_is_no_proof_against_a_flaky_failure(gpucts):
    write("old", failure("op.a", outcome="flaky"))
    write("new", case("op.a"))
    assert "it was flaky; replay the old input to be sure" in gpucts("compare", "old", "new")


def test_the_example_of_a_group_is_named(gpucts):
    write("old")
    write("new", failure("op.a"), failure("op.b"))
    assert "for example, op.a on cuda-0:" in gpucts("compare", "old", "new", status=1)


def replayed(printed):
    return [shlex.split(line)[3:] for line in printed.splitlines() if "replay: gpucts" in line]


def test_replay_commands_test_what_the_new_run_tested(gpucts):
    options = ["--python=/new env/python", "--cases=ops", "--known=$(site).toml", "--allow-gpu-faults"]
    write("old", failure("op.gone", "another"), options="--python=/old/python")
    write("new", case("op.gone"), failure("op.a"), witness("known"), seed=1, options=shlex.join(options))
    assert replayed(gpucts("compare", "old", "new", status=1)) == [
        ["new/failures/cuda-0/op.a.json", *options],
        ["old/failures/cuda-0/op.gone.json", *options],
        ["new/known/cuda-0/op.known.pi.json", *options],
    ]


@pytest.mark.parametrize(
    ("environment", "options"),
    [
        ({"torch": "2.16", "library": "/lib/libcuda.so.1"}, []),
        ({"library": "/lib/libcuda.so.1"}, ["--driver-library=/lib/libcuda.so.1"]),
    ],
)
def test_without_a_failure_the_record_still_says_what_was_tested(gpucts, environment, options):
    write("old", case("op.a"))
    write("new", case("op.a"), witness("known"), environment=environment | {"interpreter": "/new/python"})
    assert replayed(gpucts("compare", "old", "new"))[0][1:] == ["--python=/new/python", *options]


def test_the_old_input_is_replayed_on_the_new_device(gpucts):
    write("old", failure("op.a"))
    write("new", case("op.a"), device="rocm-1")
    printed = gpucts("compare", "old/run-cuda-0.json", "new/run-rocm-1.json")
    assert replayed(printed) == [["old/failures/cuda-0/op.a.json", "--device=rocm-1"]]


@pytest.mark.parametrize(("options", "kept"), [("--python=a; touch b", ["--python=a;"]), ("'--python=a", [])])
def test_options_from_a_record_stay_words_of_the_command(gpucts, options, kept):
    write("old")
    write("new", failure("op.a"), options=options)
    command = " ".join(["replay: gpucts replay new/failures/cuda-0/op.a.json", *map(shlex.quote, kept)])
    assert f"{command}\n" in gpucts("compare", "old", "new", status=1)


def test_in_any_locale_the_comparison_is_printed_and_its_file_is_utf8(tmp_path):
    write(tmp_path / "old", case("op.a"))
    write(tmp_path / "new", failure("op.a", message="Γ"), environment={"card": "B"})
    command = [sys.executable, "-m", "gpucts", "compare", "old", "new", "--markdown=summary.md"]
    locale = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    run = subprocess.run(command, cwd=tmp_path, env=locale, capture_output=True)
    assert (run.stderr, run.stdout.splitlines()[-1]) == (b"", b"1 regression")
    assert "card: A → B" in (tmp_path / "summary.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("old", "new", "section"),
    [("2.9.1", "2.16.0+cu132", "the old release did not have: 1"), ("2.16.0", "2.9.1", "came back: 1")],
)
def test_a_defect_that_an_earlier_release_lacked_did_not_come_back(gpucts, old, new, section):
    write("old", case("op.a"), witness("fixed"), environment={"torch": old})
    write("new", case("op.a"), witness("known"), environment={"torch": new})
    assert section in gpucts("compare", "old", "new", status=1)


def test_going_back_to_a_release_from_before_a_defect_is_no_fix(gpucts):
    write("old", case("op.a"), witness("known"), environment={"torch": "2.16.0"})
    write("new", case("op.a"), witness("passed"), environment={"torch": "2.9.1"})
    assert "Known defects that the new release does not have: 1" in gpucts("compare", "old", "new")
