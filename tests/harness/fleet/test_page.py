import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from made_up_reports import (
    as_revision_1,
    case,
    contents,
    defect,
    error_map,
    excused,
    failure,
    junit,
    witness,
    write,
)
from selenium import webdriver
from selenium.webdriver.common.actions.action_builder import ActionBuilder
from selenium.webdriver.common.actions.pointer_input import PointerInput
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.wait import WebDriverWait

from gpucts.figures import Figure
from gpucts.record import WorstError

MARKUP = (
    "</pre></script><img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>&amp;'\""
)


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("needs chromium and chromedriver (Debian: chromium, chromium-driver)")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    # The sandbox cannot start as root or in most containers; the browser sees only our own files.
    for flag in ("--headless", "--no-sandbox", "--disable-dev-shm-usage", "--window-size=1400,1000"):
        options.add_argument(flag)
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


class Page:
    def __init__(self, browser, path):
        self.browser = browser
        browser.get(Path(path).absolute().as_uri())

    def all(self, selector):
        return self.browser.find_elements(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        """What can be seen."""
        return [" ".join(element.text.split()) for element in self.all(selector) if element.is_displayed()]

    def wait_until(self, condition):
        WebDriverWait(self.browser, 30, poll_frequency=0.05).until(lambda _: condition())

    def type(self, selector, text):
        self.all(selector)[0].send_keys(Keys.CONTROL, "a", Keys.NULL, text)


@pytest.fixture
def show(gpucts, browser):
    def open_page(*folders):
        gpucts("html", *folders, "-o", "page.html")
        return Page(browser, "page.html")

    yield open_page
    assert browser.get_log("browser") == []  # a script error, or a request that the page's policy blocked


def test_the_matrix_leads_to_a_failure_with_input_and_replay_command(show):
    write("r", case("op.a"), failure("op.b"), witness("known"), case("mem.a", "skipped", message="no driver"))
    write("r", failure("op.b"), case("mem.a", stand_in="a mock"), device="rocm-0")
    page = show("r")
    assert page.texts("#verdict") == ["2 failures from 1 cause: op on cuda-0, op on rocm-0; on a stand-in"]
    assert page.texts("#matrix tr") == [
        "mem op",
        "cuda-0 A 1 skipped no driver 1 failed 1 passed 1 known 30 elements",
        "rocm-0 A 1 passed 10 elements on a stand-in: a mock 1 failed 10 elements",
    ]
    page.all("#matrix a[data-place='rocm-0/op']")[0].click()
    command = "gpucts replay r/failures/rocm-0/op.b.json"
    assert page.texts("#failures .entry") == [f"op.b on rocm-0 failed P = 2, allowed 1 a [3] {command} Copy"]
    page.all("#failures .entry:not([hidden]) .copy")[0].click()
    assert page.browser.execute_script("return getSelection().toString()") == command
    assert page.texts("#failures .copy") == ["Copied"]
    page.wait_until(lambda: page.texts("#failures .copy") == ["Copy"])
    page.all(".defect:not([hidden]) summary")[0].click()
    assert "a [25] gpucts replay r/known/cuda-0/op.known.pi.json" in page.texts("#defects .entry")[0]


def test_markup_anywhere_in_a_report_stays_text(show):
    drawn = error_map({"0,0": 5}, {"0,0": MARKUP})
    drawn.x = type(drawn.x)(MARKUP, drawn.x.edges)
    write("old", case("op.a"))
    write(
        "new",
        failure("op.a", MARKUP, MARKUP),
        case(MARKUP, "skipped", message=MARKUP),
        case("op.b", behaviour={MARKUP: MARKUP}, stand_in=MARKUP, judged={MARKUP: 1}),
        case("op.c", "known", message=MARKUP, input=MARKUP),
        defect(MARKUP, torch=MARKUP, impact=MARKUP, uses=(MARKUP,), backends=(MARKUP,), link=MARKUP),
        environment={MARKUP: MARKUP, "card": MARKUP},
        maps={f"{MARKUP}, {MARKUP}": drawn},
        day=2,
    )
    page = show("old", "new")
    assert page.browser.title == "gpucts, 2030-01-02 01:00 UTC"
    assert (len(page.all("script")), page.all("img, [onerror]")) == (2, [])
    assert page.texts("#failures pre")[0] == MARKUP


def test_the_map_shows_each_cell_where_it_belongs(show):
    drawn = error_map({"0,0": 0.5, "2,1": 80, "1,0": 3}, {"2,1": "pi"}, ["1,0"])
    for device in ("cuda-0", "cuda-1", "rocm-0"):
        write("r", case("op.a"), device=device, maps={"op, float32": drawn, "op, float64": error_map({})})
    page = show("r")
    assert len(page.all(".map")) == 6
    image = page.all(".map image")[0]
    width, height = image.size["width"], image.size["height"]
    for column, row, expected in (
        (0, 0, "0 ≤ a < 1 10 ≤ x < 20 error: 50% of the tolerance"),
        (1, 0, "1 ≤ a < 2 10 ≤ x < 20 error: about 3.2 times the tolerance a failure"),
        (2, 1, "2 ≤ a < 3 20 ≤ x < 30 error: about 83 times the tolerance known defect pi"),
        (0, 1, "0 ≤ a < 1 20 ≤ x < 30 not reached"),
    ):
        offset = (column - 1) * width // 3, (1 - 2 * row) * height // 4
        webdriver.ActionChains(page.browser, duration=0).move_to_element_with_offset(image, *offset).perform()
        assert page.texts("#tip") == [expected]


@pytest.fixture(params=[1400, 375], ids=["desktop", "phone"])
def width(request, browser):
    metrics = {"width": request.param, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)
    yield request.param
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})


