"""The report in Chromium, at the sizes of a desktop and of a phone."""

import json

import pytest

from reloom.report.runs import read_runs
from reloom.report.writing import write_report
from tests.report.test_report import write_run

pytestmark = pytest.mark.integration
expect = pytest.importorskip("playwright.sync_api").expect

SMALLEST_TEXT = """Math.min(...[...document.querySelectorAll("figure text")].map(
  (text) => parseFloat(getComputedStyle(text).fontSize) * Math.hypot(text.getScreenCTM().a, text.getScreenCTM().b)))"""
FITS = "[document.documentElement, ...document.querySelectorAll('div')].every((e) => e.scrollWidth <= e.clientWidth)"


def test_it_has_a_legend_and_is_legible_without_scrolling_sideways(tab, tmp_path):
    names = ["small", "n_layers=2,learning_rate=0.001,batch_size=16", "other-data"]
    paths = [write_run(tmp_path / name, (4, 2 + n), val=str(n // 2)) for n, name in enumerate(names)]
    (tmp_path / "small" / "samples.json").write_text(json.dumps([dict(context="w" * 200, model="a", expected="b")]))
    write_report(read_runs(paths), str(out := tmp_path / "report.html"))
    with tab.context.new_page() as page:
        page.goto(out.as_uri())
        expect(page.locator("figcaption").first.locator("span")).to_contain_text(names)
        for width, scheme, ink in [(1280, "light", "rgb(31, 36, 48)"), (360, "dark", "rgb(230, 234, 239)")]:
            page.set_viewport_size({"width": width, "height": 700})
            page.emulate_media(color_scheme=scheme)
            expect(page.get_by_text("Best in set A by bits per byte: small.")).to_be_in_viewport()
            expect(page.get_by_text("Validation, against steps")).to_have_css("fill", ink)
            assert page.evaluate(FITS) and page.evaluate(SMALLEST_TEXT) > 9.5
