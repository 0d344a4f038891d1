"""The page in headless Chromium when things go wrong: it says what happened, and loses nothing."""

import pytest

from tests.browser.browsers import PHONE
from tests.serving.servers import EchoEngine, await_load, serving

pytestmark = pytest.mark.integration
expect = pytest.importorskip("playwright.sync_api").expect

HALF = 'data: {"choices": [{"delta": {"content": "half"}}]}\n\n'


def test_a_server_that_is_down_is_named_and_nothing_is_erased(open_chat):
    with serving(EchoEngine()) as client:
        chat = open_chat(client.base_url)
        chat.ask("one")
    chat.ask("two")
    expect(chat.alert).to_contain_text("Check that “reloom serve” is still running")
    expect(chat.answers).to_have_text(["one"])
    expect(chat.box).to_have_value("two")


def test_a_failed_request_keeps_the_last_answer_and_can_be_tried_again(open_chat, client):
    chat = open_chat(client.base_url)
    chat.ask("one")
    chat.intercept(status=429, json={"error": {"message": "<b>Full</b>"}})
    chat.button("Retry").click()
    expect(chat.alert).to_have_text("<b>Full</b>")
    expect(chat.answers).to_have_text(["one"])
    chat.intercept(status=502, body="<h1>Bad Gateway</h1>")
    chat.ask("two")
    expect(chat.alert).to_contain_text("HTTP 502")
    expect(chat.answers).to_have_text(["one"])
    chat.button("Try again").click()
    expect(chat.questions).to_have_text(["one", "two"])
    expect(chat.alert).to_be_empty()


def test_a_stream_that_is_cut_off_says_so(open_chat, client):
    chat = open_chat(client.base_url)
    for tail, message in [("data: {", "connection was lost"), ('data: {"error": {"message": "No."}}\n\n', "No.")]:
        chat.intercept(body=HALF + tail)
        chat.ask("one")
        expect(chat.alert).to_contain_text(message)
        expect(chat.answers.last).to_have_text("half")
        expect(chat.notes.last).to_contain_text("Cut off")
    chat.button("Try again").click()
    expect(chat.page.locator(".count").last).to_have_text("2 / 2")
    chat.button("New conversation").click()
    chat.begin("long")
    expect(chat.answers).to_have_text(["long"])
    chat.page.reload()
    expect(chat.answers).to_have_text(["long"])
    expect(chat.notes).to_contain_text(["Cut off"])


def test_a_double_click_sends_once_and_an_invalid_field_blocks_only_sending(open_chat, client):
    chat = open_chat(client.base_url)
    chat.box.fill("long")
    chat.button("Send").dblclick(delay=50)
    expect(chat.answers).to_have_text(["long"])
    await_load(client, running=1)
    chat.button("Settings").click()
    chat.field("Top-p").fill("7")
    chat.box.fill("next")
    chat.button("Stop").dblclick(delay=50)
    expect(chat.notes).to_have_text(["Stopped."])
    await_load(client, running=0)

    chat.button("Send").click()
    expect(chat.alert).to_have_text("Top-p must be a number from 0 to 1.")
    expect(chat.field("Top-p")).to_be_focused()
    expect(chat.box).to_have_value("next")
    assert len(chat.sent) == 1


def test_on_a_phone_errors_and_the_newest_text_are_on_the_screen(open_chat, client):
    chat = open_chat(client.base_url, **PHONE)
    chat.ask("w" * 60 + "\nline" * 20)
    expect(chat.button("Retry")).to_be_in_viewport()
    chat.set({"Max tokens": "many"})
    chat.ask("two")
    expect(chat.alert).to_contain_text("Max tokens must be")
    for part in (chat.alert, chat.field("Max tokens"), chat.button("Send"), chat.button("Settings")):
        expect(part).to_be_in_viewport(ratio=0.99)
    assert chat.page.evaluate("[document.body, scroller, settings].every((e) => e.scrollWidth <= e.clientWidth)")
    chat.box.press("Enter")
    expect(chat.box).to_have_value("two\n")


