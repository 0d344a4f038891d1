"""Messages for people. They go to standard error, so that standard output holds results alone."""

import logging
import sys

from reloom.cli.streams import printable


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    say(f"Warning: {message}")


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.capitalize()}: " if record.levelno >= logging.WARNING else ""
        say(label + record.getMessage())


_HANDLER = _ConsoleHandler()


def show_log() -> None:
    """Prints what the library logs."""
    logger = logging.getLogger("reloom")
    logger.addHandler(_HANDLER)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # Abseil gives the root logger a handler, which would print each line again.
