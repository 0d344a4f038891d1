import contextlib
import gc
import itertools
import shutil
from pathlib import Path

import pytest

from reloom.config.statements import parse_saved
from reloom.errors import RunError, UserError
from reloom.store import files, locks, ownership
from reloom.store.bundle import write_bundle
from reloom.store.checkpoints import Checkpoints
from reloom.store.loading import read_weights
from reloom.store.run_folder import RunFolder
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
from tests.store.test_fixtures import FIXTURES

RUN = "gs://mocked/runs/first"


@pytest.fixture(autouse=True)
def bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("RELOOM_CACHE", str(tmp_path / "cache"))
    return fake.install(tmp_path, monkeypatch.setattr)


def test_a_run_is_saved_pruned_resumed_and_read(bucket):
    with RunFolder(RUN).claim() as folder:
        samples.recorded_folder(folder.path)
        checkpoints = Checkpoints(folder, keep=1)
        for step, score in [(1, 1.0), (2, 2.0), (3, 3.0)]:
            folder.metrics.append({"step": step})
            samples.save(checkpoints, step, state(step), {"row": step}, score)
    assert sorted(path.name for path in bucket.local(f"{RUN}/checkpoints").iterdir()) == ["1", "3"]
    with RunFolder(RUN).claim() as folder:
        assert folder.read_record() == record()
        assert folder.metrics.read() == [{"step": 1}, {"step": 2}, {"step": 3}]
        assert_identical(Checkpoints(folder).restore_latest(targets(state(0))).arrays, state(3))
    assert read_weights(RUN).step == 1


def test_a_checkpoint_that_was_never_committed_does_not_count(bucket):
    checkpoints = Checkpoints(recorded_folder(RUN))
    samples.save(checkpoints, 1, state(1))
    samples.save(checkpoints, 2, state(9))
    bucket.rm(f"{RUN}/checkpoints/2/commit_success.txt")
    assert checkpoints.restore_latest(targets(state(0))).step == 1
    samples.save(checkpoints, 2, state(2))
    assert_identical(checkpoints.restore_latest(targets(state(0))).arrays, state(2))


def test_a_damaged_checkpoint_is_set_aside(bucket):
    checkpoints = Checkpoints(recorded_folder(RUN))
    for step in (1, 2):
        samples.save(checkpoints, step, state(step))
    flip_bit(largest_file(bucket.local(f"{RUN}/checkpoints/2")))
    assert checkpoints.restore_latest(targets(state(0))).step == 1
    assert checkpoints.steps() == [1]
    assert bucket.isfile(f"{RUN}/checkpoints/2.damaged/manifest/checkpoint.json")


@pytest.mark.parametrize("is_remote", [False, True])
def test_checkpoints_of_version_1_are_ranked_and_pruned_beside_new_ones(bucket, tmp_path, is_remote):
    local = shutil.copytree(FIXTURES / "version_1" / "run", bucket.local(RUN) if is_remote else tmp_path / "run")
    run = RUN if is_remote else local
    checkpoints, weights = Checkpoints(RunFolder(run), keep=1), read_weights(run).weights
    for step in (5, 6):
        samples.save(checkpoints, step, state(step), score=9.0)
    assert checkpoints.ranked() == [4, 6]
    assert_identical(read_weights(run).weights, weights)
    samples.save(checkpoints, 7, state(7), score=1.0)
    assert [path.name for path in (local / "checkpoints").iterdir()] == ["7"]


def test_frozen_weights_are_stored_and_read():
    checkpoints, frozen = Checkpoints(recorded_folder(RUN)), {"head": state(5)["weights.embedding"]}
    checkpoints.save_frozen(frozen)
    samples.save(checkpoints, 1, state(1))
    assert_identical(checkpoints.restore_latest(targets(state(0)), targets(frozen)).frozen, frozen)


def test_a_run_that_is_taken_over_during_a_save_does_not_commit_it(monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 3600)
    monkeypatch.setattr(locks, "EXPIRY_SECONDS", 0.03)
    with recorded_folder(RUN).claim() as silent, contextlib.ExitStack() as successor:
        checkpoints = Checkpoints(silent)
        with samples.holding_saves():
            checkpoints.save(1, state(1), {}, None)
            successor.enter_context(RunFolder(RUN).claim())
        with pytest.raises(RunError, match="taken over"):
            checkpoints.wait()
        assert checkpoints.steps() == []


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


