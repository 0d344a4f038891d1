"""Tools, calls and reasoning, from a file to the ids. The templates are model-written, after Qwen3's and Llama 3's."""

import json

import numpy as np
import pytest

from reloom.data.answers import answers
from reloom.data.options import DataOptions, TokenizerOptions
from reloom.data.prepare import prepare
from reloom.data.truncation import Splitter
from tests.data.chat_styles import model_files, styled_template
from tests.data.test_chat_templates import HOSTILE, with_source
from tests.data.test_readers import jsonl

TAGGED = r"""{%- set asked = namespace(at=0) %}
{%- for turn in messages %}{% if turn.role == 'user' %}{% set asked.at = loop.index %}{% endif %}{% endfor %}
{%- for tool in tools or [] %}{{ '<|im_start|>tool\n' + tool | tojson + '<|im_end|>\n' }}{% endfor %}
{%- for turn in messages %}
    {{- '<|im_start|>' + turn.role + '\n' }}
    {%- if loop.index > asked.at and turn.role == 'assistant' and (loop.last or turn.reasoning_content) %}
        {{- '<think>\n' + turn.reasoning_content | default('') + '\n</think>\n\n' }}
    {%- endif %}
    {{- turn.content }}
    {%- for call in turn.tool_calls or [] %}
        {{- ('\n' if turn.content or not loop.first else '') + '<call>' + call.function.name }}
        {{- call.function.arguments | tojson + '</call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' + ('<think>\n\n</think>\n\n' if enable_thinking is false else '') }}
{%- endif %}"""
BARE = r"""{{ bos_token }}{% for tool in tools or [] %}{{ tool | tojson(indent=4) }}{% endfor %}
{%- for turn in messages %}
    {{- '<|start_header_id|>' + turn.role + '<|end_header_id|>\n\n' }}
    {{- (turn.tool_calls[0].function | tojson if 'tool_calls' in turn else turn.content | trim) + '<|eot_id|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\n\n' }}{% endif %}"""
TEMPLATES = {"qwen3": TAGGED, "llama3": BARE}

TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"day": {"maximum": 7}}}}]
SPELT = '{"name": "tide", "arguments": {"day": 2}}'


def called(arguments, content=None, **more):
    call = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call], **more}


def openai(call):
    result = {"role": "tool", "tool_call_id": "c1", "content": '{"at": 14}'}
    turns = [{"role": "user", "content": "When?"}, call, result, {"role": "assistant", "content": "Two."}]
    return {"messages": turns, "tools": TOOLS}


def in_parts(key, roles, call, result):
    parts = [{"text": "When?"}, call, result, {"text": "Two."}]
    return {"messages": [{"role": roles[i % 2], key: [part]} for i, part in enumerate(parts)], "tools": TOOLS}


SPEAKERS = ("human", "function_call", "observation", "gpt")
SAME_CALL = {
    "openai": openai(called('{"day": 2}')),
    "hugging face": openai(called({"day": 2}, "")),
    "legacy": openai({"role": "assistant", "function_call": {"name": "tide", "arguments": '{"day": 2}'}}),
    "sharegpt": {
        "conversations": [
            {"from": role, "value": text}
            for role, text in zip(SPEAKERS, ["When?", SPELT, '{"at": 14}', "Two."], strict=True)
        ],
        "tools": json.dumps(TOOLS),
    },
    "anthropic": in_parts(
        "content",
        ("user", "assistant"),
        {"type": "tool_use", "id": "c1", "name": "tide", "input": {"day": 2}},
        {"type": "tool_result", "tool_use_id": "c1", "content": '{"at": 14}'},
    ),
    "gemini": in_parts(
        "parts",
        ("user", "model"),
        {"functionCall": {"name": "tide", "args": {"day": 2}}},
        {"functionResponse": {"name": "tide", "response": {"at": 14}}},
    ),
}


@pytest.fixture
def prepared(write, tmp_path):
    def prepared(record, template, **options):
        data = DataOptions(write("a.jsonl", jsonl(record)), holdout=0, **options)
        return prepare(data, TokenizerOptions(), tmp_path, template.tokenizer, template).train

    return prepared


def shown(cache):
    spans = (span for index in range(cache.n_framed) for span in cache.template.spans(cache.framed(index)[1]))
    return "".join(f"⟦{text}⟧" if scored else text for text, scored in spans)


