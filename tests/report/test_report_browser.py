"""The pages in the system's Chromium."""

import shutil
from dataclasses import replace

import pytest
from report import made_up
from report.made_up import HOSTILE

from rasteer import report

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on PATH")


@pytest.fixture(scope="module")
def browser():
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def opened(browser, tmp_path):
    """Opens HTML from a file. The test fails on any console message, dialog or further request."""
    tab, file, events = browser.new_page(offline=True), tmp_path / "report.html", []
    for event in ("console", "pageerror", "dialog"):
        tab.on(event, lambda what: events.append(what))
    tab.on(
        "request", lambda request: request.url.startswith((file.as_uri(), "data:")) or events.append(request)
    )

    def open_html(html):
        file.write_text(html, encoding="utf-8")
        tab.goto(file.as_uri())
        return tab

    yield open_html
    tab.close()
    assert not events


def column(tab, table, number):
    return tab.locator(f"#{table} tbody tr > :nth-child({number})").all_text_contents()


def test_tables_sort_both_ways(opened):
    result = made_up.repair()
    tab, gains = opened(report.page(result)), result.patch.gains
    assert len(tab.locator("body").inner_text().split()) < 300  # All but the first screen is folded away.
    tab.locator("summary", has_text="What changed").click()
    for descending in (False, True):
        tab.locator("#gains").get_by_role("button", name="Gain").click()
        assert column(tab, "gains", 1) == sorted(gains, key=gains.get, reverse=descending)
        tab.locator("#gains").get_by_role("button", name="Effect").click()
        assert column(tab, "gains", 5)[:6] == ["+0.100"] * 5 + ["–"]
        if not descending:
            tab.locator("#gains").get_by_role("button", name="Gain").click()


def test_long_names_fit_a_phone_and_dark_mode_reaches_the_figures(opened):
    result = made_up.repair(
        groups=made_up.LONG_GROUPS, prompt=made_up.LONG_PROMPT, word="w" * 200, respelled=4
    )
    tab = opened(report.page(result))
    for width in (1200, 360):
        tab.set_viewport_size({"width": width, "height": 800})
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
    label = tab.locator("svg.chart text").first
    light = label.evaluate("text => getComputedStyle(text).fill")
    tab.emulate_media(color_scheme="dark")
    assert label.evaluate("text => getComputedStyle(text).fill") != light


def test_hostile_text_stays_text(opened):
    result = made_up.repair(groups=[HOSTILE, "b"], word=HOSTILE, prompt="a b\n\t" + HOSTILE)
    tab = opened(report.page(replace(result, command="rasteer repair '</pre><img src=x>'")))
    assert (tab.locator("script").count(), tab.locator("img").count()) == (1, 0)
    assert (
        tab.locator(".prompt").first.text_content().startswith("a b\n\t=1+1 </svg><script>alert(1)</script>")
    )
    assert "\u202e" not in tab.content()


def test_notebook_styles_do_not_leak(opened):
    host = '<!doctype html><meta charset="utf-8">'
    host += '<div id="host"><h2>a</h2><p class="card note t1">b</p><table><tr><td>c</table></div>'
    styles = """[document.body, ...document.querySelectorAll('#host *')].map(element => {
        const style = getComputedStyle(element);
        return ['color', 'background', 'font', 'padding', 'margin', 'border'].map(name => style[name]);
    })"""
    alone = opened(host).evaluate(styles)
    results = made_up.diagnosis(), made_up.explanation(HOSTILE), made_up.sweep(HOSTILE)
    tab = opened(host + "".join(result._repr_html_() for result in results))
    assert tab.evaluate(styles) == alone
    assert (tab.locator(".rasteer .waterfall").count(), tab.locator("script, img").count()) == (5, 0)
