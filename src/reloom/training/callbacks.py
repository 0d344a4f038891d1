"""How other code follows a training run and stops it, with the callbacks that log progress and overfitting."""

import dataclasses
import datetime
import logging
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # The commands import this before they parse their flags.
    from reloom.store.run_folder import RunFolder

logger = logging.getLogger(__name__)

Metrics = Mapping[str, Any]
_RISE_ONCE, _RISE_TWICE = 1.05, 1.02  # Over the best loss, in one evaluation or in two in a row.
_NOISE = 0.005  # Near zero, any change is a large share.
_TRAINING = {
    "train_loss": "loss {:.4f}",
    "train_preference_accuracy": "preference accuracy {:.0%}",
    "train_kl": "KL {:.4f}",
}
_REWARDED = {
    "train_reward": "reward {:.3f}",
    "train_no_signal": "{:.0%} of groups with no signal",
    "train_truncated": "{:.0%} of answers cut",
}
_VALIDATION = {
    "val_preference_accuracy": "preference accuracy {:.1%}",
    "val_reward": "reward {:.3f}",
    "val_kl": "KL {:.4f}",
    "val_loss": "loss {:.4f}",
    "val_accuracy": "next-token accuracy {:.1%}",
    "val_bits_per_byte": "{:.4f} bits per byte",
}


@dataclasses.dataclass
class Status:
    """Where a run stands, as callbacks see it."""

    dir: str
    config: str  # Every binding in force, as gin text.
    step: int
    total_steps: int
    is_chief: bool  # Callbacks run on every host, and only one should write.
    stop_code: int = 0  # 1 more than the signal, since hosts agree on a stop by taking the largest code.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # As plain values, by gin key.
    outcome: str = "running"  # For `on_end` it is 'finished', 'stopped' or 'failed'.

    def stop(self, signal: int = 0) -> None:
        """Asks all hosts to save and stop. Any thread may call it."""
        self.stop_code = max(self.stop_code, signal + 1)


class Callback:
    """Override any of these. If one raises, the run saves and stops, and then the exception is raised again."""

    def on_start(self, status: Status) -> None:
        """Before the first step that this call takes."""

    def on_step(self, status: Status, metrics: Metrics) -> None:
        """After each step, usually once the next has begun: waiting for it would leave an accelerator idle."""

    def on_evaluation(self, status: Status, metrics: Metrics) -> None:
        """With the validation scores, before the report that holds them."""

    def on_report(self, status: Status, metrics: Metrics) -> None:
        """With each line of metrics.jsonl."""

    def on_save(self, status: Status) -> None:
        """When the checkpoint of `status.step` has been started."""

    def on_end(self, status: Status) -> None:
        """However the run ends, once its checkpoints are written."""


class Callbacks:
    """Calls each callback in turn. A failure becomes a request to stop, so that all hosts save first."""

    def __init__(self, callbacks: Sequence[Callback], status: Status) -> None:
        self._callbacks, self._status = callbacks, status
        self.failure: BaseException | None = None

    def call(self, event: str, *metrics: Metrics) -> None:
        for callback in self._callbacks:
            try:
                getattr(callback, event)(self._status, *map(dict, metrics))
            except (Exception, SystemExit) as error:
                self.fail(error)

    def fail(self, error: BaseException) -> None:
        self.failure = self.failure or error
        self._status.stop()


class ProgressLog(Callback):
    """Logs a line for each report, and one for its validation scores."""

    def __init__(self) -> None:
        self._step_seconds = 0.0

    def on_step(self, status: Status, metrics: Metrics) -> None:
        self._step_seconds = metrics["seconds_per_step"]

    def on_report(self, status: Status, metrics: Metrics) -> None:
        if status.is_chief:
            self.log_training(status, metrics)
            if scores := _in_words(metrics, _VALIDATION):
                logger.info(f"Step {status.step}/{status.total_steps}  validation: {scores}")
            for key, loss in metrics.items():
                if key.startswith("val_loss/"):
                    logger.info(f"    loss {loss:.4f} on {key.partition('/')[2]}")

    def log_training(self, status: Status, metrics: Metrics) -> None:
        logger.info(f"Step {status.step}/{status.total_steps}  {self.describe(status, metrics)}")

    def describe(self, status: Status, metrics: Metrics) -> str:
        left = datetime.timedelta(seconds=round((status.total_steps - status.step) * self._step_seconds))
        figures = _in_words(metrics, _REWARDED if "train_reward" in metrics else _TRAINING)
        return f"{figures}  {metrics['tokens_per_second']:,.0f} tokens/s  {left} left"


def _in_words(metrics: Metrics, forms: Mapping[str, str]) -> str:
    return ", ".join(form.format(metrics[key]) for key, form in forms.items() if key in metrics)


class OverfittingWarning(Callback):
    """Warns once for each best step, and again at the end, where the warning is sure to be seen."""

    def __init__(self, folder: "RunFolder") -> None:
        self._folder = folder
        self._scored: list[dict[str, Any]] = []
        self._warned_of = 0

    def on_start(self, status: Status) -> None:
        self._scored = [report for report in self._folder.read_reports() if "val_loss" in report]

    def on_report(self, status: Status, metrics: Metrics) -> None:
        if "val_loss" not in metrics or not status.is_chief:
            return
        from reloom.store.results import best_report

        self._scored.append(dict(metrics))
        if not (best := best_report(self._scored)):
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
