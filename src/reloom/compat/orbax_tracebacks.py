"""Keeps a full disk or a damaged file to one message. Orbax has no setting for this.

When one array fails, each of Orbax's threads and abandoned tasks prints a traceback: hundreds of lines in all. The
failure itself still reaches the caller. tests/parallel/test_hosts.py sees any that gets through.
"""

import functools
import logging
import os
import sys
import traceback
from typing import Any

_ORBAX = f"{os.sep}orbax{os.sep}"


@functools.cache
def silence_abandoned_tasks() -> None:
    logging.getLogger("absl").addFilter(lambda record: _ORBAX not in record.pathname)
    logging.getLogger("asyncio").addFilter(lambda record: not _comes_from_orbax(record))
    report = sys.unraisablehook

    def report_unless_abandoned(unraisable: Any) -> None:
        # TensorStore's threads call back into the event loop that Orbax has closed.
        is_late_callback = unraisable.object is None and str(unraisable.exc_value) == "Event loop is closed"
        if not is_late_callback and not _passes_through_orbax(unraisable.exc_traceback):
            report(unraisable)

    sys.unraisablehook = report_unless_abandoned


def _comes_from_orbax(record: logging.LogRecord) -> bool:
    message = record.getMessage()
    return _ORBAX in message or "tensorstore" in message or _passes_through_orbax((record.exc_info or (None,) * 3)[2])


def _passes_through_orbax(trace: Any) -> bool:
    return any(_ORBAX in frame.f_code.co_filename for frame, _ in traceback.walk_tb(trace))
