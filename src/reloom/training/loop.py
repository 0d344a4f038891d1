"""Trax's `training.Loop`, with Reloom's step, evaluation and checkpoints in place of its own."""

import contextlib
import dataclasses
import itertools
import logging
import math
import random
import time
import types
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from reloom.compat import trax
from reloom.data.mixture import Stream
from reloom.data.notes import counted
from reloom.data.sequences import prefetch
from reloom.environment import release_freed_memory
from reloom.evaluation.loss import Evaluator, Score, losses_by_source
from reloom.evaluation.rewards import RewardError
from reloom.parallel import hosts, sharding
from reloom.store.checkpoints import Checkpoints
from reloom.store.results import TIED_WITH, own_loss, ranking_loss
from reloom.store.run_folder import RunFolder
from reloom.training import meter, summary, timing
from reloom.training.callbacks import Callback, Callbacks, Status
from reloom.training.feedback import Feed
from reloom.training.meter import Meter
from reloom.training.objectives import Distill
from reloom.training.plan import Plan

logger = logging.getLogger(__name__)

training = trax.supervised.training

_SCORES = ["loss", "accuracy", "bits_per_byte"]
_BPE_DROPOUT_SHARE = 0.75  # Of a run. The rest teaches the model to predict the tokenizer's own spelling.


@dataclasses.dataclass
class LoopState:
    """What a checkpoint holds besides arrays."""

    rows: int = 0  # The position in the data.
    best_loss: float | None = None
    stale_evaluations: int = 0
    elapsed_seconds: float = 0.0
    minutes: float | None = None  # The `run.minutes` that `total_steps` was fitted to.
    total_steps: int = 0
    # A fine-tune's `scores`, their number of `tokens`, `answers` and `general` choices, at step 0. If those tokens are
    # not all of the validation's, `tuned` has the scores on them at each evaluation.
    base: dict[str, Any] | None = None
    best_parts: Sequence[Sequence[float]] = ()  # Those of the `Score` that gave `best_loss`.

    def forget_scores(self) -> None:
        self.best_loss, self.stale_evaluations, self.base, self.best_parts = None, 0, None, ()


class _StopError(Exception):
    """Leaves `Loop.run`, which has no other way to end early."""


