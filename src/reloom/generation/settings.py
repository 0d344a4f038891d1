"""How to sample. It imports no JAX, so that bad settings are refused before a model is loaded."""

import contextlib
import dataclasses
import numbers
import re
import reprlib
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from reloom.errors import UserError

_LARGEST_COUNT = 2**31 - 1
_STORED = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
MOST_LOGPROBS = 20
ANSWER_TOKENS = 4096  # The default limit of an answer, which ends by itself. A text that is continued may never.
PREFIX_MEGABYTES = 512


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
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = dataclasses.field(default_factory=dict, hash=False)
    ignore_eos: bool = False
    logprobs: int | None = None  # How many of the likeliest tokens to list beside each one's own log probability.
    echo: bool = False
    # At most one of these three says what the answer must be. Empty choices turn a model's own off.
    choices: tuple[str, ...] | None = None
    json_schema: Mapping[str, Any] | None = dataclasses.field(default=None, hash=False)
    regex: str | None = None
    # As OpenAI defines them.
    tools: Sequence[Any] | None = dataclasses.field(default=None, hash=False)
    tool_choice: str | Mapping[str, Any] = dataclasses.field(default="auto", hash=False)
    parallel_tool_calls: bool = True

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
        self._require(_is_whole(self.max_tokens, 0), "max_tokens", f"a whole number from 0 to {_LARGEST_COUNT}")
        self._require(
            _is_whole(self.min_tokens, 0, self.max_tokens),
            "min_tokens",
            f"a whole number from 0 to max_tokens, which is {self.max_tokens}",
        )
        self._require(_is_number(self.temperature), "temperature", "0 (always the likeliest token) or more")
        self._require(_is_whole(self.top_k, -1), "top_k", f"a whole number from 1 to {_LARGEST_COUNT}, or 0 for all")
        for name in ("top_p", "min_p"):
            self._require(_is_number(getattr(self, name), 1), name, "a number from 0 to 1")
        for name in ("presence_penalty", "frequency_penalty"):
            self._require(_is_number(getattr(self, name), 2, least=-2), name, "a number from -2 to 2")
        for name in ("ignore_eos", "echo", "parallel_tool_calls"):
            self._require(isinstance(getattr(self, name), bool), name, "True or False")
        self._require(
            self.logprobs is None or _is_whole(self.logprobs, 0, MOST_LOGPROBS),
            "logprobs",
            f"a whole number from 0 to {MOST_LOGPROBS}",
        )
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
        biases = {} if self.logit_bias is None else self.logit_bias
        self._require(
            isinstance(biases, Mapping) and all(map(_is_bias, biases.items())),
            "logit_bias",
            "token ids, each with a number from -100 to 100",
        )
        object.__setattr__(self, "logit_bias", {int(token): bias for token, bias in biases.items()})
        self._check_constraints()

    def _check_constraints(self) -> None:
        if self.choices is not None:
            is_list = isinstance(self.choices, list | tuple)
            are_texts = is_list and all(isinstance(choice, str) and choice for choice in self.choices)
            self._require(are_texts, "choices", "a list of strings that are not empty")
            object.__setattr__(self, "choices", tuple(self.choices))
        self._require(isinstance(self.json_schema, Mapping | None), "json_schema", "a JSON Schema, as an object")
        self._require(isinstance(self.regex, str | None) and self.regex != "", "regex", "a regular expression")
        self._require(isinstance(self.tools, list | tuple | None), "tools", "a list of tools, in OpenAI's form")
        if len(names := self.constraints) > 1:
            raise UserError(f"{' and '.join(names)} each say what the answer must be. Give only one.")

    @property
    def constraints(self) -> list[str]:
        """The names of those that are set."""
        given = {"choices": self.choices or None, "json_schema": self.json_schema, "regex": self.regex}
        return [name for name, value in given.items() if value is not None]

    @property
    def is_constrained(self) -> bool:
        return bool(self.constraints)

    def with_stored_choices(self, choices: tuple[str, ...]) -> Self:
        """A model's own hold unless these settings ask for something that no list of answers could give."""
        asks_otherwise = self.is_constrained or self.min_tokens or self.ignore_eos or self.scores_prompt
        return (
            dataclasses.replace(self, choices=choices)
            if choices and self.choices is None and not asks_otherwise
            else self
        )

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None

    def _require(self, holds: bool, name: str, remedy: str) -> None:
        if not holds:
            raise UserError(f"{name} = {reprlib.repr(getattr(self, name))} is out of range. Use {remedy}.")


def default_length(is_answer: bool, min_tokens: object = None, ignore_eos: object = False) -> int:
    usual = ANSWER_TOKENS if is_answer and not ignore_eos else Sampling.max_tokens
    return max(usual, min_tokens) if isinstance(min_tokens, int) else usual


def require_known_ids(name: str, tokens: Iterable[int], vocab_size: int) -> None:
    for token in tokens:
        if not 0 <= token < vocab_size:
            raise UserError(f"{name} has the id {reprlib.repr(token)}. Use this model's: 0 to {vocab_size - 1}.")


def _is_bias(entry: tuple[object, float]) -> bool:
    token, bias = entry
    is_id = re.fullmatch("[0-9]{1,10}", token) if isinstance(token, str) else _is_whole(token, 0)  # JSON has text keys.
    return bool(is_id) and _is_number(bias, 100, least=-100)


def _is_whole(value: object, least: int, most: int = _LARGEST_COUNT) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and least <= int(value) <= most


def _is_number(value: float, most: float = sys.float_info.max, least: float = 0) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and least <= value <= most
