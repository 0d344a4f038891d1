"""The official client against a real model."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types import Completion, Model
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from reloom.cli.main import main
from reloom.generation.engine import Engine
from reloom.generation.generator import load_for_generation
from reloom.generation.prefixes import PrefixCache
from tests.generation.models import full_pass_logprobs
from tests.serving.servers import complete, events, serving

pytestmark = pytest.mark.integration

PROMPTS = ["the weaver", "안녕 🙂 </s>"]


@pytest.fixture(scope="module")
def loaded(random_bundle):
    return load_for_generation(random_bundle)


@pytest.fixture(scope="module")
def http(loaded):
    with serving(Engine(loaded, 4, PrefixCache()), key="secret", slots=4) as client:
        client.headers["Authorization"] = "Bearer secret"
        yield client


@pytest.fixture(scope="module")
def client(http):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{http.base_url}/v1", api_key="secret", max_retries=0, http_client=direct) as client:
        yield client


@pytest.fixture
def generate(random_bundle, capsys):
    def run(*prompts, **settings):
        flags = [f"-prompt={prompt}" for prompt in prompts] + [f"-{name}={value}" for name, value in settings.items()]
        assert main(["generate", "-dir", random_bundle, "-json", *flags]) == 0
        return json.loads(capsys.readouterr().out)["completions"]

    return run


def texts(completion):
    return [choice.text for choice in completion.choices]


@pytest.mark.parametrize(
    ("standard", "extra"),
    [
        ({"temperature": 0, "max_tokens": 20}, {}),
        ({"seed": 3}, {}),
        (
            {"seed": 2**40, "temperature": 1.2, "top_p": 0.9, "max_tokens": 90},
            {"top_k": 40, "repetition_penalty": 1.3, "min_tokens": 70},
        ),
        ({"seed": 1, "presence_penalty": 1, "frequency_penalty": -0.5, "max_tokens": 30}, {"min_p": 0.2, "top_k": -1}),
    ],
)
def test_completions_are_what_generate_prints(client, loaded, generate, standard, extra):
    expected = generate(*PROMPTS, **standard, **extra)
    request = {"model": "tiny", "prompt": PROMPTS, **standard, "extra_body": extra}
    whole = client.completions.create(**request)
    assert [(c.text, c.finish_reason) for c in whole.choices] == [(e["text"], e["finish_reason"]) for e in expected]
    assert whole.usage.completion_tokens == sum(len(completion["tokens"]) for completion in expected)
    assert whole.usage.prompt_tokens == sum(len(loaded.tokenizer.encode(prompt)) + 2 for prompt in PROMPTS)

    *chunks, last = client.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        pieces = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert len(pieces) > 1 and "".join(piece.text for piece in pieces) == choice.text
        assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [choice.finish_reason]


def test_chat_joins_turns_as_training_does_and_each_choice_takes_the_next_seed(client, generate):
    messages = [
        {"role": "system", "content": "one"},
        {"role": "assistant", "content": None},
        {"role": "user", "content": [{"type": "text", "text": "the "}, {"type": "text", "text": "weaver"}]},
    ]
    expected = [generate("one | the weaver", seed=seed, max_tokens=12)[0]["text"] for seed in (5, 6, 7)]
    assert len(set(expected)) == 3
    request = {"model": "any name", "messages": messages, "seed": 5, "n": 3, "max_completion_tokens": 12}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        for _ in stream:
            pass
        streamed = stream.current_completion_snapshot
    for answer in (whole, streamed):
        assert [(c.message.role, c.message.content) for c in answer.choices] == [("assistant", e) for e in expected]
    assert streamed.usage == whole.usage
    assert whole.usage.prompt_tokens == client.chat.completions.create(**request | {"n": 1}).usage.prompt_tokens


def test_a_stop_string_ends_the_text_and_never_shows(client):
    request = {"model": "tiny", "prompt": "the", "seed": 1, "max_tokens": 30, "extra_body": {"min_tokens": 30}}
    (text,) = texts(client.completions.create(**request))
    stop = text[15:19]
    request["extra_body"] = {}
    choice = client.completions.create(**request, stop=stop).choices[0]
    assert (choice.text, choice.finish_reason) == (text.partition(stop)[0], "stop")
    chunks = client.completions.create(**request, stop=["never", stop], stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text


def test_concurrent_requests_get_what_they_get_alone(client):
    def ask(seed):
        return texts(client.completions.create(model="tiny", prompt="the " * seed, seed=seed, max_tokens=60 - 5 * seed))

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == list(map(ask, range(8)))


def test_a_cut_prompt_is_said_and_an_empty_one_is_answered(http):
    cut, empty = complete(http, ["quick " * 500, ""], max_tokens=2, min_tokens=2).json()["choices"]
    assert cut["prompt_was_cut"] and "prompt_was_cut" not in empty and empty["finish_reason"] == "length"


def test_answers_pass_the_clients_own_types_strictly(http):
    Completion.model_validate_json(complete(http, "the", max_tokens=3).content, strict=True)
    Model.model_validate_json(http.get("/v1/models/tiny").content, strict=True)
    request = {"messages": [{"role": "user", "content": "the"}], "max_tokens": 3, "top_logprobs": 2}
    ChatCompletion.model_validate_json(http.post("/v1/chat/completions", json=request).content, strict=True)
    stream = http.post(
        "/v1/chat/completions", json={**request, "stream": True, "stream_options": {"include_usage": True}}
    )
    chunks = [ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in events(stream.text)]
    assert len({chunk.id for chunk in chunks}) == 1 and chunks[-2].choices[0].finish_reason and chunks[-1].usage


def test_the_harness_gets_an_entry_for_each_id_and_one_more_even_for_the_end_token(client, loaded):
    special = loaded.tokenizer.special
    prompts = [[special.start, *loaded.tokenizer.encode("the 한")], [7] * 48]
    request = {"model": "tiny", "prompt": prompts, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    answer = client.completions.create(**request, logit_bias={str(special.end): 100})
    assert answer.usage.prompt_tokens == sum(map(len, prompts))
    for choice, ids in zip(answer.choices, prompts, strict=True):
        expected = full_pass_logprobs(loaded, ids)
        assert choice.finish_reason == "stop" and choice.logprobs.tokens[-1] == "<end>"
        (first, *values), (no_top, *tops) = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
        assert first is no_top is None
        assert values == pytest.approx(expected[range(len(ids)), [*ids[1:], special.end]], abs=1e-4)
        assert [max(top.values()) for top in tops] == pytest.approx(expected.max(-1), abs=1e-4)
    choice = answer.choices[0]
    assert choice.text == "<start>the 한" and choice.logprobs.tokens[-2] == "bytes:\\x9c"
    assert choice.logprobs.text_offset[-4:] == [11, 11, 11, 12]
    with pytest.raises(openai.BadRequestError, match="max_length=49"):
        client.completions.create(**request | {"prompt": [7] * 49})


def test_an_echoed_text_is_scored_without_its_framing_and_streams_alike(client):
    request = {"model": "tiny", "prompt": "the weaver", "echo": True, "logprobs": 0, "seed": 1}
    (scored,) = client.completions.create(**request, max_tokens=0).choices
    assert (scored.text, "".join(scored.logprobs.tokens), scored.finish_reason) == (*["the weaver"] * 2, "length")
    request |= {"max_tokens": 9, "extra_body": {"ignore_eos": True}}
    (whole,) = client.completions.create(**request).choices
    assert whole.logprobs.token_logprobs[:-9] == scored.logprobs.token_logprobs and whole.text.startswith("the weaver")
    pieces = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    assert "".join(piece.text for piece in pieces) == whole.text
    for name, values in whole.logprobs:
        assert [value for piece in pieces for value in getattr(piece.logprobs, name)] == values
    assert texts(client.completions.create(model="tiny", prompt=["a", "b"], max_tokens=0, echo=True)) == ["a", "b"]


def test_a_chat_lists_the_likeliest_tokens_in_each_place(client):
    request = {"model": "tiny", "messages": [{"role": "user", "content": "the"}], "max_tokens": 8, "top_p": 0}
    (choice,) = client.chat.completions.create(**request, logprobs=True, top_logprobs=3).choices
    entries = choice.logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(
        errors="ignore"
    ) == choice.message.content.replace("\ufffd", "")
    assert len(entries) == 8 and {len(entry.top_logprobs) for entry in entries} == {3}
    chunks = client.chat.completions.create(**request, logprobs=True, top_logprobs=3, stream=True)
    assert [entry for chunk in chunks if (part := chunk.choices[0].logprobs) for entry in part.content] == entries


def test_models_and_errors_reach_the_client(client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other/model")
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError) as raised:
        client.completions.create(model="tiny", prompt="the", top_p=2, stream=True)
    assert (raised.value.param, raised.value.type) == ("top_p", "invalid_request_error")
