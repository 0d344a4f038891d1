"""The callbacks that every run has: metrics.jsonl and TensorBoard's events."""

import importlib
import os
from typing import Any

from reloom.store.run_folder import RunFolder
from reloom.training.callbacks import Callback, Metrics, Status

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
}


class MetricsFile(Callback):
    def __init__(self, folder: RunFolder, leaks: bool = False) -> None:
        """`leaks` marks the figures of a model with a block that reads what it must not."""
        self._log, self._marks = folder.metrics, {"leaks": True} if leaks else {}

    def on_report(self, status: Status, metrics: Metrics) -> None:
        self._log.append({**metrics, **self._marks})


class TensorBoard(Callback):
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._writers: dict[str, Any] = {}

    def on_start(self, status: Status) -> None:
        if status.is_chief:
            writer = importlib.import_module("trax.jaxboard").SummaryWriter
            self._writers = {part: writer(os.path.join(self._folder.events_dir, part)) for part in ("train", "eval")}

    def on_report(self, status: Status, metrics: Metrics) -> None:
        for part, writer in self._writers.items():
            for name, (its_part, tag) in _TAGS.items():
                if its_part == part and name in metrics:
                    writer.scalar(tag, metrics[name], status.step)
            for name in metrics if part == "eval" else ():
                if name.startswith("val_loss/"):
                    writer.scalar(name.replace("val_loss", "loss_by_source", 1), metrics[name], status.step)
            writer.flush()

    def on_save(self, status: Status) -> None:
        self._folder.sync_events()

    def on_end(self, status: Status) -> None:
        for writer in self._writers.values():
            writer.close()
