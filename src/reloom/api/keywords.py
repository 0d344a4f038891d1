"""Checks a Python caller's keywords as a parser would check flags, and words errors for that caller."""

import contextlib
import difflib
import numbers
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from reloom.api.flags import EVALUATION, SWEEPING, TRAINING, Flag
from reloom.errors import ReloomError, UserError, from_os_error

_KINDS = {int: "a whole number", float: "a number", str: "text", bool: "True or False", list: "text or a list of texts"}
_KINDS[tuple] = "a list of numbers"
_NAMES = "|".join([*(flag.name for flag in (*TRAINING, *EVALUATION, *SWEEPING)), "dir", "checkpoint"])
# Quoted text and whole commands match first, and so stay as they are.
_FLAG = re.compile(rf"""(?<!\w)'[^'\n]*'|"[^"\n]*"|\breloom \w+ -.*|(?<![^\s(])-({_NAMES})(?![\w/-]|\.\w)( (?=\d))?""")


def checked(values: Mapping[str, Any], flags: Sequence[Flag], function: str) -> dict[str, Any]:
    """The values that are not None, as plain ones that gin can write out."""
    known = {flag.name: flag for flag in flags}
    for name in values.keys() - known.keys():
        close = difflib.get_close_matches(name, known, n=1)
        remedy = f"Did you mean {close[0]}?" if close else "Give other settings as gin=['NAME = VALUE']."
        raise UserError(f"{function} does not take {name}. {remedy if close or 'gin' in known else 'Leave it out.'}")
    return {name: plain(name, value, known[name].kind) for name, value in values.items() if value is not None}


def plain(name: str, value: Any, kind: type) -> Any:
    if kind is list and isinstance(value, str | os.PathLike | list | tuple):
        return [plain(name, item, str) for item in (value if isinstance(value, list | tuple) else [value])]
    if kind is tuple and isinstance(value, list | tuple):
        return [plain(name, item, float) for item in value]
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fsdecode(value)
    accepted = {int: numbers.Integral, float: numbers.Real, bool: bool}.get(kind, ())
    if isinstance(value, accepted) and isinstance(value, bool) == (kind is bool):
        return kind(value)
    raise UserError(f"{name} takes {_KINDS[kind]}, not {type(value).__name__}.")


@contextlib.contextmanager
def python_errors() -> Iterator[None]:
    """Messages name flags, such as -batch_size 8. Here they become keywords, such as batch_size=8."""
    try:
        yield
    except ReloomError as error:
        error.args = (_FLAG.sub(_as_keyword, str(error)),)
        raise
    except OSError as error:
        if explained := from_os_error(error):
            raise explained from error
        raise


def _as_keyword(match: re.Match[str]) -> str:
    if not match[1]:
        return match[0]
    return f"{match[1]}=" if match[2] else f"`{match[1]}`"
