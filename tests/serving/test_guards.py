"""What a server on loopback refuses, and how long it waits for a request. Every request goes to the test's server."""

import contextlib
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from reloom.errors import UserError
from reloom.serving.guard import LoopbackGuard, host_name
from tests.serving.servers import PATIENCE, EchoEngine, await_load, complete, serving, wait_until

BODY = b'{"prompt": "hi"}'
HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def engine():
    return EchoEngine()


@pytest.fixture(scope="module")
def client(engine):
    with serving(engine) as client:
        yield client


def post(client, headers):
    headers = {name: value.format(port=client.base_url.port) for name, value in headers.items()}
    return client.post("/v1/completions", content=BODY, headers=headers)


@pytest.mark.parametrize(
    "headers",
    [
        *[{"Host": host} for host in ("localhost", "LocalHost.:{port}", "[::1]:{port}", "bot.localhost:{port}")],
        {"Origin": "http://127.0.0.1:{port}"},
        {"Origin": "http://localhost:{port}"},
        {"Host": "localhost:9000", "Origin": "http://localhost:9000"},  # Through `ssh -L`.
        {"Content-Type": "Application/JSON; charset=utf-8"},
    ],
)
def test_this_machines_clients_are_answered(client, headers):
    assert post(client, headers).json()["choices"][0]["text"] == "hi"


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        *[("Host", host, 403) for host in ("site.example:{port}", "localhost.example", "127.0.0.1.example", "[", "")],
        *[("Host", host, 403) for host in ("localhost@site.example", "localhost:x", "notlocalhost")],
        *[("Origin", origin, 403) for origin in ("https://site.example", "http://site.example:{port}", "null", "")],
        ("Origin", "http://localhost:1", 403),
        *[("Content-Type", kind, 415) for kind in ("text/plain", "application/x-www-form-urlencoded", "")],
        ("Content-Type", "text/plain; application/json", 415),
    ],
)
def test_what_a_web_page_could_send_never_reaches_the_model(client, engine, header, value, status):
    before = len(engine.submitted)
    response = post(client, {header: value})
    assert response.status_code == status and header in response.json()["error"]["message"]
    assert len(engine.submitted) == before


@pytest.mark.parametrize("path", ["/", "/health", "/v1/models"])
def test_a_foreign_host_reads_nothing(client, path):
    assert client.get(path, headers={"Host": "site.example"}).json()["error"]["code"] == "foreign_host"


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "Chat.example:8443"},
        {"Host": "chat.example", "Origin": "https://chat.example"},
        {"Host": "127.0.0.1:8000", "Origin": "https://chat.example"},  # nginx rewrites Host unless told not to.
        {"Host": "127.0.0.1:8000", "Origin": "http://localhost:5173"},
        {"Host": "127.0.0.1:8000", "Origin": "null"},
    ],
)
def test_the_flag_that_a_refusal_names_lets_the_request_in(headers):
    message = TestClient(LoopbackGuard(Response())).get("/", headers=headers).json()["error"]["message"]
    allowed = host_name(message.rpartition("-allow_host ")[2].strip("'."))
    proxied = TestClient(LoopbackGuard(Response(), [allowed]), headers=headers)
    assert proxied.post("/", json={}).status_code == 200
    assert proxied.post("/", content=BODY).status_code == 415
    assert proxied.get("/", headers={"Origin": "https://site.example"}).status_code == (200 if allowed == "*" else 403)


def test_the_name_that_the_server_listens_on_is_its_own():
    client = TestClient(LoopbackGuard(Response(), own_name="Laptop"), headers={"Host": "laptop:8000"})
    assert [client.get("/", headers={"Origin": f"http://laptop:{n}"}).status_code for n in (8000, 1)] == [200, 403]


@pytest.mark.parametrize("given", ["", "*.example", "a.example,b.example", "https://a.example/chat"])
def test_a_flag_that_could_match_nothing_is_refused(given):
    with pytest.raises(UserError, match="not a host name"):
        host_name(given)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("reloom.serving.server._HEAD_SECONDS", 0.5)
    engine = EchoEngine()
    with serving(engine) as client:
        yield client, engine


def is_closed_while_sending(connection, more):
    try:
        connection.sendall(more)
        return bool(select.select([connection], [], [], 0)[0]) and not connection.recv(65536)
    except ConnectionError:
        return True


def test_a_stalled_request_loses_its_connection_and_a_slow_answer_keeps_it(impatient):
    client, engine = impatient
    stalls = [  # How each begins, and what it then goes on sending.
        (b"", b""),
        (b"GET /hea", b""),
        (HEALTH + b"GET /hea", b""),
        (HEALTH + b"GET / HTTP/1.1\r\nSlow: ", b"x"),
        (
            b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n\r\n",
            b" ",
        ),  # Refused unread.
    ]
    with ThreadPoolExecutor(1) as pool, contextlib.ExitStack() as stack:
        slow = pool.submit(complete, client, "long")
        stack.callback(engine.release.set)
        await_load(client, running=1)
        waiting = {}
        for beginning, more in stalls:
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", client.base_url.port), PATIENCE))
            connection.sendall(beginning)
            waiting[connection] = more

        def all_are_closed():
            for connection in [each for each, more in waiting.items() if is_closed_while_sending(each, more)]:
                del waiting[connection]
            return not waiting

        wait_until(all_are_closed)
    assert slow.result().json()["choices"][0]["text"] == "long"
