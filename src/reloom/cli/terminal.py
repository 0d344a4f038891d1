"""The standard streams. Messages go to standard error, text cannot drive the terminal, and a lost one stops nothing."""

import contextlib
import io
import logging
import os
import re
import select
import sys
from collections.abc import Iterator
from typing import Any, TextIO, cast

_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def printable(text: str) -> str:
    """Spells out control characters other than tabs and line ends. JSON keeps its meaning."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"Warning: {message}")


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        say(label + record.getMessage())


_HANDLER = _ConsoleHandler()  # One, so that `show_log` can be called again.


def show_log() -> None:
    """Prints what the library logs."""
    logger = logging.getLogger("reloom")
    logger.addHandler(_HANDLER)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # Abseil gives the root logger a handler, which would print each line again.


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """Results that go to a file or a pipe stay exact."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # The locale must not decide what text can be printed.
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stderr(forgiving(sys.stderr)))
        if sys.stdout.isatty():
            stack.enter_context(contextlib.redirect_stdout(cast(TextIO, _Escaping(sys.stdout))))
        yield


def forgiving(stream: TextIO) -> TextIO:
    """Drops what cannot be written, as when `tee` has ended, the terminal has hung up or the log's disk is full."""
    return cast(TextIO, _Forgiving(stream))


class _Proxy:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class _Escaping(_Proxy):
    def write(self, text: str) -> int:
        self._stream.write(printable(text))
        return len(text)


class _Forgiving(_Proxy):
    def write(self, text: str) -> int:
        with contextlib.suppress(OSError, ValueError):  # The second is for a stream that was closed.
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError, ValueError):
            self._stream.flush()


def has_lost_its_reader() -> bool:
    """Tells standard output's broken pipe from a connection's."""
    watch = select.poll()
    with contextlib.suppress(OSError):
        watch.register(sys.stdout, 0)
    return bool(watch.poll(0))


def open_closed_streams() -> None:
    """Otherwise the next file to be opened would take the stream's number, and receive what libraries print."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            _point_nowhere(number)
            setattr(sys, name, open(number, "w" if number else "r", closefd=False))  # noqa: SIM115


def drop_unwritten() -> None:
    """Python exits with 120 if its own last flush fails."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            _point_nowhere(stream.fileno())


def _point_nowhere(number: int) -> None:
    os.dup2(os.open(os.devnull, os.O_RDWR), number)
    os.set_inheritable(number, True)
