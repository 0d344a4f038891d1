"""Gives a file's records. Its first bytes choose the container, else -format, its name's ending, or how it starts."""

import contextlib
import itertools
import json
import re
import types
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from reloom.data.examples import Document, document
from reloom.data.notes import Notes
from reloom.data.options import DataOptions
from reloom.data.readers import files, transcripts
from reloom.data.readers.files import UNDECODABLE, Report, Table, TextFile
from reloom.data.readers.schemas import MESSAGES, is_one_of, match, scene_keys, select
from reloom.data.readers.tables import csv_grid, find_grid, tab_grid
from reloom.data.readers.turns import exchange, is_turn, turn_keys
from reloom.data.readers.values import (
    DECODER,
    MAX_DEPTH,
    TOO_DEEP,
    Record,
    WholeFile,
    is_too_deep,
    records_in,
    transposed,
)
from reloom.data.sources import Source

_PARQUET, _ARROW, _ZIP = b"PAR1\x15", (b"ARROW1\0\0", b"\xff\xff\xff\xff"), b"PK\x03\x04"
_PROSE_AND_CODE = "md rst tex html css c h cc cpp hpp go java js php py rb rs sh sql asm mk"
FORMATS = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".yaml": "yaml", ".yml": "yaml"}
FORMATS |= {f".{ending}": "text" for ending in _PROSE_AND_CODE.split()}
_JSON_START = re.compile(r'\s*(\[\s*){0,2}\{\s*"(?:[^"\\\n]|\\.)*+"\s*:')
_ARRAY_START = re.compile(r"\s*\[(?=\s*[{\[\]\"])")
_BETWEEN_RECORDS = re.compile(r"[\s,]*")

Records = Iterator[tuple[int, Any]]  # Each with the line in which it starts.


def tables(
    source: Source, options: DataOptions, notes: Notes, number: int, advance: Callable[[int], None]
) -> Iterator[Table]:
    """Each is read before the next is asked for. `advance` is told of the bytes that are done."""
    with source.path.open("rb") as raw:
        start = raw.read(16)
    if start.startswith((_PARQUET, *_ARROW)):
        from reloom.data.readers import arrow  # Text should not wait for these libraries to load.

        form = "Parquet" if start.startswith(_PARQUET) else "Arrow"
        records = arrow.records(source.path, source.name, form, advance)
        yield Table(Report(source.name, options, notes, number, "row"), form, enumerate(records, 1))
    elif start.startswith(_ZIP) and _is_workbook(source):
        from reloom.data.readers import workbook

        yield from workbook.sheet_tables(Report(source.name, options, notes, number, "row"), source.path)
        advance(source.path.stat().st_size)
    else:
        yield _text_table(TextFile(source.name, source.path, options, notes, number, advance), source)


def _is_workbook(source: Source) -> bool:
    """A damaged one goes by its name."""
    try:
        with zipfile.ZipFile(source.path) as archive:
            return "xl/workbook.xml" in archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return source.suffix in (".xlsx", ".xlsm")


def _text_table(file: TextFile, source: Source) -> Table:
    form = file.options.format or ("jsonl" if _JSON_START.match(file.head) else FORMATS.get(source.suffix))
    if form in ("jsonl", "yaml"):
        parse = _yaml_values if form == "yaml" else _spread_values if _spans_lines(file.head.lstrip()) else _line_values
        records = _whole(parse(file), file.options.wanted)
        first = list(itertools.islice(records, 1))
        export = transcripts.export_table(file, first[0][1]) if first and type(first[0][1]) is WholeFile else None
        return export or Table(file, "JSON" if form == "jsonl" else "YAML", itertools.chain(first, records))
    if form in ("csv", "pairs"):
        return (csv_grid if form == "csv" else tab_grid)(file).read()
    if form is None and (table := transcripts.log_table(file)):
        return table
    if form is None and (grid := find_grid(file, source.suffix in (".tsv", ".tab"), source.named)):
        return grid.read()
    return Table(file, "text", documents=_documents(file, form == "lines"))


def _documents(file: TextFile, by_line: bool) -> Iterator[Document]:
    hint = " a line" if by_line else "" if file.options.format else " (-format lines makes one of each line)"
    file.choose(f"plain text, one document{hint}")
    if by_line:
        for number, line in file.sound_lines():
            if line.strip():
                yield from document([line])
            else:
                file.tally(number, "Blank lines skipped")
    elif file.head.strip() or not file.head_is_all:
        yield from document(file.decodable())


