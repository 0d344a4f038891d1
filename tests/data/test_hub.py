"""Data sets by Hub id, through the real client, from a loopback server that answers as the Hub's API does."""

import functools
import hashlib
import http.server
import json
import shutil
import threading
import urllib.parse

import pytest

from reloom.data import download
from reloom.data.corpus import find_parts
from reloom.data.notes import Notes
from reloom.data.options import DataOptions
from reloom.data.sources import Locations
from reloom.errors import RunError, UserError
from tests.runs import read_metrics, train_tiny

FIRST, SECOND = "1" * 40, "2" * 40
CARD = """---
configs:
- config_name: en
  default: true
  data_files:
  - {split: train, path: [en/a-*, extra/**]}
  - {split: validation, path: en/b.jsonl}
  - {split: test, path: en/c.jsonl}
- config_name: fr
  data_dir: fr
- config_name: de
  data_files: "de/*.jsonl"
---
# A data set
"""
FILES = "en/a-1.jsonl en/b.jsonl en/c.jsonl extra/x/y.jsonl fr/train.jsonl fr/dev.jsonl de/all.jsonl de/x/no.jsonl"


class Hub(http.server.BaseHTTPRequestHandler):
    """`server.commits` maps each commit to its files. `server.failure` answers the paths that hold its first item."""

    def answer(self):
        path, server = urllib.parse.unquote(self.path.partition("?")[0]), self.server
        if server.failure and server.failure[0] in path:
            return server.failure[1], {"X-Error-Code": server.failure[2]}, b""
        if "/datasets/some/data" not in path:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        action, revision, file = [*path.partition("/some/data/")[2].split("/", 2), "", ""][:3]
        commit = server.main if revision in ("", "main") else revision
        if (files := server.commits.get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        if action == "resolve":
            server.served.add(file)
            return 200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()}, files[file]
        tree = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
        tree.append({"type": "directory", "path": "en", "oid": "0"})
        return 200, {}, json.dumps(tree if action == "tree" else {"id": "some/data", "sha": commit}).encode()

    def do_HEAD(self):
        status, headers, content = self.answer()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:

        def publish(names, card=None, commit=FIRST):
            files = {name: json.dumps({"text": f"{name} {commit[0]}"}).encode() for name in names.split()}
            server.commits[commit], server.main = files | ({"README.md": card.encode()} if card else {}), commit

        server.commits, server.failure, server.served, server.publish = {}, None, set(), publish
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)  # It waits between retries.
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def texts(name, locations=None):
    """Of the files that train, and of those that validate."""
    [part], _ = find_parts(DataOptions(f"hf:{name}"), locations or Locations())
    return [[example.text for example in corpus.read(Notes())] for corpus in (part.corpus, part.validation) if corpus]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("", [["en/a-1.jsonl", "extra/x/y.jsonl"], ["en/b.jsonl"]]),
        (":en:train", [["en/a-1.jsonl", "extra/x/y.jsonl"], ["en/b.jsonl"]]),
        (":test", [["en/c.jsonl"]]),
        (":fr", [["fr/train.jsonl"], ["fr/dev.jsonl"]]),
        (":fr:validation", [["fr/dev.jsonl"]]),
        (f"@{FIRST}:de", [["de/all.jsonl"]]),
    ],
)
def test_the_card_tells_configs_and_splits_and_nothing_else_is_fetched(ending, expected, hub):
    hub.publish(FILES, CARD)
    assert texts(f"some/data{ending}") == [[f"{file} 1" for file in files] for files in expected]
    assert hub.served == {"README.md", *(file for files in expected for file in files)}


@pytest.mark.parametrize(
    ("files", "trained"),
    [
        ("alpaca.json .gitattributes dataset_infos.json notes.txt load.py", "alpaca.json"),
        (
            "data/train_sft-00000-of-00001.jsonl data/test_sft-00000-of-00001.jsonl",
            "data/train_sft-00000-of-00001.jsonl",
        ),
        ("a.jsonl a_test.jsonl", "a.jsonl"),
    ],
)
def test_without_configs_the_names_tell(files, trained, hub):
    hub.publish(files, "---\nlicense: mit\n---\n")
    assert texts("some/data") == [[f"{trained} 1"]]


@pytest.mark.parametrize(
    ("name", "files", "card", "message"),
    [
        ("some/data", FILES, CARD.replace("true", "false"), "several configs: en, fr, de. Name one"),
        ("some/data:it:train", FILES, CARD, "no config it. It has en, fr, de"),
        ("some/data:it", FILES, CARD, "no split it: its splits are train, validation, test. Its configs"),
        ("some/data", "en/b.jsonl", CARD, "for its split train"),
        ("some/data", FILES, "---\nconfigs: [{data_files: a}]\n---\n", "malformed"),
        ("some/data", FILES, "---\nconfigs: [\n---\n", "malformed"),
        ("some/data", "test.jsonl", None, "no train split.* hf:some/data:test"),
        ("some/data", "data.py data.zip", None, "Loading scripts are not run"),
        ("some/data@v9", FILES, None, "not a branch, tag or commit"),
        ("some/other", FILES, None, "not on the Hub, or is private"),
        ("//datasets/some/data", FILES, None, "Write hf:OWNER/NAME"),
    ],
)
def test_refusals(name, files, card, message, hub):
    hub.publish(files, card)
    with pytest.raises(UserError, match=message):
        texts(name)


@pytest.mark.parametrize("where", ["/api/", "/tree/", "/resolve/"])
def test_failures_are_told_apart(where, hub, monkeypatch):
    hub.publish("train.jsonl")
    hub.failure = where, 403, "GatedRepo"
    with pytest.raises(UserError, match="is gated"):
        texts("some/data")
    hub.failure = where, 503, ""
    with pytest.raises(RunError, match="status 503"):
        texts("some/data")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE is set"):
        texts("some/data")


def test_the_download_limit(hub, monkeypatch):
    hub.publish("train.jsonl")
    monkeypatch.setattr(download, "MAX_DOWNLOAD_BYTES", 5)
    with pytest.raises(UserError, match="download limit"):
        texts("some/data")
    assert not hub.served


def test_what_was_fetched_needs_no_hub(hub, monkeypatch):
    hub.publish(FILES, CARD)
    first = texts("some/data")
    hub.failure = "/", 503, ""
    assert texts("some/data") == first
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert texts("some/data") == first


def test_a_pinned_commit_outlasts_a_change_or_says_that_it_is_gone(hub, tmp_path):
    hub.publish("train.jsonl")
    texts("some/data", began := Locations())
    resumed = functools.partial(Locations, revisions=began.revisions)
    hub.publish("train.jsonl", commit=SECOND)
    shutil.rmtree(tmp_path / "hub")
    assert (texts("some/data"), texts("some/data", resumed())) == ([["train.jsonl 2"]], [["train.jsonl 1"]])
    del hub.commits[FIRST]
    shutil.rmtree(tmp_path / "hub")
    with pytest.raises(UserError, match=f"no longer has the commit {FIRST}"):
        texts("some/data", resumed())


@pytest.mark.exhaustive
def test_a_run_resumes_on_the_commit_that_it_began_with(hub, tmp_path):
    hub.publish("train.jsonl val.jsonl")
    flags = "-train", "hf:some/data", "-val", "hf:some/data"
    train_tiny(tmp_path / "run", "gpt2", *flags, "-steps", 2)
    hub.publish("train.jsonl val.jsonl train_2.jsonl", commit=SECOND)
    assert read_metrics(train_tiny(tmp_path / "run", "gpt2", *flags))[-1]["step"] == 4
