"""Choices, patterns, schemas and calls. Most answers here are random walks through the tokens that a job allows."""

import dataclasses
import functools
import io
import json
import math
import random
import re

import numpy as np
import pydantic
import pytest
import sentencepiece

from reloom.cli.main import main
from reloom.config.statements import Config
from reloom.data.examples import Message
from reloom.data.templates import plain_template
from reloom.data.templates.forms import CallForm
from reloom.data.tokenizer import SentencePieceTokenizer
from reloom.errors import UserError
from reloom.evaluation.answers import score_calls
from reloom.generation.engine import Engine
from reloom.generation.generator import Completion, Generator
from reloom.generation.job import Job
from reloom.generation.prompts import Chat, open_prompt
from reloom.generation.replies import CallParser
from reloom.generation.settings import Sampling
from reloom.store.loading import LoadedModel
from tests.data.chat_styles import R1, styled_template
from tests.data.test_chat_templates import with_source
from tests.data.test_tool_calls import BARE, TAGGED
from tests.generation.models import exactly, full_pass_logprobs, lively_model, save, tokenizer
from tests.tiny import tiny_model

QUESTION = [Message("user", "Hi")]
CHOICES = ["the", "the weaver", " wove", 'a/b "\\\n', "한국어 😀", "ﬁ", "<end>", "<|im_end|>"]


class Thread(pydantic.BaseModel, strict=True):
    colour: str = pydantic.Field(max_length=4)
    plies: list[bool] = pydantic.Field(max_length=2)
    length: int = pydantic.Field(ge=1, le=30)


SCHEMA = Thread.model_json_schema()
TOOLS = [
    {"type": "function", "function": {"name": "spin", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "rest"}},
]
SPIN = '{"colour": "}\\"{", "plies": [], "length": 3}'
CALLS = f'<tool_call>\n{{"name": "spin", "arguments": {SPIN}}}\n</tool_call>\n'
CALLS += '<tool_call>\n{"name": "rest", "arguments": {}}\n</tool_call>'


def spaced_template(byte_fallback=True):
    """As SentencePiece is by default: it normalises, and adds a space to every text."""
    model, texts = io.BytesIO(), [f"the weaver {n} wove" for n in range(30)]
    options = {"vocab_size": 300, "hard_vocab_limit": False, "byte_fallback": byte_fallback, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(texts), model_writer=model, **options)
    return plain_template("pairs", SentencePieceTokenizer(model.getvalue()))


TEMPLATES = {
    "own": lambda: plain_template("pairs", tokenizer()),
    "spaced": spaced_template,
    "no bytes": lambda: spaced_template(byte_fallback=False),
    "byte-level": lambda: styled_template("qwen2"),
    "byte fallback": lambda: styled_template("gemma3"),
    "may think": lambda: styled_template("qwen3"),
    "thinks": lambda: with_source(R1, "qwen3"),
    "bare": lambda: with_source(BARE, "llama3"),
    "other form": lambda: with_source(TAGGED, "qwen3"),
}
WALKED = ["own", "spaced", "byte-level", "byte fallback"]


@functools.cache
def weightless(name):
    template = dataclasses.replace(TEMPLATES[name](), knows_tools=True)
    model = tiny_model("gpt2", template.tokenizer.vocab_size, "data.max_length = 2048\n")
    return LoadedModel(model, {}, template, Config(), 0, name)


def allowed(job):
    return np.flatnonzero(np.isfinite(job.params[1].bias)).tolist()


def walks(name, count=15, **settings):
    chance, loaded = random.Random(0), weightless(name)
    prompt = open_prompt(loaded, QUESTION)
    for _ in range(count):
        job = Job(loaded, prompt, Sampling(max_tokens=1500, **settings))
        while not job.finish_reason:
            job.take([chance.choice(allowed(job))])
        assert job.finish_reason == "stop"
        yield job.answer


def write(name, text, prompt=QUESTION, **settings):
    """The job that has written `text` and ended, or None if it was not allowed to."""
    loaded = weightless(name)
    job = Job(loaded, open_prompt(loaded, prompt), Sampling(max_tokens=400, **settings))
    rest, spelt = text.encode(), loaded.tokenizer.token_bytes
    while not job.finish_reason:
        fitting = [i for i in allowed(job) if (rest.startswith(spelt(i)) and spelt(i)) or not (rest or spelt(i))]
        if not fitting:
            return None
        token = max(fitting, key=lambda i: len(spelt(i)))
        job.take([token])
        rest = rest.removeprefix(spelt(token))
    return job


