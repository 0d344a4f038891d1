"""The failures that a command reports as one message, without a traceback."""

import contextlib
import errno
from collections.abc import Iterator


class ReloomError(Exception):
    exit_status = 1


class UserError(ReloomError):
    """Something the user can fix. The message names the cause and the remedy."""

    exit_status = 2


class RunError(ReloomError):
    """The run itself failed. Its last good checkpoint is intact."""


def from_os_error(error: OSError) -> ReloomError | None:
    """A full disk or an unusable path, with its remedy."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return RunError(f"the disk is full ({error}). Free some space and run the same command again.")
    if error.errno == errno.EEXIST:
        return UserError(f"{error.filename} is a file, where a folder is needed. Choose another path.")
    if error.errno in (errno.EACCES, errno.EROFS, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP):
        return UserError(f"cannot use {error.filename}: {error.strerror}. Check the path and its permissions.")
    return None


@contextlib.contextmanager
def explaining_exhaustion(remedy: str) -> Iterator[None]:
    """XLA says that it has run out of memory by a `RuntimeError` or a `ValueError`."""
    try:
        yield
    except (RuntimeError, ValueError, MemoryError) as error:
        cause = str(error).partition("\n")[0]
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in cause and "Out of memory" not in cause:
            raise
        raise UserError(f"out of memory ({cause}). {remedy}") from None
