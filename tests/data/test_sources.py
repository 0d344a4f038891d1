import base64
import gzip
import http.server
import json
import logging
import shutil
import threading
import traceback
import zlib
from unittest import mock

import pytest

from reloom.data import download
from reloom.data.options import DataOptions, TokenizerOptions
from reloom.data.prepare import prepare
from reloom.data.sources import Locations, find_sources, find_tokenizer
from reloom.errors import UserError


def test_folders_globs_and_odd_names(write, read, capsys):
    write("내 자료/b, [2].txt", "b\t2\n")
    write("내 자료/a/1.csv.gz", gzip.compress(b"Q,A\na,1\n"))
    for other in (".hidden", "README.md", "run/.run.lock", "run/config.gin", "b.txt~", "desktop.ini"):
        write(f"내 자료/{other}", "no\tno\n")
    write("내 자료/empty.txt", "")
    write("내 자료/photo.bin", bytes(99))
    assert read("내 자료") == [("a", "1"), ("b", "2")]
    assert "photo.bin: left out, as it is not text" in read.notes
    assert "empty.txt: no examples" in read.notes
    assert "Left out 내 자료/README.md" in capsys.readouterr().err
    assert read("*/**/*.gz") == [("a", "1")]
    assert read(["내 자료/b, [2].txt", "내 자료"]) == [("b", "2"), ("a", "1")]


def test_nothing_in_a_folder_is_passed_over_in_silence(write, read, tmp_path, capsys):
    write("elsewhere/a.txt", "a\t1\n")
    write("all/license_plates.csv", "b,2\n")
    write("all/with-tokenizer/c.txt", "c\t3\n")
    write("all/with-tokenizer/bpe.model", bytes(99))
    write("all/unfetched.txt", "version https://git-lfs.github.com/spec/v1\n")
    for link, target in (("a", "../elsewhere"), ("loop", "."), ("gone.txt", "absent")):
        (tmp_path / "all" / link).symlink_to(target)
    assert read("all") == [("a", "1"), ("b", "2"), ("c", "3")]
    assert "git lfs pull" in read.notes
    assert "Left out all/gone.txt" in capsys.readouterr().err


@pytest.mark.parametrize(("keys", "is_data"), [("context model expected", False), ("context response", True)])
def test_samples_beside_a_run_are_data_only_if_they_are_not_the_run_s(keys, is_data, write):
    write("run/run.json", json.dumps({"files": {}}))
    write("run/a.txt", "a")
    write("run/samples.json", json.dumps([dict.fromkeys(keys.split(), "text")]))
    assert [source.name for source in find_sources("run")] == ["run/a.txt", *["run/samples.json"] * is_data]


def test_a_folder_with_nothing_readable_says_why(write, read):
    write("all/a.pdf", b"%PDF-1.7")
    with pytest.raises(UserError, match=r"a\.pdf is a PDF"):
        read("all")


@pytest.mark.parametrize(
    ("name", "message"),
    [("c.txt", "does not exist"), ("*.csv", "No file matches"), ("a,b", "with spaces"), ("tfds:", "tfds:NAME")],
)
def test_missing_sources(name, message, write, read):
    write("a", "text")
    write("b", "text")
    with pytest.raises(UserError, match=message):
        read(name)


def test_a_folder_does_not_bring_the_validation_file_into_training(write, tmp_path, byte_tokenizer, capsys):
    write("all/a.txt", "a\t1\nb\t2\n")
    data = DataOptions(train="all", val=write("all/val.txt", "c\t3\n"))
    prepared = prepare(data, TokenizerOptions(), tmp_path / "cache", byte_tokenizer)
    assert (len(prepared.train), len(prepared.val)) == (2, 1)
    assert "Left all/val.txt out of training" in capsys.readouterr().err


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    finished = threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            if self.path == "/silent":
                finished.wait()
                return
            body = server.files.get(self.path, server.files.get(self.path.partition("?")[0]))
            server.seen.append((self.path, self.headers["Authorization"]))
            tag = f'"{zlib.crc32(body or b"")}"'
            is_same = server.validator == "ETag" and self.headers["If-None-Match"] == tag
            self.send_response(404 if body is None else 304 if is_same else 200)
            self.send_header("Content-Length", str(len(body or b"") + server.missing_bytes))
            if server.validator:
                self.send_header(server.validator, tag if server.validator == "ETag" else server.modified)
            self.end_headers()
            self.wfile.write(b"" if is_same else body or b"")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.files = f"http://127.0.0.1:{server.server_port}", {}
        server.requests = server.missing_bytes = 0
        server.seen, server.validator, server.modified = [], "ETag", "Sat, 02 Jan 2021 00:00:00 GMT"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        finished.set()
        server.shutdown()


