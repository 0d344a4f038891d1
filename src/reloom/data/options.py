"""What to read and how to tokenize it. Defaults are plain literals, so that gin can write them out."""

import contextlib
import dataclasses
import functools
import io
import re
from collections.abc import Callable, Sequence

from reloom.errors import UserError

FORMATS = ("pairs", "text", "lines", "csv", "jsonl", "yaml")
FEEDBACK = {"dpo": "pairs", "kto": "labels", "grpo": "prompts"}
MIN_LENGTH = 4  # Start, one token of context, the separator and one token of response.
MAX_LENGTH = 2**24  # Positions past this are not exact in float32.
FIXED_PIECES = 262  # Four framing ids, the unknown id, 256 bytes and the space.
_NAMING = {  # The options that name columns or speakers: the pattern of each, and its form in words.
    "columns": ("[^,]+(,[^,]+)?", "CONTEXT,RESPONSE, or one column of plain text"),
    "turns": ("[^,]+,.+", "SPEAKER,TEXT or SPEAKER,TEXT,SCENE"),
    "assistant": (".+", "a speaker's name, or several between commas"),
    "ignore": (".+", "a key, or several between commas"),
    "keep": ("[^=]+=.+", "KEY=VALUE, KEY=VALUE,VALUE or 'KEY>=NUMBER'"),
}


@dataclasses.dataclass(frozen=True)
class DataOptions:
    train: str | Sequence[str] | None = None
    val: str | Sequence[str] | None = None
    max_length: int = 256
    format: str | None = None
    columns: str | None = None
    encoding: str | None = None
    skip_bad_lines: bool = False
    holdout: float = 0.05
    system: str | None = None
    turns: str | None = None
    assistant: str | None = None
    ignore: str | None = None
    keep: str | None = None
    weights: Sequence[float] | None = None
    count_from: int | None = None
    guess: bool = False  # Whether to read an ambiguous file as format 2 did. Only a migrated run sets it.
    feedback: str = ""  # What to read besides good answers, from `FEEDBACK`. The objective sets it, and gin cannot.

    def __post_init__(self) -> None:
        for name, sources in (("train", self.train), ("val", self.val)):
            if sources is not None and not _names_sources(sources):  # Not shown, as a URL may hold a secret.
                raise UserError(f"-{name} (data.{name}) must be a path or a list of paths, each in quotes.")
        if type(self.max_length) is not int or not MIN_LENGTH <= self.max_length <= MAX_LENGTH:
            raise UserError(
                f"-max_length (data.max_length) must be a whole number of at least {MIN_LENGTH} and at most "
                f"{MAX_LENGTH}, not {self.max_length!r}."
            )
        if self.format not in (None, *FORMATS):
            raise UserError(f"-format (data.format) must be one of {', '.join(FORMATS)}, not {self.format!r}.")
        self._check_names()
        if self.encoding is not None:
            try:
                io.TextIOWrapper(io.BytesIO(), encoding=self.encoding)
            except (LookupError, TypeError):
                raise UserError(
                    f"-encoding {self.encoding} is not a known text encoding. Examples: cp1252, cp949, shift_jis."
                ) from None
        for name in ("skip_bad_lines", "guess"):
            if not isinstance(value := getattr(self, name), bool):
                raise UserError(f"data.{name} must be True or False, not {value!r}.")
        if self.count_from is not None and (type(self.count_from) is not int or self.count_from not in (0, 1)):
            raise UserError(f"-count_from (data.count_from) must be 0 or 1, not {self.count_from!r}.")
        if not isinstance(self.holdout, int | float) or not 0 <= self.holdout <= 0.5:
            raise UserError(f"data.holdout must be a share from 0 to 0.5, not {self.holdout!r}.")
        require_system(self.system)
        if self.weights is not None and not _are_weights(self.weights):
            raise UserError(
                f"-weights (data.weights) takes a number above 0 for each source of -train, not {self.weights!r}."
            )

    @property
    def reading(self) -> dict[str, object]:
        """The options that decide which examples a file gives."""
        names = ("format", "encoding", "skip_bad_lines", "count_from", "guess", "feedback", *_NAMING)
        return {name: getattr(self, name) for name in names}

    def listed(self, option: str) -> tuple[str, ...]:
        value = getattr(self, option)
        return tuple(name.strip() for name in value.split(",")) if value else ()

    @property
    def wanted(self) -> tuple[str, ...]:
        """The columns that were asked for."""
        return self.listed("columns") or self.listed("turns")

    @property
    def kept(self) -> dict[str, Callable[[str], bool]]:
        """For each key of -keep, whether it allows a value in lower case."""
        rules: dict[str, list[tuple[str, str]]] = {}
        key, relation = "", "="
        for item in self.listed("keep"):
            if found := re.fullmatch(r"(.+?)\s*([<>]?=)\s*(.*)", item, re.DOTALL):
                key, relation, item = found.groups()
            rules.setdefault(key, []).append((relation, item.casefold()))
        return {key: functools.partial(_is_allowed, allowed) for key, allowed in rules.items()}

    def _check_names(self) -> None:
        for option, (pattern, form) in _NAMING.items():
            if (value := getattr(self, option)) is None:
                continue
            if not isinstance(value, str) or not all(self.listed(option)) or not re.fullmatch(pattern, value):
                raise UserError(f"-{option} (data.{option}) takes {form}, not {value!r}.")
            if self.format in ("text", "lines"):
                raise UserError(f"-format {self.format} has no columns. Leave out -{option} or -format.")
        if self.columns and self.turns:
            raise UserError("-columns and -turns both name the columns to read. Leave out one of them.")


