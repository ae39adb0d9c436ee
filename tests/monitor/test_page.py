import importlib.util
import json
import math
import os
import re

import browser
import numpy as np
import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.support.wait import WebDriverWait

from gradclip._monitor import charts, page
from gradclip._monitor.run import Run
from gradclip.numpy import Clipper

NORMS = [*np.random.default_rng(0).uniform(0.4, 0.6, 100), 40.0, 0.5, math.nan, *[0.5] * 50]
MARKUP = "</script><!--<img src=x><a href='x.html'>&amp;%{x}</a>"


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    if browser.find() is None:
        reason = "chromium and chromedriver are not on PATH"
        pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
    with browser.start(tmp_path_factory.mktemp("profile")) as driver:
        driver.get("about:blank")
        yield driver


@pytest.fixture
def show(cli, driver, tmp_path):
    """Opens the report. Afterwards, there must have been no error and no request."""
    path = tmp_path / "page.html"

    def show(*arguments, width=1280, scheme="light"):
        assert str(path) in cli.text("report", *arguments, "-o", path)
        browser.emulate(driver, width, scheme)
        driver.get_log("performance")
        driver.get(path.as_uri())

    yield show
    assert driver.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in driver.get_log("performance")]
    sent = [x["params"]["request"]["url"] for x in events if x["method"].endswith("WillBeSent")]
    assert [url for url in sent if not url.startswith(("data:", "blob:"))] == [path.as_uri()]


def find(driver, selector):
    return [x for x in driver.find_elements("css selector", selector) if x.is_displayed()]


def plot(driver, kind, expression):
    (chart,) = find(driver, f".chart.{kind}")
    return driver.execute_script(f"const chart = arguments[0]; return {expression}", chart)


def traces(driver, kind):
    return dict(plot(driver, kind, "chart.data.map((x) => [x.name, [x.x, x.y]])"))


def wait(driver, condition):
    return WebDriverWait(driver, 120, 0.05).until(lambda _: condition())


def data_of(path):
    return json.loads(re.search(r'id="data">(.*?)</script>', path.read_text("utf-8"))[1])


def test_one_run_draws_and_can_be_hovered_and_zoomed(show, driver, train):
    show(train(NORMS))
    drawn = traces(driver, "norm")
    assert (max(drawn["before"][1]), max(drawn["after"][1])) == (40, 1)
    assert drawn["clipped"] == [[100], [40]] and drawn["NaN or inf"][0] == [102]
    assert plot(driver, "norm", "chart.layout.yaxis.type") == "log"
    assert find(driver, ".heat image") and find(driver, ".histogram .bars path")
    assert find(driver, ".culprits td")[0].text == "b"

    ActionChains(driver).move_to_element(find(driver, ".norm .point")[0]).perform()
    label = wait(driver, lambda: find(driver, ".norm .hovertext"))[0].text
    assert "step 100, clipped" in label and "worst: b" in label

    def span():
        return plot(driver, "heat", "chart.layout.xaxis.range.reduce((a, b) => b - a)")

    area = find(driver, ".norm .nsewdrag")[0]
    ActionChains(driver).drag_and_drop_by_offset(area, 100, 0).perform()
    wait(driver, lambda: span() < 30)
    ActionChains(driver).pause(0.4).double_click(find(driver, ".norm .nsewdrag")[0]).perform()
    wait(driver, lambda: span() > 150)
    find(driver, "[data-step='100']")[0].click()
    wait(driver, lambda: span() == 51)


def test_several_runs_fit_a_dark_phone(show, driver, train, samples):
    logs = [train(NORMS, names=("a", "long." * 60)), samples / "trainer_state.json"]
    show(*logs, samples / "metrics.csv", width=360, scheme="dark")
    assert {"run.jsonl", "samples/metrics.csv"} < set(traces(driver, "overlay"))
    assert plot(driver, "norm", "chart.layout.paper_bgcolor") == "#171b24"
    for tab, heat in zip(find(driver, ".tabs button"), (1, 0, 1), strict=True):
        tab.click()
        assert len(find(driver, ".heat image")) == heat and find(driver, ".norm .js-line")
        assert driver.execute_script("return document.documentElement.scrollWidth") == 360
    find(driver, ".side button")[1].click()
    assert max(traces(driver, "overlay")["run.jsonl"][1]) == 1


