"""Progress of slow reading, as log records. Nothing is logged when it is quick."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

logger = logging.getLogger(__name__)

_QUIET_SECONDS = 2
_LINE_SECONDS = 10
_UPDATE_SECONDS = 0.1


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
    update_due = line_due = time.monotonic() + _QUIET_SECONDS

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
