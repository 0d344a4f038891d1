"""Chooses a file's reader: by -format, else by its name's ending, else by how it starts."""

from collections.abc import Iterator

from reloom.data.examples import Example
from reloom.data.readers.cells import DELIMITERS
from reloom.data.readers.input_file import InputFile
from reloom.data.readers.json_values import looks_like_json
from reloom.data.readers.records import RecordReader
from reloom.data.readers.table import Table, csv_table, tab_table
from reloom.data.readers.text import read_lines, read_text

_PROSE_AND_CODE = "md rst tex html css c h cc cpp hpp go java js php py rb rs sh sql asm mk"
_BY_SUFFIX = {".csv": "csv", ".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl"}
_BY_SUFFIX |= {f".{ending}": "text" for ending in _PROSE_AND_CODE.split()}
_LONGEST_LONE_PAIR = 2000  # A file of one longer line is a book, even if it has a tab.


def read_file(file: InputFile, suffix: str) -> Iterator[Example]:
    form = file.options.format or ("jsonl" if looks_like_json(file.head) else _BY_SUFFIX.get(suffix))
    if form == "jsonl":
        return RecordReader(file).read()
    if form == "lines":
        return read_lines(file)
    if form == "csv":
        return csv_table(file).read()
    if form == "pairs":
        return tab_table(file).read()
    table = None if form == "text" else _find_table(file, suffix in (".tsv", ".tab"))
    return table.read() if table else read_text(file)


def _find_table(file: InputFile, named_as_table: bool) -> Table | None:
    lines = [line.strip() for line in file.head.split("\n", 2000)[:2000] if line.strip()]
    if len(lines) == 1 and len(lines[0]) > _LONGEST_LONE_PAIR and not (named_as_table or file.options.columns):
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
    if file.options.columns or (named_as_table and regular):
        return other
    if named_as_table:
        return tabs
    if regular:
        separator = DELIMITERS[other.dialect.delimiter]
        file.choose(f"it may be a {separator}-separated table without a header; if so, give -format csv")
    return None
