"""The parts of gin 0.5.0 that have no public form. tests/config/test_session.py covers each.

Gin cannot set its bindings aside, list the names that it knows, or give the bindings that were read as values.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from gin import config as _gin


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """Empties gin's bindings, and puts them back afterwards."""
    tables = (_gin._CONFIG, _gin._OPERATIVE_CONFIG, _gin._IMPORTS)
    saved = [table.copy() for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, content in zip(tables, saved, strict=True):
            table.clear()
            table.update(content)


def configurables() -> dict[str, Any]:
    """Gin's record of each function or class, by its full name."""
    return dict(_gin._REGISTRY.items())


def matching(selector: str) -> dict[str, Any]:
    return {name: _gin._REGISTRY[name] for name in _gin._REGISTRY.matching_selectors(selector)}


def is_constant(name: str) -> bool:
    return bool(_gin._CONSTANTS.matching_selectors(name))


def operative_values() -> list[tuple[str, str, str, Any]]:
    """The scope, selector, parameter and value of each binding or default that was read, if gin can write it."""
    return [
        (scope, selector, parameter, value)
        for (scope, selector), values in _gin._OPERATIVE_CONFIG.copy().items()
        for parameter, value in values.items()
        if _gin._is_literally_representable(value)
    ]
