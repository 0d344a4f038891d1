"""How the page shows an answer: Markdown, reasoning and tool calls."""

import json

import pytest

from tests.browser.browsers import PHONE
from tests.generation.test_constraints import CALLS, SPIN, TOOLS, weightless
from tests.serving.servers import serving
from tests.serving.test_constraints import Scripted

pytestmark = pytest.mark.integration
expect = pytest.importorskip("playwright.sync_api").expect

CODE = 'if a < b:\n\tprint("<b>&amp;</b>")' + "  # Wide." * 30
MARKDOWN = f"""long **bold** and `code`

| Name | Count |
|---|--:|
| {"wide " * 3 + "w" * 90} | 2 |

1. [A link](https://example.com/a)
   - Within

```python
{CODE}"""
HOSTILE = [
    "<script>alert(1)</script><img src=/x onerror=alert(1)> &lt;",
    "![tracker](http://127.0.0.1/x.png) ![](data:image/png;base64,AAAA)",
    "[a](javascript:alert(1)) [b](JaVaScRiPt&#58;alert(1)) <javascript:alert(1)> [c](/health) [d](data:text/html,x)",
]


def test_markdown_is_drawn_while_it_streams_and_fits_a_phone(open_chat, client):
    chat = open_chat(client.base_url, **PHONE, permissions=["clipboard-read", "clipboard-write"])
    chat.begin(MARKDOWN)
    part = chat.answers.locator
    expect(part("pre code")).to_have_text(CODE)
    expect(part("strong, p code, th, td.right, ol ul li, .language")).to_have_text(
        ["bold", "code", "Name", "Count", "2", "Within", "python"]
    )
    expect(part("a")).to_have_attribute("href", "https://example.com/a")
    assert chat.page.evaluate("[document.body, scroller].every((e) => e.scrollWidth <= e.clientWidth)")
    chat.lose_the_clipboard()
    assert chat.copied("Copy code") == CODE and chat.button("Stop").is_visible()


def test_html_images_and_scripted_links_stay_text(open_chat, client):
    chat = open_chat(client.base_url)
    chat.ask("\n\n".join([*HOSTILE, "---"]))
    expect(chat.answers.locator("hr")).to_have_count(1)
    assert chat.answers.locator("*").all_text_contents() == [*HOSTILE, ""]


def test_text_is_shown_as_written_if_it_cannot_be_parsed(open_chat, client):
    chat = open_chat(client.base_url)
    chat.page.route("**/markdown", lambda route: route.abort())
    chat.ask("**a**\n\n- b")
    assert chat.answers.text_content() == "**a**\n\n- b"


def test_reasoning_is_folded_away_as_text_and_is_not_sent_back(open_chat, client):
    chat = open_chat(client.base_url)
    chat.ask(f"<think>{HOSTILE[0]}</think>So")
    expect(reasoning := chat.page.locator(".reasoning")).to_be_hidden()
    chat.page.get_by_text("Reasoning").click()
    assert reasoning.inner_text() == HOSTILE[0]
    chat.ask("And?")
    assert chat.sent[-1]["messages"][1] == {"role": "assistant", "content": "So"}


def test_tool_calls_are_shown_and_take_their_results(open_chat):
    engine = Scripted(weightless("may think"), CALLS)
    with serving(engine, template=engine.loaded.template) as client:
        chat = open_chat(client.base_url)
        chat.set({"Tools": "{}"})
        chat.ask("Spin")
        expect(chat.alert).to_contain_text("Tools must be a JSON list")
        chat.field("Tools").fill(json.dumps(TOOLS))
        chat.ask("Spin")
        calls = chat.page.get_by_role("group", name="Tool call")
        expect(calls.locator(".name, .arguments")).to_have_text(["spin", SPIN, "rest", "{}"])
        expect(chat.page.locator(".answer, .note")).to_have_text(["", ""])
        calls.get_by_role("textbox").first.fill("Spun at noon")
        chat.page.reload()
        engine.answer = "Done"
        chat.button("Send results").click()
        expect(chat.answers.last).to_have_text("Done")
    _, asked, *results = chat.sent[-1]["messages"]
    assert [turn["tool_call_id"] for turn in results] == [call["id"] for call in asked["tool_calls"]]
    assert "Spun at noon" in engine.prompts[-1] and chat.sent[-1]["tools"] == TOOLS
