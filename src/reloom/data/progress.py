"""Progress of slow reading: a bar on a terminal, plain lines otherwise, and nothing when it is quick."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator

logger = logging.getLogger(__name__)


_QUIET_SECONDS = 2
_LINE_SECONDS = 10


@contextlib.contextmanager
def progress(activity: str | None, total_bytes: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with each further number of bytes done. With no activity, it shows nothing."""
    done, due = 0, time.monotonic() + _QUIET_SECONDS
    show: Callable[[], None] | None = None

    def print_line() -> None:
        nonlocal due
        due = time.monotonic() + _LINE_SECONDS
        logger.info(f"{activity}: {done / 1e6:,.1f}{f' of {total_bytes / 1e6:,.1f}' if total_bytes else ''} MB")

    def start_bar() -> Callable[[], None]:
        import rich.console
        import rich.markup
        import rich.progress

        bar = stack.enter_context(rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True))
        task = bar.add_task(rich.markup.escape(str(activity)), total=total_bytes)
        return lambda: bar.update(task, completed=done)

    def advance(count: int) -> None:
        nonlocal done, show
        done += count
        if activity and time.monotonic() >= due:
            show = show or (start_bar() if sys.stderr.isatty() else print_line)
            show()

    with contextlib.ExitStack() as stack:
        yield advance
