"""Trax's `training.Loop`, with Reloom's step, evaluation and checkpoints in place of its own."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from reloom.compat import trax
from reloom.data.rows import Batch, Rows
from reloom.data.stream import Prefetcher, prefetch
from reloom.environment import release_freed_memory
from reloom.errors import RunError
from reloom.parallel import hosts, sharding
from reloom.store.checkpoints import Checkpoints
from reloom.store.run_folder import RunFolder
from reloom.training.evaluation import Evaluator
from reloom.training.memory import require_room
from reloom.training.plan import Plan
from reloom.training.progress import Progress
from reloom.training.signals import StopSignals

logger = logging.getLogger(__name__)

training = trax.supervised.training

MOST_SKIPPED_STEPS = 10  # In a row, before a run counts as diverged.


@dataclasses.dataclass
class Standing:
    """What a checkpoint holds besides arrays."""

    rows: int = 0  # The position in the data.
    best_loss: float | None = None
    stale_evaluations: int = 0
    elapsed_seconds: float = 0.0


@dataclasses.dataclass
class _Window:
    """Sums over the steps since the last report."""

    loss: float = 0.0
    scored: float = 0.0
    tokens: int = 0
    steps: int = 0
    opened: float = dataclasses.field(default_factory=time.perf_counter)

    def figures(self) -> tuple[float, float, float]:
        """The loss a token, tokens a second and seconds a step."""
        seconds = time.perf_counter() - self.opened
        return self.loss / self.scored if self.scored else math.nan, self.tokens / seconds, seconds / max(1, self.steps)


class _StopError(Exception):
    """Leaves `Loop.run`, which has no other way to end early."""


class _TrainerAdapter:
    """The trainer as `Loop._run_one_step` calls it."""

    def __init__(self, loop: "Loop") -> None:
        self.one_step = loop.take_step


class Loop(training.Loop):  # type: ignore[name-defined]
    """Inherits the constructor, `run` and `_run_one_step`.

    Trax saves before it evaluates. Here a step's evaluation, its line of metrics and its checkpoint follow
    one another in `run_evals`, so that a checkpoint has its score and a kill never loses a line.
    """

    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        rows: Rows,
        val_rows: Rows,
        given_weights: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self._plan, self._settings, self._folder, self._rows = plan, plan.settings, folder, rows
        self._given_weights = given_weights
        self._trainer = plan.trainer
        self._checkpoints = Checkpoints(folder, plan.settings.keep_checkpoints)
        self._signals = StopSignals()
        self._progress = Progress(0, 0, visible=False)
        self._window = _Window()
        self._unread: list[dict[str, jax.Array]] = []
        self._skipped_in_a_row = 0
        self._stream: Prefetcher[Batch] | None = None
        self.standing = Standing()
        self.total_steps = plan.total_steps(len(rows))
        self.stop_signal = 0

        sample = self._trainer.abstract_arguments()[1]
        plan.model.weights = self._trainer.shapes.weights  # Trax would create them whole, on one device.
        # Every argument is given, so that no gin binding for Trax's own trainer reaches these tasks.
        task = training.TrainTask(
            self._batches(), None, self._trainer.step.optimizer, plan.schedule(self.total_steps),
            self._settings.checkpoint_every, None, "loss", sample,
        )  # fmt: skip
        names = ["loss", "accuracy", "bits_per_byte"]
        eval_task = training.EvalTask(val_rows, names, names, 1, sample)
        super().__init__(
            plan.model,
            task,
            eval_tasks=eval_task,
            output_dir=folder.events_dir,
            checkpoint_at=lambda step: False,
            eval_at=self._is_report_due,
            random_seed=self._settings.seed,
        )

    @property
    def is_out_of_patience(self) -> bool:
        return self._settings.patience is not None and self.standing.stale_evaluations >= self._settings.patience

    def train(self) -> None:
        """Runs to the last step, an early stop or a signal. It ends with the step it reached saved."""
        if self.step >= self.total_steps or self.is_out_of_patience:
            return
        with hosts.together():  # This compiles the step, whose collectives would not wait long for a slower host.
            require_room(self._trainer)
        release_freed_memory()
        self._progress = Progress(self.step, self.total_steps, self.is_chief)
        self._window = _Window()
        self._started = time.perf_counter() - self.standing.elapsed_seconds
        try:
            with self._signals, self._progress, contextlib.suppress(_StopError):
                self.run(self.total_steps - self.step)
        finally:
            if self._stream:
                self._stream.close()
            self._checkpoints.wait()

    def _batches(self) -> Iterator[Batch]:
        """A generator, so that it starts from the position that `load_checkpoint` found."""
        size, seed, origin = self._settings.batch_size, self._settings.seed, self.standing.rows

        def make(index: int) -> Batch:
            start = origin + index * size
            return sharding.shard_rows(
                lambda first, count: self._rows.shuffled(seed, start + first, count), size, self._trainer.mesh
            )

        self._stream = prefetch(make, 0)
        yield from self._stream

    def _init_trainer(self, task: Any) -> _TrainerAdapter:
        return _TrainerAdapter(self)

    def _init_evaluator(self, eval_task: Any) -> Evaluator:
        step, settings = self._trainer.step, self._settings
        rows = settings.batch_size // settings.accumulate
        return Evaluator(step.model, eval_task.labeled_data, self._trainer.mesh, rows, settings.eval_rows, step.dtype)

    def new_rng(self) -> np.ndarray:
        return np.array([self._settings.seed, self.step], np.uint32)

    def take_step(self, batch: Batch, rng: np.ndarray, step: int, learning_rate: float) -> tuple[np.float32, dict]:
        self._unread.append(self._trainer.one_step(batch, rng, learning_rate, self._signals.pending))
        self.standing.rows += self._settings.batch_size
        self._read_statistics(leave=1)  # Reading one step late keeps an accelerator busy.
        return np.float32(self._window.figures()[0]), {}

    def _read_statistics(self, leave: int) -> None:
        while len(self._unread) > leave:
            step = self.step - len(self._unread) + 1
            figures, window = jax.device_get(self._unread.pop(0)), self._window
            self.stop_signal = self.stop_signal or int(figures["signal"])
            window.tokens += int(figures["tokens"])
            window.steps += 1
            if figures["is_finite"]:
                window.loss += float(figures["loss"])
                window.scored += float(figures["scored"])
                self._skipped_in_a_row = 0
            else:
                self._note_skipped(step)
            self._progress.advance(step, *window.figures())

    def _note_skipped(self, step: int) -> None:
        self._skipped_in_a_row += 1
        if self._skipped_in_a_row >= MOST_SKIPPED_STEPS:
            raise self._diverged(step)
        if self.is_chief:
            logger.warning(f"step {step} gave a loss or gradient that is not finite, and was skipped.")

    def _diverged(self, step: int) -> RunError:
        return RunError(
            f"training diverged: the last {self._skipped_in_a_row} step(s), up to step {step}, gave a loss or gradient "
            "that is not finite. The checkpoints are intact. Lower run.learning_rate and run the command again."
        )

    def _is_due(self, period: int) -> bool:
        return self.step % period == 0 or self.step == self.total_steps

    def _is_report_due(self, step: int) -> bool:
        if hosts.host_count() == 1:  # Alone, it need not wait for the step to carry the signal round.
            self.stop_signal = self._signals.pending
        periods = self._settings.report_every, self._settings.eval_every, self._settings.checkpoint_every
        return step == 1 or bool(self.stop_signal) or any(map(self._is_due, periods))

    def _log_training_progress(self, task: Any, summary_writer: Any, **_: Any) -> None:
        self._read_statistics(leave=0)
        loss, speed, self._step_seconds = self._window.figures()
        rates = {"learning_rate": float(task.learning_rate(self.step)), "tokens_per_second": speed}
        self._report: dict[str, Any] = {"step": self.step, "train_loss": loss, **rates}
        self.log_summary({"loss": loss}, summary_writer, "metrics/", "train", stdout=False)
        self.log_summary(rates, summary_writer, "training/", "train", stdout=False)

    def run_evals(self, summary_writers: Any = None) -> None:
        if self.stop_signal:
            self._signals.acknowledge()
        # A signal may leave only seconds, so saving comes before an evaluation, except at the very end.
        is_scored = self._is_due(self._settings.eval_every) and (not self.stop_signal or self.step == self.total_steps)
        score = self._evaluate(summary_writers and summary_writers[0]) if is_scored else None
        self.standing.elapsed_seconds = time.perf_counter() - self._started
        self._folder.metrics.append({**self._report, "elapsed_seconds": self.standing.elapsed_seconds})
        self._progress.report(self._report, self._step_seconds)
        is_stopping = bool(self.stop_signal) or self.is_out_of_patience
        is_best = score is not None and score == self.standing.best_loss
        if self._skipped_in_a_row and self.step == self.total_steps and not self._window.scored:
            raise self._diverged(self.step)
        # Weights that give no finite loss must not displace the checkpoints from before the trouble.
        is_periodic = self._is_due(self._settings.checkpoint_every) and not self._skipped_in_a_row
        if is_stopping or is_best or is_periodic or self.step == self.total_steps:
            self.save_checkpoint()
        if is_stopping:
            raise _StopError
        if is_scored:  # The first evaluation compiles too.
            release_freed_memory()
        self._window = _Window()

    def _evaluate(self, summary_writer: Any) -> float:
        score = self._evaluator_per_task[0].score(self._trainer.state.weights)
        figures = {name: getattr(score, name) for name in self.eval_tasks[0].metric_names}
        self.log_summary(figures, summary_writer, "metrics/", "eval", stdout=False)
        self._report |= {f"val_{name}": value for name, value in figures.items()}
        standing = self.standing
        if score.loss < (math.inf if standing.best_loss is None else standing.best_loss):
            standing.best_loss, standing.stale_evaluations = score.loss, 0
        else:
            standing.stale_evaluations += 1
        return score.loss

    def save_checkpoint(self, basename: str = "model") -> None:
        arrays, standing = self._trainer.named_arrays(), dataclasses.asdict(self.standing)
        self._checkpoints.save(self.step, arrays, standing, self._report.get("val_loss"))
        self._folder.sync_events()

    def load_checkpoint(self, directory: str | None = None, filename: str | None = None) -> None:
        if restored := self._checkpoints.restore_latest(self._trainer.named_arrays()):
            self._trainer.restore(restored.arrays)
            self._step, self.standing = restored.step, Standing(**restored.progress)
            if self.is_chief:
                logger.info(f"Resuming from step {self.step}.")
        else:
            self._trainer.initialise(self._settings.seed, self._given_weights)
        self._given_weights = None
        self._folder.metrics.truncate_after(self.step)

    def _open_summary_writers(self) -> Any:
        return super()._open_summary_writers() if self.is_chief else contextlib.nullcontext(([None], [None]))
