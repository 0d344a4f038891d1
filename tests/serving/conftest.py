import contextlib

import pytest

from reloom.data.options import TokenizerOptions
from reloom.data.templates import plain_template
from reloom.data.tokenizer import train_tokenizer
from reloom.store.bundle import write_bundle
from reloom.store.stored import StoredWeights
from tests.serving.browsers import Chat, chromium
from tests.tiny import lively_weights, tiny_config


@pytest.fixture(scope="session")
def random_bundle(tmp_path_factory):
    """Its random weights write stray bytes and halves of characters, which a stream must survive."""
    from tests.tiny import resolve_model_config

    texts = [f"the weaver number {n} wove {n * 7} quick brown threads" for n in range(60)]
    tokenizer = train_tokenizer(texts, TokenizerOptions(vocab_size=320))
    model, config = resolve_model_config(tiny_config("gpt2", "sizes.n_layers = 1\n"), tokenizer.vocab_size)
    folder = tmp_path_factory.mktemp("serving") / "tiny"
    write_bundle(
        folder, StoredWeights(lively_weights(model), plain_template("pairs", tokenizer), config, 7, model.config)
    )
    return str(folder)


@pytest.fixture(scope="module")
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
        page.goto(str(url))
        return Chat(page)

    with contextlib.ExitStack() as stack:
        yield open_at
    assert not faults
