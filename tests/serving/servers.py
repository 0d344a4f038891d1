"""Servers on loopback for the tests, and an engine whose pace a test controls."""

import contextlib
import dataclasses
import json
import threading
import time

import httpx

from reloom.data.templates import plain_template
from reloom.errors import UserError
from reloom.generation.prompts import TokenIds
from reloom.serving.app import make_app
from reloom.serving.guard import LoopbackGuard
from reloom.serving.limits import Limits, Served
from reloom.serving.server import Server, listen, url_of
from reloom.serving.worker import Worker
from tests.generation.models import tokenizer

PATIENCE = 120  # Seconds. It only turns a hang into a failure.


def wait_until(condition):
    for _ in range(PATIENCE * 200):
        if value := condition():
            return value
        time.sleep(0.005)
    raise TimeoutError


@dataclasses.dataclass(eq=False)
class EchoJob:
    prompt: str
    sampling: object
    prompt_tokens: int = 3
    prompt_was_cut: bool = False
    tokens: list = dataclasses.field(default_factory=list)
    text: str = ""
    finish_reason: str | None = None
    reused_tokens: int = 0
    logprobs: tuple = ()


class EchoPrompt(str):
    is_thinking, begun, constraint = False, (), None


class EchoEngine:
    """Says each prompt back, a character a step. One that starts with 'long' then runs on until `release` is set."""

    def __init__(self, loaded=None, slots=8):
        self.slots, self.jobs, self.submitted, self.threads = slots, [], [], set()
        self.warm, self.release = threading.Event(), threading.Event()
        self.warm.set()
        self.failure = None

    active = property(lambda self: len(self.jobs))
    free_slots = property(lambda self: self.slots - len(self.jobs))

    def warm_up(self):
        assert self.warm.wait(PATIENCE)

    def close(self):
        pass

    def open(self, prompt):
        if isinstance(prompt, TokenIds):
            return EchoPrompt(prompt.ids)
        texts = [prompt] if isinstance(prompt, str) else [turn.content for turn in prompt.messages]
        return EchoPrompt(" | ".join(filter(None, texts)))

    def submit(self, prompt, sampling):
        assert self.free_slots
        if prompt == "refuse":
            raise UserError("the engine refuses this prompt.")
        self.jobs.append(EchoJob(prompt, sampling))
        self.submitted.append(self.jobs[-1])
        return self.jobs[-1]

    def cancel(self, job):
        self.jobs.remove(job)

    def step(self):
        time.sleep(0.001)
        self.threads.add(threading.current_thread())
        if self.failure:
            raise self.failure
        released = [(job, job.prompt[len(job.text) :][:1]) for job in self.jobs]
        for job, text in released:
            job.text += text
            job.tokens += map(ord, text)
            if job.text == job.prompt and (self.release.is_set() or not job.prompt.startswith("long")):
                job.finish_reason = "stop"
                self.jobs.remove(job)
        return released


@contextlib.contextmanager
def serving(engine, key=None, template=None, **limits):
    """Runs the real server on a thread, and gives a client for it."""
    limits = Limits(**limits)
    worker = Worker(engine, limits)
    app = make_app(worker, Served("tiny", template or plain_template("pairs", tokenizer()), 48), limits, key)
    server = Server(LoopbackGuard(app), worker, lambda: None)
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with client_for(url_of(*listener.getsockname())) as client:
                yield client
        finally:
            if isinstance(engine, EchoEngine):
                engine.warm.set()
                engine.release.set()
            server.should_exit = True
            thread.join(PATIENCE)
    assert not thread.is_alive()


def client_for(url):
    # Without TLS, `verify` only saves loading the certificates.
    headers = {"Content-Type": "application/json"}
    return httpx.Client(base_url=url, headers=headers, timeout=PATIENCE, trust_env=False, verify=False)


def complete(client, prompt, **options):
    return client.post("/v1/completions", json={"prompt": prompt, **options})


def events(text):
    *chunks, last = (event.removeprefix("data: ") for event in text.removesuffix("\n\n").split("\n\n"))
    assert last == "[DONE]"
    return list(map(json.loads, chunks))


def await_load(client, running, waiting=0):
    wait_until(lambda: {"running": running, "waiting": waiting}.items() <= client.get("/health").json().items())
