import contextlib

import pytest

from tests.browser.browsers import PATIENCE, Chat, chromium
from tests.serving.servers import EchoEngine, serving


@pytest.fixture(scope="package")
def client():
    with serving(EchoEngine()) as client:
        yield client


@pytest.fixture(scope="package")
def tab():
    """Most tests share it, since a new profile takes a second."""
    with chromium() as browser:
        yield browser.new_context(permissions=["clipboard-read", "clipboard-write"]).new_page()


@pytest.fixture
def open_chat(tab):
    """Opens the page with empty storage. It must raise nothing, break no policy, and ask only its own server."""
    faults = []

    def open_at(url, **profile):
        page = stack.enter_context(tab.context.browser.new_context(**profile)).new_page() if profile else tab
        page.goto(f"{url}/icon.svg")
        page.evaluate("localStorage.clear(); sessionStorage.clear()")
        watchers = {
            "pageerror": lambda error: faults.append(error),
            "console": lambda message: "Content Security" in message.text and faults.append(message.text),
            "request": lambda request: request.url.startswith(str(url)) or faults.append(request.url),
        }
        for event, watcher in watchers.items():
            page.on(event, watcher)
            stack.callback(page.remove_listener, event, watcher)
        page.set_default_timeout(PATIENCE * 1000)
        page.goto(str(url))
        stack.callback(page.unroute_all)
        return Chat(page)

    with contextlib.ExitStack() as stack:
        yield open_at
    assert not faults
