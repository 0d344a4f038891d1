"""The page in headless Chromium, first against `reloom serve` as its own process."""

import contextlib
import json
import shutil
import subprocess
import sys

import pytest

from tests.runs import train_tiny
from tests.serving.servers import PATIENCE, EchoEngine, await_load, serving

pytestmark = pytest.mark.integration
sync_api = pytest.importorskip("playwright.sync_api")

MARKUP = "<img src=x onerror=alert(1)><b>안녕</b> &amp;"
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


@pytest.fixture
def page():
    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not chromium:
        pytest.skip("Chromium is not on PATH")
    sync_api.expect.set_options(timeout=PATIENCE * 1000)
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page, errors = browser.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        browser.close()
    assert not errors


@contextlib.contextmanager
def serve_process(*flags):
    command = [sys.executable, "-m", "reloom", "serve", "-host", "127.0.0.1", "-port", "0", "-json", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield json.loads(process.stdout.readline())["url"]
            process.terminate()
            assert process.wait(PATIENCE) == 143 and process.stdout.read() == ""
        finally:
            process.kill()


def test_the_page_shows_a_trained_models_markup_as_text(page, tmp_path):
    pairs = [("Show me markup", MARKUP), ("Hello", "Good day")] * 8
    run = train_tiny(
        tmp_path / "markup", "gpt2", "-steps", 300, "-max_length", 64, pairs=pairs, gin="run.report_every = 100"
    )
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    with serve_process("-dir", run, "-api_key", "secret", "-slots", 2, "-devices", 2) as url:
        page.goto(url)
        page.get_by_label("API key").fill("secret")
        page.get_by_label("Prompt").fill("Show me markup")
        page.get_by_label("Temperature").fill("0")
        page.get_by_role("button", name="Generate").click()
        sync_api.expect(page.get_by_role("status")).to_contain_text("The model ended it")
        page.screenshot(path=tmp_path / "page.png")
        assert page.get_by_role("log").text_content() == MARKUP
        assert page.locator("#output *").count() == 0
        assert "“markup” answers" in page.locator("#about").text_content()

        page.get_by_label("Max tokens").fill("99999")
        page.get_by_label("Prompt").press("Control+Enter")
        sync_api.expect(page.get_by_role("status")).to_contain_text("max_tokens must be from 1 to 1024")
    assert all(address.startswith(url) for address in requested)


def test_text_appears_as_it_is_written_and_stop_frees_the_slot(page):
    with serving(EchoEngine()) as client:
        page.goto(str(client.base_url))
        page.get_by_label("Prompt").fill("long story")
        page.get_by_role("button", name="Generate").click()
        sync_api.expect(page.get_by_role("log")).to_have_text("long story")
        await_load(client, running=1)
        page.get_by_role("button", name="Stop").click()
        await_load(client, running=0)
        sync_api.expect(page.get_by_role("status")).to_have_text("Stopped.")
        assert page.get_by_label("API key").is_hidden()
