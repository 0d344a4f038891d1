"""How to sample. It imports no JAX, so that bad settings are refused before a model is loaded."""

import contextlib
import dataclasses
import numbers
import sys
from collections.abc import Mapping
from typing import Any, Self

from reloom.errors import UserError

_LARGEST_COUNT = 2**31 - 1
_STORED = ("temperature", "top_k", "top_p", "repetition_penalty")


@dataclasses.dataclass(frozen=True)
class Sampling:
    max_tokens: int = 128
    min_tokens: int = 0
    temperature: float = 0.8
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    stop: tuple[str, ...] = ()
    seed: int | None = None

    @classmethod
    def of(cls, stored: Mapping[str, Any], **given: Any) -> Self:
        """What is `given`, over a model's `stored` settings. Of those, one that is out of range is left out."""
        sampling = cls(**given)
        for name in _STORED:
            if name in stored and name not in given:
                with contextlib.suppress(UserError):
                    sampling = dataclasses.replace(sampling, **{name: stored[name]})
        return sampling

    def __post_init__(self) -> None:
        self._require(_is_whole(self.max_tokens, 1), "max_tokens", f"a whole number from 1 to {_LARGEST_COUNT}")
        self._require(
            _is_whole(self.min_tokens, 0, self.max_tokens),
            "min_tokens",
            f"a whole number from 0 to max_tokens, which is {self.max_tokens}",
        )
        self._require(_is_number(self.temperature), "temperature", "0 (always the likeliest token) or more")
        self._require(_is_whole(self.top_k, 0), "top_k", f"a whole number from 1 to {_LARGEST_COUNT}, or 0 for all")
        self._require(_is_number(self.top_p, 1) and self.top_p > 0, "top_p", "a number above 0 and at most 1")
        self._require(
            _is_number(self.repetition_penalty) and self.repetition_penalty > 0,
            "repetition_penalty",
            "a number above 0; 1 turns it off",
        )
        self._require(
            self.seed is None or _is_whole(self.seed, 0, 2**64 - 1), "seed", "a whole number from 0 to 2**64 - 1"
        )
        stops = (self.stop,) if isinstance(self.stop, str) else () if self.stop is None else self.stop
        self._require(
            isinstance(stops, list | tuple) and all(isinstance(stop, str) and stop for stop in stops),
            "stop",
            "strings that are not empty",
        )
        object.__setattr__(self, "stop", tuple(stops))

    def _require(self, holds: bool, name: str, remedy: str) -> None:
        if not holds:
            raise UserError(f"{name} = {getattr(self, name)!r} is out of range. Use {remedy}.")


def _is_whole(value: object, least: int, most: int = _LARGEST_COUNT) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and least <= int(value) <= most


def _is_number(value: float, most: float = sys.float_info.max) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and 0 <= value <= most
