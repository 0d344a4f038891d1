"""Arrays kept in a file that has no name, so that the system frees it however the process ends."""

import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np


class SwapFile:
    """Each array is written once and read once, mostly the newest first."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder, prefix="reloom-swap-")  # noqa: SIM115
        self._file_lock = threading.Lock()
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="reloom-swap")
        self._spans: dict[int, tuple[int, int]] = {}  # The offset and size of each array not yet asked for.
        self._ahead: dict[int, Future[bytes]] = {}
        self._tickets = self._end = 0

    def write(self, array: np.ndarray) -> int:
        """Returns the ticket to read it with."""
        with self._file_lock:
            self._file.seek(self._end)
            self._file.write(np.ascontiguousarray(array).data)
            self._file.flush()
            ticket = self._tickets
            self._spans[ticket] = self._end, array.nbytes
            self._tickets, self._end = ticket + 1, self._end + array.nbytes
        return ticket

    def read(self, ticket: int, ahead: int) -> bytes:
        """Also starts to read the `ahead` arrays that were written before it."""
        for wanted in range(ticket, ticket - ahead - 1, -1):
            if span := self._spans.pop(wanted, None):
                self._ahead[wanted] = self._reader.submit(self._read_span, *span)
        data = self._ahead.pop(ticket).result()
        if not self._spans and not self._ahead:  # The next micro-batch takes the same space.
            self._end = 0
        return data

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._file.close()

    def _read_span(self, offset: int, size: int) -> bytes:
        with self._file_lock:
            self._file.seek(offset)
            return self._file.read(size)