@pytest.mark.parametrize("name", SAME_CALL)
def test_a_call_is_scored_as_the_template_writes_it(name, prepared, capsys):
    cache = prepared(SAME_CALL[name], with_source(TAGGED, "qwen3"))
    asked = f"<|im_start|>tool\n{json.dumps(TOOLS[0])}<|im_end|>\n<|im_start|>user\nWhen?<|im_end|>\n"
    asked += "<|im_start|>assistant\n"
    call, unthinking = '<call>tide{"day": 2}</call><|im_end|>', "<think>\n\n</think>\n\n"
    assert shown(cache) == (
        f'{asked}{unthinking}⟦{call}⟧\n{asked}{call}\n<|im_start|>tool\n{{"at": 14}}<|im_end|>\n'
        f"<|im_start|>assistant\n{unthinking}⟦Two.<|im_end|>⟧\n"
    )
    assert [answer.text for answer in answers(cache)] == ['<call>tide{"day": 2}</call>', "Two."]
    assert "left out" not in capsys.readouterr().err


def test_reasoning_is_scored_and_what_the_template_drops_is_said(prepared, capsys):
    record = openai(called({}, "Wait.", reasoning_content="Hm."))
    cache = prepared(record, with_source(TAGGED, "qwen3"))
    assert "⟦<think>\nHm.\n</think>\n\nWait.\n<call>tide{}</call><|im_end|>⟧" in shown(cache) and cache.template.thinks
    record["messages"] += [
        {"role": "user", "content": "And?"},
        {"role": "assistant", "content": "No.", "thinking": "So"},
    ]
    text = shown(prepared(record, with_source(TAGGED, "qwen3")))
    assert text.count("⟦<think>\nHm.") == 1 and text.endswith("⟦<think>\nSo\n</think>\n\nNo.<|im_end|>⟧\n")
    bare = shown(prepared(record, with_source(BARE, "llama3")))
    assert '\n\n⟦<think>\nHm.\n</think>\n\n{"name": "tide", "arguments": {}}<|eot_id|>⟧' in bare
    assert "text beside a call" in capsys.readouterr().err


def test_reasoning_is_scored_where_a_template_has_it_off_by_default(prepared):
    template = with_source(TAGGED.replace("enable_thinking is false", "enable_thinking is not true"), "qwen3")
    assert "⟦<think>\nHm.\n</think>" in shown(prepared(openai(called({}, reasoning_content="Hm.")), template))
    assert "</think>\n\n⟦<call>" in shown(prepared(openai(called({})), template))


@pytest.mark.parametrize("name", ["openai", "sharegpt"])
def test_a_template_with_no_place_for_them_gets_the_built_in_form(name, prepared):
    cache = prepared(SAME_CALL[name], styled_template("qwen2"))
    assert f"<tools>\n{json.dumps(TOOLS[0])}\n</tools>" in shown(cache) and cache.template.takes_tools
    assert shown(cache).endswith(
        f"⟦<tool_call>\n{SPELT}\n</tool_call><|im_end|>⟧\n<|im_start|>user\n"
        '<tool_response>\n{"at": 14}\n</tool_response><|im_end|>\n<|im_start|>assistant\n⟦Two.<|im_end|>⟧\n'
    )


def test_tools_go_with_the_system_turn_into_every_piece(prepared):
    record = SAME_CALL["openai"] | {"messages": SAME_CALL["openai"]["messages"] * 3}
    cache = prepared(record, with_source(TAGGED, "qwen3"), system="RULE")
    splitter = Splitter(cache.template, 250, False)
    pieces = [cache.template.spans(p) for index in range(cache.n_framed) for p in splitter.pieces(*cache.framed(index))]
    assert len(pieces) > 1 and all("maximum" in piece[0][0] and "RULE" in piece[0][0] for piece in pieces)
    assert sum(scored for piece in pieces for _, scored in piece) == 6


def test_what_a_call_spells_stays_text(prepared):
    cache = prepared(openai(called({HOSTILE: HOSTILE})), with_source(TAGGED, "qwen3"))
    assert next(answers(cache)).text == f"<call>tide{json.dumps({HOSTILE: HOSTILE}, ensure_ascii=False)}</call>"


@pytest.mark.integration
@pytest.mark.parametrize("style", TEMPLATES)
def test_ids_are_those_of_transformers(style, prepared, write, tmp_path):
    import transformers

    for name, content in model_files(style).items():
        write(f"model/{name}", content)
    peer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "model")
    record = openai(called({"day": 2.5, "port": "é"}, "Wait.", reasoning_content="Hm."))
    options = {"chat_template": TEMPLATES[style], "return_dict": False, "add_generation_prompt": True}
    cache = prepared(record, with_source(TEMPLATES[style], style))
    ids, is_scored = cache.framed(cache.n_framed - 1)[1]
    start = np.flatnonzero(is_scored[1:] & ~is_scored[:-1])[-1] + 1
    assert ids[:start].tolist() == peer.apply_chat_template(record["messages"][:-1], TOOLS, **options)
