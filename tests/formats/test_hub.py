"""Fetching by Hub id, from a loopback server that answers as the Hub does."""

import hashlib
import http.server
import threading
from unittest import mock

import pytest

from reloom.formats.importing import read_source
from reloom.store.stored import Origin
from tests.formats.samples import export, refusal, tiny_bundle

FIRST, SECOND = "1" * 40, "2" * 40


class Hub(http.server.BaseHTTPRequestHandler):
    """`server.failures` maps a file's name to a status and an error code. `main` moves once it has given a file."""

    def do_HEAD(self):
        _, owner, name, _, revision, file = self.path.split("/")
        revision = self.server.main if revision == "main" else revision
        self.server.served.append((revision, file))
        path = self.server.folder / file
        usual = (200, None) if path.is_file() else (404, "EntryNotFound")
        status, code = (
            self.server.failures.get(file, usual) if (owner, name) == ("some", "model") else (401, "RepoNotFound")
        )
        content = path.read_bytes() if status == 200 else b""
        self.send_response(status)
        headers = {"X-Repo-Commit": revision, "ETag": hashlib.sha1(content).hexdigest(), "Content-Length": len(content)}
        for key, value in (headers | ({"X-Error-Code": code} if code else {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        return content

    def do_GET(self):
        content = self.do_HEAD()
        self.server.main = self.server.next_main
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    bundle = tiny_bundle(tmp_path_factory.mktemp("hub") / "bundle", extra="sizes.n_layers = 1\n")
    export(bundle, "huggingface", bundle.with_name("files"))
    return bundle.with_name("files")


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.failures, server.served = folder, {}, []
        server.main = server.next_main = FIRST
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("time.sleep", lambda _: None)  # The library waits between its retries.
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_every_file_comes_from_one_commit_which_is_remembered(hub):
    hub.next_main = SECOND
    assert read_source("some/model").origin == Origin("some/model", FIRST)
    assert {revision for revision, _ in hub.served} == {FIRST}


def test_a_model_that_was_read_once_is_read_again_while_the_hub_is_down(hub):
    first = read_source("some/model")
    hub.failures = {file: (503, None) for _, file in hub.served}
    again = read_source("some/model")
    assert (again.origin, again.model_config, again.template.to_json()) == (
        first.origin,
        first.model_config,
        first.template.to_json(),
    )


def test_a_local_path_wins_over_a_hub_id(hub, tmp_path):
    tiny_bundle(tmp_path / "some" / "model", "relm")
    assert read_source("some/model").model_config.name == "ReLM" and not hub.served


@pytest.mark.parametrize(
    ("file", "status"),
    [
        *((file, 503) for file in ("config.json", "export.json", "bpe.model", "model.safetensors")),
        ("adapter_config.json", 500),
        ("symbols.json", 429),
    ],
)
def test_a_failure_is_never_taken_for_a_missing_file(file, status, hub, capsys):
    hub.failures = {file: (status, None)}
    message = refusal(capsys, "import", "-from", "some/model", "-dir", "out", status=1)
    assert f"failed to give {file} of some/model (status {status})" in message and "try again" in message
    hub.failures = {}
    assert read_source("some/model").kind == "pairs"


@pytest.mark.parametrize(
    ("source", "failures", "remedy"),
    [
        ("some/other", {}, "has no such model. Check the name"),
        ("some/model", {"config.json": (401, "GatedRepo")}, "Accept its terms at https://huggingface.co/some/model"),
        ("some/model", {"model.safetensors": (403, None)}, "HF_TOKEN"),
        ("some/model", {"model.safetensors": (404, None)}, "has no model.safetensors. A pytorch_model.bin"),
    ],
)
def test_a_gated_or_missing_model_is_explained(source, failures, remedy, hub, capsys):
    hub.failures = failures
    assert remedy in refusal(capsys, "import", "-from", source, "-dir", "out")


def test_a_name_that_the_hub_refuses_is_blamed_and_no_file(hub, capsys):
    hub.failures = {"adapter_config.json": (403, None)}
    message = refusal(capsys, "import", "-from", "some/model", "-dir", "out")
    assert "refused it with status 403. Check the name" in message and ".json" not in message


@pytest.mark.parametrize("error", [RuntimeError("CAS service error"), ConnectionError("CAS service error")])
def test_a_failure_of_xet_gives_its_cause(error, hub, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", mock.Mock(side_effect=error))
    assert "(CAS service error). Check the" in refusal(capsys, "import", "-from", "some/model", "-dir", "o", status=1)
