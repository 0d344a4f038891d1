"""Tab-separated pairs and CSV: finds the header and the columns, then reads the rows."""

import collections
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from reloom.data.examples import Example
from reloom.data.readers.cells import DELIMITERS, Dialect, is_spreadsheet_quoted, split_rows
from reloom.data.readers.columns import Columns, examples, fold, is_known_name, listing, recognise, select
from reloom.data.readers.decoding import UNDECODABLE
from reloom.data.readers.input_file import InputFile

_SAMPLE_ROWS = 200
_TITLE_ROWS = 20  # A header is looked for this far down.
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,:/ T-]*\s*")  # Dates too.
_NAME = re.compile(r"\s*[^\W\d]{1,20}([ -]\(?[^\W\d]{1,20}\)?){0,2}[:\s]*")


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class Table:
    """What the start of a file looks like in one dialect."""

    def __init__(self, file: InputFile, dialect: Dialect) -> None:
        self.file, self.dialect = file, dialect
        split = split_rows(enumerate(file.head.split("\n"), 1), dialect)
        rows = [_Row(line, cells) for line, cells in itertools.islice(split, 5 * _SAMPLE_ROWS) if cells is not None]
        self._blank_lines = {row.line for row in rows if not row.filled}
        self.rows = [row for row in rows if row.filled][:_SAMPLE_ROWS]
        widths = collections.Counter(len(row.cells) for row in self.rows if len(row.cells) > 1)
        self.width, agreeing = widths.most_common(1)[0] if widths else (1, 0)
        self.regularity = agreeing / max(1, len(self.rows))
        self.header = self._find_header()

    def read(self) -> Iterator[Example]:
        if not self.rows and self.file.head_is_all and not self.file.head.strip(f" \n{self.dialect.delimiter}"):
            return
        file, (delimiter, quoted, _) = self.file, self.dialect
        header, columns, width, first_line = self._settle()
        context_places, text_place, needed = columns.context, columns.text, max(columns.used) + 1
        folded = [cell.strip().casefold() for cell in header.cells] if header else None
        for line, cells in split_rows(file.lines(), self.dialect):
            joined = "".join(cells) if cells is not None else "?"
            if not joined or joined.isspace():
                file.tally(line, "Blank lines skipped")
            elif line < first_line:
                if not header or line < header.line:
                    file.tally(line, "Title lines skipped")
            elif cells is None:
                file.bad(line, "a quoted cell is not closed where it should be", 'Write a mark within quotes as ""')
            elif UNDECODABLE in joined:
                file.undecodable(line)
            elif len(cells) < needed:
                self._too_few(line, len(cells), needed)
            elif (
                folded and cells[0].strip().casefold() == folded[0] and [c.strip().casefold() for c in cells] == folded
            ):
                file.tally(line, "Repeated headers skipped")
            else:
                if len(cells) > width and "".join(cells[width:]).strip():
                    if delimiter != "\t":
                        problem = f"it has {len(cells)} cells where the table has {width}"
                        file.bad(line, problem, f"Put quotes round a cell that holds a {DELIMITERS[delimiter]}")
                        continue
                    file.tally(line, f"Lines whose cells after column {width} are ignored")
                text, contexts = cells[text_place], [cells[place] for place in context_places]
                if not quoted and '"' in joined and any(c[:1] == '"' == c[1:][-1:] for c in (*contexts, text)):
                    file.tally(line, "Lines whose enclosing quotation marks are kept as text (-format csv drops them)")
                yield from examples(file, line, contexts, text)

    def _too_few(self, line: int, found: int, needed: int) -> None:
        name = DELIMITERS[self.dialect.delimiter]
        if found == 1:
            problem = f"there is no {name} between context and response"
            self.file.bad(line, problem, "Add one, give -format text if the file is plain text")
        else:
            self.file.bad(line, f"it has {found} cells, and column {needed} is needed")

    def _find_header(self) -> tuple[_Row, Columns] | None:
        """The first row that names the columns, provided that the rows above it look like titles."""
        wanted = self.file.options.column_names
        by_name = not all(name.isdecimal() for name in wanted)
        for index, row in enumerate(self.rows[:_TITLE_ROWS]):
            above = self.rows[:index]
            if by_name:
                columns = select(wanted, row.cells)
            elif above and row.line - 1 not in self._blank_lines and all(r.filled >= row.filled for r in above):
                continue
            else:
                first_full_row = all(other.filled < row.filled for other in above)
                columns = recognise(row.cells)
                if not columns and first_full_row and _stands_out(self.rows[index:]):
                    columns = recognise(row.cells, loosely=True)
                if columns and not columns.context and not (first_full_row and self._may_head_text(row)):
                    columns = None
            if columns:
                return row, columns
        return None

    def _may_head_text(self, row: _Row) -> bool:
        """A lone `Text` above a wider table is a title."""
        return row.filled > 1 or self.regularity < 0.5 or (len(row.cells) == 1 and self.dialect.delimiter != "\t")

    def _settle(self) -> tuple[_Row | None, Columns, int, int]:
        """Chooses, and says so: the header, the columns, the table's width and its first line of data."""
        file, wanted = self.file, self.file.options.column_names
        rows = self.rows[self._untitled_start() :]
        header, columns = self.header or (_unknown_header(rows), None)
        if not header and not wanted and self.dialect.delimiter != "\t" and len(rows) > 3 and _stands_out(rows):
            header = rows[0]  # CSV usually has one. Among tabs, a short first pair is as likely.
        rows = [row for row in rows if not header or row.line > header.line]
        width = len(header.cells) if header else max(self.width, 2 * (self.dialect.delimiter == "\t"))
        cells = header.cells if header else [""] * width
        names = [f"'{cell.strip()}'" if fold(cell) else f"column {place + 1}" for place, cell in enumerate(cells)]
        first = header or (rows[0] if rows else _Row(1, []))
        if wanted and not (columns := select(wanted, cells)):
            raise file.error(
                first.line,
                f"-columns {file.options.columns} does not match this row: {listing(first.cells)}. "
                "Give names from the header, or numbers from 1.",
            )
        columns = columns or self._guess_columns(rows, width, first, headed=header is not None)
        unnamed = "" if header or wanted or self.dialect.delimiter == "\t" else "; no header is recognised"
        unnamed += ", so the first row is data (if it is a header, give its names as -columns)" * bool(unnamed)
        quoting = " with spreadsheet quoting" * (self.dialect.quoted and self.dialect.delimiter == "\t")
        heading = f", header in line {header.line}" if header else ""
        separator = DELIMITERS[self.dialect.delimiter]
        file.choose(f"{separator}-separated{quoting}{heading}; {columns.describe(names)}{unnamed}")
        ignored = [names[i] for i in range(width) if i not in columns.used and any(map(str.strip, _column(rows, i)))]
        if ignored:
            file.choose(f"{listing(ignored)} {'are' if ignored[1:] else 'is'} ignored (-columns chooses others)")
        return header, columns, width, header.line + 1 if header else first.line if self._untitled_start() else 1

    def _untitled_start(self) -> int:
        """With no known header to say so, leading lone cells are titles only if a blank row or `#` marks them."""
        start = 0
        for index, row in enumerate(self.rows[:_TITLE_ROWS]):
            if row.filled > 1:
                return index if start == index or _unknown_header(self.rows[index:]) else start
            if row.line + 1 in self._blank_lines or row.cells[0].startswith(("#", "sep=")):
                start = index + 1
        return 0

    def _guess_columns(self, rows: list[_Row], width: int, first: _Row, headed: bool) -> Columns:
        if width == 1:
            return Columns((), 0)
        places = [i for i in range(width) if 2 * sum(bool(cell.strip()) for cell in _column(rows, i)) >= len(rows)]
        worded = [i for i in places if not _is_numeric(_column(rows, i))]
        # Leading numbers are ids or dates. Later ones may be answers.
        after_ids = places[places.index(worded[0]) :] if worded else []
        places = after_ids if len(after_ids) >= 2 else places
        half_known = all(map(_NAME.fullmatch, first.cells)) and any(map(is_known_name, first.cells))
        if (headed and len(places) > 2 and worded != places[:2]) or (half_known and (not headed or len(worded) < 2)):
            raise self.file.error(
                first.line,
                f"cannot tell which columns to use from: {listing(first.cells)}. "
                "Give -columns CONTEXT,RESPONSE, by name or by number from 1.",
            )
        return Columns((places[0],), places[1]) if len(places) > 1 else Columns((0,), 1)


