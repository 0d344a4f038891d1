"""The tokenizer routes, as lm-evaluation-harness uses them."""

import jinja2
import pytest

from reloom.data.examples import as_messages
from reloom.data.templates.plain import RoleTemplate
from tests.data.chat_styles import styled_template
from tests.generation.models import tokenizer
from tests.serving.servers import EchoEngine, serving

MESSAGES = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(["한", "a", "b"])]


@pytest.mark.parametrize("style", ["own", "gemma3"])
def test_a_client_can_frame_a_conversation_as_the_server_does(style):
    template = RoleTemplate(tokenizer(), system="S") if style == "own" else styled_template(style)
    special = template.tokenizer.special
    with serving(EchoEngine(), template=template) as client:

        def tokenize(text, **options):
            return client.post("/tokenize", json={"prompt": text, **options}).json()["tokens"]

        info = client.get("/tokenizer_info").json()
        assert [tokenize(info[name]) for name in ("bos_token", "eos_token")] == [[special.start], [special.end]]
        text = jinja2.Template(info["chat_template"]).render(messages=MESSAGES, add_generation_prompt=True)
        assert tokenize(text) == template.frame(as_messages(MESSAGES)).ids
        assert client.post("/detokenize", json={"tokens": tokenize(text)}).json() == {"prompt": text}
        assert tokenize("the", add_special_tokens=True) == template.with_kind("text").frame("the").ids
        assert tokenize("") == []
        for body in ({"tokens": [-1]}, {"tokens": [10**30]}, {"tokens": "a"}, {}):
            assert client.post("/detokenize", json=body).json()["error"]["param"] == "tokens"