def test_a_wrong_key_in_any_script_is_a_wrong_key(open_chat):
    with serving(EchoEngine(), key="secret") as client:
        chat = open_chat(client.base_url)
        expect(chat.alert).to_have_text("This server needs its API key.")
        for key in ("열쇠", "wrong", "clé", "secret\u200b"):
            chat.field("API key").fill(key)
            chat.field("API key").press("Enter")
            expect(chat.alert).to_contain_text("That is not this server's API key")
        chat.field("API key").fill(" secret ")
        chat.ask("hi")
        expect(chat.answers).to_have_text(["hi"])
        expect(chat.field("API key")).to_be_hidden()
        assert "secret" not in chat.page.evaluate("JSON.stringify(localStorage)")


def test_a_draft_outlasts_being_asked_for_the_key(open_chat, client):
    chat, refusals = open_chat(client.base_url), []
    chat.page.route("**/models", lambda route: refusals.append(route))
    chat.page.reload()
    chat.box.press_sequentially("my ")
    refusals.pop().fulfill(status=401)
    expect(chat.field("API key")).to_be_visible()
    chat.page.keyboard.type("draft")
    chat.page.route("**/models", lambda route: route.fulfill(status=401))
    chat.page.reload()
    expect(chat.box).to_have_value("my draft")
    chat.ask("my draft")
    expect(chat.field("API key")).to_be_focused()
    chat.page.unroute_all()
    chat.page.keyboard.type("secret\n")
    expect(chat.box).to_be_focused()
    expect(chat.box).to_have_value("my draft")


def test_a_frozen_server_is_named_and_can_be_tried_again(open_chat, client):
    chat = open_chat(client.base_url)
    chat.ask("one")
    chat.hurry()
    thawed = []  # Only for later answers: one that came by itself would take the button away.
    chat.page.route("**/*", lambda route: route.continue_() if thawed and "health" not in route.request.url else None)
    chat.begin("two")
    expect(chat.alert).to_contain_text("The server is not responding")
    chat.button("Try again").wait_for()
    thawed.append(True)
    chat.button("Try again").dispatch_event("click")
    expect(chat.questions).to_have_text(["one", "two"])
    chat.settle()
    expect(chat.alert).to_be_empty()


def test_a_model_that_falls_silent_can_be_tried_again_and_its_text_is_kept(open_chat, client):
    chat = open_chat(client.base_url)
    chat.hurry()
    chat.begin("long")
    expect(chat.status).to_contain_text("written nothing for a while")
    chat.script("short")
    chat.button("Try again").click()
    expect(chat.answers).to_have_text(["short"])
    await_load(client, running=0)
    chat.button("Previous answer").click()
    expect(chat.answers).to_have_text(["long"])


def test_an_empty_message_is_not_sent(open_chat, client):
    chat = open_chat(client.base_url)
    for text in ("", " \n\u3000", "hi"):
        chat.box.fill(text)
        chat.box.press("Enter")
        chat.settle()
    assert [request["messages"] for request in chat.sent] == [[{"role": "user", "content": "hi"}]]


def test_damaged_or_full_storage_does_not_stop_the_page(open_chat, client):
    chat = open_chat(client.base_url)
    chat.ask("one")
    name = chat.page.evaluate("Object.keys(localStorage).sort()[0]")
    chat.page.goto(f"{client.base_url}/icon.svg")
    damaged = '{"exchanges": [null, {"question": "q", "answers": [], "shown": 0}], "settings": 5, "draft": []}'
    chat.page.evaluate("(items) => { Object.assign(sessionStorage, items); }", {name: damaged, "reloom / key": "{"})
    chat.page.goto(str(client.base_url))
    chat.page.evaluate("() => { Storage.prototype.setItem = () => { throw new DOMException('Full'); }; }")
    chat.ask("hi")
    expect(chat.answers).to_have_text(["hi"])
    expect(chat.status).to_contain_text("a reload will lose the latest messages")
