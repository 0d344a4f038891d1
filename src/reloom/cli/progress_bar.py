"""Draws the progress of slow reading as a bar, where standard error is a terminal."""

import logging
import sys
from typing import Any

from reloom.cli.streams import printable
from reloom.data import progress


class _Bar(logging.Filter):
    """Takes the records that it draws. Elsewhere than on a terminal, it lets the occasional line through."""

    _bar: Any = None

    def filter(self, record: logging.LogRecord) -> bool:
        if not sys.stderr.isatty():
            return record.levelno >= logging.INFO
        state: progress.Progress = vars(record)["progress"]
        import rich.console
        import rich.markup
        import rich.progress

        if self._bar is None:
            self._bar = rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True)
            self._bar.add_task("", total=None)
            self._bar.start()
        name = rich.markup.escape(printable(state.activity))  # A server's prompts take turns at the one bar.
        self._bar.update(self._bar.task_ids[0], description=name, completed=state.done, total=state.total)
        if state.is_over:
            self._bar.stop()
            self._bar = None
        return False


_BAR = _Bar()


def show_progress() -> None:
    progress.logger.setLevel(logging.DEBUG)
    progress.logger.addFilter(_BAR)
