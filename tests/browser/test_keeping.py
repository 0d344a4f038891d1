"""What the browser keeps, and the training data that it makes of marks and corrections."""

import json

import pytest

from reloom.data.corpus import Corpus
from reloom.data.notes import Notes
from reloom.data.options import FEEDBACK, DataOptions
from tests.browser.browsers import turns

pytestmark = pytest.mark.integration
expect = pytest.importorskip("playwright.sync_api").expect

RIGHT = 'Paris, "France"\u2028안녕'


def listed(chat):
    chat.button("History").click()
    return chat.page.locator("[data-action=open]")


def download(chat, objective, folder):
    with chat.page.expect_download() as started:
        chat.page.get_by_role("button", name=objective).click()
    started.value.save_as(path := folder / started.value.suggested_filename)
    return path, [json.loads(line) for line in path.read_bytes().splitlines()]


def examples(path):
    return list(Corpus(str(path), DataOptions(feedback=FEEDBACK.get(path.stem, ""))).read(Notes()))


def test_two_tabs_lose_nothing(open_chat, client):
    older = open_chat(client.base_url)
    older.ask("one")
    newer = older.new_tab()
    newer.ask("two")
    expect(older.questions).to_have_text(["one", "two"])
    newer.button("New conversation").click()
    newer.ask("other")
    older.ask("three")
    listed(newer).first.click()
    expect(newer.questions).to_have_text(["one", "two", "three"])

    older.button("Correct").last.click()  # While it is busy, the two go different ways.
    newer.ask("four")
    older.field("The right answer").last.fill("Mine")
    older.button("Save").click()
    newer.page.close()
    older.page.reload()
    expect(older.answers.last).to_have_text("Mine")
    expect(conversations := listed(older)).to_have_text(["one", "one", "other"])
    conversations.nth(1).click()
    expect(older.questions).to_have_text(["one", "two", "three", "four"])


def test_leaving_a_conversation_that_there_is_no_room_for_loses_nothing(open_chat, client):
    chat = open_chat(client.base_url)
    chat.ask("one")
    chat.page.evaluate("() => { window.set = Storage.prototype.setItem; Storage.prototype.setItem = null; }")
    chat.ask("two")
    chat.button("New conversation").click()
    expect(chat.status).to_contain_text("storage is full")
    chat.ask("other")
    listed(chat).get_by_text("one").click()
    expect(chat.questions).to_have_text(["one", "two"])
    chat.page.evaluate("() => { Storage.prototype.setItem = window.set; }")
    chat.page.reload()
    expect(chat.questions).to_have_text(["one", "two"])
    expect(listed(chat)).to_have_text(["one", "other"])


def test_kto_has_the_servers_system_prompt_and_does_not_punish_reasoning(open_chat, client, tmp_path):
    chat, cards = open_chat(client.base_url), client.get("/v1/models").json()
    cards["data"][0]["reloom"]["system"] = "Be brief."
    chat.page.route("**/models", lambda route: route.fulfill(json=cards))
    chat.script({"reasoning_content": "Hm"}, "Lyon")
    chat.ask("Capital?")
    chat.correct("Paris")
    chat.button("History").click()
    _, rows = download(chat, "kto", tmp_path)
    assert [row["completion"] for row in rows] == [[{"role": "assistant", "content": x}] for x in ("Lyon", "Paris")]
    assert rows[0]["prompt"][0] == {"role": "system", "content": "Be brief."}


def test_conversations_of_the_last_release_open(open_chat, client, tmp_path):
    def item(question):
        answers = [{"text": "First", "ending": "stop", "tokens": 1, "seconds": "0.1"}, {"text": "", "ending": "cut"}]
        exchanges = [{"question": question, "answers": answers, "shown": 0}]
        return {"reloom / chat tiny": json.dumps({"exchanges": exchanges, "settings": {"system": "S"}, "draft": "d"})}

    chat = open_chat(client.base_url)
    chat.page.goto(f"{client.base_url}/icon.svg")
    store = "([tab, latest]) => { sessionStorage.clear(); Object.assign(sessionStorage, tab); "
    chat.page.evaluate(store + "Object.assign(localStorage, latest); }", [item("this tab's"), item("another's")])
    chat.page.goto(str(client.base_url))
    expect(chat.questions).to_have_text(["this tab's"])
    expect(chat.box).to_have_value("d")
    chat.button("Good answer").click()
    chat.page.reload()
    expect(listed(chat)).to_have_text(["this tab's", "another's"])
    (row,) = download(chat, "sft", tmp_path)[1]
    assert turns(row) == [("system", "S"), ("user", "this tab's"), ("assistant", "First")]


def test_marks_and_corrections_download_as_training_data(open_chat, client, tmp_path):
    def ask(question, answer, mark=None, **ending):
        chat.script(answer, **ending)
        chat.ask(question)
        if mark:
            chat.button(f"{mark} answer").last.click()

    chat = open_chat(client.base_url)
    chat.set({"System prompt": "Be brief."})
    ask("Hi", "Hello", "Good")
    ask("Capital?", "Lyon")
    ask("Sure?", "Unmarked")
    ask("Thanks", "Welcome", "Good")
    chat.correct(RIGHT, 1)
    chat.button("New conversation").click()
    chat.set({"System prompt": ""})
    ask("Count", "1 1 1", "Bad", ending="length")
    expect(chat.button("Good answer")).to_be_hidden()
    chat.button("New conversation").click()
    ask("Count", "1 1 1", "Good")  # The same answer is bad elsewhere.
    chat.script("1 2 3")
    chat.button("Retry").click()
    chat.settle()
    chat.button("Good answer").click()
    chat.page.reload()
    expect(chat.button("Good answer")).to_have_attribute("aria-pressed", "true")
    chat.button("History").click()
    (sft, _), (kto, _), (dpo, pairs) = (download(chat, name, tmp_path) for name in ("sft", "kto", "dpo"))

    read = [example.messages for example in examples(sft)]
    assert [[turn.content for turn in messages if turn.scored] for messages in read] == [
        ["Hello", "Welcome"],
        [RIGHT],
        ["1 2 3"],
    ]
    assert [turn.content for turn in read[0]][:5] == ["Be brief.", "Hi", "Hello", "Capital?", "Lyon"]
    labels = {example.texts[-1]: example.feedback.label for example in examples(kto) if example.feedback}
    assert labels == {"Hello": True, "Lyon": False, RIGHT: True, "Welcome": True, "1 1 1": False, "1 2 3": True}
    found = [(*one.texts[-2:], one.feedback.rejected.content) for one in examples(dpo) if one.feedback]
    assert found == [("Capital?", RIGHT, "Lyon"), ("Count", "1 2 3", "1 1 1")]
    assert pairs[1]["chosen"] == [{"role": "assistant", "content": "1 2 3"}]

    chat.button("Delete “Hi”").click()
    assert len(download(chat, "dpo", tmp_path)[1]) == 1
    chat.button("Undo").click()
    assert download(chat, "dpo", tmp_path)[1] == pairs
