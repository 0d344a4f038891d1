"""Where metrics go: metrics.jsonl, TensorBoard, Weights & Biases and MLflow."""

import abc
import hashlib
import json
import logging
import math
import os
import queue
import re
import socket
import threading
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from reloom.errors import without_secrets
from reloom.store.run_folder import RunFolder
from reloom.training.callbacks import Callback, Metrics, Status

logger = logging.getLogger(__name__)

_OF_OBJECTIVES = ("preference_accuracy", "reward", "kl")
_TAGS = {
    "train_loss": ("train", "metrics/loss"),
    "learning_rate": ("train", "training/learning_rate"),
    "tokens_per_second": ("train", "training/tokens_per_second"),
    "gradient_norm": ("train", "training/gradient_norm"),
    "mfu": ("train", "training/mfu"),
    "peak_memory_bytes": ("train", "training/peak_memory_bytes"),
    "val_loss": ("eval", "metrics/loss"),
    "val_accuracy": ("eval", "metrics/accuracy"),
    "val_bits_per_byte": ("eval", "metrics/bits_per_byte"),
    **{f"train_{name}": ("train", f"metrics/{name}") for name in (*_OF_OBJECTIVES, "no_signal", "truncated")},
    **{f"val_{name}": ("eval", f"metrics/{name}") for name in _OF_OBJECTIVES},
}
CLOSING_SECONDS = 20.0  # How long the end of a run waits for a tracker.


class MetricsFile(Callback):
    def __init__(self, folder: RunFolder, leaks: bool = False) -> None:
        """`leaks` marks the figures of a model with a block that reads what it must not."""
        self._log, self._marks = folder.metrics, {"leaks": True} if leaks else {}

    def on_report(self, status: Status, metrics: Metrics) -> None:
        self._log.append({**metrics, **self._marks})


class TensorBoard(Callback):
    """Writes event files itself, since TensorBoard's own writers import TensorFlow to open them."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._writers: dict[str, RecordWriter] = {}

    def on_start(self, status: Status) -> None:
        # TensorBoard reads a folder's files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}"
        for part in ("train", "eval") if status.is_chief else ():
            folder = Path(self._folder.events_dir, part)
            folder.mkdir(parents=True, exist_ok=True)
            self._writers[part] = RecordWriter((folder / name).open("wb", buffering=0))
            self._write(part, file_version="brain.Event:2")

    def on_report(self, status: Status, metrics: Metrics) -> None:
        by_source = [name for name in metrics if name.startswith("val_loss/")]
        tags = _TAGS | {name: ("eval", name.replace("val_loss", "loss_by_source", 1)) for name in by_source}
        for name, (part, tag) in tags.items():
            if name in metrics and status.is_chief:
                self._write(part, step=status.step, summary={"value": [{"tag": tag, "simple_value": metrics[name]}]})

    def on_save(self, status: Status) -> None:
        self._folder.sync_events()

    def on_end(self, status: Status) -> None:
        for writer in self._writers.values():
            writer.close()

    def _write(self, part: str, **fields: Any) -> None:
        self._writers[part].write(Event(wall_time=time.time(), **fields).SerializeToString())


class Tracker(Callback, abc.ABC):
    """A resumed run goes on in the tracker's run that it began. One tracker may follow several runs in turn."""

    extra: str  # Reloom's extra that installs it.

    @abc.abstractmethod
    def open(self, key: str, name: str, settings: dict[str, Any]) -> Any:
        """Starts or resumes the run that `key` identifies. What it returns is given to `log` and `close`."""

    @abc.abstractmethod
    def log(self, run: Any, step: int, metrics: dict[str, float]) -> None: ...

    @abc.abstractmethod
    def close(self, run: Any, outcome: str) -> None:
        """`outcome` is as in `Status`."""

    def on_start(self, status: Status) -> None:
        self._reports: queue.SimpleQueue[Metrics | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._follow, args=(status, self._reports), daemon=True)
        self._thread.start()

    def on_report(self, status: Status, metrics: Metrics) -> None:
        if status.is_chief:
            self._reports.put(metrics)

    def on_end(self, status: Status) -> None:
        self._reports.put(None)
        self._thread.join(CLOSING_SECONDS)
        if self._thread.is_alive():
            self._warn(f"has not finished after {CLOSING_SECONDS:g} s, and may lack the last figures")

    def _follow(self, status: Status, reports: "queue.SimpleQueue[Metrics | None]") -> None:
        run, has_warned = None, False
        for report in iter(reports.get, None):
            try:
                if run is None:
                    run = self.open(*_identify(status))
                figures = {name: value for name, value in report.items() if name != "step" and math.isfinite(value)}
                self.log(run, report["step"], figures)
            except ImportError as error:
                self._warn(f"cannot start ({error}). Run pip install '.[{self.extra}]' in Reloom's folder")
                return
            except Exception as error:  # The next report tries again.
                if not has_warned:
                    self._warn(f"failed ({type(error).__name__}: {error})")
                has_warned = True
        try:
            if run is not None:
                self.close(run, status.outcome)
        except Exception as error:
            self._warn(f"failed to close ({type(error).__name__}: {error})")

    def _warn(self, trouble: str) -> None:
        trouble = without_secrets(trouble)  # A library's error may quote the server's address.
        logger.warning(f"{type(self).__name__} {trouble}. Training is not affected; metrics.jsonl has every figure.")


