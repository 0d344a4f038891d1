"""What reading reports: its progress, and what it chose, skipped and changed, in a form that a cache can keep."""

import contextlib
import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

logger = logging.getLogger(__name__)

IGNORED = "ignored"
MAX_KEYS = 1000
_QUIET_SECONDS = 2
_LINE_SECONDS = 10
_UPDATE_SECONDS = 0.1
_TICK_SECONDS = 1.0


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@dataclasses.dataclass
class Notes:
    """Plain JSON inside. Files are numbered in the order they are read."""

    choices: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # Message: first file, files.
    tallies: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # Message: first file, its line, count.
    keys: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)  # A key's path: how often each use.
    units: dict[str, str] = dataclasses.field(default_factory=dict)  # File: what it has in place of lines.
    unused_feedback: str = ""  # The `DataOptions.feedback` that would read the bad answers which were left out.

    def count_key(self, path: str, use: str) -> dict[str, int]:
        """Returns the key's counts."""
        if path not in self.keys and len(self.keys) >= MAX_KEYS:  # Records may each have keys of their own.
            path = "(further keys)"
        counts = self.keys.setdefault(path, {})
        counts[use] = counts.get(use, 0) + 1
        return counts

    def choose(self, file: int, message: str) -> None:
        self.choices.setdefault(message, [file, 0])[1] += 1

    def tally(self, file: int, line: int, message: str) -> None:
        self.tallies.setdefault(message, [file, line, 0])[2] += 1

    def lines(self, names: Sequence[str]) -> list[str]:
        lines = []
        for message, (file, files) in self.choices.items():
            others = f" and {counted(files - 1, 'more file')}" if files > 1 else ""
            lines.append(f"{names[file]}{others}: {message}.")
        for message, (file, line, count) in self.tallies.items():
            lines.append(f"{message}: {count:,} (first in {names[file]}, {self.units.get(str(file), 'line')} {line}).")
        return lines


class Progress(NamedTuple):
    """Each record carries one as `progress`. One record in a while is at level INFO, and the rest are at DEBUG."""

    activity: str
    done: int
    total: int | None
    is_over: bool


@contextlib.contextmanager
def progress(activity: str | None, total: int | None, unit: str = "bytes") -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each further amount done. With no activity, it logs nothing."""
    done, has_begun = 0, False
    update_due = time.monotonic() + _QUIET_SECONDS
    line_due = update_due + _LINE_SECONDS * (unit == "seconds")

    def log(level: int, is_over: bool) -> None:
        amounts = [f"{n / 1e6:,.1f}" if unit == "bytes" else f"{n:,}" for n in ([done, total] if total else [done])]
        message = f"{activity}: {' of '.join(amounts)} {'MB' if unit == 'bytes' else unit}"
        logger.log(level, message, extra={"progress": Progress(str(activity), done, total, is_over)})

    def advance(count: int) -> None:
        nonlocal done, has_begun, update_due, line_due
        done += count
        if activity and (now := time.monotonic()) >= update_due:
            log(logging.INFO if now >= line_due else logging.DEBUG, False)
            has_begun, update_due = True, now + _UPDATE_SECONDS
            line_due = now + _LINE_SECONDS if now >= line_due else line_due

    try:
        yield advance
    finally:
        if has_begun:
            log(logging.DEBUG, True)


@contextlib.contextmanager
def ticking(activity: str | None) -> Iterator[None]:
    """Progress for work that has nothing to count, such as compiling."""
    is_over = threading.Event()

    def count() -> None:
        with progress(activity, None, "seconds") as advance:
            while not is_over.wait(_TICK_SECONDS):
                advance(1)

    (clock := threading.Thread(target=count, daemon=True)).start()
    try:
        yield
    finally:
        is_over.set()
        clock.join()