def on_screen(page, element):
    script = "const b = arguments[0].getBoundingClientRect(); return [b.top, b.left, b.right]"
    top, left, right = page.browser.execute_script(script, element)
    return (
        element.is_displayed()
        and -1 <= top < 700
        and 0 <= left < right <= page.browser.execute_script("return innerWidth")
    )


def test_the_verdict_leads_to_a_new_failure_whatever_the_filter(show, width):
    for day in (1, 2):
        for number in range(30):
            last = failure("vmm.b", "another") if (day, number) == (2, 29) else case("vmm.b")
            old = failure("op.a") if number < 2 else case("op.a")
            write(str(day), old, case("mem.a"), last, label=f"host{number}", day=day)
    page = show("1", "2")
    link = page.all("#verdict a")[0]
    assert (link.text, on_screen(page, link)) == ("vmm on host29-cuda-0", True)
    assert page.browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert [text.startswith("new ") for text in page.texts("#failures .group > summary")] == [True, False]
    assert on_screen(page, page.all("#devices li")[-1])
    assert page.texts("#devices li")[2:4] == ["✗ host29-cuda-0 1 failed", "✓ host2-cuda-0"]
    page.all("#failures input")[0].send_keys("op.a")
    assert not any("vmm.b" in text for text in page.texts("#failures .entry"))
    link.click()
    assert on_screen(page, page.all(f"{link.get_dom_attribute('href')} pre")[0])


def test_any_case_can_be_found_with_its_totals_by_device_and_night(show, width):
    write("1", case("op.sum", examples=1200, worst=WorstError(0.25, "")), case("op.max"))
    write("2", replace(failure("op.sum"), worst=WorstError(0.04, "")), case("op.max"), day=2)
    write("2", case("op.sum", "skipped", message="no driver"), case("op.max"), device="rocm-0", day=2)
    page = show("1", "2")
    page.all("#cases input")[0].send_keys(" OP.su")
    page.wait_until(lambda: len(page.all("#found details")) == 1)
    assert [" ".join(row.get_property("innerText").split()) for row in page.all("#found tr")] == [
        "2030-01-01 01:00 UTC 2030-01-02 01:00 UTC",
        "cuda-0 passed 1,200 inputs 10 elements worst allowed error 25% of its tolerance failed 10 elements",
        "rocm-0 – skipped",
    ]
    assert page.texts("#skips summary") == ["1 skipped no driver"]