def _identify(status: Status) -> tuple[str, str, dict[str, Any]]:
    """The first report holds timings, so no other run has it, and it stays when a run resumes or its folder moves."""
    folder = RunFolder(status.dir)
    key = hashlib.sha256(json.dumps(folder.metrics.read()[:1]).encode()).hexdigest()[:16]
    return key, os.path.basename(os.path.abspath(status.dir)), status.settings


class WeightsAndBiases(Tracker):
    """The keywords go to `wandb.init`, which also reads its own variables, such as WANDB_PROJECT and WANDB_MODE."""

    extra = "wandb"

    def __init__(self, **init: Any) -> None:
        self._init = init

    def open(self, key: str, name: str, settings: dict[str, Any]) -> Any:
        import wandb

        project, name = os.environ.get("WANDB_PROJECT", "reloom"), os.environ.get("WANDB_NAME", name)
        given = self._init.get("settings") or {}
        if isinstance(given, wandb.Settings):
            given = {field: getattr(given, field) for field in given.model_fields_set}
        # The console shows samples of the user's text, and the metadata has the command line, which may hold a secret.
        private: dict[str, Any] = dict(console="off", save_code=False, x_disable_meta=True)
        defaults: dict[str, Any] = dict(id=key, name=name, project=project, resume="allow")
        defaults["reinit"] = "create_new"  # Other threads may be training too.
        arguments: dict[str, Any] = defaults | self._init | {"settings": private | given}
        run = wandb.init(**arguments)
        run.config.update(settings, allow_val_change=True)
        run.define_metric("*", step_metric="step")  # Its own steps cannot go back, as a resumed run's do.
        return run

    def log(self, run: Any, step: int, metrics: dict[str, float]) -> None:
        run.log({"step": step, **metrics})

    def close(self, run: Any, outcome: str) -> None:
        run.finish({"finished": 0, "failed": 1, "stopped": 255}[outcome])  # The last is its own code for Ctrl-C.


class MLflow(Tracker):
    """Without them, the address is MLFLOW_TRACKING_URI, and the experiment MLFLOW_EXPERIMENT_NAME or 'reloom'."""

    extra = "mlflow"

    def __init__(self, tracking_uri: str | None = None, experiment: str | None = None) -> None:
        self._uri, self._experiment = tracking_uri, experiment

    def open(self, key: str, name: str, settings: dict[str, Any]) -> Any:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        client = MlflowClient(self._uri)
        title = self._experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "reloom")
        known = client.get_experiment_by_name(title)
        experiment = known.experiment_id if known else client.create_experiment(title)
        if earlier := client.search_runs([experiment], f"tags.reloom_run = '{key}'"):
            client.update_run(earlier[0].info.run_id, "RUNNING")
            return client, earlier[0].info.run_id  # Its parameters cannot change, so they stay the first command's.
        run_id = client.create_run(experiment, tags={"reloom_run": key}, run_name=name).info.run_id
        client.log_batch(run_id, params=[Param(_mlflow_name(name), str(value)) for name, value in settings.items()])
        return client, run_id

    def log(self, run: Any, step: int, metrics: dict[str, float]) -> None:
        from mlflow.entities import Metric

        client, run_id = run
        now = int(1000 * time.time())
        client.log_batch(run_id, [Metric(_mlflow_name(name), value, now, step) for name, value in metrics.items()])

    def close(self, run: Any, outcome: str) -> None:
        client, run_id = run
        client.set_terminated(run_id, {"finished": "FINISHED", "failed": "FAILED", "stopped": "KILLED"}[outcome])


def _mlflow_name(name: str) -> str:
    """MLflow takes few characters, and no name that reads as another path. A source's name may be any path or URL."""
    kind, slash, source = name.partition("/")
    return kind + slash + re.sub(r"[^\w .-]|^\.", "_", source)[-200:]


TRACKERS = {"wandb": WeightsAndBiases, "mlflow": MLflow}
