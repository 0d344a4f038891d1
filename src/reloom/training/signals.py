"""Turns Ctrl-C and SIGTERM into a request to save and stop."""

import logging
import signal
import threading
from types import FrameType
from typing import Any, Self

logger = logging.getLogger(__name__)


class StopSignals:
    def __init__(self) -> None:
        self.pending = 0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Only it may handle signals.
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.pending == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.pending = number

    def acknowledge(self) -> None:
        logger.info(
            "Saving, and then stopping." + " Press Ctrl-C again to stop at once." * (self.pending == signal.SIGINT)
        )
