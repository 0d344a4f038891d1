import gzip
import http.server
import threading
from unittest import mock

import pytest

from reloom.data import download
from reloom.data.options import DataOptions, TokenizerOptions
from reloom.data.prepare import prepare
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
            body = server.files.get(self.path.partition("?")[0])
            self.send_response(404 if body is None else 200)
            self.send_header("Content-Length", str(len(body or b"") + server.missing_bytes))
            self.end_headers()
            self.wfile.write(body or b"")

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.files = f"http://127.0.0.1:{server.server_port}", {}
        server.requests = server.missing_bytes = 0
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
        assert [byte_tokenizer.decode(ids) for ids in prepared.train.example(0)] == ["Why?", "So."]
    assert server.requests == 2
    assert "secret" not in capsys.readouterr().err


def test_a_broken_download_leaves_nothing_behind(server, read):
    server.files["/a.txt"], server.missing_bytes = b"a\tb\n", 5
    with pytest.raises(UserError, match="broke before the end"):
        read(f"{server.url}/a.txt")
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
