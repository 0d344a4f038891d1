"""The sheets of an Excel workbook as tables, with each cell as text."""

import contextlib
import datetime
import decimal
import functools
import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import openpyxl

from reloom.data.folders import kind_of
from reloom.data.readers.files import Report, Table, require_modest_expansion
from reloom.data.readers.tables import Grid
from reloom.data.readers.values import Unreadable
from reloom.errors import UserError

_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")  # XML cannot hold these characters.
_SPLIT = re.compile(r"[a-z]+([ _-]?(set|data|split))?", re.IGNORECASE)  # `Test set`, but not `Blood test`.
_START_ROWS = 1000
_LITERAL = r"""(?:"[^"]*"|\\.|[_*].|\[[^]]*\]|[^0#?.,"\\_*\[@/A-Za-z])*"""
_NUMBER_FORMAT = re.compile(rf"({_LITERAL})([#,]*[0,]*0|[#,]*#)(?:\.(0*)(#*))?({_LITERAL})")
_LITERAL_PART = re.compile(r'"([^"]*)"|\\(.)|[_*].|\[\$([^]-]*)[^]]*\]|\[[^]]*\]')
_SHOWN_DIGITS = 15

_Rows = Iterator[tuple[int, list[str]]]


def sheet_tables(file: Report, path: Path) -> Iterator[Table]:
    """Each sheet is a table. Beside sheets with a known header, one without is more likely a cover or notes."""
    with contextlib.ExitStack() as files:
        tables = []
        for title, is_hidden, rows in _sheets(file, path, files):
            if is_hidden:
                file.choose(f"the hidden sheet {title!r} is left out")
                continue
            start = list(itertools.islice(rows, _START_ROWS))
            if (table := Grid(file.part(f"sheet {title!r}"), start)).rows:
                tables.append((title, table, itertools.chain(start, rows)))
            elif any(cells for _, cells in rows):
                raise UserError(f"{table.file.name} starts with {_START_ROWS:,} empty rows or more. Delete them.")
        has_header = any(table.header for _, table, _ in tables)
        has_splits = any(kind_of(title) == "train" and _SPLIT.fullmatch(title) for title, _, _ in tables)
        for title, table, rows in tables:
            if has_splits and kind_of(title) not in (None, "train") and _SPLIT.fullmatch(title):
                file.choose(f"the sheet {title!r} is left out, as only the train split trains (save it apart for -val)")
            elif table.header or not has_header:
                yield table.table(rows, f"sheet {title!r}")
            else:
                file.choose(f"the sheet {title!r} is left out, as it lacks the known header that another has")


def _sheets(file: Report, path: Path, files: contextlib.ExitStack) -> list[tuple[str, bool, _Rows]]:
    """Rows are read one by one, but a workbook's table of shared texts is held whole."""

    @functools.cache
    def book(with_values: bool) -> Any:
        """openpyxl gives either formulas or their results."""
        data = files.enter_context(path.open("rb"))  # By path, it would insist on the name's ending.
        with warnings.catch_warnings(action="ignore"):  # They are of what would be lost in saving.
            return openpyxl.load_workbook(data, read_only=True, data_only=with_values, keep_links=False)

    with _explaining_damage(file.name):
        with zipfile.ZipFile(path) as archive:  # No member reads as more than its stated size.
            size = sum(member.file_size for member in archive.infolist())
        require_modest_expansion(file.name, path.stat().st_size, size, "save it as CSV")
        return [
            (sheet.title, sheet.sheet_state != "visible", _rows(file, sheet, lambda title: book(True)[title]))
            for sheet in book(False).worksheets
        ]


@contextlib.contextmanager
def _explaining_damage(name: str) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError, PermissionError):
        raise
    except Exception as error:  # openpyxl lets through whatever its zip and XML parsers and its own lookups raise.
        cause = str(error).strip().partition("\n")[0][:200] or type(error).__name__
        raise UserError(f"{name} is damaged or cut short ({cause}). Save it again from the spreadsheet.") from None


def _cells(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # Some writers state a wrong size, which would cut the table short.
    rows = sheet.iter_rows()
    while True:
        with warnings.catch_warnings(action="ignore"):
            block = list(itertools.islice(rows, 64))
        if not block:
            return
        yield from block


def _rows(file: Report, sheet: Any, with_values: Callable[[str], Any]) -> _Rows:
    results = None  # A second reading, begun at the first formula.
    with _explaining_damage(file.name):
        for number, cells in enumerate(_cells(sheet), 1):
            computed = cells
            if any(cell.data_type == "f" for cell in cells):
                results = results or enumerate(_cells(with_values(sheet.title)), 1)
                computed = next(found for place, found in results if place == number)
            row = [_text(file, cell, written.data_type == "f") for written, cell in zip(cells, computed, strict=True)]
            while row and not row[-1]:
                row.pop()
            yield number, row


def _text(file: Report, cell: Any, is_formula: bool) -> str:
    value = cell.value
    if value is None and is_formula and cell.data_type == "n":  # An empty text as a result has another type.
        return Unreadable("is a formula with no saved result", "Open the file in a spreadsheet and save it")
    if value is None:
        return ""
    if cell.data_type == "e":
        return Unreadable(f"holds the error {value}")
    if isinstance(value, str):
        text = _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), value)
        return text.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        file.choose("dates and times are read in ISO form, such as 2024-03-01 07:10")
        return _iso_form(value, cell.number_format)
    if (shown := _as_shown(value, cell.number_format)) is None:
        file.choose("numbers in a fractional, scientific or custom format are read as plain numbers")
    return shown or str(_as_shown(value, "General"))


def _iso_form(value: datetime.date | datetime.time | datetime.timedelta, form: str) -> str:
    """How a sheet shows a date depends on the computer that opens it."""
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and "h" not in form.lower():
        return str(value.date())
    return str(value) if "ss" in form.lower() else str(value).removesuffix(":00")


def _as_shown(value: float, form: str) -> str | None:
    """A cell stores 0.15 where its author sees 15%. None if its format is of no common kind."""
    exact = decimal.Decimal(value if isinstance(value, int) else f"{value:.{_SHOWN_DIGITS}g}")
    sections = form.split(";")
    has_own_sign = value < 0 and len(sections) > 1
    match = _NUMBER_FORMAT.fullmatch(sections[has_own_sign])
    if not match or re.search(r"\[[<>=]", form):
        return f"{exact:f}" if form.lower() in ("general", "@", "") else None
    before, whole, decimals, optional, after = match.groups("")
    is_percentage = "%" in _LITERAL_PART.sub("", before + after)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        digits = f"{abs(exact) * (100 if is_percentage else 1):{',' * (',' in whole)}.{len(decimals + optional)}f}"
    integer, _, fraction = digits.partition(".")
    fraction = fraction.rstrip("0").ljust(len(decimals), "0")
    before, after = (_LITERAL_PART.sub(r"\1\2\3", part) for part in (before, after))
    sign = "-" * (value < 0 and not has_own_sign)
    return f"{sign}{before}{integer.zfill(whole.count('0'))}{'.' * bool(fraction)}{fraction}{after}".strip()
