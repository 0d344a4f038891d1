"""Shows a run's progress: a bar on a terminal, plain lines otherwise."""

import datetime
import logging
import sys
from collections.abc import Mapping
from typing import Any, Self

logger = logging.getLogger(__name__)


class Progress:
    def __init__(self, step: int, steps: int, visible: bool = True) -> None:
        self._steps, self._visible = steps, visible
        self._bar: Any = None
        if visible and sys.stderr.isatty():
            from rich import console, progress

            columns = progress.MofNCompleteColumn(), progress.BarColumn(), progress.TextColumn("{task.description}")
            self._bar = progress.Progress(
                *columns, console=console.Console(stderr=True), refresh_per_second=2, redirect_stdout=False
            )
            self._task = self._bar.add_task("", total=steps, completed=step)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def advance(self, step: int, loss: float, tokens_per_second: float, step_seconds: float) -> None:
        if self._bar:
            self._bar.update(
                self._task, completed=step, description=self._status(step, loss, tokens_per_second, step_seconds)
            )

    def report(self, report: Mapping[str, Any], step_seconds: float) -> None:
        step = report["step"]
        if self._visible and not self._bar:
            status = self._status(step, report["train_loss"], report["tokens_per_second"], step_seconds)
            logger.info(f"Step {step}/{self._steps}  {status}")
        if self._visible and "val_loss" in report:
            logger.info(
                f"Step {step}/{self._steps}  validation: loss {report['val_loss']:.4f}, "
                f"accuracy {report['val_accuracy']:.1%}, {report['val_bits_per_byte']:.4f} bits a byte"
            )

    def _status(self, step: int, loss: float, tokens_per_second: float, step_seconds: float) -> str:
        left = datetime.timedelta(seconds=round((self._steps - step) * step_seconds))
        return f"loss {loss:.4f}  {tokens_per_second:,.0f} tokens/s  {left} left"
