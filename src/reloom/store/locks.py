"""One writer a run folder. Neither kind of lock needs clearing by hand after a crash."""

import contextlib
import logging
import threading
import time
import uuid

import filelock
from etils import epath

from reloom.errors import RunError, UserError
from reloom.store.files import read_if_present

logger = logging.getLogger(__name__)

LOCK_FILE = ".run.lock"
RENEW_SECONDS = 10.0
EXPIRY_SECONDS = 45.0
SETTLE_SECONDS = 1.0


def _in_use(folder: epath.Path) -> UserError:
    return UserError(f"another run is using {folder}. Stop it or let it finish, or choose another -dir.")


class DiskLock:
    """The operating system's lock, which ends with the process that holds it."""

    def __init__(self, folder: epath.Path) -> None:
        self._folder = folder
        self._lock = filelock.FileLock(str(folder / LOCK_FILE), thread_local=False)

    def acquire(self) -> None:
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise _in_use(self._folder) from None

    def release(self) -> None:
        self._lock.release()


class Lease:
    """Object storage has no locks, so the holder keeps rewriting one object, and silence means it has died."""

    def __init__(self, folder: epath.Path) -> None:
        self._path = folder / LOCK_FILE
        self._holder = uuid.uuid4().hex.encode()
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, daemon=True)

    def acquire(self) -> None:
        if (seen := read_if_present(self._path)) is not None:
            self._outwait(seen)
        self._renew()
        time.sleep(SETTLE_SECONDS)  # Of two runs that start together, the one that wrote last goes on.
        if not self._is_ours():
            raise _in_use(self._path.parent)
        self._renewer.start()

    def require_held(self) -> None:
        if not self._is_ours():
            raise RunError(f"another run has taken over {self._path.parent}, so this one stops without saving.")

    def release(self) -> None:
        self._released.set()
        self._renewer.join()
        with contextlib.suppress(OSError):  # Left behind, it expires.
            if self._is_ours():
                self._path.unlink()

    def _outwait(self, seen: bytes) -> None:
        """Watches for a change instead of comparing times, since the two machines' clocks may differ."""
        logger.info(
            f"{self._path.parent} is locked. Waiting up to {EXPIRY_SECONDS:g} s to see whether that run is alive."
        )
        expiry = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < expiry:
            time.sleep(SETTLE_SECONDS)
            current = read_if_present(self._path)
            if current is None:
                return
            if current != seen:
                raise _in_use(self._path.parent)

    def _is_ours(self) -> bool:
        return (read_if_present(self._path) or b"").startswith(self._holder)

    def _renew(self) -> None:
        self._path.write_bytes(b"%s %d\n" % (self._holder, time.time_ns()))

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            try:
                if not self._is_ours():
                    return
                self._renew()
            except Exception as error:  # Storage clients raise their own kinds, and the next try may succeed.
                logger.warning(f"could not renew {self._path}: {error}")