def functions(answer):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in answer.calls]


@pytest.mark.parametrize("name", WALKED)
def test_whatever_a_model_prefers_its_answer_fits(name):
    stop = ["e", '"', " "]
    assert {answer.text for answer in walks(name, 100, choices=CHOICES, stop=stop)} == set(CHOICES)
    pattern = r"[a ]{2}/\d{1,3}(é|\n)?"
    assert all(re.fullmatch(pattern, answer.text) for answer in walks(name, regex=pattern, stop=stop))
    for answer in walks(name, json_schema=SCHEMA, stop=stop):
        assert Thread.model_validate_json(answer.text).model_dump() == json.loads(answer.text)


@pytest.mark.parametrize("name", [*WALKED, "bare"])
def test_a_required_call_fits_its_tool(name):
    answers = list(walks(name, tools=TOOLS, tool_choice="required", stop="\n"))
    assert {answer.text for answer in answers} == {""}
    assert (max(len(answer.calls) for answer in answers) > 1) == (name != "bare")
    for tool, arguments in (pair for answer in answers for pair in functions(answer)):
        assert Thread.model_validate_json(arguments) if tool == "spin" else (tool, arguments) == ("rest", "{}")


@pytest.mark.parametrize(
    "settings",
    [
        {"tool_choice": {"type": "function", "function": {"name": "rest"}}},
        {
            "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}},
            "parallel_tool_calls": False,
        },
    ],
)
def test_one_call_of_one_tool_can_be_demanded(settings):
    assert all(functions(answer) == [("rest", "{}")] for answer in walks("own", 8, tools=TOOLS, **settings))


@pytest.mark.parametrize("name", WALKED)
def test_a_model_that_may_call_writes_text_or_calls_that_fit(name):
    answer = write(name, f"One <moment>.\n{CALLS}", tools=TOOLS, stop=["colour", "_call"]).answer
    assert (answer.text, functions(answer)) == ("One <moment>.", [("spin", SPIN), ("rest", "{}")])
    assert write(name, "Plain text. More", tools=TOOLS, stop=".").answer == ("", "Plain text", [])
    for wrong in (CALLS.replace("rest", "nap"), CALLS.replace("3}", "31}"), CALLS[:-1]):
        assert write(name, wrong, tools=TOOLS) is None


def test_with_a_schema_too_the_answer_is_a_call_or_fits():
    settings = {"tools": TOOLS, "json_schema": {"type": "object"}}
    assert len(write("own", CALLS, **settings).answer.calls) == 2
    assert write("own", '{"a": "<tool_call>"}', **settings).answer == ("", '{"a": "<tool_call>"}', [])
    assert write("own", "Text", **settings) is None


@pytest.mark.parametrize(
    ("schema", "is_open"),
    [
        ({"properties": {"a": {}}}, False),
        ({"anyOf": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"properties": {"a": {}}}}}, False),
        ({"properties": {}}, True),
        ({"properties": {"a": {}}, "additionalProperties": True}, True),
        ({"properties": {"a": {}}, "required": ["b"]}, True),
        ({"allOf": [{"$ref": "#/$defs/a"}, {"required": ["b"]}], "$defs": {"a": {"properties": {"a": {}}}}}, True),
    ],
)
def test_an_object_gets_only_its_listed_properties_unless_its_schema_wants_more(schema, is_open):
    assert bool(write("own", '{"a": 1, "b": 2}', json_schema=schema)) == is_open
    assert is_open or write("own", '{"a":1}', json_schema=schema)


def test_a_bare_call_counts_only_at_the_start():
    call = '{"name": "rest", "arguments": {}}'
    assert functions(write("bare", call, tools=TOOLS).answer) == [("rest", "{}")]
    assert write("bare", f"Say {call}", tools=TOOLS).answer == ("", f"Say {call}", [])
    assert write("bare", '{"a": 1}', tools=TOOLS).answer.text == '{"a": 1}'


def test_a_form_that_is_not_known_stays_text_and_cannot_be_demanded():
    assert write("other form", "<call>rest{}</call>", tools=TOOLS).answer.text == "<call>rest{}</call>"
    with pytest.raises(UserError, match="cannot enforce"):
        write("other form", "", tools=TOOLS, tool_choice="required")