def test_a_map_names_its_worst_point_and_answers_to_keys_and_touch(show, width):
    drawn = error_map({"0,0": 0.5, "0,1": 100, "2,1": 100}, {"2,1": "float32-pi"})  # the point breaks the tie
    drawn.worst_at = "a = 2.5, x = 21.0"
    linked = witness("known")
    linked.message += " (https://example.com/1)"
    write("r", case("op.a"), linked, maps={"op, float32": drawn})
    as_revision_1("r")  # which has the worst point only as text
    page = show("r")
    assert page.texts(".worst") == ["worst: 100 times the tolerance, at a = 2.5, x = 21.0 (float32-pi)"]
    page.browser.execute_script("document.querySelector('.map').focus()")
    assert "error: about 100 times" in page.texts("#tip")[0]
    webdriver.ActionChains(page.browser).send_keys(Keys.LEFT, Keys.LEFT, Keys.DOWN).perform()
    assert "error: 50% of" in page.texts("#tip")[0]
    page.browser.execute_script("document.querySelector('.map').scrollIntoView({block: 'center'})")
    finger = ActionBuilder(page.browser, mouse=PointerInput("touch", "finger"))
    finger.pointer_action.move_to(page.all(".map image")[0], 0, 20).pointer_down().pointer_up()
    finger.perform()
    assert page.texts("#tip") == ["1 ≤ a < 2 10 ≤ x < 20 not reached"]
    page.browser.execute_script("document.body.style.height = '9000px'; scrollTo(0, 8000)")
    page.wait_until(lambda: page.texts("#tip") == [])
    assert page.all(".map")[0].size["width"] > 280
    assert page.all("[id='op.known.pi'] a")[0].get_dom_attribute("href") == "https://example.com/1"


def test_a_defect_has_the_same_colour_on_every_page(gpucts):
    colours = []
    for folder, others in ("a", {}), ("b", {"0,0": "a-sites-own", "1,0": "fraction-drifts"}):
        write(
            folder,
            case("op.a"),
            maps={"m": error_map({}, others | {"2,0": "series-cut-short", "2,1": "ours"})},
        )
        gpucts("html", folder, "-o", "page.html")
        colours.append(
            {*re.findall('colour="(.*?)" data-meaning="known defect (.*?)"', Path("page.html").read_text())}
        )
    assert colours[0] < colours[1]
    assert len({colour for colour, _ in colours[1]}) == 4


def test_costs_are_plotted_by_night_and_by_build(show):
    name = "<b>'peak</b>"
    for day, torch, peak in (1, "2.11", 1), (2, "2.11", 1), (3, "2.12", 2):
        for device, extra in ("cuda-0", 0), ("cuda-1", day == 3):
            costs = {name: Figure("count", (peak + extra) * 2**30, "bytes")}
            costs["sum"] = Figure("time", 9, too_noisy="its passes differ")
            cases = case("a.cost.flat", costs={"calls": Figure("count", 0)}), case("a.cost.x", costs=costs)
            write(f"n{day}", *cases, device=device, day=day, environment={"card": "A", "torch": torch})
    page = show("n1", "n2", "n3")
    assert page.texts("#costs summary") == ["grew a.cost.x 2 figures", "a.cost.flat 1 figure"]
    assert page.texts(".cost p") == [
        f"{name} 2.5 GiB A",
        "sum A too noisy in 6 runs, which the plots leave out",
    ]
    last = "2.5 GiB, from 2 GiB to 3 GiB (on cuda-1)"
    assert [title.get_attribute("textContent") for title in page.all(".cost title")] == [
        "2030-01-01 01:00 UTC: 1 GiB",
        "2030-01-02 01:00 UTC: 1 GiB",
        f"2030-01-03 01:00 UTC: {last}",
        "torch 2.11: 1 GiB",
        f"torch 2.12: {last}",
    ]
    first, second, third = (dot.location["y"] for dot in page.all(".cost circle")[:3])
    assert first == second > third


def test_cuda_stands_beside_rocm(show):
    write("a", case("op.a", behaviour={"twice": "refused"}), witness("known"))
    write("b", case("op.a", behaviour={"twice": "accepted"}), witness("fixed"), device="rocm-0")
    page = show("a", "b")
    for summary in page.all("#vendors summary"):
        summary.click()
    rows = page.texts("#vendors tr")
    assert rows[0] == "Subsystem CUDA 1 device ROCm 1 device CPU no report"
    assert {"op.known.pi 1 known 1 fixed –", "op: twice refused accepted –"} < set(rows)
    assert page.all("#trend") == []


