from pathlib import Path

import pytest

from reloom.errors import RunError, UserError
from reloom.store import locks, snapshot
from reloom.store.bundle import write_bundle
from reloom.store.checkpoints import Checkpoints
from reloom.store.run_folder import RunFolder
from reloom.store.weights import read_weights
from tests.store import bucket as fake
from tests.store import samples
from tests.store.samples import (
    CONFIG,
    assert_identical,
    flip_bit,
    largest_file,
    record,
    recorded_folder,
    state,
    targets,
)

RUN = "gs://mocked/runs/first"


@pytest.fixture(autouse=True)
def bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("RELOOM_CACHE", str(tmp_path / "cache"))
    return fake.install(tmp_path, monkeypatch.setattr)


def test_a_run_is_saved_pruned_resumed_and_read(bucket):
    with RunFolder(RUN).claim() as folder:
        folder.write_record(record(), CONFIG, samples.template(), None)
        checkpoints = Checkpoints(folder, keep=1)
        for step, score in [(1, 1.0), (2, 2.0), (3, 3.0)]:
            folder.metrics.append({"step": step})
            checkpoints.save(step, state(step), {"row": step}, score)
        checkpoints.wait()
    assert sorted(path.name for path in bucket.local(f"{RUN}/checkpoints").iterdir()) == ["1", "3"]
    with RunFolder(RUN).claim() as folder:
        assert folder.read_record() == record()
        assert folder.metrics.read() == [{"step": 1}, {"step": 2}, {"step": 3}]
        assert_identical(Checkpoints(folder).restore_latest(targets(state(0))).arrays, state(3))
    assert read_weights(RUN).step == 1


def test_a_checkpoint_without_its_manifest_does_not_count(bucket):
    checkpoints = Checkpoints(recorded_folder(RUN))
    checkpoints.save(1, state(1), {}, None)
    checkpoints.wait()
    snapshot.make_folder(checkpoints.path(2))
    snapshot.write_shards(checkpoints.path(2), state(9))
    assert checkpoints.restore_latest(targets(state(0))).step == 1
    checkpoints.save(2, state(2), {}, None)
    assert_identical(checkpoints.restore_latest(targets(state(0))).arrays, state(2))


def test_a_damaged_checkpoint_is_set_aside(bucket):
    checkpoints = Checkpoints(recorded_folder(RUN))
    for step in (1, 2):
        checkpoints.save(step, state(step), {}, None)
    flip_bit(largest_file(bucket.local(f"{RUN}/checkpoints/2")))
    assert checkpoints.restore_latest(targets(state(0))).step == 1
    assert checkpoints.steps() == [1]
    assert bucket.isfile(f"{RUN}/checkpoints/2.damaged/checkpoint.json")


def test_the_cache_stays_local_and_events_are_uploaded(bucket, tmp_path):
    with RunFolder(RUN).claim() as folder:
        assert folder.cache_dir.is_relative_to(tmp_path / "cache")
        events = Path(folder.events_dir) / "train" / "events.out.tfevents.1"
        events.parent.mkdir()
        for content in (b"one", b"one two"):
            events.write_bytes(content)
            folder.sync_events()
            assert bucket.cat_file(f"{RUN}/train/events.out.tfevents.1") == content


def test_a_bundle_is_written_and_read():
    write_bundle("gs://mocked/bundle", samples.stored(state(1), 1, "text"))
    assert_identical(read_weights("gs://mocked/bundle").weights, state(1))


def test_a_live_runs_lease_refuses_a_second_run(monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.02)
    with RunFolder(RUN).claim(), pytest.raises(UserError, match="another run is using"), RunFolder(RUN).claim():
        pass


def test_a_silent_runs_lease_expires_and_that_run_can_no_longer_save(monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 3600)
    monkeypatch.setattr(locks, "EXPIRY_SECONDS", 0.03)
    with RunFolder(RUN).claim() as silent, RunFolder(RUN).claim() as successor:
        with pytest.raises(RunError, match="taken over"):
            Checkpoints(silent).save(1, state(1), {}, None)
        successor.require_still_claimed()


def test_a_bucket_that_refuses_gives_one_message(bucket, monkeypatch):
    def forbidden(*_, **__):
        raise OSError("Forbidden: storage.objects.create")

    monkeypatch.setattr(bucket, "_open", forbidden)
    with pytest.raises(UserError, match=r"Forbidden.*your access"), RunFolder(RUN).claim():
        pass
