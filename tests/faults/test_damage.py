import shutil
from pathlib import Path

import pytest
import tensorstore

from reloom.errors import RunError, UserError
from reloom.store import arrays
from reloom.store.checkpoints import Checkpoints
from reloom.store.loading import read_weights
from reloom.store.run_folder import RunFolder
from tests.store import samples
from tests.store.samples import (
    assert_identical,
    contents,
    flip_bit,
    largest_file,
    recorded_folder,
    state,
    targets,
    truncate,
)

DAMAGE = {
    "flipped array": lambda step: flip_bit(largest_file(step)),
    "truncated array": lambda step: truncate(largest_file(step)),
    "missing array": lambda step: largest_file(step).unlink(),
    "no arrays": lambda step: shutil.rmtree(step / "arrays"),
    "flipped manifest": lambda step: flip_bit(step / "manifest" / "checkpoint.json"),
    "truncated manifest": lambda step: truncate(step / "manifest" / "checkpoint.json"),
    "missing manifest": lambda step: (step / "manifest" / "checkpoint.json").unlink(),
    "truncated index": lambda step: truncate(step / "arrays" / "manifest.ocdbt"),
    "truncated metadata": lambda step: truncate(step / "arrays" / "_METADATA"),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = recorded_folder(tmp_path_factory.mktemp("original"))
    checkpoints = Checkpoints(folder)
    for step in (1, 2):
        samples.save(checkpoints, step, state(step), {"step": step}, 1 / step)
    return folder.path


@pytest.fixture
def run(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "run"))


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_is_used(run, damage, capsys):
    DAMAGE[damage](run / "checkpoints" / "2")
    checkpoints = Checkpoints(RunFolder(run))
    restored = checkpoints.restore_latest(targets(state(0)))
    assert (restored.step, restored.progress) == (1, {"step": 1})
    assert_identical(restored.arrays, state(1))
    assert "Warning: the checkpoint of step 2 is damaged" in capsys.readouterr().err
    assert (run / "checkpoints" / "2.damaged").is_dir()
    assert checkpoints.steps() == [1]


def test_the_step_can_be_saved_and_set_aside_again(run):
    checkpoints = Checkpoints(RunFolder(run))
    for _ in range(2):
        flip_bit(largest_file(run / "checkpoints" / "2"))
        assert checkpoints.restore_latest(targets(state(0))).step == 1
        samples.save(checkpoints, 2, state(2))
    assert_identical(checkpoints.restore_latest(targets(state(0))).arrays, state(2))
    assert len(list((run / "checkpoints").glob("2.damaged*"))) == 2


def test_with_all_damaged_the_run_never_starts_afresh(run):
    for step in "12":
        flip_bit(largest_file(run / "checkpoints" / step))
    before = contents(run)
    with pytest.raises(UserError, match="every checkpoint"):
        Checkpoints(RunFolder(run)).restore_latest(targets(state(0)))
    assert contents(run) == before


def test_storage_that_fails_for_a_moment_is_not_taken_for_damage(run, monkeypatch):
    def unavailable(*_, **__):
        monkeypatch.undo()
        raise ValueError("UNAVAILABLE: Error reading the object: 503")

    monkeypatch.setattr(tensorstore, "open", unavailable)
    checkpoints = Checkpoints(RunFolder(run))
    with pytest.raises(RunError, match=r"could not read .* UNAVAILABLE"):
        checkpoints.restore_latest(targets(state(0)))
    assert checkpoints.restore_latest(targets(state(0))).step == 2


def test_a_reader_falls_back_without_touching_the_folder(run, capsys):
    flip_bit(largest_file(run / "checkpoints" / "2"))
    before = contents(run)
    assert read_weights(run).step == 1
    assert "step 2 is damaged" in capsys.readouterr().err
    with pytest.raises(UserError, match="step 2 is damaged"):
        read_weights(run, "2")
    assert contents(run) == before


def test_a_reader_follows_a_run_that_deletes_what_it_was_reading(run, monkeypatch, capsys):
    read_arrays, trainer = arrays.read_arrays, Checkpoints(RunFolder(run), keep=1)

    def overtaken(*arguments):
        monkeypatch.undo()
        samples.save(trainer, 3, state(3), {}, 0.1)
        return read_arrays(*arguments)

    monkeypatch.setattr("reloom.store.checkpoints.read_arrays", overtaken)
    assert read_weights(run).step == 3
    assert capsys.readouterr().err == ""


def test_a_save_that_was_cut_short_is_ignored_and_then_cleared(run):
    (run / "checkpoints" / "2").rename(run / "checkpoints" / "2.orbax-checkpoint-tmp")
    checkpoints = Checkpoints(RunFolder(run))
    assert checkpoints.restore_latest(targets(state(0))).step == 1
    samples.save(checkpoints, 2, state(5))
    assert_identical(checkpoints.restore_latest(targets(state(0))).arrays, state(5))
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["1", "2"]
