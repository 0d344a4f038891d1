"""The real libraries run offline, on local files."""

import contextlib
import json
import shutil
import sys
import threading

import pytest

import reloom
from reloom.cli.main import main
from reloom.training import trackers
from tests.runs import read_metrics, tiny_arguments, train_tiny

pytestmark = pytest.mark.integration

COMMAND_WITH_A_SECRET = ["reloom", "train", "-train", "http://user:SECRET@127.0.0.1/pairs.tsv?token=SECRET"]


class Recorder(trackers.Tracker):
    extra = "recorder"

    def __init__(self, trouble=lambda event: None):
        self.keys, self.steps, self.trouble = [], [], trouble

    def open(self, key, name, settings):
        self.trouble("open")
        self.keys.append(key)
        return key

    def log(self, run, step, metrics):
        self.trouble(step)
        self.steps.append(step)

    def close(self, run, outcome):
        self.trouble("close")
        self.outcome = outcome


def train(folder, tracker, steps=4, others=()):
    *_, config, _, data, _, _ = tiny_arguments(folder.with_name("inputs"))
    return reloom.train(folder, config=config, train=data, val=data, steps=steps, callbacks=[tracker, *others])


def test_a_run_keeps_its_key_when_it_resumes_or_moves_and_a_new_run_has_another(tmp_path):
    tracker = Recorder()
    train(tmp_path / "run", tracker, 2)
    train(shutil.move(tmp_path / "run", tmp_path / "moved"), tracker)
    train(tmp_path / "run", tracker, 2)
    assert tracker.keys[0] == tracker.keys[1] != tracker.keys[2]
    assert tracker.steps == [1, 2, 3, 4, 1, 2]


class Ending(reloom.Callback):
    def __init__(self, how):
        self.how = how

    def on_report(self, status, metrics):
        self.how(status)


def interrupt(status):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("how", "outcome"),
    [(id, "finished"), (reloom.Status.stop, "stopped"), (interrupt, "stopped"), (lambda _: 1 / 0, "failed")],
)
def test_a_tracker_learns_how_the_run_ended(tmp_path, how, outcome):
    with contextlib.suppress(KeyboardInterrupt, ZeroDivisionError):
        train(tmp_path / "run", tracker := Recorder(), others=[Ending(how)])
    assert tracker.outcome == outcome


def test_a_tracker_that_fails_warns_and_is_tried_again(tmp_path, caplog):
    faults = {"open", 3, "close"}

    def trouble(event):
        if event in faults:
            faults.remove(event)
            raise ConnectionError("no route to http://ann:hunter2@tracker")

    tracker = Recorder(trouble)
    assert train(tmp_path / "run", tracker).finished
    assert tracker.steps == [2, 4]
    assert "Recorder failed (ConnectionError: no route to http://tracker). Training is not affected" in caplog.text


def test_a_tracker_that_hangs_is_left_behind(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(trackers, "CLOSING_SECONDS", 0.01)
    released = threading.Event()
    run = train(tmp_path / "run", Recorder(lambda event: released.wait()))
    released.set()
    assert (run.step, run.finished) == (4, True) and "Recorder has not finished" in caplog.text


def test_a_tracker_that_is_not_installed_says_how_to_install_it(tmp_path, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert len(read_metrics(train_tiny(tmp_path / "run", "gpt2", "-track", "wandb"))) == 4
    assert "pip install '.[wandb]'" in caplog.text


def test_an_unknown_tracker_is_refused(tmp_path, capsys):
    assert main(tiny_arguments(tmp_path / "run", "gpt2", "-track", "neptune")) == 2
    assert "Choose one of 'wandb', 'mlflow'" in capsys.readouterr().err


def test_tensorboard_reads_every_figure(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    train_tiny(tmp_path / "run", "gpt2", "-steps", 2)
    run = train_tiny(tmp_path / "run")
    events, scores = (EventAccumulator(str(run / part)).Reload() for part in ("train", "eval"))
    scored = [(line["step"], pytest.approx(line["val_loss"])) for line in read_metrics(run) if "val_loss" in line]
    assert [(event.step, event.value) for event in scores.Scalars("metrics/loss")] == scored and len(scored) == 2
    for name in ("gradient_norm", "mfu", "peak_memory_bytes"):
        values = [line[name] for line in read_metrics(run)]
        assert min(values) > 0
        assert [event.value for event in events.Scalars(f"training/{name}")] == pytest.approx(values)


def test_mlflow_holds_one_run_across_a_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setattr(trackers, "CLOSING_SECONDS", 200)
    monkeypatch.setattr(sys, "argv", COMMAND_WITH_A_SECRET)
    for steps in (2, 4):
        folder = train_tiny(tmp_path / "bot", "gpt2", "-track", "mlflow", "-steps", steps)
    import mlflow

    client = mlflow.MlflowClient()
    (run,) = client.search_runs([client.get_experiment_by_name("reloom").experiment_id])
    assert (run.info.run_name, run.info.status, run.data.params["sizes.d_model"]) == ("bot", "FINISHED", "16")
    assert b"SECRET" not in (tmp_path / "mlflow.db").read_bytes()
    history = client.get_metric_history(run.info.run_id, "train_loss")
    assert [(x.step, x.value) for x in history] == [(x["step"], x["train_loss"]) for x in read_metrics(folder)]

    for outcome, status in {"failed": "FAILED", "stopped": "KILLED"}.items():
        reloom.MLflow().close((client, run.info.run_id), outcome)
        assert client.get_run(run.info.run_id).info.status == status

    sources = {"val_loss/https://host/a b?x=1": 1.0, "val_loss/../일.tsv": 2.0, "val_loss/..": 3.0}
    reloom.MLflow().log((client, run.info.run_id), 5, sources)
    logged = client.get_run(run.info.run_id).data.metrics
    assert sorted(value for name, value in logged.items() if name.startswith("val_loss/")) == [1, 2, 3]


def test_wandb_records_the_settings_and_every_report(tmp_path, monkeypatch):
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setattr(trackers, "CLOSING_SECONDS", 200)
    monkeypatch.setattr(sys, "argv", COMMAND_WITH_A_SECRET)
    seen = []

    class Watched(reloom.WeightsAndBiases):
        def close(self, run, outcome):
            seen.append((run.id, run.name, run.config["sizes.d_model"], run.summary["train_loss"]))
            super().close(run, outcome)

    import wandb

    options = {2: {}, 4: {"settings": wandb.Settings(run_notes="A user's own settings")}}
    runs = [train(tmp_path / "bot", Watched(**options[steps]), steps) for steps in options]
    assert seen == [(seen[0][0], "bot", 16, run.metrics["train_loss"]) for run in runs]
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert all(json.dumps(line["gradient_norm"]).encode() in stored for line in runs[-1].history)
    assert b"A user's own settings" in stored
    sent = stored + b"".join(path.read_bytes() for path in tmp_path.glob("wandb/offline-run-*/files/*.*"))
    assert b"SECRET" not in sent
