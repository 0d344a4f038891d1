"""Reloom replaces only what it wrote and nobody has changed."""

import json
import shutil
from pathlib import Path

import pytest

from reloom.cli.main import main
from reloom.errors import UserError
from reloom.evaluation.answers import write_answers
from reloom.formats import folder as export_folder
from reloom.store import files, ownership, steps
from reloom.store.bundle import read_bundle, write_bundle
from reloom.store.results import read_samples, write_samples
from reloom.store.run_folder import RunFolder
from tests.formats.samples import contents, export, refusal, tiny_bundle
from tests.store import bucket, samples

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "version_1"
SAID = [{"context": "Why?", "model": "So.", "expected": "Because."}]
SAID_LATER = [{**SAID[0], "model": "Because."}]


def edit(path):
    path.write_bytes(path.read_bytes() + b"\n")


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    tiny_bundle(root / "source", extra="sizes.n_layers = 1\n")
    for form in ("bundle", "huggingface"):
        export(root / "source", form, root / form)
    return root


@pytest.mark.parametrize("form", ["bundle", "huggingface"])
def test_exporting_again_keeps_every_edit_and_addition(exports, form, tmp_path, capsys):
    changes = {path.name: edit for path in (exports / form).iterdir()}
    changes |= {"card.md": Path.touch, "empty": Path.mkdir, "link": lambda path: path.symlink_to(exports / "source")}
    for name, change in changes.items():
        out = shutil.copytree(exports / form, tmp_path / f"with-{name}")
        change(out / name)
        before = contents(out)
        assert name in refusal(capsys, "export", "-dir", exports / "source", "-format", form, "-out", out)
        assert contents(out) == before and (out / name).exists()