def test_a_corpus_and_a_tokenizer_are_downloaded_once(server, tmp_path, byte_tokenizer, capsys):
    server.files["/my%20pairs.csv.gz"] = gzip.compress(b"Why?,So.\n")
    server.files["/bpe.model"] = byte_tokenizer.files()["bpe.model"]
    data = DataOptions(train=f"{server.url}/my pairs.csv.gz?token=secret")
    for run in ("one", "two"):
        prepared = prepare(data, TokenizerOptions(model=f"{server.url}/bpe.model"), tmp_path / run)
        assert prepared.tokenizer.fingerprint == byte_tokenizer.fingerprint
        assert [byte_tokenizer.decode(ids) for ids in prepared.train.bare(0)[:2]] == ["Why?", "So."]
    assert capsys.readouterr().err.count("Downloading http") == 2


def content(name, locations=None):
    [source] = find_sources(name, locations=locations)
    return source.path.read_bytes()


@pytest.mark.parametrize("validator", ["ETag", "Last-Modified", None])
def test_a_new_run_revalidates_and_a_resumed_one_keeps_its_copy(validator, server, capsys):
    url, server.files["/a"], server.validator = f"{server.url}/a", b"old", validator
    assert content(url, first := Locations()) == content(url) == b"old"
    assert capsys.readouterr().err.count("Downloading http") == (1 if validator else 2)
    server.files["/a"], server.modified = b"new", "Fri, 01 Jan 2021 00:00:00 GMT"  # An older file took its place.
    assert (content(url), content(url, first), server.requests) == (b"new", b"old", 3)
    del server.files["/a"]
    with pytest.raises(UserError, match="404"):
        content(url)


def test_a_date_that_is_not_yet_past_proves_nothing(server):
    server.validator, server.modified = "Last-Modified", "Fri, 01 Jan 2100 00:00:00 GMT"
    for server.files["/a"] in (b"old", b"new"):
        assert content(f"{server.url}/a") == server.files["/a"]


def test_a_resumed_run_needs_its_full_url_only_if_its_copy_is_gone(server, tmp_path):
    name, revisions = f"{server.url}/a", {}
    server.files.update({"/a?id=1": b"one", "/a?id=2": b"two"})

    def resumed(query=None):
        return content(name, Locations(addresses={name: name + query} if query else {}, revisions=dict(revisions)))

    assert content(name, Locations(addresses={name: f"{name}?id=1"}, revisions=revisions)) == b"one"
    assert (resumed(), resumed("?id=1"), server.requests) == (b"one", b"one", 1)
    assert [resumed("?id=2"), resumed("?id=2"), resumed()] == [b"two", b"two", b"one"]
    shutil.rmtree(tmp_path / ".user-cache")
    for server.files["/a"] in (None, b"a list of ids"):
        with pytest.raises(UserError, match="Give the full URL again"):
            resumed()
    assert resumed("?id=1") == b"one"
    shutil.rmtree(tmp_path / ".user-cache")
    server.files["/a"] = b"one"
    assert resumed() == b"one"


def test_an_adopted_file_is_a_kept_copy(server, write, tmp_path):
    name = f"{server.url}/a"
    revisions = {name: download.keep(tmp_path / write("earlier", "old"), f"{name}?id=1")}
    assert content(name, Locations(revisions=revisions)) == b"old"
    assert (content(f"{name}?id=1", Locations(revisions=revisions)), server.requests) == (b"old", 0)
    with pytest.raises(UserError, match="damaged"):
        content(name, Locations(revisions={name: "../../earlier"}))


@pytest.mark.parametrize("is_split_off", [False, True])
def test_a_secret_fetches_and_is_neither_stored_nor_shown(
    is_split_off, server, tmp_path, byte_tokenizer, caplog, capsys
):
    caplog.set_level(logging.DEBUG)
    server.files.update({"/a.csv?token=secret1": b"a,b\n", "/a.csv?token=secret2": b"c,d\n"})
    server.files["/m?token=secret3"] = byte_tokenizer.files()["bpe.model"]
    urls = [server.url.replace("//", "//me:secret@") + path for path in server.files]
    names = [f"{server.url}/{path}" for path in ("a.csv", "a.csv#2", "m")] if is_split_off else urls
    locations = Locations(addresses=dict(zip(names, urls, strict=True)) if is_split_off else {})
    data, options = DataOptions(names[:2], weights=[1, 1]), TokenizerOptions(model=names[2])
    prepared = prepare(data, options, tmp_path / "cache", locations=locations)
    assert sorted(server.seen) == [(path, f"Basic {base64.b64encode(b'me:secret').decode()}") for path in server.files]
    assert len(prepared.train) == 2
    kept = [f"{path} {path.is_file() and path.read_bytes()}" for path in tmp_path.rglob("*")]
    shown = [*capsys.readouterr(), caplog.text, repr(locations), *prepared.train.caches, *kept]
    assert "secret" not in "".join(shown).replace(str(tmp_path), "")


