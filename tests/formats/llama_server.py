"""The real `llama-server`, on a loopback port."""

import contextlib
import os
import shutil
import socket
import subprocess
import time

import httpx
import pytest

# Its cache is float16 by default, which hides errors below about 1e-2.
FLOAT32 = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")


class Client(httpx.Client):
    def ask(self, route, **request):
        response = self.post(route, json=request)
        assert response.is_success, response.text
        return response.json()

    def ids(self, text, is_prompt=False):
        return self.ask("/tokenize", content=text, add_special=is_prompt)["tokens"]

    def prompt_ids(self, messages):
        return self.ids(self.ask("/apply-template", messages=messages)["prompt"], is_prompt=True)


@contextlib.contextmanager
def serving(folder, *flags):
    if not shutil.which("llama-server"):
        pytest.fail("llama-server is not on PATH. .ci/run shows how to install it.", pytrace=False)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {"LLAMA_ARG_PORT": str(port), "LLAMA_ARG_THREADS": "1", "LLAMA_OFFLINE": "1"}
    command, log = ["llama-server", "-m", f"{folder}/model.gguf", *flags], f"{folder}.log"
    with (
        open(log, "w+", errors="replace") as output,
        subprocess.Popen(command, env=environment, stdout=output, stderr=output) as process,
        Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        try:
            while not _is_ready(client):
                assert process.poll() is None, output.seek(0) or output.read()[-2000:]
                time.sleep(0.02)
            yield client
        finally:
            process.kill()


def _is_ready(client):
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False
