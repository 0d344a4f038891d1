"""`reloom serve` in this process: it runs on the main thread, where signals arrive, and its client on another."""

import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from reloom.cli.main import main
from reloom.serving.server import is_loopback, url_of
from tests.serving.servers import PATIENCE, EchoEngine, await_load, client_for, complete, events, wait_until


@pytest.fixture
def engine(monkeypatch):
    engine = EchoEngine()

    def build(loaded, slots, prefixes):
        engine.loaded = loaded
        return engine

    monkeypatch.setattr("reloom.generation.engine.Engine", build)
    return engine


@pytest.fixture
def serve(random_bundle, engine, monkeypatch):
    """Returns the exit status and what `use(client)` returned. `use` must make the server stop."""
    announced, has_ended = [], threading.Event()
    monkeypatch.setattr("reloom.cli.serve.print_json", announced.append)

    def run(use, *flags):
        def as_client():
            wait_until(lambda: announced or has_ended.is_set())
            assert announced[0]["url"].startswith("http://127.0.0.1:")
            try:
                with client_for(announced[0]["url"]) as client:
                    return use(client)
            except BaseException as error:
                engine.failure = error  # Stops the server, if it has work, without risking a signal to pytest.
                with client_for(announced[0]["url"]) as client:
                    complete(client, "stop")
                raise

        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(as_client)
            try:
                status = main(["serve", "-dir", random_bundle, "-port", "0", "-json", *flags])
            finally:
                has_ended.set()
            return status, result.result()

    return run


def refuses_connections(client):
    try:
        socket.create_connection(("127.0.0.1", client.base_url.port), PATIENCE).close()
    except ConnectionError:
        return True
    return False


def open_two_requests(pool, client):
    futures = [pool.submit(complete, client, "long", stream=stream) for stream in (False, True)]
    await_load(client, running=2)
    return futures


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_a_signal_finishes_what_is_running(serve, engine, number, status):
    def use(client):
        with ThreadPoolExecutor() as pool:
            whole, streamed = open_two_requests(pool, client)
            os.kill(os.getpid(), number)
            wait_until(lambda: refuses_connections(client))
            engine.release.set()
            return [whole.result().json(), events(streamed.result().text)[-1]]

    exit_status, answers = serve(use)
    assert exit_status == status
    assert [answer["choices"][0]["finish_reason"] for answer in answers] == ["stop", "stop"]


def test_a_failed_model_answers_everyone_and_ends_the_server(serve, engine, capsys):
    def use(client):
        with ThreadPoolExecutor() as pool:
            whole, streamed = open_two_requests(pool, client)
            wait_until(lambda: all(job.text == "long" for job in engine.jobs))
            engine.failure = MemoryError("no room")
            return whole.result().status_code, events(streamed.result().text)[-1]["error"]["type"]

    assert serve(use) == (1, (500, "server_error"))
    assert "MemoryError: no room" in capsys.readouterr().err


def test_the_flags_and_the_key_in_the_environment_reach_the_server(serve, engine, monkeypatch):
    monkeypatch.setenv("RELOOM_API_KEY", "secret")

    def use(client):
        statuses = [complete(client, "hi").status_code]
        client.headers["Authorization"] = "Bearer secret"
        statuses += [complete(client, "hi", max_tokens=count).status_code for count in (5, 6)]
        statuses += [complete(client, "x" * 100).status_code]
        os.kill(os.getpid(), signal.SIGTERM)
        return statuses

    assert serve(use, "-max_tokens", "5", "-max_body_bytes", "99", "-devices", "2") == (143, [401, 200, 200, 413])
    assert [job.sampling.max_tokens for job in engine.submitted] == [5, 5]
    assert any(not weight.is_fully_replicated for weight in engine.loaded.weights.values())


def test_loopback_is_guarded_and_a_proxy_can_be_allowed(serve):
    def use(client):
        statuses = [client.get("/", headers={"Host": host}).status_code for host in ("a.example", "b.example")]
        os.kill(os.getpid(), signal.SIGTERM)
        return statuses

    assert serve(use, "-allow_host", "https://A.example/") == (143, [200, 403])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-slots", "0"], "-slots"),
        (["-max_queue", "-1"], "-max_queue"),
        (["-history", "-1"], "-history"),
        (["-prefix_cache_mb", "-1"], "-prefix_cache_mb"),
        (["-port", "70000"], "-port"),
        (["-slots", "1000000"], "256 or less"),
        (["-api_key", ""], "API key"),
        (["-allow_host", "two words"], "-allow_host"),
        (["-devices", "99"], "devices"),
        (["-dir", "no-such-run"], "no-such-run"),
    ],
)
def test_mistakes_are_named(random_bundle, capsys, flags, message):
    assert main(["serve", "-dir", random_bundle, "-port", "0", *flags]) == 2
    assert message in capsys.readouterr().err


def test_a_busy_port_is_named_before_the_model_is_read(capsys):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert main(["serve", "-dir", "no-such-run", "-port", str(busy.getsockname()[1])]) == 2
    assert "already in use. Choose another -port" in capsys.readouterr().err


@pytest.mark.parametrize(("flags", "listens"), [([], False), (["-allow_anyone"], True), (["-api_key", "k"], True)])
def test_a_public_address_needs_a_key_or_consent(flags, listens, monkeypatch, capsys):
    def unbound(*_, **__):
        raise OSError("asked to listen")

    monkeypatch.setattr(socket, "create_server", unbound)
    monkeypatch.delenv("RELOOM_API_KEY", raising=False)
    assert main(["serve", "-dir", "no-such-run", "-host", "0.0.0.0", *flags]) == 2
    assert ("asked to listen" if listens else "-allow_anyone") in capsys.readouterr().err


def test_addresses():
    assert [is_loopback(host) for host in ("127.0.0.1", "::1", "0.0.0.0", "::")] == [True, True, False, False]
    assert url_of("::1", 80) == "http://[::1]:80"
