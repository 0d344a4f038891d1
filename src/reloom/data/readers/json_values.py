"""Parses JSON records one at a time, from JSON Lines or from a file that is one array."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import Any

from reloom.data.readers.conversations import is_turn
from reloom.data.readers.decoding import UNDECODABLE
from reloom.data.readers.input_file import MAX_LINE, InputFile

MAX_DEPTH = 100
# Numbers keep their spelling. Pandas and Python write a missing value as NaN.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[\[\]{}]', re.DOTALL)
_ARRAY_START = re.compile(r"\s*\[(?=\s*[{\[\]\"])")
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_TOO_DEEP = f"the record is nested more than {MAX_DEPTH} deep"


def looks_like_json(head: str) -> bool:
    return bool(re.match(r'\s*(\[\s*){0,2}\{\s*"(?:[^"\\\n]|\\.)*+"\s*:', head))


def json_values(file: InputFile) -> Iterator[tuple[int, Any]]:
    """Each record, with the line in which it starts."""
    first_line, _, rest = (part.strip() for part in file.head.lstrip().partition("\n"))
    if first_line == "{" or (first_line.startswith("[") and not (rest and _is_whole(first_line))):
        return _spread_values(file)
    return _line_values(file)


def _is_whole(line: str) -> bool:
    try:
        _DECODER.decode(line)
    except (json.JSONDecodeError, RecursionError):
        return False
    return True


def _opening(text: str) -> int:
    """Where the records start, if the file is an array of them. An array of turns is itself one record."""
    if not (opening := _ARRAY_START.match(text)):
        return 0
    with contextlib.suppress(json.JSONDecodeError, RecursionError):
        if is_turn(_DECODER.raw_decode(text[opening.end() :].lstrip())[0]):
            return 0
    return opening.end()


def _line_values(file: InputFile) -> Iterator[tuple[int, Any]]:
    for number, line in file.lines():
        if not line or line.isspace():
            file.tally(number, "Blank lines skipped")
        elif UNDECODABLE in line:
            file.undecodable(number)
        elif _is_too_deep(line):
            file.bad(number, _TOO_DEEP, "Flatten it")
        else:
            try:
                yield number, _DECODER.decode(line.rstrip(", "))
            except json.JSONDecodeError as error:
                file.bad(number, f"this is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})")


def _spread_values(file: InputFile) -> Iterator[tuple[int, Any]]:
    """Records that may span lines. After a fault there is no telling where the next starts, so none is skipped."""
    blocks = (block for _, block in file.blocks())
    text, line, ended = next(blocks), 1, False
    place = _opening(text)
    in_array, counted = place > 0, 0
    while True:
        place = _BETWEEN_RECORDS.match(text, place).end()  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, place), place
        if in_array and text.startswith("]", place):
            in_array, place = False, place + 1
            continue
        if ended and place == len(text) and not in_array:
            return
        try:
            value, end = _DECODER.raw_decode(text, place)
        except RecursionError:
            raise file.error(line, f"{_TOO_DEEP}. Flatten it.") from None
        except json.JSONDecodeError as error:
            # A record that the end of the text at hand cut short fails near that end, or in a string that reaches it.
            if ended or (error.pos < len(text) - 16 and not error.msg.startswith("Unterminated")):
                where = line + text.count("\n", place, error.pos)
                raise file.error(where, f"this is not valid JSON ({error.msg.removesuffix(' at')}). Fix it.") from None
            if len(text) - place > MAX_LINE:
                raise file.too_long(line) from None
            text, ended = _extend(text[place:], blocks)
            place = counted = 0
            continue
        if UNDECODABLE in text[place:end]:
            file.undecodable(line)
        elif _is_too_deep(text[place:end]):
            file.bad(line, _TOO_DEEP, "Flatten it")
        else:
            yield line, value
        place = end


def _extend(text: str, blocks: Iterator[str]) -> tuple[str, bool]:
    """Doubles the text at hand, so that a long record is not parsed again for every block."""
    parts, added = [text], 0
    for block in blocks:
        parts.append(block)
        added += len(block)
        if added >= min(len(text), MAX_LINE - len(text) + 1):
            return "".join(parts), False
    return "".join(parts), True


def _is_too_deep(record: str) -> bool:
    if record.count("[") + record.count("{") <= MAX_DEPTH:
        return False
    depth = 0
    for match in _STRING_OR_BRACKET.finditer(record):
        mark = record[match.start()]
        depth += (mark in "[{") - (mark in "]}")
        if depth > MAX_DEPTH:
            return True
    return False
