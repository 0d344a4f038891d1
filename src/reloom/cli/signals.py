"""Ctrl-C, SIGTERM and SIGHUP. A command ends by an exception that removes its drafts; a run saves and stops."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any, Self

from reloom.cli.terminal import say
from reloom.training.callbacks import Callback, Metrics, Status

STOPPING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RETRY_SECONDS = 0.05


class Interrupts:
    """Raises KeyboardInterrupt, but never where it would be lost.

    Libraries catch it while they are imported, or crash on it, and Python drops it in finalizers. There the signal is
    sent again a moment later. If `may_exit`, nothing needs removing, and the process does not wait for an import.
    """

    def __init__(self, numbers: Collection[int], may_exit: bool) -> None:
        self._numbers, self._may_exit = numbers, may_exit
        self._number: int = signal.SIGINT
        self._retry: threading.Timer | None = None
        self._has_raised = False

    @property
    def exit_status(self) -> int:
        return 128 + self._number

    def __enter__(self) -> Self:
        self._outer_imports = _imports_under(sys._getframe())
        self._previous, self._previous_hook = handle(self._numbers, self._on_signal), sys.unraisablehook
        sys.unraisablehook = self._on_unraisable
        return self

    def __exit__(self, *_: object) -> None:
        if self._retry:
            self._retry.cancel()
        sys.unraisablehook = self._previous_hook
        restore(self._previous)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._has_raised and number != signal.SIGINT:  # A hang-up often comes twice, and would cut the clean-up.
            return
        self._number = number
        if _imports_under(frame) <= self._outer_imports:
            self._has_raised = True
            raise KeyboardInterrupt
        if self._may_exit:
            os._exit(self.exit_status)
        self._send_again()

    def _on_unraisable(self, unraisable: Any) -> None:
        if unraisable.exc_type is KeyboardInterrupt:
            self._has_raised = False
            self._send_again()
        else:
            self._previous_hook(unraisable)

    def _send_again(self) -> None:
        if self._retry:
            self._retry.cancel()
        self._retry = threading.Timer(_RETRY_SECONDS, os.kill, (os.getpid(), self._number))
        self._retry.start()


def _imports_under(frame: FrameType | None) -> int:
    count = 0
    while frame:
        count += frame.f_code.co_filename.startswith("<frozen importlib")
        frame = frame.f_back
    return count


class StopOnSignal(Callback):
    """While a run trains, a signal asks it to save and stop. Only a second Ctrl-C raises."""

    def __init__(self) -> None:
        self._received = 0
        self._previous: dict[int, Any] = {}

    def on_start(self, status: Status) -> None:
        def note(number: int, frame: FrameType | None) -> None:
            if self._received == number == signal.SIGINT:
                raise KeyboardInterrupt
            self._received = number
            status.stop(number)

        self._previous = handle(STOPPING, note)

    def on_report(self, status: Status, metrics: Metrics) -> None:
        if self._received:
            hint = " Press Ctrl-C again to stop at once." if self._received == signal.SIGINT else ""
            say(f"Saving, and then stopping.{hint}")

    def on_end(self, status: Status) -> None:
        restore(self._previous)


def handle(numbers: Collection[int], handler: Callable[[int, FrameType | None], None]) -> dict[int, Any]:
    """Returns the earlier handlers. A hang-up stays ignored under `nohup`."""
    if threading.current_thread() is not threading.main_thread():  # Only it may handle signals.
        return {}
    wanted = [number for number in numbers if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN)]
    return {number: signal.signal(number, handler) for number in wanted}


def restore(handlers: dict[int, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)