def test_nights_are_found_whatever_the_order_of_folders_and_shards(show):
    for day in (1, 2, 3):
        write(f"{day}a", failure("op.a") if day == 2 else case("op.a"), shard=(1, 2), seed=day, day=day)
        write(f"{day}b", witness("known"), witness("known", "e"), shard=(2, 2), seed=day, day=day)
    write("1c", case("op.a"), device="rocm-0", day=1)
    write("2c", case("op.a"), device="rocm-0", day=2)
    page = show("2c", "3b", "1a", "2a", "1c", "3a", "2b", "1b")
    assert page.texts("#trend tr") == ["01-01 01-02 01-03", "cuda-0 ✓ 1 ✓", "rocm-0 ✓ ✓ –"]
    assert len(page.all("#trend td.failed")) == 1
    assert page.texts("#verdict") == ["lost coverage of 1 device"]
    assert "no report since 2030-01-02" in page.texts("#matrix .stale")[0]
    assert page.texts("#changes summary") == ["Devices that vanished: 1", "Fixed: 1"]


def test_the_trend_has_no_tick_for_a_night_that_lacks_a_shard_or_passed_nothing(show):
    write("1", case("op.a"), shard=(1, 4))
    write("2", witness("known"), day=2)
    write("3", case("op.a"), witness("known"), day=3)
    assert show("1", "2", "3").texts("#trend tr")[1] == "cuda-0 3 0 ✓"


@pytest.fixture
def verdict(gpucts):
    """The page's, as its colour and words. This needs no browser."""

    def read(*folders):
        printed = gpucts("html", *folders, "-o", "page.html")
        colour, words = re.search('id="verdict" class="(.*?)">(.*?)<', Path("page.html").read_text()).groups()
        assert printed.startswith(words)
        return f"{colour}: {words.removesuffix(': ')}"

    return read


@pytest.mark.parametrize(
    ("cases", "fields", "expected"),
    [
        ([case("op.a")], {}, "passed: No failures"),
        ([case("op.a")], {"shard": (1, 1)}, "passed: No failures"),
        ([case("op.a"), case("op.b", "skipped", stand_in="a mock")], {}, "passed: No failures"),
        ([case("op.a", unrun={"no room": 3})], {}, "partial: No failures; some inputs could not be run"),
        ([case("op.a")], {"filtered": True}, "partial: No failures; only selected cases"),
        ([case("op.a", stand_in="a mock")], {}, "partial: No failures; on a stand-in"),
        ([case("op.a")], {"started": "2029-12-01T00:00:00Z"}, "failed: lost coverage of 1 device"),
        ([case("op.a")], {"shard": (1, 4)}, "failed: 1 failure from 1 cause"),
        ([case("op.a"), case("op.b", "not_run")], {}, "failed: 1 failure from 1 cause"),
        ([case("op.a", "skipped")], {}, "failed: 1 failure from 1 cause"),
        ([witness("known"), excused("op.a")], {}, "partial: No failures; a device showed only known defects"),
        ([excused("op.a")], {}, "failed: 1 failure from 1 cause"),
        ([], {}, "failed: 1 failure from 1 cause"),
    ],
)
def test_a_sound_device_does_not_make_up_for_what_another_lacks(verdict, cases, fields, expected):
    write("sound", case("op.a"), device="rocm-0")
    write("other", *cases, **fields)
    assert verdict("sound", "other") == expected


def test_the_page_is_never_green_for_nothing_or_for_missing_shards(verdict, gpucts):
    write("skipped", case("op.a", "skipped"))
    junit("empty.xml", "")
    assert verdict("skipped") == verdict("empty.xml") == "failed: Nothing ran"
    write("a", case("op.a"), shard=(1, 3))
    write("b", case("op.b"), shard=(3, 3))
    assert verdict("a", "b").startswith("failed")
    assert "missing shard 2/3" in Path("page.html").read_text()
    write("whole", case("op.a"))
    Path("bare").mkdir()
    assert "bare: holds no" in gpucts("html", "whole", "bare", "-o", "page.html", status=4)


def test_a_device_stays_red_for_as_long_as_it_sends_nothing_new(verdict):
    for day in (1, 2, 3):
        write(str(day), case("op.a"), day=day)
    write("1", case("op.a"), device="rocm-0")
    assert verdict("1", "2", "3") == "failed: lost coverage of 1 device"
    write("3", case("op.a"), device="rocm-0", day=1)
    assert verdict("1", "2", "3") == "failed: lost coverage of 1 device; some runs are from an earlier night"
    assert verdict("3") == "partial: No failures; some runs are from an earlier night"


def test_the_page_names_no_other_file(gpucts):
    write("r", failure("op.a"), maps={"m": error_map({"0,0": 1})})
    gpucts("html", "r", "-o", "page.html")
    targets = re.findall(r'(?:src|href)="([^"]*)|url\(|@import', Path("page.html").read_text())
    assert targets
    assert all(target.startswith(("#", "data:")) for target in targets)