def test_names_stay_text(show, driver, train):
    name = "<img src=x>&lt;.jsonl"
    show(train(NORMS, name=name, names=("<b>a</b>&lt;", MARKUP)), train([math.nan], name="nan"))
    assert not driver.find_elements("css selector", "img, a")
    assert find(driver, ".tabs button")[0].text == name
    assert find(driver, ".culprits td")[0].text == MARKUP
    assert find(driver, ".heat .ytick text")[0].text.strip() == "<b>a</b>&lt;"
    ActionChains(driver).move_to_element(find(driver, ".norm .point")[0]).perform()
    assert MARKUP in wait(driver, lambda: find(driver, ".norm .hovertext"))[0].text
    find(driver, ".tabs button")[1].click()
    assert list(traces(driver, "norm")) == ["NaN or inf"]


def test_a_million_steps_keep_every_spike_in_a_small_page(show, driver, monkeypatch, tmp_path):
    random, size = np.random.default_rng(0), 1_000_000
    norms = random.lognormal(0, 0.2, size)
    spikes = [*range(1234, size, 9973), size - 1]
    norms[spikes], norms[500_001] = random.uniform(3, 90, len(spikes)), math.nan
    broken = np.isnan(norms)
    run = Run(
        "long", "", np.arange(size), norms, broken, np.minimum(norms, 1.2), norms > 1.2, broken
    )
    monkeypatch.setattr("gradclip._monitor.readers.read", lambda *_: [run])
    show("long")
    assert (tmp_path / "page.html").stat().st_size < 10_000_000
    drawn = traces(driver, "norm")
    assert set(spikes) < set(drawn["before"][0]) and drawn["NaN or inf"][0] == [500_001]


def test_thinning_keeps_neighbouring_spikes_and_its_budget():
    norms = np.random.default_rng(0).uniform(1, 2, 50_000)
    norms[[7000, 7001, 7002]] = 30, 90, 20
    rows = charts.thin(Run("", "", np.arange(len(norms)), norms, norms < 0), 100)
    assert len(rows) <= 100 and {0, 7000, 7001, 7002, 49_999} < set(rows)


def test_the_heat_map_keeps_a_spike_among_many_tensors_and_steps(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "CELLS", 400)
    clipper = Clipper([], log=tmp_path / "run.jsonl", log_every=4)
    for step in range(200):
        clipper.clip([np.array([777.0 if (step, i) == (101, 41) else 1.0]) for i in range(60)])
    cli.text("report", tmp_path / "run.jsonl", "-o", tmp_path / "page.html")
    heat = data_of(tmp_path / "page.html")[0]["heat"]
    ((row, column),) = np.argwhere(np.array(heat["norms"]) == 777)
    assert np.size(heat["norms"]) <= 400
    assert heat["labels"][row] == "39 +2" and abs(heat["steps"][column] - 101) <= 6


def test_runs_are_told_apart_by_folder_or_column(cli, train, save, tmp_path):
    table = save("Step,x - grad_norm,y - grad_norm\n0,1,2\n")
    logs = [train([1], name="one/run.jsonl"), train([1], name="two/run.jsonl"), table]
    options = ["-o", tmp_path / "new" / "page.html", "--column", "x - grad_norm"]
    cli.text("report", *logs, *options, "--column", "y - grad_norm")
    names = [run["name"] for run in data_of(options[1])]
    assert names == ["one/run.jsonl", "two/run.jsonl", "x - grad_norm", "y - grad_norm"]
    assert "'z' is no column" in cli.error("report", *logs, *options, "--column", "z")


def test_only_a_page_is_overwritten(cli, train, tmp_path):
    log = train([1])
    before = log.read_bytes()
    assert "is not a web page" in cli.error("report", log, "-o", log)
    assert "is a folder" in cli.error("report", log, "-o", tmp_path)
    assert "cannot be written" in cli.error("report", log, "-o", log / "page.html")
    assert log.read_bytes() == before
    misnamed = train([1], name="log.html")
    assert "is not a web page" in cli.error("report", misnamed, "-o", misnamed)
    page.write(str(tmp_path / "page.html"), "old")
    cli.text("report", log, "-o", tmp_path / "page.html")
    assert data_of(tmp_path / "page.html")[0]["norms"] == [1]


def test_without_plotly_the_remedy_is_named(cli, train, tmp_path, monkeypatch):
    log = train([1])
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert "pip install plotly" in cli.error("report", log, "-o", tmp_path / "page.html")