def test_what_cannot_be_enforced_in_a_tool_is_let_go_unless_it_is_strict():
    function = {"name": "rest", "parameters": {"properties": {"a": {"type": "float"}}}}
    assert write("own", '<tool_call>\n{"name": "rest", "arguments": {"a": 1}}\n</tool_call>', tools=[function])
    with pytest.raises(UserError, match="cannot enforce the tools: Invalid type: float"):
        write("own", "", tools=[function | {"strict": True}])


def test_reasoning_is_free_and_comes_apart():
    thought = "Not <tool_call> yet.\n</think>\n\n"
    assert write("thinks", f"{thought}yes", choices=["yes"]).answer == ("Not <tool_call> yet.", "yes", [])
    assert write("thinks", "yes", choices=["yes"]) is None
    assert write("may think", f"<think>\n{thought}{SPIN}", json_schema=SCHEMA).answer.text == SPIN
    assert write("may think", SPIN, json_schema=SCHEMA).answer == ("", SPIN, [])
    assert write("may think", "<think>", regex=".+") is None
    assert len(write("may think", f"<think>\n{thought}{CALLS}", tools=TOOLS).answer.calls) == 2
    for name, variables in (("byte-level", {}), ("may think", {"enable_thinking": False})):
        assert write(name, f"<think>\n{thought}yes", Chat(QUESTION, variables), choices=["yes"]) is None


@pytest.mark.parametrize("name", ["spaced", "may think"])
def test_an_answer_that_is_continued_fits_as_a_whole(name):
    prompt = Chat(QUESTION, {}, begun=Message("assistant", "the"))
    assert write(name, " weaver", prompt, choices=["the weaver", "wove"]).answer.text == " weaver"
    with pytest.raises(UserError, match="to be continued does not fit"):
        write(name, "", prompt, choices=["wove"])


def test_an_answer_that_cannot_be_finished_does_not_end_normally():
    job = write("no bytes", "the", choices=["the 한", "wove"]) or write("no bytes", "the ", choices=["the 한", "wove"])
    assert job.finish_reason == "length" and job.failure


def chain(length):
    links = {str(n): {"items": {"$ref": f"#/d/{n + 1}"}} for n in range(length)}
    return {"$ref": "#/d/0", "d": links | {str(length): {}}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"choices": "yes"}, "a list of strings"),
        ({"choices": ["a"], "regex": "a"}, "Give only one"),
        ({"choices": [f"{n:030}" for n in range(9000)]}, "limit is 262,144"),
        ({"regex": "(a"}, "cannot enforce regex: unclosed group"),
        ({"regex": r"[^\s\S]"}, "no text fits"),
        ({"regex": "a?" * 3000}, "limit is 4,096"),
        ({"regex": "x|(a{1000}){1000}"}, "repeats ask for over"),
        ({"json_schema": {"items": {"pattern": "(a{1000}){1000}"}}}, "repeats ask for over"),
        ({"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "does not fetch"),
        ({"json_schema": {"const": {1}}}, "is not JSON"),
        ({"json_schema": {"enum": list(range(9000))}}, "limit is 32,768"),
        ({"json_schema": chain(600)}, "limit is 1,000"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "nap"}}}, "not in tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "is unknown"),
    ],
)
def test_a_bad_constraint_is_refused(settings, message):
    with pytest.raises(UserError, match=message):
        write("own", "", **settings)


