"""What a table's first rows suggest when no known name settles it: headers, ids, and speakers."""

import itertools
import re
from typing import NamedTuple

HEADING = re.compile(r"\s*([^\W\d][\w.]{0,60}(?<!\.)([ -]\w{1,20}){0,2})?\s*")  # As programs write them.
NAME = re.compile(r"\s*[^\W\d]{1,20}([ -]\(?[^\W\d]{1,20}\)?){0,2}[:\s]*")
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,:/ T-]*((?<=:\d\d)\+\d\d:?\d\d|(?<=\.\d{3})\d*\+\d\d:?\d\d|Z|UTC|[AP]M)?\s*")
_CODE = re.compile(r"\s*([A-Za-z]{1,12}[-_]?\d[\d_-]*|(?=.*\d)[\da-fA-F-]{8,})\s*")  # L1045, or a hash.
_TELLING_ROWS = 20  # Fewer may repeat or count up by chance.


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def column(rows: list[Row], place: int) -> list[str]:
    """The cells that have something in them."""
    return [row.cells[place] for row in rows if place < len(row.cells) and row.cells[place].strip()]


def is_numeric(cells: list[str]) -> bool:
    """Dates and times count."""
    return bool(cells) and all(map(_NUMBER.fullmatch, cells))


def are_ids(cells: list[str]) -> bool:
    return is_numeric(cells) or (len(cells) > 2 and all(map(_CODE.fullmatch, cells)))


def counts_up(cells: list[str], at_least: int = _TELLING_ROWS) -> bool:
    if len(cells) < at_least or not all(cell.strip().isdecimal() and len(cell) < 20 for cell in cells):
        return False
    return all(before < after for before, after in itertools.pairwise(map(int, cells)))


def are_labels(cells: list[str]) -> bool:
    """A few short names, over and over."""
    return len(cells) >= _TELLING_ROWS and len(set(cells)) <= len(cells) / 8 and all(map(NAME.fullmatch, cells))


def stands_out(rows: list[Row]) -> bool:
    """Whether the first row is all short names, and hardly any other row is."""
    first, *others = (all(map(NAME.fullmatch, filter(str.strip, row.cells))) for row in rows)
    return first and sum(others) <= len(others) / 10


def is_numbered_header(rows: list[Row]) -> bool:
    """Pandas heads columns that have no names with 0, 1 and so on."""
    if len(rows) < 2 or len(rows[0].cells) < 2:
        return False
    cells = rows[0].cells[not rows[0].cells[0] :]
    numbered = cells == [str(place) for place in range(len(cells))]
    return numbered and not all(is_numeric(column(rows[1:], place)) for place in range(len(rows[0].cells)))


def unknown_header(rows: list[Row]) -> Row | None:
    """A first row of short names shows itself by having a word above a column of numbers."""
    if is_numbered_header(rows):
        return Row(rows[0].line, [""] * len(rows[0].cells))  # As names, its numbers would clash with those of -columns.
    if len(rows) < 3 or len(rows[0].cells) < 3:
        return None
    if not all(NAME.fullmatch(cell) or cell.strip() in ("", "#", "No.") for cell in rows[0].cells):
        return None
    return rows[0] if any(is_numeric(column(rows[1:], i)) for i in range(len(rows[0].cells))) else None


def with_row_names_headed(rows: list[Row]) -> list[Row]:
    """R numbers the rows but gives the numbers no heading, so its header lies one cell to the left."""
    header, *body = rows or [Row(1, [])]
    shifted = len(header.cells) > 1 and all(len(row.cells) == len(header.cells) + 1 for row in body)
    if shifted and counts_up(column(body, 0), at_least=2):
        return [Row(header.line, ["", *header.cells]), *body]
    return rows
