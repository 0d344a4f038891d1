import json
import socket

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.types import ErrorObject

from reloom.serving.requests import ChatBody, CompletionBody
from tests.serving.servers import PATIENCE, EchoEngine, complete, events, serving

HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def engine():
    return EchoEngine()


@pytest.fixture(scope="module")
def client(engine):
    with serving(engine, max_tokens=100, max_body_bytes=5000, max_logprobs=50_000) as client:
        yield client


def error_of(response, status):
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return ErrorObject.model_validate(response.json()["error"], strict=True)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("max_tokens", value) for value in (-1, "5", True)],
        *[("n", value) for value in (0, 33, 10**30)],
        *[("prompt", value) for value in (5, [], [[]], [1, "a"], [True], [1, 320], [[-1]], {"a": 1})],
        *[("stop", value) for value in (5, ["x"] * 17, "x" * 257)],
        ("temperature", -1),
        ("temperature", float("nan")),
        ("top_p", -0.1),
        ("min_p", 2),
        ("top_k", 2**31),
        ("min_tokens", 101),
        ("repetition_penalty", 0),
        ("stream", "yes"),
        *[("logprobs", value) for value in (21, -1, "1")],
        ("top_logprobs", 21),
        *[("logit_bias", value) for value in ({"a": 1}, {"320": 1}, {"5": 101}, {"5": None}, [5])],
        ("presence_penalty", 2.5),
        ("best_of", 2),
    ],
)
def test_a_bad_setting_is_named(client, name, value):
    error = error_of(client.post("/v1/completions", content=json.dumps({"prompt": "hi", name: value})), 400)
    assert error.param.startswith(name) and name in error.message


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({}, "messages"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "boss", "content": "x"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0.type"),
        ({"messages": HELLO, "max_completion_tokens": -1}, "max_completion_tokens"),
        ({"messages": HELLO, "tool_choice": "required"}, "tool_choice"),
        ({"messages": HELLO, "tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        ({"messages": HELLO, "function_call": {"name": "f"}}, "function_call"),
        ({"messages": HELLO, "logprobs": True, "top_logprobs": 20, "n": 32, "max_tokens": 100}, "logprobs"),
    ],
)
def test_a_bad_conversation_is_named(client, body, param):
    assert error_of(client.post("/v1/chat/completions", json=body), 400).param == param


@pytest.mark.parametrize("content", [b"", b"{", b"[]", b"\xff\xfe", b'{"prompt": "\\ud800"}', b"[" * 4000])
def test_a_body_that_is_no_json_object_is_refused(client, content):
    assert "JSON object" in error_of(client.post("/v1/completions", content=content), 400).message


def test_the_body_is_bounded_with_or_without_a_length(client):
    body = json.dumps({"prompt": "hi"}).encode()
    assert client.post("/v1/completions", content=body.ljust(5000)).status_code == 200
    for content in (body.ljust(5001), body.ljust(3_000_000), iter([body, *[b" " * 1000] * 5])):
        assert error_of(client.post("/v1/completions", content=content), 413).code == "request_too_large"
        assert complete(client, "hi").status_code == 200


def test_a_body_that_never_arrives_is_given_up():
    with serving(EchoEngine(), body_seconds=0.05) as client:
        connection = socket.create_connection(("127.0.0.1", client.base_url.port), PATIENCE)
        with connection, connection.makefile("rb") as answer:
            connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n")
            connection.sendall(b"Content-Type: application/json\r\n\r\n{")
            assert answer.read().startswith(b"HTTP/1.1 408")


def test_what_clients_send_by_habit_is_accepted(client, engine):
    habits = {"stop": ["", "\n"], "seed": -1, "n": 2, "max_tokens": None, "logit_bias": {}, "frequency_penalty": 0.0}
    assert complete(client, "hi", **habits, user="me", top_p=1, best_of=1).status_code == 200
    settings = [(job.sampling.seed, job.sampling.stop, job.sampling.max_tokens) for job in engine.submitted[-2:]]
    assert settings == [(2**64 - 1, ("\n",), 100), (0, ("\n",), 100)]


@pytest.mark.parametrize("choice", [None, "auto", "none", {"type": "allowed_tools", "allowed_tools": {"mode": "auto"}}])
def test_tools_that_are_only_offered_are_ignored(client, choice):
    request = {"messages": HELLO, "tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": choice}
    assert client.post("/v1/chat/completions", json=request).json()["choices"][0]["message"]["content"] == "hi"


def test_choices_come_in_the_order_of_their_prompts(client):
    request = {"prompt": ["slow\n\n\u2028", "a"], "n": 3}
    expected = [prompt for prompt in request["prompt"] for _ in range(3)]
    answer = complete(client, **request).json()
    assert [(choice["index"], choice["text"]) for choice in answer["choices"]] == list(enumerate(expected))
    assert answer["usage"] == {"prompt_tokens": 6, "completion_tokens": 24, "total_tokens": 30}
    pieces = [chunk["choices"][0] for chunk in events(complete(client, **request, stream=True).text)]
    assert ["".join(piece["text"] for piece in pieces if piece["index"] == n) for n in range(6)] == expected


def test_the_engines_refusal_is_a_400_even_for_a_stream(client, engine):
    assert "refuses" in error_of(complete(client, ["long", "refuse"], stream=True), 400).message
    assert engine.active == 0


def test_other_routes_are_errors_and_there_are_no_docs_pages(client):
    for path in ("/docs", "/redoc", "/openapi.json", "/v1/embeddings"):
        assert "/v1/completions" in error_of(client.get(path), 404).message
    error_of(client.get("/v1/completions"), 405)


def test_the_page_is_served_whole_from_the_package(client):
    page, script = client.get("/"), client.get("/page.js")
    assert 'src="page.js"' in page.text and "default-src 'none'" in page.headers["content-security-policy"]
    assert script.headers["content-type"].startswith("text/javascript") and "://" not in page.text + script.text


def test_the_key_guards_the_model_and_its_tokenizer():
    with serving(EchoEngine(), key="secret") as client:
        for wrong in (b"", b"Bearer", b"Bearer secre", b"Basic secret", b"Bearer s\xe9cret"):
            headers = {b"Authorization": wrong}
            assert error_of(client.get("/v1/models", headers=headers), 401).code == "invalid_api_key"
        error_of(complete(client, "hi"), 401)
        error_of(client.post("/v1/chat/completions", json={"messages": HELLO}), 401)
        error_of(client.get("/tokenizer_info"), 401)
        error_of(client.post("/tokenize", json={"prompt": "hi"}), 401)
        assert client.get("/").status_code == 200
        assert client.get("/v1/models", headers={"Authorization": "bearer secret"}).status_code == 200
        assert client.get("/health").json()["status"] == "ready"


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["role", "content", "type"]), inner),
    max_leaves=5,
)
FIELDS = sorted({*CompletionBody.model_fields, *ChatBody.model_fields, "tools", "tool_choice", "logprobs"})


@settings(max_examples=150)
@given(st.sampled_from(["completions", "chat/completions"]), st.dictionaries(st.sampled_from(FIELDS), JSON, max_size=2))
def test_no_value_gives_a_server_error(client, route, changes):
    response = client.post(f"/v1/{route}", content=json.dumps({"prompt": "a", "messages": HELLO, **changes}))
    assert response.status_code == 200 or error_of(response, 400)
