"""Warns when the validation loss has clearly turned upward."""

import logging
import math
from collections.abc import Sequence

from reloom.store.run_folder import RunFolder
from reloom.training.callbacks import Callback, Metrics, Status

logger = logging.getLogger(__name__)

_RISE_ONCE, _RISE_TWICE = 1.05, 1.02  # Over the best loss, in one evaluation or in two in a row.
_NOISE = 0.005  # Near zero, any change is a large share.


def best_report(reports: Sequence[Metrics]) -> Metrics | None:
    scored = [report for report in reports if math.isfinite(report.get("val_loss", math.nan))]
    return min(scored, key=lambda report: report["val_loss"], default=None)


class OverfittingWarning(Callback):
    """It warns once for each best step, and again at the end, where the warning is sure to be seen."""

    def __init__(self, folder: RunFolder) -> None:
        self._log = folder.metrics
        self._scored: list[Metrics] = []
        self._warned_of = 0

    def on_start(self, status: Status) -> None:
        self._scored = [report for report in self._log.read() if "val_loss" in report]

    def on_report(self, status: Status, metrics: Metrics) -> None:
        if "val_loss" not in metrics or not status.is_chief:
            return
        self._scored.append(metrics)
        if (best := best_report(self._scored)) is None:
            return
        losses = [report["val_loss"] - _NOISE for report in self._scored if report["step"] >= best["step"]]
        has_turned = losses[-1] > _RISE_ONCE * best["val_loss"] or min(losses[-2:]) > _RISE_TWICE * best["val_loss"]
        if has_turned and (self._warned_of != best["step"] or status.step == status.total_steps):
            self._warned_of = best["step"]
            logger.warning(
                f"the validation loss has turned upward, from {best['val_loss']:.4f} at step {best['step']} to "
                f"{metrics['val_loss']:.4f}, so the model is probably overfitting. The best step is {best['step']}, "
                "and its checkpoint is the one used by default. Train for less time, or on more data."
            )
