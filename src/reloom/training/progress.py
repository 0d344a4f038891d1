"""A run's progress, as log lines."""

import datetime
import logging

from reloom.training.callbacks import Callback, Metrics, Status

logger = logging.getLogger(__name__)


class ProgressLog(Callback):
    def __init__(self) -> None:
        self._step_seconds = 0.0

    def on_step(self, status: Status, metrics: Metrics) -> None:
        self._step_seconds = metrics["seconds_per_step"]

    def on_report(self, status: Status, metrics: Metrics) -> None:
        if status.is_chief:
            self.log_training(status, metrics)
            if "val_loss" in metrics:
                logger.info(
                    f"Step {status.step}/{status.total_steps}  validation: loss {metrics['val_loss']:.4f}, next-token "
                    f"accuracy {metrics['val_accuracy']:.1%}, {metrics['val_bits_per_byte']:.4f} bits per byte"
                )
            for key, loss in metrics.items():
                if key.startswith("val_loss/"):
                    logger.info(f"    loss {loss:.4f} on {key.partition('/')[2]}")

    def log_training(self, status: Status, metrics: Metrics) -> None:
        logger.info(f"Step {status.step}/{status.total_steps}  {self.describe(status, metrics)}")

    def describe(self, status: Status, metrics: Metrics) -> str:
        left = datetime.timedelta(seconds=round((status.total_steps - status.step) * self._step_seconds))
        return f"loss {metrics['train_loss']:.4f}  {metrics['tokens_per_second']:,.0f} tokens/s  {left} left"