def tab_table(file: InputFile) -> Table:
    return Table(file, Dialect("\t", quoted=is_spreadsheet_quoted(file.head, file.options.format == "pairs")))


def csv_table(file: InputFile) -> Table:
    """Takes the delimiter under which a header appears, else the one that makes the rows most alike."""

    def merit(table: Table) -> tuple[int, float]:
        if not table.header:
            return 0, table.regularity if table.regularity >= 0.5 else 0.1 * (table.dialect.delimiter == ",")
        header, columns = table.header
        return 1 + (len(header.cells) > 1), bool(columns.context) + 0.1 * (table.dialect.delimiter == ",")

    table = max((Table(file, Dialect(delimiter)) for delimiter in DELIMITERS), key=merit)
    rows = [table.header[0]] if table.header else [row for row in table.rows if len(row.cells) > 1]
    if sum(all(cell.startswith(" ") for cell in row.cells[1:] or [""]) for row in rows) > len(rows) / 2:
        return Table(file, table.dialect._replace(spaced=True))
    return table


def _unknown_header(rows: list[_Row]) -> _Row | None:
    """A first row of short names shows itself by having a word above a column of numbers."""
    if len(rows) < 3 or len(rows[0].cells) < 3:
        return None
    if not all(_NAME.fullmatch(cell) or cell.strip() in ("", "#", "No.") for cell in rows[0].cells):
        return None
    return rows[0] if any(_is_numeric(_column(rows[1:], i)) for i in range(len(rows[0].cells))) else None


def _stands_out(rows: list[_Row]) -> bool:
    """Whether the first row is all short names, and hardly any other row is."""
    first, *others = (all(map(_NAME.fullmatch, filter(str.strip, row.cells))) for row in rows)
    return first and sum(others) <= len(others) / 10


def _column(rows: list[_Row], place: int) -> list[str]:
    return [row.cells[place] for row in rows if place < len(row.cells)]


def _is_numeric(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell.strip()]
    return bool(filled) and all(map(_NUMBER.fullmatch, filled))