def test_an_interrupted_upload_leaves_the_old_object(bucket):
    files.write_atomically(path := files.locate("gs://mocked/file"), b"old")
    with contextlib.suppress(KeyboardInterrupt), files.writing(path) as file:
        file.write(b"half of the n")
        raise KeyboardInterrupt
    del file
    gc.collect(0)
    assert path.read_bytes() == b"old"


def stop_writing(bucket, out, seed, changes):
    """Writes a bundle, but is interrupted after that many changes to the bucket. Says whether it was."""
    count = itertools.count()

    def stopping(method):
        def call(path, *arguments, **named):
            if (arguments[:1] != ("rb",) and named.get("mode") != "rb") and next(count) >= changes:
                raise KeyboardInterrupt
            return method(path, *arguments, **named)

        return call

    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        for name in ("_open", "rm"):
            patch.setattr(bucket, name, stopping(getattr(bucket, name)))
        settings = CONFIG + parse_saved(f"sizes.n_layers = {seed}")
        write_bundle(out, samples.stored(state(seed), seed, settings=settings))
        return False
    return True


def test_an_interrupted_bundle_is_always_the_old_one_or_the_new(bucket):
    seen = []
    for changes in itertools.count():
        out = f"gs://mocked/bundle{changes}"
        write_bundle(out, samples.stored(state(1), 1))
        if not stop_writing(bucket, out, 2, changes):
            break
        seen.append(read_weights(out).step)
        stop_writing(bucket, out, 3, changes // 2)
        stored = read_weights(out)
        assert stored.step >= seen[-1]
        assert_identical(stored.weights, state(stored.step))
        write_bundle(out, samples.stored(state(4), 4))
        assert read_weights(out).step == 4 and not files.names_in(files.locate(out) / ownership.PENDING)
    assert seen == sorted(seen) and {*seen} == {1, 2} and len(seen) > 10


@pytest.mark.parametrize("replaces", [False, True])
def test_a_half_replaced_bundle_that_the_user_changed_is_left(bucket, replaces):
    out = "gs://mocked/bundle"
    if replaces:
        write_bundle(out, samples.stored(state(1), 1))
    assert stop_writing(bucket, out, 2, 8)
    flip_bit(bucket.local(f"{out}/config.gin"))
    with pytest.raises(UserError, match=r"config\.gin was changed"):
        write_bundle(out, samples.stored(state(4), 4))


def test_a_live_runs_lease_refuses_a_second_run(monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.02)
    with RunFolder(RUN).claim(), pytest.raises(UserError, match="another run is using"), RunFolder(RUN).claim():
        pass


def test_a_silent_runs_lease_expires_and_that_run_can_no_longer_save(monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 3600)
    monkeypatch.setattr(locks, "EXPIRY_SECONDS", 0.03)
    with RunFolder(RUN).claim() as silent, RunFolder(RUN).claim() as successor:
        with pytest.raises(RunError, match="taken over"):
            samples.save(Checkpoints(silent), 1, state(1))
        successor.require_still_claimed()


def test_a_bucket_that_refuses_gives_one_message(bucket, monkeypatch):
    def forbidden(*_, **__):
        raise OSError("Forbidden: storage.objects.create")

    monkeypatch.setattr(bucket, "_open", forbidden)
    with pytest.raises(UserError, match=r"Forbidden.*your access"), RunFolder(RUN).claim():
        pass


def test_a_folders_placeholder_is_not_one_of_its_entries(bucket, monkeypatch):
    folder, listing = files.locate("gs://mocked/made"), bucket.ls
    (folder / "other").write_bytes(b"")
    # As gcsfs does, list the placeholder as the folder itself.
    monkeypatch.setattr(bucket, "ls", lambda path, detail, **_: ["mocked/made", *listing(path, detail=False)])
    assert files.names_in(folder) == ["other"]
    (folder / "made").write_bytes(b"")
    assert files.names_in(folder) == ["made", "other"]
