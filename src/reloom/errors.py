"""The failures that a command reports as one message, without a traceback."""

import contextlib
import errno
import re
from collections.abc import Iterator

# A path has lost one of the slashes. A password may hold a slash, but is not a port. A bucket has neither secret.
_URL = re.compile(
    r"""\b(?!gs:)(?P<scheme>[a-z][a-z0-9+]{1,15}://|https?:/)
    (?:[^/\s:\[]*:(?!\d+/)\S*@|[^/\s]*@)?
    (?P<public>[^?\s'"]*)
    (?:\?[^\s'"]*[^\s'".,:;)])?""",
    re.IGNORECASE | re.VERBOSE,
)


def without_secrets(text: str) -> str:
    """Without the login and the query of each URL in it."""
    return _URL.sub(r"\g<scheme>\g<public>", text)


class ReloomError(Exception):
    exit_status = 1

    def __init__(self, message: str = "") -> None:
        super().__init__(without_secrets(message))  # It may quote any flag or setting.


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
