"""benchmarks/timed_run.py measures how much of a duration is used."""

from collections import Counter

import pytest

from gpucts.record import WorstError
from gpucts.session.passes import Share
from gpucts.tally import Tally

CASE = "hypot.values.float32"


@pytest.mark.parametrize("spread", [[], ["-n2"]])
def test_cases_go_on_after_their_smoke_share_and_a_late_failure_is_red(site, spread):
    seconds = site.ample_seconds(*spread)
    site.plant("""
        broken.calls = getattr(broken, "calls", 0) + (x.dtype == torch.float64)
        if broken.calls > 100:
            pathlib.Path("aged").touch()
        if x.dtype == torch.float64 and os.path.exists("aged"):
            result = result * 2
    """)
    output = site.run(f"--duration={seconds}s", *spread, status=1)
    results = site.results()
    assert results[CASE]["outcome"] == "passed"
    assert results[CASE]["examples"] > 100
    assert results["hypot.values.float64"]["outcome"] == "failed"
    assert "ended before" not in results["hypot.values.float64"]["message"]
    assert [case for case in results if case.startswith("run.")] == []
    assert output.splitlines()[-1].startswith("RED: 1 failure from 1 cause")
    assert site.record()["profile"] == "nightly"


def test_no_case_takes_a_second_turn_while_another_process_is_at_its_first(site):
    site.plant("""
        print(x.dtype, file=open("calls", "a"))
        time.sleep(0.03 * (x.dtype == torch.float64))
    """)
    seconds, log = site.ample_seconds("-n2"), site.folder / "calls"
    smoke = log.read_text().split()
    log.unlink()
    process = site.start("run", "--device=cpu", "-n2", "--seed=0", f"--duration={seconds}s")
    site.wait_for(lambda: log.exists() and len(log.read_text().split()) > len(smoke))
    process.kill()
    process.communicate()
    assert Counter(log.read_text().split()[: len(smoke)]) == Counter(smoke)


def plant_after_smoke(site, body):
    """From the 101st call of a worker on, which smoke never reaches."""
    site.plant(f"""
        broken.calls = getattr(broken, "calls", 0) + 1
        if broken.calls > 100 or os.path.exists("aged"):
            pathlib.Path("aged").touch()
            {body}
    """)


@pytest.mark.parametrize("spread", [[], ["-n2"]])
def test_a_call_that_hangs_until_the_end_is_red(site, spread):
    seconds = site.ample_seconds(*spread)
    plant_after_smoke(site, "time.sleep(600)")
    output = site.run(f"--duration={seconds}s", "--call-timeout=600", "--junitxml=own.xml", *spread, status=1)
    hung = [case for case in site.results().values() if case["outcome"] == "hung"]
    assert "when the duration ended" in hung[0]["message"]
    assert (site.reports / hung[0]["reproducer"]).exists()
    assert output.splitlines()[-1].startswith("RED")
    assert "when the duration ended" in (site.folder / "own.xml").read_text()


def test_a_call_that_is_no_slower_than_its_like_is_counted_when_it_is_cut_off(site):
    site.edit(
        "test_values.py", "    calls =", "    check(VALUES, fixed=[points(dtype, 301, 0)])\n    calls ="
    )
    seconds = site.ample_seconds("-k", CASE)
    site.plant(f"""
        if x.numel() == 301:
            time.sleep(600 if os.path.exists("aged") else {seconds / 3})
            pathlib.Path("aged").touch()
    """)
    output = site.run(f"--duration={seconds}s", "-k", CASE, status=0)
    assert site.results()[CASE]["unrun"] == {"the duration ended before it finished": 1}
    assert "1 input that could not run" in output.splitlines()[-1]


def test_a_device_that_breaks_after_the_smoke_share_is_red(site):
    seconds = site.ample_seconds()
    plant_after_smoke(site, "os.abort()")
    fault = site.folder / "fault.py"
    fault.write_text(f"{fault.read_text()}  torch.ones = lambda *a, **k: os.abort()\n")
    site.run(f"--duration={seconds}s", status=1)
    assert site.outcomes()["run.device"] == "error"


def test_a_duration_too_short_for_smoke_is_red_and_says_so(site):
    site.plant("time.sleep(1)")
    assert "too short to run every case once" in site.run("--duration=6s", status=1)


def test_a_killed_run_keeps_what_a_case_had_judged_and_a_failure_that_was_being_shrunk(site):
    site.plant("time.sleep(0.1)")
    process = site.start("run", "--device=cpu", "--scale=1000")
    site.wait_for(
        lambda: (site.reports / "run-cpu.json").exists() and site.results().get(CASE, {}).get("judged")
    )
    process.kill()
    process.communicate()
    assert site.outcomes()[CASE] == "not_run"
    site.plant("time.sleep(0.5)\nresult = result * 2")
    process = site.start("run", "--device=cpu", "-k", CASE)
    site.wait_for(
        lambda: any(site.reports.glob("failures/*/*.json")) and site.outcomes().get(CASE) == "failed"
    )
    process.kill()
    process.communicate()
    assert "before this was shrunk" in site.results()[CASE]["message"]


def test_a_case_that_still_finds_something_new_gets_more_of_the_time():
    shares, turns = {name: Share() for name in ("regimes", "error", "settled")}, Counter()
    for number in range(300):
        turns[name := min(shares, key=lambda name: shares[name].used)] += 1
        worst = WorstError(number / 300 if name == "error" else 0.5, "")
        shares[name].note(Tally(regimes=Counter([number * (name == "regimes")]), worst=worst), 1)
    assert min(turns["regimes"], turns["error"]) > 5 * turns["settled"] > 0
