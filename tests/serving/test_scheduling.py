import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serving.servers import PATIENCE, EchoEngine, await_load, complete, serving, wait_until


def send_raw(client, **body):
    """A request whose connection the test can drop."""
    content = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", client.base_url.port), PATIENCE)
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
    head = f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n\r\n"
    connection.sendall(head.encode() + content)
    return connection


def text_of(response):
    return response.json()["choices"][0]["text"]


def test_health_is_ready_only_after_warm_up_and_early_requests_wait_for_it():
    engine = EchoEngine()
    engine.warm.clear()
    with ThreadPoolExecutor() as pool, serving(engine) as client:
        early = pool.submit(complete, client, "early")
        with send_raw(client, prompt="gives up"):
            await_load(client, running=0, waiting=2)
        await_load(client, running=0, waiting=1)
        health = client.get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "warming up")
        engine.warm.set()
        assert text_of(early.result()) == "early"
        assert client.get("/health").status_code == client.head("/health").status_code == 200
        assert [job.prompt for job in engine.submitted] == ["early"]


def test_a_new_request_overtakes_a_long_one_however_many_choices_that_has():
    engine = EchoEngine(slots=4)
    with ThreadPoolExecutor() as pool, serving(engine, slots=4) as client:
        long = pool.submit(complete, client, "long", n=5)
        await_load(client, running=2, waiting=3)
        assert text_of(complete(client, "short")) == "short" and not long.done()
        engine.release.set()
        assert [choice["text"] for choice in long.result().json()["choices"]] == ["long"] * 5
    assert [thread.name for thread in engine.threads] == ["model"]


def test_a_prompt_is_tokenized_once_and_holds_up_no_other_request():
    engine, opened, go_on = EchoEngine(), [], threading.Event()

    def slowly(prompt):
        opened.append(prompt)
        assert prompt != "huge" or go_on.wait(PATIENCE)
        return EchoEngine.open(engine, prompt)

    engine.open = slowly
    with ThreadPoolExecutor() as pool, serving(engine) as client:
        huge = pool.submit(complete, client, "huge", n=32)
        wait_until(lambda: opened)
        assert text_of(complete(client, "short")) == "short"
        go_on.set()
        assert len(huge.result().json()["choices"]) == 32 and opened == ["huge", "short"]


def test_a_stream_arrives_while_it_is_still_being_written():
    engine = EchoEngine()
    request = {"prompt": "long", "stream": True}
    with serving(engine) as client, client.stream("POST", "/v1/completions", json=request) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        assert '"text":"l"' in next(response.iter_lines())


def test_a_full_queue_gives_429_and_is_served_in_order():
    engine = EchoEngine(slots=1)
    with ThreadPoolExecutor() as pool, serving(engine, slots=1, max_queue=2) as client:
        accepted = []
        for waiting, prompt in enumerate(["long", "second", "third"]):
            accepted.append(pool.submit(complete, client, prompt))
            await_load(client, 1, waiting)
        refused = complete(client, "fourth", stream=True)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert refused.json()["error"]["type"] == "rate_limit_error"
        engine.release.set()
        assert [text_of(future.result()) for future in accepted] == [job.prompt for job in engine.submitted]
        assert text_of(complete(client, "again")) == "again"


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_slot_or_the_place_in_the_queue(stream, capfd):
    engine = EchoEngine(slots=1)
    with serving(engine, slots=1, max_queue=1) as client:
        with send_raw(client, prompt="long", stream=stream):
            wait_until(lambda: engine.active and engine.jobs[0].text == "long")
            with send_raw(client, prompt="queued", stream=stream):
                await_load(client, running=1, waiting=1)
            await_load(client, running=1)
        assert text_of(complete(client, "next")) == "next"
    assert [(job.prompt, job.finish_reason) for job in engine.submitted] == [("long", None), ("next", "stop")]
    assert capfd.readouterr().err == ""
