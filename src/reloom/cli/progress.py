"""Progress bars, for slow reading and for training, where standard error is a terminal."""

import logging
import sys
from typing import Any

from reloom.cli.terminal import printable
from reloom.data import notes
from reloom.training.callbacks import Metrics, ProgressLog, Status

# Each bar imports `rich` when it is made, so that a command which draws none starts sooner.


class _ReadingBar(logging.Filter):
    """Takes the records that it draws. Elsewhere than on a terminal, it lets the occasional line through."""

    _bar: Any = None

    def filter(self, record: logging.LogRecord) -> bool:
        if not sys.stderr.isatty() or not hasattr(record, "progress"):
            return record.levelno >= logging.INFO
        from rich import console, markup, progress

        state: notes.Progress = record.progress
        if self._bar is None:
            self._bar = progress.Progress(console=console.Console(stderr=True), transient=True)
            self._bar.add_task("", total=None)
            self._bar.start()
        name = markup.escape(printable(state.activity))  # A server's prompts take turns at the one bar.
        self._bar.update(self._bar.task_ids[0], description=name, completed=state.done, total=state.total)
        if state.is_over:
            self._bar.stop()
            self._bar = None
        return False


_READING_BAR = _ReadingBar()


def show_progress() -> None:
    notes.logger.setLevel(logging.DEBUG)
    notes.logger.addFilter(_READING_BAR)


class ProgressBar(ProgressLog):
    """In place of a run's training lines."""

    def __init__(self) -> None:
        from rich import console, progress

        super().__init__()
        columns = progress.MofNCompleteColumn(), progress.BarColumn(), progress.TextColumn("{task.description}")
        self._bar = progress.Progress(
            *columns, console=console.Console(stderr=True), refresh_per_second=2, redirect_stdout=False
        )
        self._task = self._bar.add_task("")

    def on_start(self, status: Status) -> None:
        self._bar.update(self._task, total=status.total_steps, completed=status.step)
        if status.is_chief:
            self._bar.start()

    def on_step(self, status: Status, metrics: Metrics) -> None:
        super().on_step(status, metrics)
        description = self.describe(status, metrics)
        self._bar.update(self._task, total=status.total_steps, completed=status.step, description=description)

    def log_training(self, status: Status, metrics: Metrics) -> None:
        """The bar shows it."""

    def on_end(self, status: Status) -> None:
        if status.is_chief:
            self._bar.stop()
