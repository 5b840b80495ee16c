"""The opening of `compare` for two builds."""

import os
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from made_up_reports import case, defect, failure, write

STORED = Path(__file__).parents[2] / "stored"
pytestmark = pytest.mark.usefixtures("no_shipped_defects")


def builds(old, new, device="cuda-0"):
    for folder, release, cases in ("old", "2.11.0", old), ("new", "2.16.0.dev20300101+cu132", new):
        write(folder, case("op.steady"), *cases, device=device, environment={"torch": release})


def section(printed, title):
    return next(text for text in printed.split("\n\n") if text.startswith(f"Known defects, {title}"))


@pytest.mark.parametrize(
    ("old", "new", "releases", "title", "note", "status"),
    [
        ("passed", "known", ">=2.13", "new", "old: not affected, new: reproduces", 1),
        ("fixed", "known", ">=2.13", "new", "old: not affected, new: reproduces", 1),
        ("skipped", "known", ">=2.13", "new", "old: not affected (by its release; not tried)", 1),
        (None, "known", ">=2.13", "new", "old: not affected (by its release; not tried)", 1),
        ("skipped", "known", "", "present, and not tried on the old", "old: not tried", 0),
        ("passed", "skipped", ">=2.13", "expected to be new, but not tried", "Not tried: why", 1),
        ("known", "known", "", "remaining", "pi's sentence", 0),
        ("known", "fixed", "", "fixed", "pi's sentence", 0),
        ("known", "passed", "<2.13.0rc1", "fixed", "pi's sentence", 0),
        ("known", "skipped", "<2.13.0rc1", "not tried", "new: not tried, but listed as fixed", 1),
        ("known", "not_run", "", "not tried", "the run ended first", 1),
        ("known", None, "", "not tried", "the run has no such case", 1),
        ("skipped", "skipped", "", "not tried", "why", 0),
        ("known", "failed", "", "reproducer fails", "new: its reproducer failed", 1),
        ("passed", "passed", ">=2.20", "not in the new build", "old: not affected, new: not affected", 0),
        ("passed", "passed", "<2.4", "not in the new build", "new: no longer affected", 0),
        ("skipped", "known", "not a range", "present, and not tried on the old", "old: not tried", 0),
    ],
)
def test_each_defect_has_one_fate(gpucts, old, new, releases, title, note, status):
    builds(*([defect("pi", outcome, torch=releases)] if outcome else [] for outcome in (old, new)))
    printed = gpucts("compare", "old", "new", "--all", status=status)
    assert note in section(printed, title)
    assert (
        sum(text.startswith("Known defects, ") and "op.known.pi" in text for text in printed.split("\n\n"))
        == 1
    )


def test_going_back_to_before_a_defect_is_not_affected(gpucts):
    builds([defect("pi", "passed", torch=">=2.13")], [defect("pi", torch=">=2.13")])
    printed = gpucts("compare", "new", "old")
    assert "old: reproduces, new: not affected" in section(printed, "not affected")
    assert "  Fixed: 0\n" in printed


def test_the_answer_is_on_the_first_screen_of_a_large_fleet(gpucts):
    remaining = [defect(f"old{number}", impact="slow") for number in range(99)] + [
        defect("z", impact="crash")
    ]
    for number in range(12):
        mild, bad = ({"name": name, "impact": impact} for name, impact in (("a", "cosmetic"), ("b", "crash")))
        before = [defect(**mild, outcome="passed"), defect(**bad, outcome="passed"), defect("c")]
        after = [defect(**mild), defect(**bad, outcome="known" if number == 7 else "passed")]
        builds([*before, *remaining], [*after, defect("c", "fixed"), *remaining], f"rocm-{number}")
    printed = gpucts("compare", "old", "new", "--markdown=summary.md", status=1)
    answer = "The new build is NOT SAFE as it is: 2 new known defects (worst: crash or hang)"
    for text in printed, Path("summary.md").read_text():
        screen = "\n".join(text.splitlines()[:26])
        assert answer in screen
        assert "New: 2 (1 crash or hang, 1 cosmetic)" in screen
        assert "Fixed: 1 (1 silently wrong result)" in screen
        assert "Remaining: 100 (1 crash or hang, 99 slowdowns)" in screen
        assert screen.index("b's sentence") < screen.index("b's workaround") < screen.index("op.known.a:")
    assert "old: not affected, new: reproduces on rocm-7" in section(printed, "new")
    assert "op.known.z" in section(printed, "remaining").splitlines()[1]
    assert "and 80 more (80 slowdowns)" in section(printed, "remaining")


