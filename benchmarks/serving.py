"""`reloom serve` on loopback: 8 streaming clients against one, then a long mixture of good and bad requests.

The model is the decoding benchmark's GPT-2, with random weights. Clients sample with the default settings, and
share the machine with the server.
"""

import collections
import contextlib
import dataclasses
import http.client
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.parse
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psutil

from benchmarks.decoding import PROMPT, WORKLOADS, random_model
from benchmarks.harness import ENVIRONMENT, ROOT, Result, alternate, main, run_worker

CLIENTS = 8
PATIENCE = 900  # Seconds, for any one answer.
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
PARTS = 10  # Of the mixture. Memory is read after each.


@dataclasses.dataclass(frozen=True)
class Call:
    path: str
    body: dict[str, Any] | bytes
    status: int = 200
    hangs_up: bool = False


def write_model(workload: str, folder: str) -> None:
    from reloom.store.bundle import write_bundle

    loaded = random_model("GPT2", WORKLOADS[workload], 64 if workload == "quick" else 1024).loaded
    write_bundle(folder, loaded.stored())


@contextlib.contextmanager
def server(folder: str, *more_flags: object) -> Iterator[tuple[int, psutil.Process]]:
    flags = ["-dir", folder, "-host", "127.0.0.1", "-port", "0", "-json", *map(str, more_flags)]
    environment = {**os.environ, **ENVIRONMENT, "PYTHONPATH": str(ROOT / "src")}
    environment.pop("RELOOM_API_KEY", None)
    command = [sys.executable, "-m", "reloom", "serve", *flags]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        try:
            yield urllib.parse.urlsplit(json.loads(process.stdout.readline())["url"]).port, psutil.Process(process.pid)
            process.terminate()
            process.wait(PATIENCE)
        finally:
            process.kill()


@contextlib.contextmanager
def post(port: int, call: Call) -> Iterator[http.client.HTTPResponse]:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        content = call.body if isinstance(call.body, bytes) else json.dumps(call.body)
        connection.request("POST", call.path, content, {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            yield response


def throughput(port: int, clients: int, requests_each: int, new_tokens: int) -> dict[str, float]:
    lengths = {"max_tokens": new_tokens, "min_tokens": new_tokens}
    call = Call(COMPLETIONS, {"prompt": PROMPT, **lengths, "stream": True, "stream_options": {"include_usage": True}})

    def stream(_: int) -> tuple[int, float]:
        sent = time.perf_counter()
        with post(port, call) as response:
            first = response.readline()
            wait = time.perf_counter() - sent
            *_, usage, _, _ = (first + response.read()).split(b"\n\n")
        return json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"], wait

    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        tokens, waits = zip(*pool.map(stream, range(clients * requests_each)), strict=True)
    return {"rate": sum(tokens) / (time.perf_counter() - began), "wait": statistics.median(waits)}


def mixed_call(chance: random.Random) -> Call:
    prompt = "".join(chance.choices("abc 안녕🙂\n<>", k=chance.choice([0, 5, 20, 20, 60])))
    settings = {"max_tokens": chance.randint(1, 16), "seed": chance.getrandbits(63), "temperature": 2 * chance.random()}
    good = {"prompt": prompt, **settings}
    talk = {"messages": [{"role": "user", "content": prompt}], **settings}
    good_calls = [
        Call(COMPLETIONS, good),
        Call(COMPLETIONS, {**good, "stream": True, "stop": "w1"}),
        Call(COMPLETIONS, {**good, "n": 3, "top_p": 0.9, "top_k": 50}),
        Call(COMPLETIONS, {**good, "stream": True, "max_tokens": 1000, "min_tokens": 1000}, hangs_up=True),
        Call(CHAT, talk),
        Call(CHAT, {**talk, "stream": True, "repetition_penalty": 1.2}),
    ]
    bad_calls = [
        Call(COMPLETIONS, json.dumps(good).encode()[:-3], 400),
        Call(COMPLETIONS, chance.randbytes(200), 400),
        Call(COMPLETIONS, {**good, "max_tokens": 10**6}, 400),
        Call(COMPLETIONS, {**good, "temperature": chance.choice([-1, "hot", float("nan")])}, 400),
        Call(COMPLETIONS, {**good, "prompt": "x" * 2**20}, 413),
        Call(CHAT, good, 400),
        Call("/v1/embeddings", good, 404),
    ]
    if chance.random() < 0.01:
        return Call(COMPLETIONS, {**good, "prompt": "longer than the window " * 100})
    return chance.choice(chance.choice([good_calls, bad_calls]))


def soak(port: int, process: psutil.Process, requests: int) -> list[Result]:
    def outcome(seed: int) -> str:
        call = mixed_call(random.Random(seed))
        with post(port, call) as response:
            text = response.readline() if call.hangs_up else response.read()
        if response.status >= 500 or b'"server_error"' in text:
            return "5xx"
        return "expected" if response.status == call.status else "unexpected"

    outcomes: collections.Counter[str] = collections.Counter()
    megabytes, size, settling = [], requests // PARTS, 3  # The allocator's pools fill during the extra first parts.
    with ThreadPoolExecutor(CLIENTS) as pool:
        for part in range(settling + PARTS):
            outcomes.update(pool.map(outcome, range(part * size, (part + 1) * size)))
            megabytes.append(process.memory_info().rss / 1e6)
    before, after = statistics.median(megabytes[:settling]), statistics.median(megabytes[-settling:])
    return [
        Result("Mixed requests", outcomes.total(), "requests"),
        Result("Mixed requests answered with a 5xx", outcomes["5xx"], "requests", at_most=0),
        Result("Mixed requests answered with another wrong status", outcomes["unexpected"], "requests", at_most=0),
        Result("Resident memory as they begin", before, "MB"),
        Result(f"Resident memory {requests:,} requests later, over that", after / before, "x", at_most=1.02),
    ]


def measure(quick: bool) -> list[Result]:
    workload, rounds, requests = ("quick", 1, 100) if quick else ("small", 5, 2000)
    new_tokens = WORKLOADS[workload].new_tokens
    with tempfile.TemporaryDirectory(prefix="reloom-") as folder:
        run_worker("benchmarks.serving", "model", workload, f"{folder}/gpt2")
        with server(f"{folder}/gpt2") as (port, process):
            sides = {
                "one": lambda: throughput(port, 1, 8, new_tokens),
                "many": lambda: throughput(port, CLIENTS, 4, new_tokens),
            }
            one, many = alternate(sides, rounds).values()
            return [
                Result("One client", one["rate"], "tokens/s"),
                Result(f"{CLIENTS} clients", many["rate"], "tokens/s"),
                Result(f"{CLIENTS} clients over one", many["rate"] / one["rate"], "x", at_least=None if quick else 2),
                Result("First text, one client", 1000 * one["wait"], "ms"),
                Result(f"First text, {CLIENTS} clients", 1000 * many["wait"], "ms"),
                *soak(port, process, requests),
            ]


if __name__ == "__main__":
    if sys.argv[1:2] == ["model"]:
        write_model(*sys.argv[2:])
        print("{}")
    else:
        main("serving", measure)
