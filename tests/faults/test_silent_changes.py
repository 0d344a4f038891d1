import glob
import json
import shutil
from pathlib import Path

import pytest

from reloom.config.statements import parse_saved
from reloom.data.folders import data_files
from reloom.data.sources import find_sources
from reloom.store.checkpoints import Checkpoints
from reloom.store.loading import read_weights
from reloom.store.run_folder import RunFolder
from tests.faults.commands import edit, reloom, train, write_pairs
from tests.runs import PAIRS
from tests.store import samples
from tests.store.samples import contents, flip_bit, state, targets
from tests.store.test_fixtures import FIXTURES

pytestmark = pytest.mark.integration


@pytest.mark.parametrize("change", [("n_heads = 2", "n_heads = 4"), ("max_length = 48", "max_length = 8"), None])
def test_an_edited_or_deleted_config_changes_nothing_that_is_read(home, capsys, change):
    text = Path("run/config.gin").read_text()
    edit("run/config.gin", *change) if change else Path("run/config.gin").unlink()
    assert reloom("export", "-dir", "run", "-out", "bundle") == 0
    assert capsys.readouterr().err.count("config.gin was edited") == bool(change)
    assert read_weights("run").settings.text() == read_weights("bundle").settings.text()
    assert read_weights("run").settings.by_key() == parse_saved(text).model_part().by_key()


@pytest.mark.parametrize(
    ("source", "binding", "named"),
    [
        ("run", "sizes.n_heads = 4", "n_heads: was 2, is now 4"),
        ("run", "block.activation = 'relu'", "activation: was 'gelu', is now 'relu'"),
        (FIXTURES / "version_2" / "run", "Llama.rope_base = 50", "rope_base: was 10000.0, is now 50"),
        (FIXTURES / "version_1" / "bundle", "LocalBlock.window = 7", "window: was 5, is now 7"),
        (FIXTURES / "version_1" / "own_block_run", "sizes.n_heads = 1", "n_heads: was 2, is now 1"),
    ],
)
def test_a_fine_tune_that_would_compute_something_else_is_refused(home, capsys, monkeypatch, source, binding, named):
    monkeypatch.syspath_prepend(FIXTURES / "version_1")
    assert (
        reloom(
            "train",
            "-dir",
            "tuned",
            "-init_from",
            source,
            "-train",
            "pairs.tsv",
            "-batch_size",
            4,
            "-gin",
            binding,
            "-trust_code",
        )
        == 2
    )
    assert named in capsys.readouterr().err


@pytest.fixture
def scored(tmp_path):
    """The best checkpoint is the first."""
    checkpoints = Checkpoints(samples.recorded_folder(tmp_path))
    for step in (1, 2, 3):
        samples.save(checkpoints, step, state(step), {"best_loss": 1.0}, float(step))
    return tmp_path


def test_a_best_checkpoint_that_is_damaged_or_gone_is_never_passed_over_in_silence(scored, capsys):
    flip_bit(scored / "checkpoints" / "1" / "manifest" / "checkpoint.json")
    assert read_weights(scored).step == 2
    assert "step 1 is damaged" in capsys.readouterr().err
    assert read_weights(scored, "latest").step == 3 and not capsys.readouterr().err
    shutil.rmtree(scored / "checkpoints" / "1")
    assert read_weights(scored).step == 2
    assert "the best checkpoint, with a validation loss of 1.0000, is gone" in capsys.readouterr().err


def test_training_on_never_deletes_a_checkpoint_that_it_cannot_rank(scored, capsys):
    flip_bit(scored / "checkpoints" / "1" / "manifest" / "checkpoint.json")
    before, checkpoints = contents(scored / "checkpoints" / "1"), Checkpoints(RunFolder(scored), keep=1)
    samples.save(checkpoints, 4, state(4), {"best_loss": 1.0})
    assert checkpoints.restore_latest(targets(state(0))).progress == {"best_loss": 2.0}  # The best that it still has.
    assert "step 1 is damaged" in capsys.readouterr().err
    assert contents(scored / "checkpoints" / "1.damaged") == before


def test_a_run_among_its_own_data_never_reads_what_reloom_wrote(home):
    Path("mine").mkdir()
    own = ["mine/model.json", "mine/pairs.tsv"]
    Path(own[0]).write_text(json.dumps([{"prompt": "Is this mine?", "completion": "It is."}]))
    write_pairs(own[1], PAIRS)
    assert train("-train", "mine", "-steps", 2, folder="mine") == 0
    assert reloom("export", "-dir", "mine", "-out", "mine/bundle") == 0
    assert reloom("report", "-dir", "mine", "-out", "mine/report.html") == 0
    RunFolder("mine").cache_dir.with_name("records").mkdir()
    Path("mine/records/train-0123456789abcdef.jsonl").write_text("{}")
    assert data_files("mine") == data_files("mine/*") == data_files("mine/**/*") == own
    assert [source.name for source in find_sources(sorted(glob.glob("mine/*")))] == own  # As a shell gives them.
    Path("mine/chats").mkdir()
    for name in (more := ["mine/chats/export.json", "mine/report.html"]):
        Path(name).write_text("The user's own.")
    assert data_files("mine") == sorted(own + more)


def test_a_resume_may_change_eval_rows_only_if_the_same_sequences_are_scored(home, capsys):
    assert train("-steps", 6, "-gin", "run.eval_rows = 2") == 2
    assert "run.eval_rows: was 1024, is now 2" in capsys.readouterr().err
    assert train("-steps", 6, "-gin", "run.eval_rows = 500") == 0
    assert "run.steps from 4 to 6, run.eval_rows from 1024 to 500" in capsys.readouterr().err


def test_a_command_that_takes_no_step_changes_nothing(home, capsys, monkeypatch):
    before = contents("run")
    assert train("-steps", 3, "-gin", "AdamW.b1 = 0.5") == 2
    assert train("-checkpoint_every", 3) == 0
    assert "nothing to train" in capsys.readouterr().err
    monkeypatch.setattr("reloom.training.memory.memory_bytes", lambda: 4)
    assert train("-steps", 9) == 2
    assert contents("run") == before


def test_evaluate_says_when_the_runs_validation_data_has_changed(home, capsys):
    write_pairs("val.tsv", [(f"So: {context}", response) for context, response in PAIRS[:15]])
    assert reloom("evaluate", "-dir", "run") == 0
    assert "this is no longer what the run validated on" in capsys.readouterr().err


def test_evaluate_refuses_a_hold_out_that_the_run_may_have_trained_on(home, capsys):
    write_pairs("all.tsv", PAIRS)
    assert (
        reloom("train", "-dir", "held", "-config", "run/config.gin", "-gin", "data.val = None", "-train", "all.tsv")
        == 0
    )
    write_pairs("all.tsv", PAIRS[3:])
    assert reloom("evaluate", "-dir", "held") == 2
    assert "it may have trained on this. Put its files back, or give -val" in capsys.readouterr().err
