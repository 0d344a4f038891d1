import json

import pytest

from reloom.store.run_folder import RunFolder


@pytest.fixture
def metrics(tmp_path):
    log = RunFolder(tmp_path).metrics
    for step in (10, 20, 30):
        log.append({"step": step, "train_loss": 1.0})
    return log


def lines(metrics):
    return [json.loads(line) for line in metrics.path.read_text().splitlines()]


def test_a_new_folder_has_none(tmp_path):
    log = RunFolder(tmp_path / "absent").metrics
    log.truncate_after(0)
    assert log.read() == []


@pytest.mark.parametrize("step", [20, 30])
def test_a_step_never_appears_twice(metrics, step):
    metrics.append({"step": step, "val_loss": 0.5})
    assert [line["step"] for line in lines(metrics)] == [10, 20, 30]
    assert {"step": step, "val_loss": 0.5} in metrics.read()


def test_resuming_forgets_later_steps(metrics):
    metrics.truncate_after(20)
    metrics.append({"step": 25})
    assert [line["step"] for line in lines(metrics)] == [10, 20, 25]


def test_a_torn_line_is_skipped_and_then_mended(metrics, tmp_path):
    metrics.path.write_bytes(metrics.path.read_bytes()[:-9])
    resumed = RunFolder(tmp_path).metrics
    assert [line["step"] for line in resumed.read()] == [10, 20]
    resumed.append({"step": 40})
    assert [line["step"] for line in lines(resumed)] == [10, 20, 40]


def test_every_line_is_strict_json(metrics):
    metrics.append({"step": 40, "train_loss": float("nan"), "val_loss": float("inf"), "learning_rate": 0.1})
    assert lines(metrics)[-1] == {"step": 40, "learning_rate": 0.1}