@pytest.mark.parametrize("find", [find_sources, find_tokenizer])
@pytest.mark.parametrize(
    "form",
    [
        "http://me:hush@{}/absent?token=hush",
        "http://me:hush\u2603@{}/absent",
        "http://me:hush/hush@{}/a",
        "http://me:hush@hush/hush@{}/a",
        "http://me:hush#hush@{}/a",
        "http://me:hush\u2100@{}/a",
        "http://me:hush@[{}/a",
        "http:/me:hush@{}/a?token=hush",
        " http://hush@{}/a?token=hush",
        "me:hush@{}/a?token=hush",
        "ftp://me:hush@{}/a",
        "s3://me:hush@bucket/a?token=hush",
    ],
)
def test_no_error_shows_a_secret(form, find, server):
    with pytest.raises(UserError) as caught:
        find(form.format(server.url.removeprefix("http://")))
    assert "hush" not in "".join(traceback.format_exception(caught.value)) and caught.value.__context__ is None


def test_relative_names_are_found_from_the_base_and_shown_as_given(write, tmp_path, byte_tokenizer, capsys):
    for name in ("a.txt", "d/train.txt", "d/val.txt", "d/README.md", "data/context-train.txt"):
        write(f"[home]/{name}", f"{name}\tso\n")
    write("[home]/m", byte_tokenizer.files()["bpe.model"])
    locations = Locations(tmp_path / "[home]")
    found = find_sources(["a.txt", "d", "data/*.txt"], "both", locations)
    assert [source.name for source in found] == ["a.txt", "d/train.txt", "d/val.txt", "data/context-train.txt"]
    assert all(source.path.read_text().startswith(source.name) for source in found)
    assert "Left out d/README.md" in (shown := capsys.readouterr().err) and "[home]" not in shown
    assert len(prepare(DataOptions(), TokenizerOptions(model="m"), tmp_path / "cache", locations=locations).train) == 1


def test_a_broken_download_leaves_nothing_behind(server, read, tmp_path):
    server.files["/a.txt"], server.missing_bytes = b"a\tb\n", 5
    with pytest.raises(UserError, match="broke before the end"):
        read(f"{server.url}/a.txt")
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]
    server.files["/a.txt"], server.missing_bytes = b"a\tb\nc\td\n", 0
    assert read(f"{server.url}/a.txt") == [("a", "b"), ("c", "d")]


@pytest.mark.parametrize(("path", "message"), [("absent", "404"), ("page", "web page"), ("huge", "limit")])
def test_downloads_that_fail(path, message, server, read, monkeypatch):
    monkeypatch.setattr(download, "MAX_DOWNLOAD_BYTES", 100)
    server.files.update({"/page": b"<!DOCTYPE html><html>", "/huge": b"x" * 101})
    with pytest.raises(UserError, match=message):
        read(f"{server.url}/{path}")


def test_a_silent_server_times_out(server, read, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.1)
    with pytest.raises(UserError, match="no answer within"):
        read(f"{server.url}/silent")


@pytest.mark.integration
def test_tensorflow_datasets(read, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    import tensorflow_datasets as tfds

    class ReloomQuiz(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            text = tfds.features.Text()
            features = {"question": text, "answer": text, "hints": tfds.features.Sequence(text)}
            return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

        def _split_generators(self, _):
            return {"train": self._generate_examples(range(3)), "test": self._generate_examples([7])}

        def _generate_examples(self, numbers):
            for number in numbers:
                yield number, {"question": f"몇 {number}?", "answer": f"{number}", "hints": ["odd"]}

    assert sorted(read("tfds:reloom_quiz")) == [(f"몇 {number}?", f"{number}") for number in range(3)]
    assert read("tfds:reloom_quiz:1.0.0:test", columns="question,hints.0") == [("몇 7?", "odd")]
    assert capsys.readouterr().out == ""
    with pytest.raises(UserError, match=r"reloom_quiz:dev.*split"):
        read("tfds:reloom_quiz:dev")
    with pytest.raises(UserError, match="no data set reloom_absent"):
        read("tfds:reloom_absent")
    for kind in (tfds.download.download_manager.NonMatchingChecksumError, tfds.download.extractor.ExtractError):
        monkeypatch.setattr(ReloomQuiz, "download_and_prepare", mock.Mock(side_effect=kind("not that file")))
        with pytest.raises(UserError, match="reloom_quiz:test: not that file"):
            read("tfds:reloom_quiz:test")