@dataclasses.dataclass(frozen=True)
class TokenizerOptions:
    vocab_size: int = 2048
    kind: str = "bpe"
    model: str | None = None
    symbols: dict[str, str] | None = None
    seed: int = 0
    label_pieces: bool = False  # Whether each of a model's choices is one more piece.

    def __post_init__(self) -> None:
        if self.kind not in ("bpe", "unigram"):
            raise UserError(f"tokenizer.kind must be 'bpe' or 'unigram', not {self.kind!r}.")
        if self.model is not None and not (isinstance(self.model, str) and self.model):
            raise UserError("-tokenizer (tokenizer.model) must be one path or URL, in quotes.")
        if self.symbols is not None and not _are_symbols(self.symbols):
            raise UserError(
                "tokenizer.symbols must map symbols without spaces to the text they stand for, "
                f"as in {{'/n': '\\n', '/b': '/b'}}, not {self.symbols!r}."
            )
        if type(self.seed) is not int or not 0 <= self.seed < 2**32 - 1:
            raise UserError(f"tokenizer.seed must be a whole number from 0 to {2**32 - 2}, not {self.seed!r}.")
        if not isinstance(self.label_pieces, bool):
            raise UserError(f"tokenizer.label_pieces must be True or False, not {self.label_pieces!r}.")
        if type(self.vocab_size) is not int:
            raise UserError(f"-vocab_size (tokenizer.vocab_size) must be a whole number, not {self.vocab_size!r}.")
        if self.model is None and self.vocab_size < self.smallest_vocab_size:
            raise UserError(
                f"-vocab_size {self.vocab_size} is too small: the minimum is {self.smallest_vocab_size}, "
                "for the 256 bytes, the space and the special ids."
            )

    @property
    def smallest_vocab_size(self) -> int:
        return FIXED_PIECES + len(self.symbols or {})


def _is_allowed(rules: list[tuple[str, str]], value: str) -> bool:
    """It must be one of the values given, if any are, and lie within the bounds."""

    def holds(relation: str, other: str) -> bool:
        with contextlib.suppress(ValueError):
            one, two = float(value), float(other)
            if relation != "=" or "." in value + other:  # Long ids that differ may be the same float.
                return one >= two if relation == ">=" else one <= two if relation == "<=" else one == two
        return relation == "=" and value == other

    listed = [holds(*rule) for rule in rules if rule[0] == "="]
    return any(listed or [True]) and all(holds(*rule) for rule in rules if rule[0] != "=")


def require_system(system: object) -> None:
    if system is not None and not (isinstance(system, str) and not any("\ud800" <= c <= "\udfff" for c in system)):
        raise UserError(f"-system (data.system) must be text in UTF-8, not {system!r}.")


def _names_sources(sources: object) -> bool:
    names = [sources] if isinstance(sources, str) else sources
    return isinstance(names, list | tuple) and bool(names) and all(isinstance(name, str) and name for name in names)


def _are_weights(weights: object) -> bool:
    numbers = weights if isinstance(weights, list | tuple) else ()
    return bool(numbers) and all(type(weight) in (int, float) and 0 < weight < 1e300 for weight in numbers)


def _are_symbols(symbols: object) -> bool:
    return isinstance(symbols, dict) and all(
        isinstance(symbol, str) and isinstance(text, str) and text and symbol.split() == [symbol]
        for symbol, text in symbols.items()
    )
