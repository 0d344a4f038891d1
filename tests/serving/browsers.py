"""Headless Chromium, and the chat page as its user sees it."""

import contextlib
import shutil

import pytest

from tests.serving.servers import PATIENCE

PHONE = dict(viewport={"width": 320, "height": 480}, has_touch=True, is_mobile=True)
_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]


@contextlib.contextmanager
def chromium():
    sync_api = pytest.importorskip("playwright.sync_api")
    path = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not path:
        pytest.skip("Chromium is not on PATH")
    sync_api.expect.set_options(timeout=PATIENCE * 1000)
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_QUIET)


class Chat:
    def __init__(self, page):
        self.page = page
        self.box = page.get_by_role("textbox", name="Message")
        self.alert, self.status = page.get_by_role("alert"), page.get_by_role("status")
        self.questions, self.answers, self.notes = map(page.locator, [".question", ".answer", ".note"])
        self.sent = []
        page.on("request", lambda request: request.method == "POST" and self.sent.append(request.post_data_json))

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def field(self, name):
        return self.page.get_by_label(name, exact=True)

    def set(self, values):
        self.button("Settings").click()
        for name, value in values.items():
            self.field(name).fill(value)
        self.button("Done").click()

    def begin(self, text):
        self.box.fill(text)
        self.button("Send").click()

    def ask(self, text):
        self.begin(text)
        self.settle()

    def settle(self):
        """Waits for the open request to end, in whatever way."""
        self.page.wait_for_function("() => document.getElementById('stop').hidden", timeout=PATIENCE * 1000)

    def intercept(self, **response):
        """The next request for text gets this response, as from a proxy."""
        self.page.route("**/completions", lambda route: route.fulfill(**response), times=1)
