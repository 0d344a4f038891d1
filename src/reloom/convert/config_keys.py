"""A JSON config from someone else, read so that each key is checked and none is passed over."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from reloom.errors import UserError


class ConfigKeys:
    def __init__(self, values: Any, where: str) -> None:
        if not isinstance(values, Mapping):
            raise UserError(f"{where} is damaged: it is {values!r}, not a JSON object. Restore it.")
        self._values, self.where = values, where
        self._read: set[str] = set()

    def get(self, key: str, default: Any, expected: Any) -> Any:
        """A null counts as absent. Numbers are finite and not negative, so they are inert in gin text."""
        self._read.add(key)
        if (value := self._values.get(key)) is None:
            return default
        fits = isinstance(value, int | float if expected is float else expected)
        if expected in (int, float):
            fits = fits and not isinstance(value, bool) and 0 <= value < (2**31 if expected is int else math.inf)
        if not fits:
            raise UserError(f"{self.where} is damaged: {key} is {value!r}. Restore it.")
        return value

    def is_null(self, key: str) -> bool:
        return self._values.get(key, ...) is None

    def require(self, key: str, allowed: tuple[Any, ...]) -> Any:
        """Its value, which is the first that is allowed if the key is absent."""
        if (value := self.get(key, allowed[0], object)) not in allowed:
            raise self.unsupported(key, f"Reloom has only {', '.join(map(repr, allowed))}")
        return value

    def unsupported(self, key: str, reason: str) -> UserError:
        return UserError(
            f"{self.where} has {key} = {self._values.get(key)!r}, and {reason}. "
            "It would compute something else, so it cannot be imported."
        )

    def unread(self, inert: Iterable[str] = ()) -> list[str]:
        return sorted({key for key, value in self._values.items() if value is not None} - {*self._read, *inert})

    def require_all_read(self, inert: Iterable[str] = ()) -> None:
        if unknown := self.unread(inert):
            raise UserError(
                f"{self.where} sets {', '.join(unknown)}, which Reloom does not know. If that cannot change what the "
                "model computes, delete it in a local copy of the folder, and use the copy."
            )
