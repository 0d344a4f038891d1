"""`response_format` and tools, through the official client."""

import contextlib
import threading

import openai
import pytest

from reloom.generation import constraints
from reloom.generation.engine import Engine
from reloom.generation.prompts import open_prompt
from tests.generation.models import lively_model
from tests.generation.test_constraints import CALLS, SPIN, TOOLS, Thread, weightless
from tests.serving.servers import PATIENCE, EchoEngine, EchoPrompt, complete, serving

ASKED = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}


class Scripted(EchoEngine):
    def __init__(self, loaded, answer):
        super().__init__()
        self.loaded, self.answer, self.prompts = loaded, answer, []

    def open(self, prompt):
        return open_prompt(self.loaded, prompt)

    def submit(self, prompt, sampling):
        self.prompts.append(prompt.text)
        return super().submit(EchoPrompt(self.answer), sampling)


@contextlib.contextmanager
def chatting(engine, template):
    direct = openai.DefaultHttpxClient(trust_env=False, verify=False)
    with (
        serving(engine, template=template, slots=1) as http,
        openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="-", max_retries=0, http_client=direct) as client,
    ):
        yield client.chat.completions, http


@pytest.fixture(scope="module")
def scripted():
    engine = Scripted(weightless("may think"), f"<think>\nHm.\n</think>\n\nWait.\n{CALLS}")
    with chatting(engine, engine.loaded.template) as (chat, http):
        yield engine, chat, http


def test_calls_come_whole_or_streamed_and_can_be_sent_back(scripted):
    engine, chat, _ = scripted
    whole = chat.create(**ASKED, tools=TOOLS).choices[0]
    with chat.stream(**ASKED, tools=TOOLS) as stream:
        streamed = stream.get_final_completion().choices[0]
    for choice in (whole, streamed):
        message, calls = choice.message, choice.message.tool_calls
        assert (choice.finish_reason, message.reasoning_content, message.content) == ("tool_calls", "Hm.", "Wait.")
        assert [(call.function.name, call.function.arguments) for call in calls] == [("spin", SPIN), ("rest", "{}")]
        assert calls[0].id != calls[1].id and calls[0].type == "function"
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Done"} for call in whole.message.tool_calls]
    chat.create(model="tiny", messages=[*ASKED["messages"], whole.message, *results], tools=TOOLS, tool_choice="none")
    assert f"Wait.\n{CALLS}" in engine.prompts[-1] and engine.prompts[-1].count("<tool_response>\nDone") == 2
    assert "<tools>" in engine.prompts[0] and "<tools>" not in engine.prompts[-1]


def test_functions_are_answered_in_their_own_form(scripted):
    choice = scripted[1].create(**ASKED, functions=[tool["function"] for tool in TOOLS]).choices[0]
    assert (choice.finish_reason, choice.message.function_call.arguments) == ("function_call", SPIN)
    assert not scripted[0].submitted[-1].sampling.parallel_tool_calls


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}}, "response_format"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "regex"),
        ({"regex": "(a{999}){999}"}, "regex"),
        ({"tools": [{"name": f"f{n}"} for n in range(129)]}, "tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "nap"}}}, "tool_choice"),
    ],
)
def test_a_bad_constraint_is_a_400_even_for_a_stream(options, param, scripted):
    response = scripted[2].post("/v1/chat/completions", json=ASKED | options | {"stream": True})
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_a_slow_compilation_holds_up_no_other_request(scripted, monkeypatch):
    http, compile_now, begun, may_end = scripted[2], constraints._compiled, threading.Event(), threading.Event()
    monkeypatch.setattr(
        constraints, "_compiled", lambda *x: begun.set() or (may_end.wait(PATIENCE) and compile_now(*x))
    )
    slow = threading.Thread(target=complete, args=(http, "Hi"), kwargs={"regex": "a"})
    slow.start()
    assert begun.wait(PATIENCE) and complete(http, "Hi").status_code == 200 and slow.is_alive()
    may_end.set()
    slow.join()


def test_a_model_that_learnt_nothing_fits_a_format_and_calls_only_if_it_must():
    model, settings = lively_model(), {"seed": 1, "max_tokens": 300}
    with chatting(Engine(model.loaded, slots=1), model.loaded.template) as (chat, http):
        parsed = chat.parse(**ASKED, **settings, response_format=Thread, stop='"').choices[0].message
        with chat.stream(**ASKED, **settings, response_format=Thread) as stream:
            assert stream.get_final_completion().choices[0].message.parsed == parsed.parsed
        assert isinstance(parsed.parsed, Thread)
        assert complete(http, "Hi", response_format={"type": "json_object"}).json()["choices"][0]["text"][0] == "{"
        assert complete(http, "Hi", choices=["left"]).json()["choices"][0]["text"] == "left"
        plain, offered = (chat.create(**ASKED, **settings, **more).choices[0] for more in ({}, {"tools": TOOLS}))
        assert plain == offered
        named = {"type": "function", "function": {"name": "spin"}}
        message = chat.create(**ASKED, **settings, tools=TOOLS, tool_choice=named).choices[0].message
    (call,) = message.tool_calls
    assert message.content is None and Thread.model_validate_json(call.function.arguments)
    (own,) = model.chat(ASKED["messages"], **settings, tools=TOOLS, tool_choice=named).tool_calls
    assert own["function"] == call.function.model_dump()
