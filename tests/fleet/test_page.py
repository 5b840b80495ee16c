import re
import shutil
from pathlib import Path

import pytest
from made_up_reports import case, error_map, failure, witness, write
from selenium import webdriver
from selenium.webdriver.common.by import By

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
    assert page.texts("#verdict") == ["2 failures from 1 cause"]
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
    page.all("#defects summary")[0].click()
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
        environment={MARKUP: MARKUP, "card": MARKUP},
        maps={f"{MARKUP}, {MARKUP}": drawn},
        day=2,
    )
    page = show("old", "new")
    assert page.browser.title == "gpucts, 2030-01-02 01:00 UTC"
    assert (len(page.all("script")), page.all("img, [onerror]")) == (1, [])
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
        (0, 0, "0 ≤ a < 1 10 ≤ x < 20 up to 100%"),
        (1, 0, "1 ≤ a < 2 10 ≤ x < 20 a failure"),
        (2, 1, "2 ≤ a < 3 20 ≤ x < 30 known defect pi"),
        (0, 1, "0 ≤ a < 1 20 ≤ x < 30 not reached"),
    ):
        offset = (column - 1) * width // 3, (1 - 2 * row) * height // 4
        webdriver.ActionChains(page.browser, duration=0).move_to_element_with_offset(image, *offset).perform()
        assert page.texts("#tip") == [expected]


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


def test_the_page_is_never_green_for_nothing_or_for_missing_shards(show):
    write("skipped", case("op.a", "skipped"))
    assert show("skipped").texts("#verdict") == ["Nothing ran"]
    write("a", case("op.a"), shard=(1, 3))
    write("b", case("op.b"), shard=(3, 3))
    assert "missing shard 2/3" in show("a", "b").texts("#failures pre")[0]


def test_the_page_names_no_other_file_and_replaces_no_report(gpucts):
    write("r", failure("op.a"), maps={"m": error_map({"0,0": 1})})
    gpucts("html", "r", "-o", "page.html")
    targets = re.findall(r'(?:src|href)="([^"]*)|url\(|@import', Path("page.html").read_text())
    assert targets
    assert all(target.startswith(("#", "data:")) for target in targets)
    for output in ("r", "r/run-cuda-0.json"):
        assert "names the page itself" in gpucts("html", "r", "-o", output, status=4)