def _whole(values: Records, wanted: Sequence[str]) -> Records:
    """Only a file's sole value can be a table. Among others, it is a record whose fields are lists."""
    for line, value in itertools.islice(values, 1):
        if not isinstance(value, dict):
            yield line, value
        elif following := list(itertools.islice(values, 1)):
            yield from [(line, value), *following]
        elif not wanted and 2 * sum(key.rstrip().endswith(("?", "？")) for key in value) > len(value):
            yield line, [{"question": question, "answer": answer} for question, answer in value.items()]
        else:
            yield line, _by_column(value, wanted) or WholeFile(value)
    yield from values


def _by_column(table: Record, wanted: Sequence[str]) -> list[Record]:
    """The rows of `{"question": [...], "answer": [...]}`, or of Pandas' `{"question": {"0": ...}, ...}`."""
    if any(is_turn(value) or records_in(value) for value in table.values()) or not (rows := transposed(table)):
        return []
    has_turns = any(is_one_of(key, MESSAGES) and isinstance(cell, list) for key, cell in rows[0].items())
    return rows if has_turns or (select(wanted, tuple(table)) if wanted else match(tuple(table))) else []


def _yaml_values(file: TextFile) -> Records:
    """Built from the parser's events, so that scalars stay text, a list streams, and aliases cannot blow up."""
    import yaml

    blocks = filter(None, file.decodable())
    stream: Any = types.SimpleNamespace(read=lambda _: next(blocks, ""))
    events = yaml.parse(stream, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
    anchors: dict[str, tuple[Any, int]] = {}
    size = 0  # Of the record at hand, with its aliases written out.

    def within() -> Iterator[Any]:
        """The event that starts each item of the list or mapping at hand."""
        return itertools.takewhile(lambda event: isinstance(event, yaml.NodeEvent), events)

    def value(event: Any, depth: int) -> Any:
        nonlocal size
        line, before = event.start_mark.line + 1, size
        if depth > MAX_DEPTH:
            raise file.error(line, f"{TOO_DEEP}. Flatten it.")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise file.error(line, f"*{event.anchor} refers to nothing. Put such a text in quotes.")
            found, more = anchors[event.anchor]
            size += more * (2 if isinstance(found, str) else MAX_DEPTH)  # Each use may also nest it deeper.
        elif isinstance(event, yaml.ScalarEvent):
            found = None if not event.style and event.value in ("", "~", "null") else event.value
            size += len(event.value) + 1
        else:
            found = [value(start, depth + 1) for start in within()]
            size += 1
        if isinstance(event, yaml.MappingStartEvent):
            count, found = len(found) // 2, dict(zip(map(str, found[::2]), found[1::2], strict=True))
            if len(found) < count:
                raise file.error(line, "a key comes twice in this record. Start each record with `- `.")
            found = (found.pop("<<") if isinstance(found.get("<<"), dict) else {}) | found
        if size > files.MAX_LINE:
            raise file.too_long(line)
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            anchors[event.anchor] = found, size - before
        return found

    try:
        for event in (event for event in events if isinstance(event, yaml.NodeEvent)):
            for start in within() if isinstance(event, yaml.SequenceStartEvent) else [event]:
                size = 0
                if (record := value(start, 1)) is not None:
                    yield start.start_mark.line + 1, {"conversation": record} if type(record) is list else record
    except yaml.YAMLError as error:
        line = mark.line + 1 if (mark := getattr(error, "problem_mark", None)) else 1
        cause = getattr(error, "problem", None) or getattr(error, "reason", "")
        raise file.error(line, f"this is not valid YAML ({cause}). Fix it, or give {file.as_text}.") from None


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
        if is_turn(first) and not ("parent" in turn_keys(tuple(first)) or scene_keys(first) or exchange(first)):
            return 0
    return opening.end()


def _line_values(file: TextFile) -> Records:
    for number, line in file.sound_lines():
        if not line or line.isspace():
            file.tally(number, "Blank lines skipped")
        elif is_too_deep(line):
            file.bad(number, TOO_DEEP, "Flatten it")
        else:
            try:
                yield number, DECODER.decode(line.rstrip(", "))
            except json.JSONDecodeError as error:
                file.bad(number, f"this is not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})")


def _spread_values(file: TextFile) -> Records:
    """Records that may span lines. After a fault there is no telling where the next starts, so none is skipped."""
    text, line, ended = next(file.blocks), 1, False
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
            if len(text) - place > files.MAX_LINE:
                raise file.too_long(line) from None
            # The text at hand doubles, so that a long record is not parsed again for every block.
            wanted = min(len(text) - place, files.MAX_LINE - len(text) + place)
            more = "".join(itertools.islice(file.blocks, 1 + wanted // files.BLOCK))
            text, ended, place, counted = text[place:] + more, not more, 0, 0
            continue
        if UNDECODABLE in text[place:end]:
            file.undecodable(line)
        elif is_too_deep(text[place:end]):
            file.bad(line, TOO_DEEP, "Flatten it")
        else:
            yield line, value
        place = end
