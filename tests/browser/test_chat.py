"""The page in headless Chromium, first against `reloom serve` as its own process."""

import contextlib
import json
import subprocess
import sys

import pytest

from reloom.data.templates import plain_template
from tests.browser.browsers import turns
from tests.generation.models import tokenizer
from tests.runs import train_tiny
from tests.serving.servers import PATIENCE, EchoEngine, await_load, serving

pytestmark = pytest.mark.integration
expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = "<img src=x onerror=alert(1)><b>안녕</b> &amp;"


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


def test_the_page_shows_a_trained_models_markup_as_text(open_chat, tmp_path):
    pairs = [("Show me markup", MARKUP), ("Hello", "Good day")] * 8
    flags = ["-steps", 300, "-max_length", 64]
    run = train_tiny(tmp_path / "<i>markup", "gpt2", *flags, pairs=pairs, gin="run.report_every = 100")
    with serve_process("-dir", run, "-api_key", "secret", "-slots", 2, "-devices", 2) as url:
        chat = open_chat(url)
        chat.field("API key").fill("secret")
        chat.button("Use key").click()
        expect(chat.page.locator("#welcome")).to_contain_text("Talk to <i>markup")
        expect(chat.page.locator("#welcome")).to_contain_text("each message on its own")
        chat.set({"Temperature": "0"})
        for question in ("Hello", "Show me markup", MARKUP):
            chat.ask(question)
        chat.page.reload()
        expect(chat.questions.last).to_have_text(MARKUP)
        assert chat.answers.all_text_contents()[:2] == ["Good day", MARKUP]
        assert chat.page.locator("h1 *, .question *, .answer :not(p)").count() == 0

        chat.set({"Max tokens": "1"})
        chat.ask("Show me markup")
        expect(chat.notes.last).to_have_text(
            "Reached the limit of 1 token. For longer answers, raise Max tokens in Settings."
        )
        chat.set({"Max tokens": ""})
        chat.button("Continue").click()
        chat.settle()
        expect(chat.answers.last).to_have_text(MARKUP)
        assert chat.sent[-1]["continue_final_message"]


def test_a_conversation_carries_its_turns_and_settings_through_a_reload(open_chat, client):
    chat = open_chat(client.base_url)
    expect(chat.field("Max tokens")).to_have_attribute("placeholder", "4096")
    chat.set({"System prompt": "S", "Temperature": "0,5", "Top-k": "3", "Seed": "0"})
    chat.ask("one")
    chat.box.fill("two")
    chat.page.reload()
    expect(chat.answers).to_have_text(["S | one"])
    chat.button("Send").click()
    chat.settle()
    assert turns(chat.sent[1]) == [("system", "S"), ("user", "one"), ("assistant", "S | one"), ("user", "two")]
    assert [chat.sent[1].get(name) for name in ("temperature", "top_k", "seed", "top_p")] == [0.5, 3, 0, None]

    chat.button("New conversation").click()
    expect(chat.answers).to_have_count(0)
    chat.button("Undo").click()
    expect(chat.questions).to_have_text(["one", "two"])
    chat.button("New conversation").click()
    chat.button("Settings").click()
    chat.button("Reset").click()
    chat.ask("three")
    assert turns(chat.sent[2]) == [("user", "three")] and "temperature" not in chat.sent[2]


def test_retry_keeps_both_answers_and_the_one_shown_counts(open_chat, client):
    chat = open_chat(client.base_url)
    chat.ask("a\n  b")
    chat.set({"System prompt": "S"})
    chat.button("Retry").click()
    chat.settle()
    assert chat.copied() == "S | a\n  b"
    chat.button("Previous answer").click()
    chat.ask("c")
    assert turns(chat.sent[2])[1:] == [("user", "a\n  b"), ("assistant", "a\n  b"), ("user", "c")]


def test_the_keyboard_is_enough_and_stop_frees_the_slot(open_chat, client):
    chat = open_chat(client.base_url)
    keyboard = chat.page.keyboard
    expect(chat.box).to_be_focused()
    for key in [*"long", "Shift+Enter", "x"]:
        keyboard.press(key)
    chat.box.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    expect(chat.button("Stop")).to_be_hidden()
    keyboard.press("Enter")
    expect(chat.answers).to_have_text(["long\nx"])
    await_load(client, running=1)
    keyboard.press("Escape")
    expect(chat.notes).to_have_text(["Stopped."])
    await_load(client, running=0)

    keyboard.press("Shift+Tab")
    expect(chat.button("Retry")).to_be_focused()
    keyboard.press("Enter")
    await_load(client, running=1)
    expect(chat.box).to_be_focused()
    keyboard.press("Tab")
    keyboard.press("Enter")
    await_load(client, running=0)
    expect(chat.box).to_be_focused()

    chat.button("Settings").press("Enter")
    expect(chat.field("System prompt")).to_be_focused()
    keyboard.press("Escape")
    expect(chat.box).to_be_focused()


