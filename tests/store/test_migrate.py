"""Runs of earlier formats, beyond what test_fixtures.py compares with their own release."""

import json
import shutil
from pathlib import Path

import pytest

from reloom.data.entries import digest
from reloom.data.folders import data_files
from reloom.errors import UserError
from reloom.store import files
from reloom.store.loading import load_model, read_weights
from reloom.store.run_folder import Index, RunFolder
from tests.faults.commands import edit, reloom
from tests.fixtures import observing
from tests.store.samples import contents
from tests.store.test_fixtures import FIXTURES, RECORDED

pytestmark = pytest.mark.integration


def enter(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / f"version_{version}", tmp_path / "copy"))


@pytest.fixture
def run(tmp_path, monkeypatch):
    enter(1, tmp_path, monkeypatch)
    return Path("run")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("sizes.n_heads = 2", "sizes.n_heads = 4"),
        ("LocalBlock.window = 5", ""),
        ("run.seed = 0", "run.seed = 0\nLocalBlock.n_heads = 4"),
        ("@FastReformer", "@GPT2"),
        ("run.seed = 0", "run.seed = ("),
    ],
)
def test_a_version_1_run_keeps_its_model_whatever_became_of_its_config(run, capsys, old, new):
    model = load_model(run).model.config
    assert not capsys.readouterr().err
    edit(run / "config.gin", old, new)
    assert load_model(run).model.config == model
    assert "config.gin was edited" in capsys.readouterr().err


def test_what_the_schedule_read_before_the_model_did_is_kept(run):
    edit(run / "config.gin", "\nsizes.d_ff", "\nmine.helper.scale = 2\n\nsizes.d_ff")
    assert read_weights(run).settings.by_key()["mine.helper.scale"] == 2


def test_a_version_1_config_with_a_comment_is_the_users_and_stays(run):
    edit(run / "config.gin", "run.steps = 4", "run.steps = 4  # Enough.")
    assert reloom("train", "-dir", run, "-steps", 5) == 0
    assert "# Enough." in (run / "config.gin").read_text() and "run.steps = 5" in (run / "run-config.gin").read_text()


def test_its_samples_are_no_data_before_or_after_an_upgrade(run):
    (run / "pairs.tsv").write_text("a\tb\n")
    (run / "samples.json").write_text('[{"context": "a", "model": "b", "expected": "c"}]')
    assert data_files("run", Path()) == ["run/pairs.tsv"]
    Index(RunFolder(run).path).write()
    assert data_files("run", Path()) == ["run/pairs.tsv"]


def test_it_does_not_start_afresh_with_only_a_damaged_checkpoint_left(run):
    shutil.rmtree(run / "checkpoints")
    (run / "checkpoints" / "4.damaged").mkdir(parents=True)
    with pytest.raises(UserError, match="checkpoints are missing"), RunFolder(run).claim():
        pass


def test_preparing_data_does_not_upgrade_it(run):
    index = (run / "run.json").read_bytes()
    Path("other.tsv").write_text("a\tb\n")
    assert reloom("prepare", "-dir", run, "-train", "other.tsv") == 0
    assert (run / "run.json").read_bytes() == index


def test_a_run_whose_files_now_give_other_examples_says_so_once_and_chooses_its_best_afresh(run, capsys):
    """Version 1 held out single answers, where whole conversations are held out now."""
    old = read_weights("chat_run")
    assert reloom("train", "-dir", "chat_run", "-steps", 402, "-train", "pairs.tsv") == 2  # Other files are not that.
    assert "training data: was" in capsys.readouterr().err
    worse = "-gin", "run.learning_rate = 1.0", "-gin", "warmup_linear.floor = 1.0"
    result = observing.command("train", "-dir", "chat_run", "-steps", 402, *worse)
    said = capsys.readouterr().err
    assert "Resuming from step 400" in said and said.count("makes other examples") == 1 and "is gone" not in said
    assert result["best_val_loss"] > RECORDED["version_1/chat_run"]["evaluate"]["loss"] + 1
    assert (old.step, result["best_step"], read_weights("chat_run").step) == (400, 402, 402)
    assert reloom("train", "-dir", "chat_run", "-steps", 403) == 0
    assert "Warning" not in capsys.readouterr().err.replace("Warning: the validation loss has turned", "")