@pytest.mark.parametrize("command", [("html", "r", "-o"), ("compare", "r", "r", "--markdown")])
def test_an_output_replaces_no_report_link_or_pipe(gpucts, command):
    write("r", failure("op.a"))
    Path("record").symlink_to("r/run-cuda-0.json")
    before = contents(".")
    for output in before:
        assert "names the page itself" in gpucts(*command, output, status=4)
    assert contents(".") == before
    Path("link").symlink_to("served")
    gpucts(*command, "link")
    assert "gpucts" in Path("served").read_text()
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        gpucts(*command, "pipe")
        assert pipe.read() == Path("served").read_bytes()


@pytest.mark.parametrize("command", [("html", "r", "-o"), ("compare", "r", "r", "--markdown")])
def test_an_output_replaces_only_what_the_same_command_wrote(gpucts, command):
    write("r", case("op.a"))
    theirs = {"site.toml": "version = 1", "notes.md": "## Notes", "index.html": "<!DOCTYPE html>", "x": "\0"}
    for name, text in theirs.items():
        Path(name).write_text(text)
        assert f"{name}: it holds something else" in gpucts(*command, name, status=4)
        assert Path(name).read_text() == text
    Path("summary").touch()  # as GitHub hands it over
    gpucts(*command, "summary")
    write("r", failure("op.another"))
    gpucts(*command, "summary")
    assert "op.another" in Path("summary").read_text()


def test_a_red_verdict_still_names_all_that_is_lost(show, gpucts):
    write("1", case("op.a"), case("op.b"), witness("passed"))
    write("1", case("op.a"), device="rocm-0")
    write("2", failure("op.a"), case("op.b", "skipped"), witness("known"), day=2, filtered=True)
    expected = (
        "1 failure from 1 cause: op on cuda-0; 2 regressions; lost coverage of 1 device and 1 case; "
        "only selected cases"
    )
    assert show("1", "2").texts("#verdict") == [expected]
    assert gpucts("html", "1", "2", "-o", "page.html").splitlines()[0] == expected


def test_a_verdict_that_names_only_some_places_says_so(show, gpucts):
    for number in range(5):
        write("r", failure("op.a"), device=f"cuda-{number}")
    expected = "5 failures from 1 cause on 5 devices: op on cuda-0, op on cuda-1, op on cuda-2 and 2 more"
    assert show("r").texts("#verdict") == [expected]
    assert gpucts("html", "r", "-o", "page.html").splitlines()[0] == expected


def test_a_group_counts_its_new_failures_apart(show):
    write("1", *(failure(f"op.a{number}") for number in range(10)))
    write("2", *(failure(f"op.a{number}") for number in range(12)), day=2)
    assert show("1", "2").texts("#failures .group > summary") == [
        "2 new op: values: wrong P 12 failures on 1 device"
    ]


def test_no_error_within_the_tolerance_stands_beside_a_failure(show):
    write("r", replace(failure("op.a"), worst=WorstError(0.04, "")), case("op.b", worst=WorstError(0.5, "")))
    assert show("r").texts("#vendors tr")[1] == "op 1 failed 1 passed – –"


def test_one_reason_for_a_skip_does_not_speak_for_all(show):
    skipped = (case(f"mem.{name}", "skipped", message=f"no {name}") for name in "abc")
    write("r", case("op.a"), *skipped)
    assert show("r").texts("#matrix td.skipped") == ["3 skipped no a, and 2 other reasons"]


def test_a_long_verdict_does_not_cover_what_a_link_leads_to(show):
    for number in range(30):
        write("1", case("op.a"), case("op.b"), label=f"a-long-name-of-host{number}")
        write("2", failure("op.a"), label=f"a-long-name-of-host{number}", day=2, filtered=True)
    page = show("1", "2")
    page.all("nav a[href='#failures']")[0].click()
    edges = (
        "return [...document.querySelectorAll('header, #failures h2')].map(e => e.getBoundingClientRect())"
    )
    header, heading = page.browser.execute_script(edges)
    assert header["bottom"] <= heading["top"]