def test_the_focus_is_never_lost(open_chat, client):
    def press(name, then):
        chat.button(name).last.press("Enter")
        expect(then).to_be_focused()

    chat = open_chat(client.base_url)
    chat.script("half", ending="length")
    chat.box.fill("one")
    press("Send", then=chat.box)
    chat.settle()
    chat.intercept(status=502)
    press("Continue", then=chat.box)
    press("Try again", then=chat.box)
    chat.settle()
    press("Good answer", then=chat.button("Good answer"))
    press("Correct", then=chat.field("The right answer"))
    chat.page.keyboard.type("!")
    chat.page.keyboard.press("Escape")
    expect(chat.button("Correct")).to_be_focused()
    press("Correct", then=chat.field("The right answer"))
    press("Save", then=chat.button("Correct"))
    expect(chat.answers).to_contain_text(["!"])
    press("Previous answer", then=chat.button("Previous answer"))
    press("New conversation", then=chat.box)
    press("Undo", then=chat.box)
    press("History", then=chat.button("Done"))
    press("Delete “one”", then=chat.box)
    press("Undo", then=chat.box)
    press("Done", then=chat.box)


def test_escape_closes_the_settings_and_only_then_stops(open_chat, client):
    chat = open_chat(client.base_url)
    chat.begin("long")
    expect(chat.answers).to_have_text(["long"])
    chat.button("Settings").click()
    chat.page.keyboard.press("Escape")
    expect(chat.field("Seed")).to_be_hidden()
    assert chat.button("Stop").is_visible() and client.get("/health").json()["running"] == 1
    chat.page.keyboard.press("Escape")
    expect(chat.notes).to_have_text(["Stopped."])


def test_the_model_sees_what_was_stopped(open_chat, client):
    chat = open_chat(client.base_url)
    chat.page.route("**/completions", lambda route: None, times=1)
    for question, shown in [("long ago", [""]), ("and", ["", "long ago | and"])]:  # The first gets no text.
        chat.begin(question)
        expect(chat.answers).to_have_text(shown)
        chat.button("Stop").click()
    expect(chat.notes).to_have_text(["Stopped.", "Stopped."])
    chat.script("Yes")
    chat.ask("go on")
    assert [text for _, text in turns(chat.sent[-1])] == ["long ago", "", "and", "long ago | and", "go on"]


def test_an_answer_at_the_servers_limit_names_the_flag_and_goes_on_in_its_reasoning(open_chat, client):
    chat = open_chat(client.base_url)
    chat.script({"reasoning_content": "Hm"}, ending="length")
    chat.ask("one")
    expect(chat.notes).to_contain_text(["4096 tokens. For longer answers, start “reloom serve” with a higher -max_t"])
    expect(chat.page.locator(".reasoning")).to_be_visible()
    chat.script({"reasoning_content": "m."}, "So")
    chat.button("Continue").click()
    chat.settle()
    assert chat.sent[-1]["messages"][1:] == [{"role": "assistant", "content": "", "reasoning_content": "Hm"}]
    expect(chat.page.locator(".reasoning, .answer")).to_have_text(["Hmm.", "So"])
    expect(chat.button("Continue")).to_be_hidden()


def test_a_model_trained_on_text_continues_it(open_chat):
    with serving(EchoEngine(), template=plain_template("text", tokenizer())) as client:
        chat = open_chat(client.base_url)
        chat.lose_the_clipboard()
        chat.button("Settings").click()
        expect(chat.field("System prompt")).to_be_hidden()
        chat.ask("first")
        chat.intercept(body='data: {"choices": [{"text": "time", "finish_reason": "length"}]}\n\n')
        chat.ask(" a ")
        chat.button("Keep going").click()
        chat.settle()
        assert [request["prompt"] for request in chat.sent] == ["first", " a ", " a time"]
        assert chat.page.locator(".reply").last.text_content() == chat.copied() == " a time a time"


def test_a_wait_is_explained(open_chat):
    engine = EchoEngine()
    engine.warm.clear()
    with serving(engine) as client:
        chat = open_chat(client.base_url)
        chat.begin("hi")
        expect(chat.status).to_contain_text("warming up")
        engine.warm.set()
        expect(chat.answers).to_have_text(["hi"])
        expect(chat.status).to_be_empty()
