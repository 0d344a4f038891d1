import shutil

import jax
import numpy as np
import pytest

from reloom.errors import UserError
from reloom.store.checkpoints import Checkpoints
from reloom.store.loading import read_weights
from reloom.store.run_folder import RunFolder
from reloom.store.steps import Manifest
from tests.store import samples
from tests.store.samples import assert_identical, contents, flip_bit, largest_file, state, targets


def frozen(seed):
    return {"head": jax.device_put(np.random.default_rng(seed).normal(size=(128, 128)).astype(jax.numpy.bfloat16))}


@pytest.fixture
def run(tmp_path):
    checkpoints = Checkpoints(samples.recorded_folder(tmp_path / "run"), keep=2)
    checkpoints.save_frozen(frozen(9))  # As a start does that is killed before its first checkpoint.
    checkpoints.save_frozen(frozen(0))
    for step in (1, 2):
        samples.save(checkpoints, step, state(step))
    return tmp_path / "run"


def test_they_are_stored_once_and_come_back_with_every_checkpoint(run):
    before, checkpoints = contents(run / "checkpoints" / "frozen"), Checkpoints(RunFolder(run), keep=1)
    assert_identical(checkpoints.restore_latest(targets(state(0)), targets(frozen(0))).frozen, frozen(0))
    samples.save(checkpoints, 3, state(3))
    assert contents(run / "checkpoints" / "frozen") == before
    assert Manifest.read(checkpoints.path(3)).arrays.keys() == state(3).keys()
    trained = {name.removeprefix("weights."): x for name, x in state(3).items() if name.startswith("weights.")}
    assert_identical(read_weights(run).weights, trained | frozen(0))


def swap_for_another_runs(folder):
    other = Checkpoints(RunFolder(folder.parents[2] / "other"))
    other.save_frozen(frozen(1))
    shutil.rmtree(folder)
    shutil.copytree(other.frozen_path.parent, folder)


@pytest.mark.parametrize(
    "damage", [lambda folder: flip_bit(largest_file(folder)), shutil.rmtree, swap_for_another_runs]
)
def test_damage_to_them_is_refused_and_no_checkpoint_is_set_aside(run, damage):
    damage(run / "checkpoints" / "frozen")
    before = contents(run)
    with pytest.raises(UserError, match=r"the frozen weights in .* are damaged"):
        Checkpoints(RunFolder(run)).restore_latest(targets(state(0)), targets(frozen(0)))
    with pytest.raises(UserError, match=r"the frozen weights in .* are damaged"):
        read_weights(run)
    assert contents(run) == before


def test_a_run_that_would_freeze_other_weights_is_refused(run):
    with pytest.raises(UserError, match=r"head: stored bfloat16\[128, 128\], expected absent"):
        Checkpoints(RunFolder(run)).restore_latest(targets(state(0)))
