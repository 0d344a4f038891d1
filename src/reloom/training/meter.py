"""Reads the steps' statistics, sums them between reports, and notices a run that has diverged."""

import logging
import math
import time
from collections.abc import Iterator

import jax

from reloom.errors import RunError
from reloom.parallel import hosts

logger = logging.getLogger(__name__)

MOST_SKIPPED_STEPS = 10  # In a row, before a run counts as diverged.


class Meter:
    def __init__(self) -> None:
        self.stop_code = 0  # The largest that any host has sent through a step.
        self.skipped_in_a_row = 0
        self._unread: list[tuple[int, dict[str, jax.Array]]] = []
        self._seconds = 0.0  # Spent on steps, without what lies between `pause` and `restart`.
        self.restart()

    def restart(self) -> None:
        self._loss = self._scored = self._norms = 0.0
        self._tokens = self._steps = self._finite_steps = 0
        self._opened = time.perf_counter()

    def pause(self) -> None:
        self._seconds += time.perf_counter() - self._opened

    def add(self, step: int, statistics: dict[str, jax.Array]) -> None:
        self._unread.append((step, statistics))

    def read(self, leave: int) -> Iterator[int]:
        """Waits for all but the last `leave` steps, and gives the number of each as it is counted."""
        while len(self._unread) > leave:
            step, statistics = jax.device_get(self._unread[0])
            del self._unread[0]
            self.stop_code = self.stop_code or int(statistics["signal"])
            self._tokens += int(statistics["tokens"])
            self._steps += 1
            if statistics["is_finite"]:
                self._loss += float(statistics["loss"])
                self._scored += float(statistics["scored"])
                self._norms += float(statistics["gradient_norm"])
                self._finite_steps += 1
                self.skipped_in_a_row = 0
            else:
                self._note_skipped(step)
            yield int(step)

    def averages(self) -> dict[str, float]:
        seconds = time.perf_counter() - self._opened
        return {
            "train_loss": self._loss / self._scored if self._scored else math.nan,
            "gradient_norm": self._norms / self._finite_steps if self._finite_steps else math.nan,
            "tokens_per_second": self._tokens / seconds,
            "seconds_per_step": seconds / max(1, self._steps),
        }

    def scored_share(self) -> float:
        return self._scored / max(1, self._tokens)

    def total_seconds(self) -> float:
        return self._seconds + time.perf_counter() - self._opened

    def require_a_finite_step(self, step: int) -> None:
        if self.skipped_in_a_row and not self._scored:
            raise self._diverged(step)

    def _note_skipped(self, step: int) -> None:
        self.skipped_in_a_row += 1
        if self.skipped_in_a_row >= MOST_SKIPPED_STEPS:
            raise self._diverged(step)
        if hosts.is_chief():
            logger.warning(f"step {step} gave a loss or gradient that is not finite, and was skipped.")

    def _diverged(self, step: int) -> RunError:
        return RunError(
            f"training diverged: the last {self.skipped_in_a_row} step(s), up to step {step}, gave a loss or gradient "
            "that is not finite. The checkpoints are intact. Lower run.learning_rate and train again."
        )
