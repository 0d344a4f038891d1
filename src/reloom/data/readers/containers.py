"""Chooses a file's container: by its first bytes, else by -format, by its name's ending, or by how it starts."""

from collections.abc import Callable, Iterator

from reloom.data.examples import Example
from reloom.data.notes import Notes
from reloom.data.options import DataOptions
from reloom.data.readers.cells import DELIMITERS
from reloom.data.readers.decoding import open_text
from reloom.data.readers.delimited import TextTable, csv_table, tab_table
from reloom.data.readers.file_report import FileReport
from reloom.data.readers.input_file import InputFile
from reloom.data.readers.json_values import json_records, looks_like_json
from reloom.data.readers.mapping import map_records
from reloom.data.readers.text import read_lines, read_text
from reloom.data.sources import Source

_PARQUET, _ARROW, _ZIP = b"PAR1\x15", (b"ARROW1\0\0", b"\xff\xff\xff\xff"), b"PK\x03\x04"
_TEXT: dict[str, Callable[[InputFile], Iterator[Example]]] = {
    "jsonl": lambda file: map_records(file, json_records(file), "JSON"),
    "csv": lambda file: csv_table(file).read(),
    "pairs": lambda file: tab_table(file).read(),
    "lines": read_lines,
    "text": read_text,
}
_PROSE_AND_CODE = "md rst tex html css c h cc cpp hpp go java js php py rb rs sh sql asm mk"
_BY_SUFFIX = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
_BY_SUFFIX |= {f".{ending}": "text" for ending in _PROSE_AND_CODE.split()}
_LONGEST_LONE_PAIR = 2000  # A file of one longer line is a book, even if it has a tab.


def read_source(
    source: Source, options: DataOptions, notes: Notes, number: int, advance: Callable[[int], None]
) -> Iterator[Example]:
    """`number` is the file's place among those read, and `advance` is told of the bytes that are done."""
    with source.path.open("rb") as raw:
        start = raw.read(16)
    if start.startswith((_PARQUET, *_ARROW)):
        from reloom.data.readers import arrow  # Text should not wait for these libraries to load.

        read, kind = (
            (arrow.parquet_records, "Parquet") if start.startswith(_PARQUET) else (arrow.arrow_records, "Arrow")
        )
        records = enumerate(read(source.path, source.name, advance), 1)
        yield from map_records(FileReport(source.name, options, notes, number, "row"), records, kind)
        return
    if start.startswith(_ZIP):
        from reloom.data.readers.workbook import is_workbook, read_workbook

        if is_workbook(source.path, source.suffix):
            yield from read_workbook(FileReport(source.name, options, notes, number, "row"), source.path)
            advance(source.path.stat().st_size)
            return
    with open_text(source, options.encoding, advance) as text:
        file = InputFile(source.name, text, options, notes, number)
        if form := options.format or ("jsonl" if looks_like_json(file.head) else _BY_SUFFIX.get(source.suffix)):
            yield from _TEXT[form](file)
        else:
            table = _find_table(file, source.suffix in (".tsv", ".tab"))
            yield from table.read() if table else read_text(file)


def _find_table(file: InputFile, named_as_table: bool) -> TextTable | None:
    lines = [line.strip() for line in file.head.split("\n", 2000)[:2000] if line.strip()]
    if len(lines) == 1 and len(lines[0]) > _LONGEST_LONE_PAIR and not (named_as_table or file.options.wanted):
        return None
    tabs = tab_table(file)
    # Indenting is not separating, so a row counts only if it has two cells with something in them.
    paired = sum(row.filled > 1 for row in tabs.rows)
    # In doubt it is a table: a wrong table stops with a message, whereas a wrong document would train.
    headed = tabs.header is not None and tabs.header[0].filled > 1
    if (headed and paired > 1) or (paired and paired >= len(tabs.rows) * (0.5 if paired < 3 else 0.3)):
        return tabs
    other = csv_table(file)
    if other.regularity >= 0.5 and other.header and other.header[0].filled > 1:
        return other
    regular = other.regularity >= 0.9 and len(other.rows) > 2
    if file.options.wanted or (named_as_table and regular):
        return other
    if named_as_table:
        return tabs
    if regular:
        separator = DELIMITERS[other.dialect.delimiter]
        file.choose(f"it may be a {separator}-separated table without a header; if so, give -format csv")
    return None