class Loop(training.Loop):  # type: ignore[name-defined]
    """Inherits the constructor, `run` and `_run_one_step`.

    Trax saves before it evaluates. Here a step's evaluation, its report and its checkpoint follow one another in
    `run_evals`, so that a checkpoint has its score and a kill never loses a line of metrics.
    """

    def __init__(
        self,
        plan: Plan,
        folder: RunFolder,
        sequences: Stream | Feed,
        val_sequences: Stream,
        given_weights: Mapping[str, np.ndarray] | None = None,
        callbacks: Sequence[Callback] = (),
    ) -> None:
        self._plan, self._settings, self._folder, self._sequences = plan, plan.settings, folder, sequences
        self._feed = sequences if isinstance(sequences, Feed) else None
        self._given_weights = given_weights
        self._trainer = plan.trainer
        self._checkpoints = Checkpoints(folder, plan.settings.keep_checkpoints)
        self._meter = Meter(plan.trainer.step.dtype)
        self._evaluation_seconds = 0.0  # Known ahead only in a fine-tune.
        self._cleanup = contextlib.ExitStack()
        # Steps and saves start on this thread, which no KeyboardInterrupt reaches: half a step would lose the weights.
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="reloom-step")
        self.state = LoopState()
        settings = plan.spec.settings.by_key()
        self.status = Status(str(folder.path), plan.config_text, 0, 0, hosts.is_chief(), settings=settings)
        self._listeners = Callbacks(callbacks, self.status)

        sample = self._trainer.abstract_arguments()[1]
        plan.model.weights = self._trainer.shapes.weights  # Trax would create them whole, on one device.
        # Every argument is given, so that no gin binding for Trax's own trainer reaches these tasks.
        task = training.TrainTask(
            self._batches(), None, self._trainer.step.optimizer, lambda step: self._schedule(step),
            self._settings.checkpoint_every, None, "loss", sample,
        )  # fmt: skip
        with _keeping_random_state():
            super().__init__(
                plan.model,
                task,
                eval_tasks=training.EvalTask(val_sequences, _SCORES, _SCORES, 1, sample),
                output_dir=None,  # Given one, Trax imports TensorFlow and unpickles a file from it.
                checkpoint_at=lambda step: False,
                eval_at=self._is_report_due,
                random_seed=self._settings.seed,
            )
        self.status.step = self._steps_taken = self._saved_step = self.step
        self._report: dict[str, Any] = {"step": self.step}
        self._first_step, self._first_sequence = self.step, self.state.rows
        if not plan.settings.minutes:
            self._set_total(plan.total_steps(len(sequences)))
        elif self.state.minutes:
            self._set_total(timing.steps_in(plan.settings.minutes, 60 * self.state.minutes / self.state.total_steps))
        else:
            self.status.total_steps = timing.MOST_STEPS  # Until the step is timed.

    @property
    def is_out_of_patience(self) -> bool:
        return self._settings.patience is not None and self.state.stale_evaluations >= self._settings.patience

    @property
    def is_finished(self) -> bool:
        return self.step >= self.status.total_steps or self.is_out_of_patience

    @property
    def stop_code(self) -> int:
        """The request to stop that all hosts know of. A lone host need not wait for a step to carry it round."""
        return self.status.stop_code if hosts.host_count() == 1 else self._meter.stop_code

    def train(self) -> None:
        """Runs to the last step, an early stop or a request to stop. It ends with the step it reached saved."""
        if self.is_finished:
            return
        self._peak_flops = meter.peak_flops(self._trainer.mesh, self._trainer.step.dtype)
        with self._cleanup as cleanup:
            cleanup.enter_context(self._worker)
            trial = self._time_steps()
            cleanup.push(self._end)
            cleanup.callback(lambda: self._worker.submit(self._checkpoints.wait).result())
            self._listeners.call("on_start")
            self._started = time.perf_counter() - self.state.elapsed_seconds
            self._meter.restart()
            try:
                with contextlib.suppress(_StopError):
                    self._run_all(trial)
            except KeyboardInterrupt:
                if not self.status.stop_code and hosts.host_count() == 1:  # One host of several cannot save alone.
                    self._save_after_interrupt()
                raise
            except RewardError as error:  # Every host has it at the same step.
                self._listeners.fail(error)
                if self._steps_taken > self._saved_step:
                    self._save_after_interrupt()
        if isinstance(self._listeners.failure, RewardError) and self._saved_step and self.is_chief:
            logger.info(f"Saved step {self._saved_step:,}. Once the reward is fixed, the same command resumes.")
        if self._listeners.failure:
            raise self._listeners.failure

    def _end(self, kind: type[BaseException] | None, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, Exception) or self._listeners.failure:
            self.status.outcome = "failed"
        else:
            self.status.outcome = "finished" if self.is_finished else "stopped"
        self._listeners.call("on_end")

    def score_base(self) -> dict[str, Any]:
        """It chooses no checkpoint, so an excerpt will do."""
        if self._feed is not None:
            self._feed.compile()
            began, figures = time.perf_counter(), self._feed.figures(is_untrained=True)
            self._evaluation_seconds = hosts.from_chief(lambda: time.perf_counter() - began)
            return {"scores": figures}
        evaluator, weights = self._evaluator_per_task[0], self._trainer.loss_weights
        evaluator.compile(weights)
        began = time.perf_counter()
        score = evaluator.score_excerpt(weights)
        seconds = hosts.from_chief(lambda: time.perf_counter() - began)
        self._evaluation_seconds = seconds * evaluator.batches / len(score.parts)
        return {"scores": self._figures(score), "tokens": score.tokens}

    def _set_total(self, steps: int) -> None:
        self.status.total_steps, self._schedule = steps, self._plan.schedule(steps)
        if self._settings.minutes:
            self.state.minutes, self.state.total_steps = self._settings.minutes, steps

    def _time_steps(self) -> int:
        """Says how long the run will take. Returns how many real steps may still correct a total for `run.minutes`."""
        minutes, status, trial = self._settings.minutes, self.status, 0
        if self._feed is not None:
            self._feed.compile()
        seconds = timing.measure_step(self._rehearse, status.total_steps - self.step, minutes)
        if minutes and not self.state.minutes:
            total = timing.steps_with_evaluations(self._plan, seconds, self._evaluation_seconds)
            self._set_total(max(self.step, total))
            trial = 0 if self.step else timing.trial_steps(self._plan, status.total_steps)
        if self.is_chief:
            summary.describe_time(status.total_steps - self.step, seconds)
        return trial

    def _rehearse(self, count: int) -> float:
        began, unread = time.perf_counter(), []
        with self._prefetched() as batches:
            for batch in itertools.islice(batches, count):  # A step whose rate is not finite changes nothing.
                unread.append(self._worker.submit(self._trainer.one_step, batch, self.new_rng(), math.nan).result())
                jax.device_get(unread.pop(0) if len(unread) > 1 else None)
            jax.device_get(unread)
            return time.perf_counter() - began

    def _run_all(self, trial: int) -> None:
        if trial:
            self.run(trial)
            self._read_statistics(leave=0)
            seconds = self._meter.total_seconds(), self._evaluation_seconds
            total = timing.corrected_total(self._plan, self.status.total_steps, trial, *seconds)
            self._set_total(total)
            if self.is_chief:
                logger.info(f"At the pace of the first {counted(trial, 'step')}, the run will have {total:,}.")
        self.run(self.status.total_steps - self.step)

    def _save_after_interrupt(self) -> None:
        self.status.stop()
        self._step = self._worker.submit(lambda: self._steps_taken).result()
        if self._report["step"] < self.step:
            with contextlib.suppress(_StopError):
                self.run_evals()
        elif self._saved_step < self.step:
            self.save_checkpoint()

    def _batch(self, index: int) -> Any:
        size, seed, noise = self._settings.batch_size, self._settings.seed, self._settings.token_noise
        start = self._first_sequence + index * size
        if isinstance(sequences := self._sequences, Feed):
            return sequences.batch(start)
        is_early = self._first_step + index < _BPE_DROPOUT_SHARE * self.status.total_steps
        rates = noise, self._settings.bpe_dropout if is_early else 0.0
        return sharding.shard_batch(
            lambda first, count: sequences.shuffled(seed, start + first, count, *rates), size, self._trainer.mesh
        )

    def _prefetched(self) -> contextlib.AbstractContextManager[Iterator[Any]]:
        if self._feed is not None:  # Its batch needs the weights that the step before has left.
            return contextlib.nullcontext(map(self._batch, itertools.count()))
        return prefetch(self._batch, 0)

    def _batches(self) -> Iterator[Any]:
        """A generator, so that it starts only once `load_checkpoint` has found the position."""
        yield from self._cleanup.enter_context(self._prefetched())

    def _init_trainer(self, task: Any) -> Any:
        return types.SimpleNamespace(one_step=self._take_step)

    def _init_evaluator(self, eval_task: Any) -> Evaluator | None:
        if self._feed is not None:
            return None
        step, settings = self._trainer.step, self._settings
        size = settings.batch_size // settings.accumulate
        scored = step.model, eval_task.labeled_data, self._trainer.mesh, size, settings.eval_rows, step.dtype
        taught = step.objective.summed if isinstance(step.objective, Distill) else None
        return Evaluator(*scored, attention_kernel=step.attention_kernel, taught=taught)

    def new_rng(self) -> np.ndarray:
        return np.array([self._settings.seed, self.step], np.uint32)

    def _take_step(self, batch: Any, rng: np.ndarray, step: int, learning_rate: float) -> tuple[np.float32, dict]:
        def start() -> None:
            self._meter.add(step, self._trainer.one_step(batch, rng, learning_rate, self.status.stop_code))
            self.state.rows += self._settings.batch_size
            self._steps_taken = step

        self._worker.submit(start).result()
        self._read_statistics(leave=1)  # Reading one step late keeps an accelerator busy.
        return np.float32(self._meter.averages()["train_loss"]), {}

    def _read_statistics(self, leave: int) -> None:
        for step in self._meter.read(leave):
            self.status.step = step
            self._listeners.call("on_step", {"step": step, **self._meter.averages()})

    def _is_due(self, period: int) -> bool:
        return self.step % period == 0 or self.step == self.status.total_steps

    def _is_report_due(self, step: int) -> bool:
        periods = self._settings.report_every, self._settings.eval_every, self._settings.checkpoint_every
        return step == 1 or bool(self.stop_code) or any(map(self._is_due, periods))

    def run_evals(self, summary_writers: Any = None) -> None:
        self._read_statistics(leave=0)
        self._meter.pause()
        is_last, averages = self.step == self.status.total_steps, self._meter.averages()
        report = {
            "step": self.step,
            **self._meter.means(),
            "learning_rate": float(self.tasks[0].learning_rate(self.step)),
            "gradient_norm": averages["gradient_norm"],
            "tokens_per_second": averages["tokens_per_second"],
            "mfu": self._mfu(averages["tokens_per_second"]),
            "peak_memory_bytes": meter.peak_memory_bytes(self._trainer.mesh),
        }
        # A signal may leave only seconds, so saving comes before an evaluation, except at the very end.
        is_scored = self._is_due(self._settings.eval_every) and (not self.stop_code or is_last)
        try:
            report |= self._evaluate() if is_scored else {}
        except RewardError as error:
            self._listeners.fail(error)
            is_scored = False
        self.state.elapsed_seconds = time.perf_counter() - self._started
        self._report = report | {"elapsed_seconds": self.state.elapsed_seconds}
        if is_scored:
            self._listeners.call(
                "on_evaluation", {key: report[key] for key in report if key.startswith(("step", "val_"))}
            )
        self._listeners.call("on_report", self._report)
        if is_last:
            self._meter.require_a_finite_step(self.step)
        is_stopping = (
            bool(self.stop_code) or self.is_out_of_patience or isinstance(self._listeners.failure, RewardError)
        )
        is_best = is_scored and ranking_loss(report) == self.state.best_loss
        # Weights that give no finite loss must not displace the checkpoints from before the trouble.
        is_periodic = self._is_due(self._settings.checkpoint_every) and not self._meter.skipped_in_a_row
        if is_stopping or is_best or is_periodic or is_last:
            self.save_checkpoint()
            is_stopping = is_stopping or bool(self.stop_code)
        if is_stopping:
            raise _StopError
        if is_scored:  # The first evaluation compiles too.
            release_freed_memory()
        self._meter.restart()

    def _mfu(self, tokens_per_second: float) -> float:
        """Model FLOP utilisation."""
        step, share = self._trainer.step, self._meter.scored / max(1, self._meter.tokens)
        flops = step.objective.flops(step.model, self._plan.max_length, tokens_per_second, share * tokens_per_second)
        return flops / self._peak_flops

    def _evaluate(self) -> dict[str, Any]:
        if self._feed is not None:
            return self._ranked(self._feed.figures())
        began = time.perf_counter()
        self._evaluator_per_task[0].compile(self._trainer.loss_weights)
        self._started += time.perf_counter() - began  # The clock stands still while it compiles.
        score, state = self._evaluator_per_task[0].score(self._trainer.loss_weights), self.state
        if state.base and state.base.get("tokens", score.tokens) != score.tokens:
            tuned, excerpt = state.base.setdefault("tuned", {}), score.excerpt
            if excerpt and excerpt.tokens == state.base["tokens"]:  # Another batch size makes another excerpt.
                tuned[str(self.step)] = self._figures(excerpt) | {"share": excerpt.tokens / score.tokens}
        return self._ranked(self._figures(score), score if self._settings.objective == "sft" else None)

    def _ranked(self, figures: dict[str, float], score: Score | None = None) -> dict[str, Any]:
        """Notes whether they are the best so far. With the `score` of a next-token loss, they may tie with those."""
        state, loss = self.state, own_loss(figures)
        if loss < (math.inf if state.best_loss is None else state.best_loss):
            state.best_loss, state.best_parts, state.stale_evaluations = loss, score.parts if score else (), 0
            return figures
        state.stale_evaluations += 1
        return figures | ({TIED_WITH: state.best_loss} if score and score.ties(state.best_parts) else {})

    def _figures(self, score: Score) -> dict[str, float]:
        names = [*_SCORES, *["kl"] * (self._settings.objective == "distill")]
        return {f"val_{name}": getattr(score, name) for name in names} | losses_by_source(score, "val_loss")

    def save_checkpoint(self, basename: str = "model") -> None:
        def save() -> None:
            with self._trainer.lending_arrays() as arrays:
                self._checkpoints.save(self.step, arrays, dataclasses.asdict(self.state), ranking_loss(self._report))
            self._saved_step = self.step

        self._worker.submit(save).result()
        self._listeners.call("on_save")

    def load_checkpoint(self, directory: str | None = None, filename: str | None = None) -> None:
        if restored := self._checkpoints.restore_latest(self._trainer.named_arrays(), self._trainer.frozen_arrays()):
            self._trainer.restore(restored.arrays, restored.frozen)
            self._step, self.state = restored.step, LoopState(**restored.progress)
            if self.is_chief:
                logger.info(f"Resuming from step {self.step}.")
        else:
            self._trainer.initialise(self._settings.seed, self._given_weights)
            self._checkpoints.save_frozen(self._trainer.frozen_arrays())
        self._given_weights = None
        self._folder.metrics.truncate_after(self.step)

    def _log_training_progress(self, **_: Any) -> None:
        """`run_evals` reports instead."""

    def _open_summary_writers(self) -> Any:
        return contextlib.nullcontext(([None], [None]))


@contextlib.contextmanager
def _keeping_random_state() -> Iterator[None]:
    """Trax's constructor seeds the global generators, which belong to the caller."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
