import argparse
import json
import shlex

import pytest

from gpucts import cli
from gpucts.commands import config_file, run_options


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def completed(text, *typed, command="run", name="gpucts.toml"):
    path = config_file.Path(name)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return config_file.complete(typed, cli._parser_of(command), cli._all_keys)


SITE = 'python = "python3"\nknown = ["a.toml", "b.toml"]\nallow-gpu-faults = true\nseed = 3\nn = 2\n'
WORDS = ["--python=python3", "--known=a.toml", "--known=b.toml", "--allow-gpu-faults"]


@pytest.mark.parametrize(
    "text",
    [SITE, "\ufeff" + SITE.replace("\n", " \r\n"), SITE.replace("allow-gpu-faults", "Allow_GPU_Faults")],
)
def test_each_command_gets_the_keys_that_it_takes(text):
    assert completed(text).words == [*WORDS, "--seed=3", "--numprocesses=2"]
    assert completed(text, "FILE", command="replay").words == [*WORDS, "FILE"]
    line = completed(text, "a", "b", command="compare")
    assert not line.problems
    assert "--seed=3" not in line.words


@pytest.mark.parametrize(
    ("typed", "gone"),
    [
        (["--known", "c.toml"], "--known=a.toml"),
        (["--python=other"], "--python=python3"),
        (["-n0"], "--numprocesses=2"),
        (["--no-allow-gpu-faults"], "--allow-gpu-faults"),
        (["--no-python"], "--python=python3"),
        (["--no-config"], "--seed=3"),
    ],
)
def test_the_command_line_wins(typed, gone):
    assert gone in completed(SITE).words
    assert not completed(SITE).overrides_default_file
    line = completed(SITE, *typed)
    assert gone not in line.words
    assert line.overrides_default_file


@pytest.mark.parametrize(
    ("typed", "required"),
    [(["vmm.wide"], False), (["--lf"], False), (["-k", "wide"], True), (["--tb", "short"], True)],
)
def test_only_ids_and_lf_drop_the_files_requirements(typed, required):
    line = completed('require = "ipc"\nseed = 3', *typed)
    arguments = cli._parse("run", cli._parser_of("run"), [], line)
    arguments.command_line = line
    assert run_options.words_for_pytest(arguments) == ["--require=ipc"] * required + ["--seed=3", *typed]


def test_an_abbreviated_option_wins_too():
    assert completed('device = "cuda"', "--dev=cpu", command="replay").words == ["--dev=cpu"]


def test_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "ci").mkdir()
    (tmp_path / "ci/mine.py").touch()
    text = 'python = "env/bin/python"\ncases = "op.py"\nknown = "/abs.toml"\n'
    text += 'impl = { igamma = "mine:f", igammac = "installed:g" }'
    assert completed(text, "--config", "ci/night.toml", name="ci/night.toml").words == [
        f"--python={tmp_path}/ci/env/bin/python",
        "--cases=ci/op.py",
        "--known=/abs.toml",
        "--impl=igamma=ci/mine.py:f",
        "--impl=igammac=installed:g",
    ]


def test_a_new_option_is_a_key_without_further_work(tmp_path):
    (tmp_path / "gpucts.toml").write_text("colour = ['red', 'blue']")
    parser = argparse.ArgumentParser()
    parser.add_argument("--colour", action="append")
    assert config_file.complete([], parser, set).words == ["--colour=red", "--colour=blue"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('pyhton = "x"', "pyhton: no command has this option. Did you mean python?"),
        ("repeat-timout = 1", "Did you mean repeat-timeout?"),
        ('no-known = "yes"', "expected true or false"),
        ('python = ["a", "b"]', "expected one value, not a list"),
        ("python = true", "not true or false"),
        ("python = 3.11", "expected text in quotes"),
        ('known = [""]', "expected a value (FILE)"),
        ("duration = 30", "a time with its unit"),
        ('profile = "quick"', "expected one of smoke, nightly"),
        ("n = -1", "a whole number"),
        ("[run]\nseed = 1", "no sections"),
        ("report-dir = 'a'\nreport_dir = 'b'", "set twice"),
        ("python = /opt/env", "not valid TOML"),
        ("seed = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(text, cause):
    (problem,) = completed(text).problems
    assert problem.startswith("gpucts.toml: ")
    assert cause in problem


def test_a_missing_file_is_refused(capsys):
    assert cli.main(["list", "--config=absent.toml"]) == 4
    assert "absent.toml: No such file" in capsys.readouterr().err


def test_a_bad_file_leaves_a_red_report_where_it_says(tmp_path):
    (tmp_path / "gpucts.toml").write_text('sede = 1\nreport-dir = "out"\ndevice = "cpu"')
    assert cli.main(["run"]) == 4
    (case,) = json.loads((tmp_path / "out/run-cpu.json").read_text())["cases"]
    assert case["id"] == "run.started"
    assert "Did you mean seed?" in case["message"]


def test_a_run_names_the_file_and_its_replay_command_keeps_to_the_run(site):
    site.write("gpucts.toml", 'device = "cuda:7"\nscale = 0.01\nshrink-timeout = 0')
    site.plant("result = result + 1")
    printed = site.run("hypot.values.float32", status=1)
    assert "scale 0.01, settings from gpucts.toml" in printed.splitlines()[0]
    command = shlex.split(printed.rpartition("Next: gpucts ")[2])
    assert "FAILED hypot.values.float32" in site.gpucts(*command, status=1)


def test_doctor_accepts_what_run_does_and_checks_what_is_required(site):
    site.write("gpucts.toml", 'device = "cpu"\nduration = "1h"\nrequire = "hypot"')
    printed = site.gpucts("doctor", "-n", "4", "--tb", "short", "--no-known", "hypot.values", status=0)
    assert "settings from gpucts.toml" in printed
    assert "ready" in printed