def test_a_device_is_green_only_if_nothing_on_it_is_red_or_in_doubt(show):
    for number in range(5):
        write("1", case("op.a"), case("op.b"), device=f"cuda-{number}")
    write("2", case("op.a"), case("op.b"), day=2)
    write("2", case("op.a"), case("op.b"), day=2, device="cuda-1", filtered=True)
    write("2", case("op.a"), case("op.b", "skipped"), day=2, device="cuda-2")
    write("2", failure("op.a"), case("op.b", "not_run"), day=2, device="cuda-3")
    page = show("1", "2")
    assert page.texts("#devices .failed") == [
        "✗ cuda-3 1 failed, 1 not run",
        "✗ cuda-2 lost coverage of 1 case",
        "✗ cuda-4 no report",
    ]
    assert page.texts("#devices .partial") == ["✓ cuda-1 passed; only selected cases"]
    assert page.texts("#devices .passed") == ["✓ cuda-0 passed"]


def test_a_cells_skips_lead_to_just_those(show):
    for device in ("cuda-1", "cuda-10"):
        skipped = (case(name, "skipped", message="no peer") for name in ("op.b", "op.c", "mem.a"))
        write("r", failure("op.a"), witness("known"), *skipped, device=device)
    page = show("r")
    assert page.texts("#skips summary") == ["6 skipped no peer"]
    page.all("#matrix a.skipped[data-place='cuda-1/op']")[0].click()
    assert page.texts("#skips .entry") == ["2 skipped no peer op.b, op.c on cuda-1, cuda-10"]


def test_a_pasted_case_is_found_and_leads_to_its_diagnosis(show):
    write("1", failure("op.a", message="then"), case("op.a.b"), case("op.ab"))
    write("2", failure("op.a", message="now"), failure("op.a.b"), case("op.ab"), day=2)
    page = show("1", "2")
    for pasted, expected in (
        (page.texts("#failures .entry > summary")[0], ["op.a.b"]),
        ("op.ab, op.a.b", ["op.a.b", "op.ab"]),
        ("gpucts replay 2/failures/cuda-0/op.a.json", ["op.a"]),
    ):
        page.type("#cases input", pasted)
        page.wait_until(lambda expected=expected: page.texts("#found summary") == expected)
    page.all("#found td.failed button")[0].click()
    assert page.texts("#found pre") == ["then"]
    page.all("#found td.failed a")[0].click()
    assert page.texts(":target pre")[0] == "now"


def test_a_list_says_what_it_leaves_out(show):
    write("r", *(failure(f"op.a{number:02}") for number in range(12)), failure("vmm.a", "values: wrong Q"))
    page = show("r")
    assert (len(page.texts("#failures .entry")), page.texts(".more")) == (11, ["Show 2 more"])
    page.type("#failures input", "nothing like it")
    assert page.texts("#failures .status") == ["The filter matches none of 13 failures. Clear the filter"]
    page.all("#failures .status button")[0].click()
    page.all(".more")[0].click()
    assert (len(page.texts("#failures .entry")), page.texts(".more, .status")) == (13, [])


def test_a_table_of_many_nights_starts_at_the_latest_and_says_that_it_scrolls(show, width):
    for day in range(1, 13):
        write(str(day), case("op.a"), day=day)
    page = show(*range(1, 13))
    page.all("nav a[href='#trend']")[0].click()
    page.wait_until(lambda: on_screen(page, page.all("#trend td")[-1]))
    assert page.texts("#trend .hint") == (["← Scroll the table for earlier nights"] if width < 400 else [])


def shown_defects(page):
    return [entry.get_dom_attribute("id") for entry in page.all(".defect:not([hidden])")]


def tick(page, *values):
    for value in values:
        page.all(f"#defects input[value='{value}']")[0].click()


