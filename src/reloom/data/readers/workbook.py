"""The rows of an Excel workbook's sheets, with each cell as text."""

import contextlib
import datetime
import decimal
import itertools
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import openpyxl
from openpyxl.cell.read_only import EMPTY_CELL

from reloom.data.readers.decoding import FREE_EXPANSION_BYTES, MAX_EXPANSION
from reloom.errors import UserError

_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")  # XML cannot hold these characters.
_LITERAL = r"""(?:"[^"]*"|\\.|[_*].|\[[^]]*\]|[^0#?.,"\\_*\[@/A-Za-z])*"""
_NUMBER_FORMAT = re.compile(rf"({_LITERAL})([#,]*[0,]*0|[#,]*#)(?:\.(0*)(#*))?({_LITERAL})")
_LITERAL_PART = re.compile(r'"([^"]*)"|\\(.)|[_*].|\[\$([^]-]*)[^]]*\]|\[[^]]*\]')
_SHOWN_DIGITS = 15


class SheetRow(NamedTuple):
    number: int
    cells: list[str]  # Without the empty ones at its end.
    faults: dict[int, str]  # By column from 0: why a cell has no text to learn.
    remarks: dict[int, str]  # By column from 0: how a cell's text differs from what the sheet shows.


class Sheet(NamedTuple):
    title: str
    is_hidden: bool
    rows: Iterator[SheetRow]  # To be read before the next sheet is asked for.


def workbook_sheets(path: Path, name: str) -> Iterator[Sheet]:
    """Rows are read one by one, but a workbook's table of shared texts is held whole."""
    with contextlib.ExitStack() as stack, _explaining_damage(name):
        with zipfile.ZipFile(path) as archive:  # No member reads as more than its stated size.
            size = sum(member.file_size for member in archive.infolist())
        if size > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * path.stat().st_size):
            raise UserError(
                f"{name} expands more than {MAX_EXPANSION} times, the limit for a compressed file. "
                "If it really is your data, save it as CSV."
            )
        books: dict[bool, Any] = {}

        def book(with_values: bool) -> Any:
            """openpyxl gives either formulas or their results."""
            if with_values not in books:
                file = stack.enter_context(path.open("rb"))  # By path, it would insist on the name's ending.
                with warnings.catch_warnings(action="ignore"):  # They are of what would be lost in saving.
                    books[with_values] = openpyxl.load_workbook(
                        file, read_only=True, data_only=with_values, keep_links=False
                    )
            return books[with_values]

        for sheet in book(False).worksheets:
            rows = _rows(sheet, lambda title: book(True)[title], name)
            yield Sheet(sheet.title, sheet.sheet_state != "visible", rows)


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


def _rows(sheet: Any, with_values: Callable[[str], Any], name: str) -> Iterator[SheetRow]:
    results = None  # A second reading, begun at the first formula.
    with _explaining_damage(name):
        for number, cells in enumerate(_cells(sheet), 1):
            row, computed = SheetRow(number, [], {}, {}), cells
            if any(cell.data_type == "f" for cell in cells):
                results = results or enumerate(_cells(with_values(sheet.title)), 1)
                computed = next(found for place, found in results if place == number)
            for column, (written, cell) in enumerate(zip(cells, computed, strict=True)):
                text, remark = ("", None) if cell is EMPTY_CELL else _text(cell)
                if cell.data_type == "e":
                    row.faults[column] = f"cell {cell.coordinate} holds the error {text}"
                elif written.data_type == "f" and cell.value is None and cell.data_type == "n":
                    text = written.value if isinstance(written.value, str) else "="
                    row.faults[column] = (
                        f"cell {cell.coordinate} is a formula with no saved result. "
                        "A spreadsheet program computes it when it saves the file"
                    )
                if remark:
                    row.remarks[column] = remark
                row.cells.append(text)
            while row.cells and not row.cells[-1]:
                row.cells.pop()
            yield row


def _text(cell: Any) -> tuple[str, str | None]:
    value = cell.value
    if value is None:
        return "", None
    if isinstance(value, str):
        text = _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), value)
        return text.replace("\r\n", "\n").replace("\r", "\n"), None
    if isinstance(value, bool):
        return str(value).upper(), None
    if isinstance(value, int | float):
        return _number(value, cell.number_format or "General")
    return _moment(value, cell.number_format.lower()), "Dates and times written in ISO form"


def _moment(value: datetime.date | datetime.time | datetime.timedelta, form: str) -> str:
    """How a sheet shows a date depends on the computer that opens it."""
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and "h" not in form:
        return str(value.date())
    return str(value) if "ss" in form else str(value).removesuffix(":00")


def _number(value: float, form: str) -> tuple[str, str | None]:
    """As the sheet shows it, with its percent sign, currency, leading zeros and decimals."""
    exact = decimal.Decimal(value if isinstance(value, int) else f"{value:.{_SHOWN_DIGITS}g}")
    sections = form.split(";")
    has_own_sign = value < 0 and len(sections) > 1
    match = _NUMBER_FORMAT.fullmatch(sections[has_own_sign])
    if not match or re.search(r"\[[<>=]", form):
        is_plain = form.lower() in ("general", "@")
        return f"{exact:f}", None if is_plain else "Numbers written in full, without their cell's format"
    before, whole, decimals, optional, after = match.groups("")
    is_percentage = "%" in _LITERAL_PART.sub("", before + after)
    with decimal.localcontext(rounding=decimal.ROUND_HALF_UP):
        digits = f"{abs(exact) * (100 if is_percentage else 1):{',' * (',' in whole)}.{len(decimals + optional)}f}"
    integer, _, fraction = digits.partition(".")
    fraction = fraction.rstrip("0").ljust(len(decimals), "0")
    before, after = (_LITERAL_PART.sub(r"\1\2\3", part) for part in (before, after))
    sign = "-" * (value < 0 and not has_own_sign)
    return f"{sign}{before}{integer.zfill(whole.count('0'))}{'.' * bool(fraction)}{fraction}{after}".strip(), None