def test_uses_narrow_the_lists_and_the_answer_but_not_the_gate(gpucts):
    entries = {"near": ("graphs", "threads"), "far": ("vmap",)}
    stay = [
        defect("mine", uses=("graphs", "float16", "bfloat16"), impact="slow"),
        defect("x", uses=("pools",)),
    ]
    builds(*([*stay, *(defect(n, o, uses=u) for n, u in entries.items())] for o in ("passed", "known")))
    printed = gpucts("compare", "old", "new", "--uses", "Graphs, bfloat16", status=1)
    assert "NO WORSE for this program in what was checked, unless it also uses threads\n" in printed
    assert "also needs threads" in section(printed, "new: 1, of which 0 can hit")
    assert "mine's workaround" in section(printed, "remaining: 1, of which 1 can hit")
    assert "--uses leaves out 1 new known defect\n" in printed
    assert not {"op.known.far", "op.known.x"} & set(printed.replace(":", " ").split())
    assert "NOT SAFE for this program" in gpucts("compare", "old", "new", "--uses=graphs,threads", status=1)
    assert "Did you mean 'graphs'?" in gpucts("compare", "old", "new", "--uses=grahps", status=4)


@pytest.mark.parametrize(
    ("old", "new", "answer", "status"),
    [
        (
            [defect("pi")],
            [defect("pi"), failure("op.a")],
            "NOT SAFE for this program as it is: 1 regression",
            1,
        ),
        (
            [defect("pi", "skipped")],
            [defect("pi", "skipped")],
            "CANNOT TELL whether the new build is safe",
            0,
        ),
        ([], [], "CANNOT TELL whether the new build is safe", 0),
        (
            [defect("e"), defect("pi", "skipped", torch=">=2.13")],
            [defect("e"), defect("pi", "skipped", torch=">=2.13")],
            "is worse for this program: 1 known defect expected to be new, but not tried (worst: silently",
            0,
        ),
        ([], [defect("pi")], "CANNOT TELL whether the new build is worse", 0),
        ([defect("pi"), case("op.a")], [defect("pi")], "; lost coverage of 1 case", 1),
    ],
)
def test_the_answer_is_not_reassuring_without_cause(gpucts, old, new, answer, status):
    builds(old, new)
    assert answer in gpucts("compare", "old", "new", "--uses=graphs", status=status).splitlines()[3]


def test_an_entrys_text_stays_text(gpucts):
    text = "\x1b[2J\n```\n# heading <img src=x>"
    builds([defect("pi", "passed")], [defect("pi", summary=text, workaround=text, uses=(text, "ipc"))])
    assert "unless it also uses what the new" in gpucts("compare", "old", "new", "--uses=ipc", status=1)
    assert "\x1b" not in gpucts("compare", "old", "new", "--markdown=summary.md", status=1)
    assert not any(line.startswith("# ") for line in Path("summary.md").read_text().splitlines())


def test_a_record_of_the_released_version_gets_the_shipped_advice(gpucts, no_shipped_defects):
    no_shipped_defects.undo()
    old = STORED / "b92b7c4/run-cuda-0.json"
    Path("run-cuda-0.json").write_text(old.read_text().replace("2.11.0+cu130", "2.12.0"))
    printed = gpucts("compare", old, "run-cuda-0.json")
    assert "allocator.known.abandoned-capture-goes-on" in section(printed, "remaining: 8")
    assert "the run has no such case" in section(printed, "not tried")


def test_reading_only_the_first_screen_is_no_error(gpucts):
    builds([defect("pi")], [defect("pi")])
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, redirect_stdout(pipe):
        assert gpucts("compare", "old", "new") == ""
