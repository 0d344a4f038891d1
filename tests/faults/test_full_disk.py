import errno
import os

import pytest

from reloom.errors import RunError
from reloom.store.bundle import read_bundle, write_bundle
from reloom.store.checkpoints import Checkpoints
from reloom.store.run_folder import RunFolder
from tests.store import samples
from tests.store.samples import assert_identical, files_limited_to, state, targets


@pytest.fixture
def checkpoints(tmp_path):
    checkpoints = Checkpoints(RunFolder(tmp_path), keep=1)
    samples.save(checkpoints, 1, state(1))
    return checkpoints


@pytest.mark.parametrize("room", [0, 10_000])
def test_a_failed_save_leaves_the_last_checkpoint_whole(checkpoints, room):
    with pytest.raises(RunError, match=r"could not save step 2 .* the disk is full"), files_limited_to(room):
        samples.save(checkpoints, 2, state(2))
    assert checkpoints.steps() == [1]
    assert_identical(checkpoints.restore_latest(targets(state(1))).arrays, state(1))
    samples.save(checkpoints, 3, state(3))
    assert checkpoints.steps() == [3]


def test_a_disk_that_fills_at_the_last_moment(checkpoints, tmp_path, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(RunError, match="the disk is full"):
        samples.save(checkpoints, 2, state(2))
    assert os.listdir(tmp_path / "checkpoints") == ["1"]


def test_a_save_that_fails_in_the_background_stops_the_next_one(checkpoints):
    with files_limited_to(10_000):
        checkpoints.save(2, state(2), {}, None)
        with pytest.raises(RunError, match="could not save step 2"):
            checkpoints.save(3, state(3), {}, None)
    assert checkpoints.steps() == [1]


def test_a_failed_export_leaves_the_earlier_bundle(tmp_path):
    write_bundle(tmp_path / "out", samples.stored(state(1), 1, "text"))
    with pytest.raises(OSError, match="too large"), files_limited_to(10_000):
        write_bundle(tmp_path / "out", samples.stored(state(2), 2, "text"))
    assert os.listdir(tmp_path) == ["out"]
    assert_identical(read_bundle(tmp_path / "out").weights, state(1))
