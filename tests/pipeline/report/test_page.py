import base64
import json
import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
import xarray as xr
from known_results import known_results, stiffness_sweep, with_remedies, with_steps

from gradsweep import write_report
from gradsweep.pipeline.analysis.axes import in_memory
from gradsweep.pipeline.report.gallery import Gallery
from gradsweep.pipeline.report.messages import grouped_messages
from gradsweep.pipeline.report.page import render

pytestmark = pytest.mark.filterwarnings("error")

MARKUP = '</title><script>alert("x")</script><img src=//localhost/x> {{7*7}} $\\frac{$ 剛性'
QUIET = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.pieces, self.images = set(), [], {}
        self.feed(html)
        self.text = " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        if tag == "img":
            svg = base64.b64decode(dict(attrs)["src"].removeprefix("data:image/svg+xml;base64,"))
            self.images[dict(attrs)["alt"]] = ElementTree.fromstring(svg)

    def handle_data(self, data):
        self.pieces.append(data)


def titles(results):
    sections = Gallery(in_memory(results)).sections()
    return {exhibit.title: len(exhibit.panels) for part in sections.values() for exhibit in part}


@pytest.fixture(scope="module")
def marked_up(tmp_path_factory):
    """A half-failed sweep in which every name and message is markup."""
    axes = {"<b>$env$": [MARKUP, "<i>$x$\x00"], "seed": [0, 1]}
    results = known_results(axes, name=MARKUP, failed=lambda a: a["<b>$env$"] == MARKUP)
    results = results.assign_coords(tensor=["<u>$w$", "_b"])
    results["error"] = xr.where(results["status"] == "failed", f"{MARKUP}\n{MARKUP}", "")
    results["warnings"] = xr.where(results["status"] == "done", MARKUP, "")
    results.attrs["workflow"] = json.dumps({"name": MARKUP})
    path = tmp_path_factory.mktemp("report") / "report.html"
    write_report(results, path)
    return path


def test_names_and_messages_stay_text(marked_up):
    page = Page(marked_up.read_text(encoding="utf-8"))
    assert page.tags.isdisjoint({"script", "i", "u"})
    assert page.text.count(MARKUP) >= 6
    assert "<u>$w$" in "".join(page.images["Variance by layer"].itertext())
    assert "<b>$env$" in "".join(page.images["Recommended estimator"].itertext())


def test_a_partial_store_says_so_before_its_answers(marked_up):
    text = Page(marked_up.read_text(encoding="utf-8")).text
    assert text.index("4 cells: 2 done, 2 failed.") < text.index("Pathwise has the lower error")


def test_a_browser_loads_it_with_no_error_and_no_request(marked_up):
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("chromium is not on PATH")
    events, requests = [], []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page()
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda what: events.append(what))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(marked_up.as_uri())
        heading = page.inner_text("h1")
        widths = page.eval_on_selector_all("img", "images => images.map(i => i.naturalWidth)")
        dead_links = page.eval_on_selector_all(
            "a", "links => links.filter(a => !document.querySelector(a.hash)).length"
        )
        browser.close()
    assert events == []
    assert [url for url in requests if not url.startswith("data:")] == [marked_up.as_uri()]
    assert heading == MARKUP
    assert len(widths) >= 8
    assert min(widths) > 400
    assert dead_links == 0


def test_a_store_with_nothing_done_has_no_figures():
    page = Page(render(stiffness_sweep(failed=True)))
    assert "There is nothing to conclude yet." in page.text
    assert "RuntimeError: it broke" in page.text
    assert not page.images


def test_one_analysis_makes_a_report_that_opens_with_advice_the_step_and_the_remedies():
    results = with_remedies(with_steps(known_results()), {"decay(0.8)": 0.95})
    page = Page(render(results.drop_vars(["status", "error"])))
    assert "One cell. Use pathwise. A step of length 0.5 lowers the loss by 1.5 ± " in page.text
    assert list(page.images)[:2] == ["Loss against step", "Remedies"]
    assert "Pathwise has the lower error, by a factor of about 100." in page.text
    assert {"Every estimator", "Curvature by method"} < page.images.keys()


def test_five_axes_are_each_shown_in_a_few_panels():
    axes = {name: [1, 2, 3] for name in "abcde"}
    shown = titles(known_results(axes, pathwise=lambda a: 10.0**a.d * a.b))
    assert [title for title in shown if re.search(r"long [a-e]$", title)] == [
        "Error along d",
        "Variance along d",
        "Error along b",
        "Variance along b",
        "Along a",
        "Along c",
        "Along e",
    ]
    assert max(shown.values()) == 3


def test_figures_of_what_was_never_measured_are_left_out():
    results = stiffness_sweep(pathwise=np.nan, curvature=np.nan)
    results["profile_loss"] *= np.nan
    assert (
        titles(results)
        .keys()
        .isdisjoint(
            {"Pathwise or score", "Error against the mixing weight", "Loss along the direction"}
        )
    )


def test_messages_that_differ_in_their_numbers_are_grouped():
    results = known_results({"k": [1, 2, 3], "iteration": [0, 1]})
    texts = [["3 of 8 are NaN", "4 of 8 are NaN"], ["", ""], ["1.5e3 of 8 are NaN\nheavy", ""]]
    results["warnings"] = ("k", "iteration"), texts
    groups = [(t.text, t.example, t.count, t.shared) for t in grouped_messages(results, "warnings")]
    assert groups == [("3 of 8 are NaN", "k=1", 2, "k=1 and 3"), ("heavy", "k=3", 1, "k=3")]
