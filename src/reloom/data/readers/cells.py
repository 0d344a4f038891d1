"""Splits a table's lines into cells, and works out its delimiter and whether it is quoted."""

import collections
import csv
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from reloom.data.readers.input_file import MAX_LINE

DELIMITERS = {"\t": "tab", ";": "semicolon", ",": "comma", "|": "bar"}  # The earlier wins a tie.
_QUOTED_CELL = re.compile(r'(?:^|(?<=\t))"((?:[^"]|"")*+)"(?=\t|$)', re.MULTILINE)

Split = tuple[int, list[str] | None]  # The line in which it starts, and its cells; None if its quoting is broken.


class Dialect(NamedTuple):
    delimiter: str
    quoted: bool = True
    spaced: bool = False  # Whether a space follows every delimiter.


def split_rows(lines: Iterable[tuple[int, str]], dialect: Dialect) -> Iterator[Split]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    delimiter, quoted, spaced = dialect
    source = iter(lines)
    returned: collections.deque[tuple[int, str]] = collections.deque()
    further: list[tuple[int, str]] = []

    def take() -> tuple[int, str] | None:
        return returned.popleft() if returned else next(source, None)

    def record(line: str) -> Iterator[str]:
        yield line + "\n"
        while item := take():
            further.append(item)
            yield item[1] + "\n"

    for number, line in iter(take, None):
        if not spaced and not (quoted and '"' in line):
            yield number, line.split(delimiter)
            continue
        further.clear()
        try:
            cells = next(csv.reader(record(line), delimiter=delimiter, skipinitialspace=spaced, strict=True))
        except csv.Error:
            cells = None
            returned.extendleft(reversed(further))  # A quote left open must not swallow the rows after it.
        yield number, cells


def is_spreadsheet_quoted(head: str, sure_only: bool) -> bool:
    """Whether the quotation marks in tab-separated text are quoting rather than text.

    A spreadsheet quotes a cell only for a reason, and leaves no quotation mark outside a quoted cell.
    """
    if '"' not in head:
        return False
    cells = _QUOTED_CELL.findall(head)
    rest = _QUOTED_CELL.sub("\0", head)
    if _most_tabs(rest) > _most_tabs(head) and not any('""' in cell for cell in cells):
        return False  # Speech that runs over two whole rows: joining them would make one that is too wide.
    # A cell that holds both a tab and a newline is more likely two stray marks with whole rows between them.
    sure = sum(('""' in cell or "\n" in cell) and not ("\t" in cell and "\n" in cell) for cell in cells)
    sure += sum("\t" in cell and "\n" not in cell for cell in cells) * ("\n\0\n" not in f"\n{rest}\n")
    stray = sum('"' in line for line in rest.split("\n"))
    if sure > stray:
        return True
    if sure_only or stray or not cells or any("\t" in cell for cell in cells):
        return False
    every_text_is_quoted = not re.search(r"[^\W\d]", rest.partition("\n")[2] if len(cells) > 3 else rest)
    return every_text_is_quoted or ("," not in rest and all("," in cell for cell in cells))


def _most_tabs(text: str) -> int:
    return max(line.count("\t") for line in text.split("\n"))