def test_calls_are_the_same_wherever_the_text_is_cut():
    chance, text = random.Random(0), f"a <tool\n\n{CALLS}"
    for _ in range(300):
        cuts, parser = sorted(chance.choices(range(len(text)), k=12)), CallParser(CallForm(), follows_text=True)
        parts = [parser.push(text[a:b], b is None) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        calls = [[piece["function"] for _, pieces in parts for piece in pieces if piece["index"] == n] for n in (0, 1)]
        assert "".join(said for said, _ in parts) == "a <tool"
        assert [(call[0]["name"], "".join(x["arguments"] for x in call)) for call in calls] == [
            ("spin", SPIN),
            ("rest", "{}"),
        ]


def test_call_accuracy_counts_calls_with_the_right_name_and_arguments():
    spin, rest = CALLS.split("\n<tool_call>")[0], CALLS[CALLS.rindex("<tool_call>") :]
    reordered = spin.replace(SPIN, json.dumps(json.loads(SPIN), sort_keys=True, separators=(",", ":")))
    for given, expected, accuracy in (
        ([f"Wait.\n{rest}\n{reordered}", "Hello"], [CALLS, "Hi"], 1),
        ([CALLS.replace("3}", "4}")], [CALLS], 1 / 2),
        ([f"{rest}\n{rest}", rest, "No", spin[:50]], [rest, "Hi", rest, spin], 1 / 5),
    ):
        assert score_calls(given, expected, CallForm()) == {"call_accuracy": accuracy}
    assert score_calls([CALLS], ["Hi"], CallForm()) == {}


def test_constrained_jobs_share_a_batch_with_others_and_no_setting_breaks_their_fit():
    model = lively_model()
    against = {"repetition_penalty": 50, "frequency_penalty": 2, "logit_bias": {2: 100}, "top_k": 2, "min_p": 0.9}
    work = [
        {"json_schema": SCHEMA, "max_tokens": 200, **against},
        exactly(30),
        {"choices": CHOICES, "ignore_eos": True},
        {"regex": "a{70}b?", "temperature": 0},  # Past the window.
    ]
    engine = Engine(model.loaded)
    jobs = [engine.submit("the weaver", Sampling(seed=1, **settings)) for settings in work]
    while engine.active:
        engine.step()
    assert [job.finish_reason for job in jobs] == ["stop", "length", "stop", "stop"]
    assert Thread.model_validate_json(jobs[0].text) and jobs[2].text in CHOICES and jobs[3].text.startswith("a" * 70)
    assert [job.text for job in jobs] == ["".join(model.stream("the weaver", seed=1, **given)) for given in work]
    assert model.generate("the weaver", json_schema=SCHEMA, max_tokens=3).finish_reason == "length"


def test_the_probability_of_a_choice_is_among_the_choices():
    model = lively_model()
    done = model.generate("the", choices=["XQ", "XZ", "Y"], logprobs=5, logit_bias={tokenizer().encode("X")[0]: 100})
    (x, y, q, z), frame = tokenizer().encode("XYQZ"), model.loaded.template.frame("the").ids
    first, second = np.exp(full_pass_logprobs(model.loaded, [*frame, x])[-2:])
    expected = first[x] / (first[x] + first[y]) * second[done.tokens[1]] / (second[q] + second[z])
    assert math.exp(sum(entry.logprob for entry in done.logprobs)) == pytest.approx(expected, rel=1e-4)
    assert {entry.text for entry in done.logprobs[1].top} == {"Q", "Z"}


def test_the_commands_take_each_constraint(tmp_path, capsys):
    command = ["generate", "-dir", save(lively_model(), tmp_path / "model"), "-prompt", "the", "-seed", "1"]
    (schema := tmp_path / "schema.json").write_text(json.dumps({"enum": [[1], None]}), encoding="utf-16")
    for flags, fitting in (
        (["-choices", "a b", "c"], "a b|c"),
        (["-regex", r"\d{3}"], r"\d{3}"),
        (["-json_schema", str(schema)], r"\[1\]|null"),
    ):
        assert main([*command, *flags]) == 0 and re.fullmatch(fitting, capsys.readouterr().out[:-1])
    schema.write_text("{'type': 'object'}")
    assert main([*command, "-json_schema", str(schema)]) == 2 and "is not JSON" in capsys.readouterr().err


def test_in_a_chat_the_lines_after_calls_are_their_results(tmp_path, monkeypatch, capsys):
    shown, answers = [], iter([CALLS, "Done", "Hello"])

    def chat(self, messages, tools, **settings):
        shown.append([(message.role, message.content) for message in messages])
        _, text, calls = write("own", next(answers), tools=tools).answer
        return Completion("", text, [], "tool_calls" if calls else "stop", tool_calls=calls)

    monkeypatch.setattr(Generator, "chat", chat)
    (tools := tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    model = lively_model(extra="data.max_length = 512\n")
    command = ["chat", "-dir", save(model, tmp_path / "model"), "-tools", str(tools)]
    assert main([*command, *(f"-prompt={line}" for line in ("Spin", "1", "2", "Hi"))]) == 0
    assert capsys.readouterr().out == f"spin({SPIN})\nrest({{}})\nDone\nHello\n"
    assert shown[1] == [("user", "Spin"), ("assistant", ""), ("tool", "1"), ("tool", "2")]
    assert shown[2][-2:] == [("assistant", "Done"), ("user", "Hi")]
    tools.write_text('[{"function": {}}]')
    assert main(command) == 2 and "each have a name" in capsys.readouterr().err