def test_a_trainer_finds_the_same_worst_defects_as_in_the_terminal(show, gpucts, width, no_shipped_defects):
    for device in ("cuda-0", "cuda-1"):
        write(
            "r",
            defect("a-slow", uses=("graphs",), impact="slow"),
            defect("b-crash", uses=("graphs",), impact="crash", torch=">=2.8"),
            defect("c-crash", uses=("ipc", "graphs"), impact="crash", backends=("cuda", "rocm")),
            defect("d-sum", uses=("float16", "bfloat16")),
            defect("e-threads", uses=("graphs", "threads")),
            defect("f-far", "known" if device == "cuda-1" else "fixed", uses=("vmap",)),
            defect("g-untried", "skipped", uses=("ipc",)),
            defect("h-later", "skipped", uses=("ipc",), torch=">=2.13"),
            device=device,
            environment={"torch": "2.11.0"},
        )
    page = show("r")
    counts = "3 silently wrong results, 2 crashes or hangs, 1 slowdown"
    assert page.texts("#known") == [f"6 known defects reproduced: {counts}. Not tried: 1."]
    assert on_screen(page, page.all("#known")[0])
    printed = " ".join(gpucts("known", "r").split())
    assert f"6 known defects: {counts}." in printed
    assert "Not tried there: 1 other" in printed
    assert shown_defects(page) == [each["case"] for each in json.loads(gpucts("known", "r", "--json"))]

    tick(page, "bfloat16", "graphs", "ipc")
    listed = json.loads(gpucts("known", "r", "--uses=bfloat16,graphs,ipc", "--json"))
    hitting = [each["case"] for each in listed if not each["also_needs"]]
    assert shown_defects(page) == [*hitting, "op.known.e-threads"]
    assert hitting[:3] == ["op.known.d-sum", "op.known.c-crash", "op.known.b-crash"]
    assert page.texts("#defects .status span") == [
        "4 known defects can hit a program that uses graphs, ipc, bfloat16. "
        "After them: 1 more, if it also uses something else. 1 more was not tried."
    ]
    assert page.texts(".also") == ["if it also uses threads"]
    assert page.texts("[id='op.known.b-crash'] dd") == [
        "b-crash's example",
        "b-crash's workaround",
        "graphs",
        "torch >=2.8",
    ]
    tick(page, "slow")
    assert shown_defects(page) == ["op.known.a-slow"]
    assert page.browser.execute_script("return document.documentElement.scrollWidth") <= width


def test_links_and_filters_lead_to_just_the_defects_that_they_count(show, no_shipped_defects):
    others = [defect("untried", "skipped"), defect("later", "passed", torch=">=2.13"), excused("op.b")]
    release = {"environment": {"torch": "2.11.0"}}
    write("1", case("op.a"), defect("pi", "passed"), **release)
    write("2", case("op.a"), defect("pi"), defect("e", "fixed", impact="slow"), *others, day=2, **release)
    write("2", case("op.a"), defect("e", impact="slow"), device="cuda-1", day=2, **release)
    page = show("1", "2")
    assert page.texts(".defect h3") == ["new silently wrong result op.known.pi", "slowdown op.known.e"]
    link = page.all("#matrix a.known[data-place='cuda-0/op']")[0]
    link.click()
    assert (link.text, shown_defects(page)) == ("2 known", ["op.known.pi"])
    assert page.texts("#excused summary") == ["op.b on cuda-0"]
    page.all("#known a[data-impact='slow']")[0].send_keys(Keys.ENTER)
    assert page.texts(".defect summary") == ["reproduces on cuda-1 fixed or absent on cuda-0"]
    page.all("#known a[data-state]")[0].send_keys(Keys.ENTER)
    assert page.texts(".defect summary") == ["not tried on cuda-0"]
    page.type("#defects input", "later")
    assert page.texts("#defects .status span") == [
        'The filters match none of 4 known defects. Tick more under "Show" for 1 other.'
    ]
    tick(page, "NOT_AFFECTED")
    assert page.texts(".defect summary") == ["not affected on cuda-0"]
    page.all("#defects .status button")[0].click()
    assert shown_defects(page) == ["op.known.pi", "op.known.e"]


def test_a_record_of_the_released_version_shows_the_shipped_advice(show):
    page = show(Path(__file__).parents[2] / "stored/b92b7c4/run-cuda-0.json")
    assert page.texts("#known")[0].startswith("8 known defects reproduced: ")
    assert "unrated" not in page.texts("#known")[0]
    assert len(shown_defects(page)) == 8


def test_an_upgrade_that_turns_a_fleet_red_leaves_every_device_on_the_first_screen(
    show, width, no_shipped_defects
):
    for day, outcome in (1, "passed"), (2, "known"):
        fields = {"day": day, "environment": {"torch": f"2.{day}.0"}}
        for number in range(30):
            write(str(day), case("op.a"), defect("pi", outcome), label=f"host{number}", **fields)
        write(str(day), case("op.a"), device="rocm-0", **fields)
    page = show("1", "2")
    assert page.texts("#devices .shared") == ["30 devices, each: 1 regression"]
    assert on_screen(page, page.all("#devices .passed")[0])
    assert page.texts("#changes summary")[:2] == [
        "The new build is NOT SAFE as it is: 1 new known defect (worst: silently wrong result)",
        "Known defects, new: 1",
    ]
