from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reloom.errors import RunError, UserError
from reloom.store.checkpoints import Checkpoints
from reloom.store.run_folder import RunFolder
from tests.store import samples
from tests.store.samples import assert_identical, state, targets


@pytest.fixture
def checkpoints(tmp_path):
    return Checkpoints(RunFolder(str(tmp_path / "run")), keep=2)


def test_a_new_run_has_nothing_to_restore(checkpoints):
    assert checkpoints.steps() == []
    assert checkpoints.restore_latest(targets(state(0))) is None


def test_the_latest_comes_back_bit_for_bit(checkpoints):
    arrays = {**state(10), "optimizer.empty": jax.device_put(np.zeros((0, 3), np.float32))}
    samples.save(checkpoints, 9, state(9), {"row": 90}, None)
    samples.save(checkpoints, 10, arrays, {"row": 100, "elapsed": 1.5}, 2.0)
    restored = checkpoints.restore_latest(targets(arrays))
    assert (restored.step, restored.progress) == (10, {"row": 100, "elapsed": 1.5})
    assert_identical(restored.arrays, arrays)


def test_it_restores_onto_another_sharding(checkpoints):
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
    values = np.asarray(state(0)["weights.embedding"])
    samples.save(checkpoints, 1, {"weights.w": jax.device_put(values, NamedSharding(mesh, PartitionSpec("x")))})
    wanted = NamedSharding(mesh, PartitionSpec("y", "x"))
    restored = checkpoints.restore_latest({"weights.w": jax.ShapeDtypeStruct(values.shape, "f4", sharding=wanted)})
    assert restored.arrays["weights.w"].sharding == wanted
    assert_identical(restored.arrays, {"weights.w": values})


def test_a_step_reuses_the_memory_of_arrays_that_were_saved_or_restored(checkpoints):
    step = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)
    # Many, since a CPU device borrows only those of NumPy's buffers that happen to be aligned.
    saved = step({f"weights.{i}": np.full((64, 64), i, np.float32) for i in range(24)})
    samples.save(checkpoints, 1, saved)
    for arrays in (saved, checkpoints.restore_latest(targets(saved)).arrays):
        addresses = [x.unsafe_buffer_pointer() for x in jax.tree.leaves(arrays)]
        stepped = step(arrays)
        assert [x.unsafe_buffer_pointer() for x in jax.tree.leaves(stepped)] == addresses
        assert stepped["weights.5"][0, 0] == 7


def test_training_goes_on_while_a_save_keeps_the_values_that_it_was_given(checkpoints):
    step = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)
    arrays = step(state(1))
    expected, wanted = jax.tree.map(np.array, arrays), targets(arrays)
    with samples.holding_saves():
        checkpoints.save(1, arrays, {}, None)
        assert step(step(arrays))["optimizer.count"] == 4
        assert checkpoints.steps() == []
    assert_identical(checkpoints.restore_latest(wanted).arrays, expected)


def test_two_runs_save_at_once(tmp_path):
    def run(seed):
        checkpoints = Checkpoints(RunFolder(tmp_path / str(seed)), keep=1)
        for step in (1, 2, 3):
            checkpoints.save(step, state(seed + step), {}, None)
        return checkpoints.restore_latest(targets(state(0))).arrays

    with ThreadPoolExecutor() as pool:
        for seed, arrays in zip((10, 20), pool.map(run, (10, 20)), strict=True):
            assert_identical(arrays, state(seed + 3))


def test_large_checkpoints_are_read_in_parts(checkpoints, monkeypatch):
    samples.save(checkpoints, 1, state(1))
    monkeypatch.setattr("reloom.store.arrays._READ_BYTES", 16)
    assert_identical(checkpoints.restore_latest(targets(state(1))).arrays, state(1))


def test_it_keeps_the_newest_and_the_best_across_restarts(tmp_path):
    for step, score in enumerate([3.0, 1.0, float("nan"), 2.0, None], start=1):
        checkpoints = Checkpoints(RunFolder(str(tmp_path)), keep=2)
        samples.save(checkpoints, step, state(step), {}, score)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["2", "4", "5"]
    assert checkpoints.ranked() == [2, 4, 5]


def test_a_saved_step_is_never_overwritten(checkpoints):
    samples.save(checkpoints, 1, state(1))
    with pytest.raises(RunError, match="step 1 already exists"):
        samples.save(checkpoints, 1, state(2))
    assert_identical(checkpoints.restore_latest(targets(state(1))).arrays, state(1))


@pytest.mark.parametrize(
    ("name", "array", "difference"),
    [
        ("weights.embedding", np.zeros((128, 32), "f4"), "stored float32[128, 64], expected float32[128, 32]"),
        ("weights.embedding", np.zeros((128, 64), "f2"), "stored float32[128, 64], expected float16[128, 64]"),
        ("weights.extra", np.zeros(2, "f4"), "weights.extra: stored absent"),
        ("optimizer.count", None, "optimizer.count: stored int32[], expected absent"),
    ],
)
def test_another_model_is_refused_and_nothing_is_set_aside(checkpoints, name, array, difference):
    samples.save(checkpoints, 1, state(1))
    other = {key: jax.device_put(value) for key, value in {**state(1), name: array}.items() if value is not None}
    with pytest.raises(UserError) as refusal:
        checkpoints.restore_latest(targets(other))
    assert difference in str(refusal.value)
    assert checkpoints.steps() == [1]


@pytest.mark.parametrize("status", ["UNKNOWN", "INTERNAL", "CANCELLED", "UNAVAILABLE"])
def test_a_network_fault_is_not_taken_for_damage(checkpoints, monkeypatch, status):
    samples.save(checkpoints, 1, state(1))
    failure = ValueError(f"{status}: Error opening zarr driver: CURL error SSL peer certificate was not OK")
    monkeypatch.setattr(
        "reloom.store.arrays.arrays_handler", mock.Mock(**{"return_value.restore.side_effect": failure})
    )
    with pytest.raises(RunError, match=r"could not read .*certificate"):
        checkpoints.restore_latest(targets(state(1)))
    assert checkpoints.steps() == [1]


def test_weights_that_are_not_finite_are_never_saved(checkpoints):
    samples.save(checkpoints, 1, state(1))
    with pytest.raises(RunError, match=r"weights\.embedding is not finite at step 2"):
        samples.save(checkpoints, 2, {**state(2), "weights.embedding": jax.device_put(np.float32([1, np.inf]))})
    assert checkpoints.steps() == [1]


def test_keeping_none_is_refused(tmp_path):
    with pytest.raises(UserError, match="at least 1"):
        Checkpoints(RunFolder(str(tmp_path)), keep=0)


def test_a_resume_finds_damage_in_the_best_so_that_the_runner_up_is_kept(tmp_path):
    checkpoints = Checkpoints(samples.recorded_folder(tmp_path))
    for step in (1, 2, 3):
        samples.save(checkpoints, step, state(step), {"best_loss": 1.0}, float(step))
    samples.flip_bit(samples.largest_file(checkpoints.path(1)))
    checkpoints = Checkpoints(samples.recorded_folder(tmp_path), keep=1)
    restored = checkpoints.restore_latest(targets(state(0)))
    assert (restored.step, restored.progress) == (3, {"best_loss": 2.0})
    samples.save(checkpoints, 4, state(4), score=4.0)
    assert checkpoints.steps() == [2, 4]