def test_a_file_added_during_an_export_stays(exports, tmp_path):
    out = shutil.copytree(exports / "huggingface", tmp_path / "out")
    with pytest.raises(UserError, match=r"card\.md"), export_folder.replacing(out, "huggingface"):
        (out / "card.md").touch()
    assert (out / "card.md").exists() and [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("listing", [list, dict])
def test_an_export_without_every_checksum_is_the_users(exports, listing, tmp_path, capsys):
    out = shutil.copytree(exports / "huggingface", tmp_path / "out")
    record = json.loads((out / "export.json").read_text())
    del record[ownership.SEAL]
    (out / "export.json").write_text(json.dumps(record | {"files": listing(record["files"])}))
    before = contents(tmp_path)
    message = refusal(capsys, "export", "-dir", exports / "source", "-format", "huggingface", "-out", out)
    assert "Name a new or empty folder" in message and contents(tmp_path) == before


def test_import_replaces_a_bundle_only_while_it_is_unchanged(exports, tmp_path, capsys):
    out = shutil.copytree(exports / "bundle", tmp_path / "out")
    command = ["import", "-from", str(exports / "huggingface"), "-dir", str(out)]
    assert main(command) == 0
    edit(out / "config.gin")
    before = contents(out)
    assert "config.gin was changed" in refusal(capsys, *command)
    assert contents(out) == before


def test_a_bundle_in_a_bucket_follows_the_rule(tmp_path, monkeypatch):
    objects, out = bucket.install(tmp_path, monkeypatch.setattr), "gs://mocked/bundle"
    for step in (1, 2):
        write_bundle(out, samples.stored(samples.state(step), step))
    assert read_bundle(out).step == 2
    edit(objects.local(f"{out}/config.gin"))
    with pytest.raises(UserError, match="was changed"):
        write_bundle(out, samples.stored(samples.state(3), 3))


@pytest.mark.parametrize("name", ["r.html", "r.png"])
def test_a_report_replaces_only_an_unchanged_report(name, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("reloom.report.writing.rows_of_panels", lambda runs: [])  # They take most of the time.
    out = tmp_path / name
    command = ["report", str(VERSION_1 / "run"), "-out", str(out)]
    out.write_text("mine")
    assert "Reloom did not write it" in refusal(capsys, *command) and out.read_text() == "mine"
    out.unlink()
    assert main(command) == main([*command, "-dir", str(VERSION_1 / "chat_run")]) == 0
    edit(out)
    assert "was changed" in refusal(capsys, *command) and out.read_bytes().endswith(b"\n")


def test_a_page_without_a_receipt_is_the_users(tmp_path, capsys):
    (out := tmp_path / "r.html").write_text(page := "<!doctype html>\n<title>Reloom: old</title>")
    assert "Reloom did not write it" in refusal(capsys, "report", VERSION_1 / "run", "-out", out)
    assert out.read_text() == page and list(tmp_path.iterdir()) == [out]


def test_corrected_answers_stay(tmp_path):
    write_answers(str(out := tmp_path / "answers.jsonl"), [], [])
    out.write_text(row := json.dumps(dict.fromkeys(["context", "expected", "answer", "exact_match", "messages"])))
    with pytest.raises(UserError, match="was changed"):
        write_answers(str(out), [], [])
    assert out.read_text() == row


def test_a_failure_between_the_receipt_and_the_file_leaves_it_replaceable(tmp_path, monkeypatch):
    path, write = files.locate(tmp_path / "file"), files.write_atomically
    ownership.write_file(path, b"first", "-out")
    with monkeypatch.context() as patch:
        patch.setattr(files, "write_atomically", lambda target, content: target == path or write(target, content))
        ownership.write_file(path, b"second", "-out")
    ownership.write_file(path, b"third", "-out")
    assert path.read_bytes() == b"third"


@pytest.mark.parametrize("is_edited", [False, True], ids=["the user's own", "edited"])
def test_samples_go_beside_the_users(tmp_path, is_edited):
    folder = files.locate(tmp_path)
    if is_edited:
        write_samples(folder, SAID)
    (tmp_path / "samples.json").write_text(mine := json.dumps(SAID))
    for said in (SAID, SAID_LATER):
        write_samples(folder, said)
    assert (tmp_path / "samples.json").read_text() == mine and read_samples(folder) == SAID_LATER
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["run-samples.json", "samples.json"]


def test_samples_without_a_receipt_are_read_and_never_replaced(tmp_path):
    (folder := files.locate(tmp_path)).joinpath("samples.json").write_bytes(files.to_json(SAID))
    assert read_samples(folder) == SAID
    write_samples(folder, SAID_LATER)
    assert json.loads((tmp_path / "samples.json").read_text()) == SAID and read_samples(folder) == SAID_LATER


def test_a_run_leaves_its_edited_files_and_the_users_unfinished_ones(tmp_path):
    folder = samples.recorded_folder(tmp_path)
    (tmp_path / "checkpoints" / "8.unfinished").mkdir(parents=True)
    for name in ("config.gin", "bpe.model", "checkpoints/notes.unfinished", "a.unfinished", ".run.json.unfinished"):
        (tmp_path / name).write_text("mine")
    samples.recorded_folder(tmp_path, samples.OTHER_CONFIG)
    steps.sweep(folder.checkpoints_dir)
    assert list(contents(tmp_path).values()).count(b"mine") == 5
    assert not (tmp_path / "checkpoints" / "8.unfinished").exists()
    assert folder.read_spec().settings.by_key() == {"run.steps": 9}
    assert folder.read_tokenizer().fingerprint == samples.tokenizer().fingerprint


def test_prepare_keeps_a_tokenizer_put_in_place_of_its_own(tmp_path):
    command = ["prepare", "-dir", str(tmp_path), "-train", str(VERSION_1 / "pairs.tsv")]
    assert main(command) == 0
    (tmp_path / "bpe.model").write_text("mine")
    assert main(command) == 0
    assert (tmp_path / "bpe.model").read_text() == "mine" and RunFolder(tmp_path).read_tokenizer()
