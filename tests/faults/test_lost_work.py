import os
import shutil
from pathlib import Path

import pytest

from reloom.errors import UserError
from reloom.store import locks
from reloom.store.checkpoints import Checkpoints
from reloom.store.loading import read_weights
from reloom.store.run_folder import RunFolder
from tests.faults.commands import reloom, train
from tests.faults.writes import after_each_write, copy_over, killed
from tests.store import bucket as fake
from tests.store import samples
from tests.store.samples import assert_identical, contents, state, targets
from tests.store.test_fixtures import FIXTURES

pytestmark = pytest.mark.integration

REMOTE = "gs://mocked/tuned"


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("RELOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(locks, "EXPIRY_SECONDS", 0.03)
    (tmp_path / "bucket").mkdir()
    return fake.install(tmp_path / "bucket", monkeypatch.setattr)


def test_a_fine_tune_on_a_bucket_that_is_killed_in_its_first_save_starts_from_its_source_again(home, bucket):
    first = bucket.local(f"{REMOTE}/checkpoints/2")
    moments = iter([True])

    def is_saving():
        return (first / "manifest" / "checkpoint.json").exists() and next(moments, False)

    with killed(bucket.root, is_saving):
        assert train("-init_from", "run", "-steps", 2, folder=REMOTE) == 0
        unbroken = read_weights(REMOTE).weights
    assert first.exists() and not (first / "commit_success.txt").exists()
    assert train("-init_from", "run", "-steps", 2, folder=REMOTE) == 0
    assert_identical(read_weights(REMOTE).weights, unbroken)


def test_a_kill_while_a_bucket_drops_an_old_checkpoint_leaves_no_half_of_it(bucket):
    checkpoints, old = Checkpoints(samples.recorded_folder(REMOTE), keep=1), bucket.local(f"{REMOTE}/checkpoints/1")
    samples.save(checkpoints, 1, state(1))
    whole, seen = contents(old), set()
    with after_each_write(Path("/"), lambda: seen.add((1 in checkpoints.steps(), contents(old) == whole))):
        samples.save(checkpoints, 2, state(2))
    assert seen == {(True, True), (False, False)}


ODD_NAMES = ["a\\b", "lr[0.1]*", os.fsdecode(b"caf\xe9"), "gs:/x.__lock"]


@pytest.mark.parametrize("name", ODD_NAMES)
def test_a_folder_of_any_name_keeps_its_checkpoints(tmp_path, name):
    checkpoints = Checkpoints(samples.recorded_folder(tmp_path / name))
    samples.save(checkpoints, 1, state(1))
    assert_identical(checkpoints.restore_latest(targets(state(0))).arrays, state(1))
    assert len(os.listdir(tmp_path)) == 1


def test_a_run_that_moves_to_an_odd_name_resumes_there(home):
    folder = Path("run").rename("".join(ODD_NAMES).replace("/", " \n'%41#?"))
    assert train("-steps", 6, folder=folder) == 0
    assert read_weights(folder, "latest").step == 6
    assert reloom("report", "-dir", folder, "-out", "report.html") == 0


@pytest.mark.parametrize(
    "name", ["x" * 256, "x/" * 1000, "a\0b", "gs://mocked/a\\b", "gs://mocked/a[1]", "gs://mocked/../c"]
)
def test_a_name_that_cannot_work_is_refused_at_once(name):
    with pytest.raises(UserError, match="Choose a"):
        RunFolder(name)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("lost", ["checkpoints", "checkpoints/*"])
def test_a_run_whose_checkpoints_are_gone_is_refused_untouched(home, capsys, version, lost):
    if version == 1:
        copy_over(FIXTURES / "version_1" / "run", "run")
    for path in Path("run").glob(lost):
        shutil.rmtree(path)
    before = contents("run")
    assert train() == reloom("prepare", "-dir", "run") == reloom("generate", "-dir", "run", "-prompt", "Hi") == 2
    assert capsys.readouterr().err.count("checkpoints are missing") == 3
    assert {
        path: content for path, content in contents("run").items() if path.name != ".run.lock"
    }.items() <= before.items()
    assert contents("run")[Path("metrics.jsonl")]
