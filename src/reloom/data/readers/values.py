"""The values in a record: as text, as JSON that a string holds, and as further records."""

import ast
import contextlib
import json
import re
from typing import Any

MAX_DEPTH = 100
TOO_DEEP = f"the record is nested more than {MAX_DEPTH} deep"
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_OPENS = re.compile(r" *[\[{]\s*[\[\]{}(\"']")
# NumPy writes `array([...], dtype=object)`, or items with no comma between them.
_NUMPY = re.compile(
    r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|[\]}])(\s++(?=['"\[{]|array\())?|array(?=\()|,\s*+dtype=\w+"""
)
_DIGIT = re.compile(r"\d")
_GOOD = "true good chosen desirable correct thumbsup like liked upvote upvoted helpful approved accepted 👍 ✅"
_BAD = "false bad poor rejected undesirable incorrect wrong thumbsdown dislike disliked downvote downvoted 👎 ❌"
VERDICTS = dict.fromkeys(_GOOD.split(), True) | dict.fromkeys([*_BAD.split(), "unhelpful", "nothelpful"], False)
SIDES = dict.fromkeys(("1", "+1", "yes", "y", "up", "positive", "pass"), True)  # These may as well be two classes.
SIDES |= dict.fromkeys(("0", "-1", "no", "n", "down", "negative", "fail"), False)
_ORNAMENT = re.compile("[ _:\ufe0f\U0001f3fb-\U0001f3ff]|(?<=\\w)-")

Record = dict[str, Any]


class BadRecordError(Exception):
    """Its arguments are the problem and, perhaps, the remedy."""


class WholeFile(dict[str, Any]):
    """A file's only value. A list in it holds the file's records, and not the turns of one."""


class Number(str):
    """A JSON number, which keeps its spelling when it is read as text."""


class Unreadable(str):
    """Stands for a value that has no text, such as an image. Only a record that uses it is bad."""

    why: tuple[str, ...]  # The problem and the remedy.

    def __new__(cls, *why: str) -> "Unreadable":
        self = super().__new__(cls, "\udfff")  # No valid text holds this, so no fast path takes it for text.
        self.why = why
        return self


# Pandas and Python write a missing value as NaN.
DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=lambda _: None, strict=False)


def as_text(value: Any, key: str) -> str:
    if isinstance(value, str):
        if not (value.isascii() or is_unicode(value)):
            if isinstance(value, Unreadable):
                raise BadRecordError(f"'{key}' {value.why[0]}", *value.why[1:])
            raise BadRecordError(f"'{key}' holds half of a surrogate pair, which is no character")
        return str(value)
    if isinstance(value, list | dict):
        step = next(iter(value), "KEY") if isinstance(value, dict) else 0
        raise BadRecordError(f"'{key}' is not text", f"Point -columns at text, as in {key}.{step}")
    return "" if value is None else json.dumps(value)


def is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def as_number(value: Any) -> float | None:
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        return float(value)
    return None


def spelling(value: Any) -> str:
    """A label as it is compared. Pandas writes 1 as 1.0."""
    text = "" if value is None or isinstance(value, list | dict) else str(value).strip().casefold()
    return text[:-2] if text.endswith(".0") and text[:-2].lstrip("-").isdecimal() else text


def bare(value: Any) -> str:
    return _ORNAMENT.sub("", spelling(value)[:40])


def truth(value: Any) -> bool | None:
    """None for a value that says neither yes nor no."""
    return VERDICTS.get(word := bare(value), SIDES.get(word))


def decoded(value: Any) -> Any:
    """The list or object that a string spells, in JSON or as Pandas writes it in a cell. Else the value itself."""
    if type(value) is str and _OPENS.match(value) and not is_too_deep(value):
        with contextlib.suppress(ValueError):
            return DECODER.decode(value)
        with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            if "'" in value[:200]:
                python = _NUMPY.sub(lambda found: f"{found[1]}," if found[2] else found[1] or "", value.strip())
                return DECODER.decode(json.dumps(ast.literal_eval(python)))
    return value


def with_numbers(value: Any) -> Any:
    """As `json.loads` would have given it."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_numbers(item) for item in value]
    if isinstance(value, Number):
        with contextlib.suppress(ValueError):  # Python refuses an integer of thousands of digits.
            return json.loads(value)
    return value


def records_in(value: Any) -> list[Any]:
    """The records of a list, or of an object whose keys are their ids. Empty for any other value."""
    if isinstance(value, dict) and all(isinstance(item, dict) for item in value.values()):
        return list(value.values()) if 2 * sum(bool(_DIGIT.search(key)) for key in value) > len(value) else []
    return value if isinstance(value, list) and value and isinstance(value[0], dict) else []


def transposed(columns: Record) -> list[Record]:
    """The records of an object that has a cell of each under each key, as `datasets` and Pandas write. Else none."""
    cells = [dict(enumerate(column)) if isinstance(column, list) else column for column in columns.values()]
    if not cells or not all(isinstance(column, dict) and column.keys() == cells[0].keys() for column in cells):
        return []
    return [{key: column[row] for key, column in zip(columns, cells, strict=True)} for row in cells[0]]


def holds_text(value: Any, text: str) -> bool:
    """Whether any string in the value has the text in it."""
    if isinstance(value, list | dict):
        return any(holds_text(item, text) for item in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and text.strip() in value


def are_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and not any(isinstance(item, list | dict) for item in value[:100])


def is_too_deep(record: str) -> bool:
    if record.count("[") + record.count("{") <= MAX_DEPTH:
        return False
    depth = 0
    for match in _STRING_OR_BRACKET.finditer(record):
        mark = record[match.start()]
        depth += (mark in "[{") - (mark in "]}")
        if depth > MAX_DEPTH:
            return True
    return False