def test_a_run_whose_long_response_was_cut_says_once_that_it_no_longer_is(run, capsys, monkeypatch):
    facts = RunFolder(run).read_record().data
    monkeypatch.setattr("reloom.training.job.data_facts", lambda _: facts)  # As if it had always had this pair.
    with open("pairs.tsv", "a") as file:
        file.write(f"What follows?\t{'It is 1, 2, 3. ' * 20}\n")
    for steps, times in [(5, 1), (6, 0)]:
        assert reloom("train", "-dir", run, "-steps", steps) == 0
        assert capsys.readouterr().err.count("cut 1 long response short") == times
    assert RunFolder(run).read_record().scored_after == 0


def test_an_old_run_finds_its_data_from_another_directory(run, tmp_path, monkeypatch):
    folder = run.absolute()
    monkeypatch.chdir(tmp_path)
    assert observing.scores(["-dir", folder])["loss"] == pytest.approx(RECORDED["version_1/run"]["evaluate"]["loss"])


@pytest.mark.parametrize("is_found", [True, False])
def test_an_old_run_on_ones_own_default_file_never_goes_on_with_the_sample(is_found, tmp_path, monkeypatch, capsys):
    enter(2, tmp_path, monkeypatch)
    index = json.loads(Path("run/run.json").read_text())
    del index["sha256"]
    index["config"] += "\ndata.train = None\ndata.val = None\n"
    Path("run/run.json").write_bytes(files.to_json(index | {"sha256": files.sha256(files.to_json(index))}))
    if is_found:
        Path("data").mkdir(exist_ok=True)
        shutil.copy("chats.jsonl", "data/context-train.txt")
        assert RunFolder("run").read_record().has_older_readers
    else:
        assert reloom("train", "-dir", "run", "-steps", 99) == 2
        assert "training data: was" in capsys.readouterr().err


def test_an_old_run_never_passes_on_its_secret_and_loses_it_when_written(tmp_path, monkeypatch, capsys):
    enter(2, tmp_path, monkeypatch)
    url = "http://ann:hunter2@127.0.0.1:9/chats.jsonl?token=opensesame"
    monkeypatch.setenv("RELOOM_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cache" / "downloads").mkdir(parents=True)
    shutil.move("chats.jsonl", tmp_path / "cache" / "downloads" / digest(url))  # Where version 2 kept its copy.
    edit("run/config.gin", "chats.jsonl", url)
    index = json.loads(Path("run/run.json").read_text())
    del index["sha256"]
    index["config"] = Path("run/config.gin").read_text()
    index["written"]["config.gin"] = [files.sha256(index["config"].encode())]
    Path("run/run.json").write_bytes(files.to_json(index | {"sha256": files.sha256(files.to_json(index))}))

    assert reloom("export", "-dir", "run", "-out", "out/bundle") == 0
    assert reloom("report", "-dir", "run", "bundle", "-out", "out/report.html") == 0
    assert observing.resumed_losses("run", []) == pytest.approx(RECORDED["version_2/run"]["resumed"], rel=1e-5)
    everything = b"".join([*contents("out").values(), *contents("run").values(), "".join(capsys.readouterr()).encode()])
    assert b"http://127.0.0.1:9/chats.jsonl" in everything
    assert b"hunter2" not in everything and b"opensesame" not in everything


def test_an_old_run_goes_on_with_a_file_that_is_now_ambiguous(run, capsys):
    pairs = [line.split("\t") for line in Path("pairs.tsv").read_text().splitlines()]
    rated = [json.dumps({"prompt": q, "response": a, "rating": n % 5}) for n, (q, a) in enumerate(pairs)]
    Path("pairs.tsv").write_text("\n".join(rated))  # It gave the run the same examples.
    assert reloom("inspect", "pairs.tsv") == 2
    assert observing.scores(["-dir", run])["loss"] == pytest.approx(RECORDED["version_1/run"]["evaluate"]["loss"])
    assert reloom("train", "-dir", run, "-steps", read_weights(run).step + 1) == 0
    assert reloom("evaluate", "-dir", run) == 0 and "other examples" not in capsys.readouterr().err
