"""Turns Ctrl-C, SIGTERM and SIGHUP into a request to save and stop."""

import signal
from types import FrameType
from typing import Any

from reloom.cli import interrupts
from reloom.cli.console import say
from reloom.training.callbacks import Callback, Metrics, Status


class StopOnSignal(Callback):
    def __init__(self) -> None:
        self._received = 0
        self._previous: dict[int, Any] = {}

    def on_start(self, status: Status) -> None:
        def note(number: int, frame: FrameType | None) -> None:
            if self._received == number == signal.SIGINT:
                raise KeyboardInterrupt
            self._received = number
            status.stop(number)

        self._previous = interrupts.handle(interrupts.STOPPING, note)

    def on_report(self, status: Status, metrics: Metrics) -> None:
        if self._received:
            say(
                "Saving, and then stopping."
                + " Press Ctrl-C again to stop at once." * (self._received == signal.SIGINT)
            )

    def on_end(self, status: Status) -> None:
        interrupts.restore(self._previous)
