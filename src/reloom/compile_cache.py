"""JAX's persistent compilation cache, so that a resumed run does not compile again, and a cache of measurements."""

import contextlib
import hashlib
import logging
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from reloom.resources import user_cache

logger = logging.getLogger(__name__)

_FAILURE = r"Error (reading|writing) persistent compilation cache entry for '([^']*)'"


def keep_compiled_programs() -> None:
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(_own_folder()))
    os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2 * 2**30))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
    if is_in_own_folder() and not isinstance(warnings.showwarning, _Repair):
        warnings.filterwarnings("always", _FAILURE)
        warnings.showwarning = _Repair(warnings.showwarning)


def is_in_own_folder() -> bool:
    """False where the user has chosen the cache's folder."""
    return os.environ.get("JAX_COMPILATION_CACHE_DIR") == str(_own_folder())


def remembered(key: object, measure: Callable[[], float]) -> float:
    """`measure()`, made once for each `repr(key)` if the user's cache can be written."""
    path = user_cache() / "measured" / hashlib.sha256(repr(key).encode()).hexdigest()
    with contextlib.suppress(OSError, ValueError):
        return float(path.read_text())
    value = measure()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(repr(value))
    return value


class _Repair:
    """JAX only warns of a damaged entry, and never writes over one. Once it is removed, the new program is kept."""

    def __init__(self, show: Any) -> None:
        self._show, self._has_warned = show, False

    def __call__(self, message: Warning | str, *details: Any, **named: Any) -> None:
        if not (failure := re.match(_FAILURE, str(message))):
            self._show(message, *details, **named)
        elif _remove_entries(failure[2] if failure[1] == "reading" else None):
            logger.info(f"Removed damaged programs from {_own_folder()}. They are compiled again.")
        elif not self._has_warned:
            self._has_warned = True
            logger.warning(
                f"cannot keep compiled programs{str(message)[failure.end() :]}. Set RELOOM_CACHE to a folder."
            )


def _own_folder() -> Path:
    return user_cache() / "compiled"


def _remove_entries(program: str | None) -> bool:
    """Those of that name, since the warning gives no key, and those with no time of use, which stop every write."""
    has_removed = False
    for entry in _own_folder().glob("*-cache"):
        used = entry.with_name(entry.name.removesuffix("cache") + "atime")
        if entry.name.rsplit("-", 2)[0] == program or not used.exists():
            with contextlib.suppress(OSError):
                entry.unlink()
                has_removed = True
                used.unlink()
    return has_removed
