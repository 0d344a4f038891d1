"""What a chat request may say of its framing, and how reasoning comes back, through the official client."""

import dataclasses
import random

import openai
import pytest

import reloom
from reloom.generation.engine import Engine
from reloom.generation.replies import ReasoningParser
from tests.data.chat_styles import R1, styled_template
from tests.data.test_chat_templates import with_source
from tests.data.test_tool_calls import TOOLS, called
from tests.formats.samples import family_bundle
from tests.serving.servers import EchoEngine, EchoPrompt, serving

QUESTION = {"role": "user", "content": "Hi"}
ASKED = "<|im_start|>user\nHi<|im_end|>\n"
HEADER = "<|im_start|>assistant\n"


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("options") / "bundle"
    extra = "sizes.n_layers = 1\ndata.max_length = 512"
    return reloom.load(family_bundle(folder, "qwen2", extra, styled_template("qwen3"))).loaded


class Scripted(EchoEngine):
    """Frames prompts as the real engine does, and answers each with the same text."""

    def __init__(self, loaded, answer):
        super().__init__()
        self.open, self.answer, self.prompts = Engine(loaded).open, answer, []

    def submit(self, prompt, sampling):
        self.prompts.append(prompt)
        return super().submit(EchoPrompt(self.answer), sampling)


@pytest.fixture
def ask(loaded):
    def ask(messages=(QUESTION,), answer="Yes", template=None, **options):
        """The prompt and the settings that the model got, and what the client got."""
        template = template or loaded.template
        engine = Scripted(dataclasses.replace(loaded, template=template), answer)
        direct = openai.DefaultHttpxClient(trust_env=False, verify=False)
        with (
            serving(engine, template=template) as http,
            openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="-", max_retries=0, http_client=direct) as client,
        ):
            request = {"model": "tiny", "messages": messages, "extra_body": options}
            message = client.chat.completions.create(**request).choices[0].message
            deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**request, stream=True)]
        said = tuple(getattr(message, name, "") for name in ("reasoning_content", "content"))
        assert said == tuple(
            "".join(getattr(d, name, "") or "" for d in deltas) for name in ("reasoning_content", "content")
        )
        return engine.prompts[0].text, engine.submitted[0].sampling, said

    return ask


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({"add_generation_prompt": False}, ""),
        ({"chat_template_kwargs": {"enable_thinking": False, "messages": []}}, f"{HEADER}<think>\n\n</think>\n\n"),
        ({"reasoning_effort": "none"}, f"{HEADER}<think>\n\n</think>\n\n"),
    ],
)
def test_a_request_changes_the_framing(options, ending, ask):
    assert ask(**options)[0] == ASKED + ending


def test_an_effort_turns_thinking_on_and_reasoning_comes_apart(ask, loaded):
    template = dataclasses.replace(loaded.template, thinks=False)
    prompt, sampling, said = ask(
        answer="<think>\nHm.\n\nSo.\n</think>\n\nYes", template=template, reasoning_effort="low"
    )
    assert (prompt, sampling.max_tokens, said) == (ASKED + HEADER, 4096, ("Hm.\n\nSo.", "Yes"))


def test_reasoning_that_the_prompt_opens_comes_apart_or_is_closed(ask):
    template = with_source(R1, "qwen3")
    assert ask(answer="Hm.\n</think>\n\nYes", template=template)[2] == ("Hm.", "Yes")
    prompt, _, said = ask(template=template, reasoning_effort="none")
    assert prompt.endswith("<think>\n\n</think>\n\n") and said == ("", "Yes")


@pytest.mark.parametrize(
    ("begun", "shown", "said"),
    [("It is", "<think>\n\n</think>\n\nIt is", ("", " so")), ("<think>\nIt is", "<think>\nIt is", (" so", ""))],
)
def test_a_final_message_is_continued(begun, shown, said, ask):
    messages = [QUESTION, {"role": "assistant", "content": begun}]
    assert ask(messages, " so", continue_final_message=True)[::2] == (ASKED + HEADER + shown, said)


def test_only_an_answer_can_be_continued(ask):
    with pytest.raises(openai.BadRequestError, match="assistant's turn"):
        ask(continue_final_message=True)


def test_calls_results_and_refusals_reach_the_model(ask, loaded):
    messages = [
        QUESTION,
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "I will not."}]},
        QUESTION,
        {"role": "assistant", "function_call": called('{"day":2}')["tool_calls"][0]["function"]},
        {"role": "function", "name": "tide", "content": "14"},
    ]
    prompt, sampling, _ = ask(messages, tools=TOOLS, max_tokens=10**6)
    assert sampling.max_tokens == 4096 and prompt == (
        f"{ASKED}{HEADER}I will not.<|im_end|>\n{ASKED}{HEADER}<tool_call>\n"
        f'{{"name": "tide", "arguments": {{"day": 2}}}}\n'
        f"</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\n14\n</tool_response><|im_end|>\n{HEADER}"
    )
    assert "<tools>" in ask(template=dataclasses.replace(loaded.template, knows_tools=True), tools=TOOLS)[0]


def test_reasoning_is_told_apart_wherever_the_text_is_cut():
    chance = random.Random(0)
    for _ in range(2000):
        text = "".join(chance.choices(["<think>", "</think>", "\n", " ", "a", "<", "</th"], k=chance.randrange(8)))
        is_thinking, cuts = chance.random() < 0.3, sorted(chance.choices(range(len(text) + 1), k=4))
        parser, pieces = (
            ReasoningParser(is_thinking),
            [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)],
        )
        parts = [parser.push(piece, is_last=index == 4) for index, piece in enumerate(pieces)]
        assert tuple(map("".join, zip(*parts, strict=True))) == ReasoningParser(is_thinking).push(text, is_last=True)
