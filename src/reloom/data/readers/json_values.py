"""Parses JSON records one at a time, from JSON Lines or from a file that is one array."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from reloom.data.readers.decoding import UNDECODABLE
from reloom.data.readers.input_file import MAX_LINE, InputFile
from reloom.data.readers.layout import recognise, select
from reloom.data.readers.turns import is_turn, turn_keys
from reloom.data.readers.values import DECODER, TOO_DEEP, Record, WholeFile, is_too_deep, records_in

_ARRAY_START = re.compile(r"\s*\[(?=\s*[{\[\]\"])")
_BETWEEN_RECORDS = re.compile(r"[\s,]*")


def looks_like_json(head: str) -> bool:
    return bool(re.match(r'\s*(\[\s*){0,2}\{\s*"(?:[^"\\\n]|\\.)*+"\s*:', head))


def json_records(file: InputFile) -> Iterator[tuple[int, Any]]:
    """Each record, with the line in which it starts."""
    values = _spread_values(file) if _spans_lines(file.head.lstrip()) else _line_values(file)
    for line, value in itertools.islice(values, 1):
        # Only a file's sole value can be a table. Among others, it is a record whose fields are lists.
        if not isinstance(value, dict) or not any(isinstance(item, list | dict) for item in value.values()):
            yield line, value
        elif following := list(itertools.islice(values, 1)):
            yield from [(line, value), *following]
        else:
            yield line, _by_column(value, file.options.wanted) or WholeFile(value)
    yield from values


def _by_column(table: Record, wanted: tuple[str, ...]) -> list[Record] | None:
    """The rows of `{"question": [...], "answer": [...]}`, or of Pandas' `{"question": {"0": ...}, ...}`."""
    layout = select(wanted, tuple(table)) if wanted else recognise(tuple(table))
    columns = [dict(enumerate(cells)) if isinstance(cells, list) else cells for cells in table.values()]
    if not all(isinstance(cells, dict) and cells.keys() == columns[0].keys() for cells in columns):
        return None
    if not layout or any(map(is_turn, table.values())) or any(map(records_in, table.values())):
        return None
    if not (layout.text or (layout.conversations and all(isinstance(cell, list) for cell in columns[0].values()))):
        return None
    return [{name: cells[row] for name, cells in zip(table, columns, strict=True)} for row in columns[0]]


def _spans_lines(head: str) -> bool:
    """A first line that is cut short is more likely a fault of JSON Lines if the next line does not mend it."""
    first_line, _, rest = (part.strip() for part in head.partition("\n"))
    try:
        end = DECODER.raw_decode(head)[1]
    except json.JSONDecodeError as error:
        return first_line.startswith("[") or first_line.endswith(("[", "{")) or head.count("\n", 0, error.pos) > 1
    except RecursionError:
        return first_line.startswith("[")
    return "\n" in head[:end] or (first_line.startswith("[") and not (rest and end == len(first_line)))


def _opening(text: str) -> int:
    """Where the records start, if the file is an array of them. An array of turns is itself one record."""
    if not (opening := _ARRAY_START.match(text)):
        return 0
    with contextlib.suppress(json.JSONDecodeError, RecursionError):
        first = DECODER.raw_decode(text[opening.end() :].lstrip())[0]
        if is_turn(first) and "parent" not in turn_keys(tuple(first)) and not recognise(tuple(first)).context:
            return 0
    return opening.end()


def _line_values(file: InputFile) -> Iterator[tuple[int, Any]]:
    for number, line in file.lines():
        if not line or line.isspace():
            file.tally(number, "Blank lines skipped")
        elif UNDECODABLE in line:
            file.undecodable(number)
        elif is_too_deep(line):
            file.bad(number, TOO_DEEP, "Flatten it")
        else:
            try:
                yield number, DECODER.decode(line.rstrip(", "))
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
            value, end = DECODER.raw_decode(text, place)
        except RecursionError:
            raise file.error(line, f"{TOO_DEEP}. Flatten it.") from None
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
        elif is_too_deep(text[place:end]):
            file.bad(line, TOO_DEEP, "Flatten it")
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
