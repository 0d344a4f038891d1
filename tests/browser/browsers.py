"""Headless Chromium, and the chat page as its user sees it."""

import contextlib
import json
import shutil

import pytest

PATIENCE = 40  # Seconds. It only turns a hang into a failure.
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


def turns(request):
    return [(message["role"], message["content"]) for message in request["messages"]]


class Chat:
    def __init__(self, page):
        self.page = page
        self.box = page.get_by_role("textbox", name="Message")
        self.alert, self.status = page.get_by_role("alert"), page.get_by_role("status")
        self.questions, self.answers, self.notes = map(page.locator, [".question", ".answer", ".note"])
        self.sent = []
        page.on("request", self._note)

    def _note(self, request):
        if request.url.endswith("completions"):
            self.sent.append(request.post_data_json)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def field(self, name):
        return self.page.get_by_label(name, exact=True)

    def new_tab(self):
        other = Chat(self.page.context.new_page())
        other.page.goto(self.page.url)
        return other

    def copied(self, name="Copy"):
        self.button(name).last.click()
        self.page.get_by_text("Copied").wait_for()
        assert self.page.evaluate("document.activeElement.dataset.action").startswith("copy")
        return self.page.evaluate("(window.clipboard ?? navigator.clipboard).readText()")

    def lose_the_clipboard(self):
        """A page on plain HTTP from another machine has no `navigator.clipboard`."""
        self.page.evaluate("window.clipboard = navigator.clipboard; delete Navigator.prototype.clipboard")

    def hurry(self):
        """From now on, the page's timers run twenty times as fast."""
        self.page.evaluate("() => { const set = setTimeout; window.setTimeout = (act, ms) => set(act, ms / 20); }")

    def correct(self, text, index=-1):
        self.button("Correct").nth(index).click()
        self.page.keyboard.press("Control+a")
        self.page.keyboard.insert_text(text)
        self.button("Save").click()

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
        self.page.wait_for_function("() => document.getElementById('stop').hidden")

    def intercept(self, **response):
        """The next request for text gets this response, as from a proxy."""
        self.page.route("**/completions", lambda route: route.fulfill(**response), times=1)

    def script(self, *deltas, ending="stop"):
        """The next answer comes in these pieces."""
        choices = [{"delta": {"content": delta} if isinstance(delta, str) else delta} for delta in deltas]
        choices.append({"delta": {}, "finish_reason": ending})
        self.intercept(body="".join(f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices))
