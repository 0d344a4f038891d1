"""Tab-separated pairs and CSV: finds the header and the columns, then reads the rows."""

import collections
import itertools
from collections.abc import Iterator

from reloom.data.examples import Example
from reloom.data.readers import shapes
from reloom.data.readers.cells import DELIMITERS, Dialect, Split, is_spreadsheet_quoted, split_rows
from reloom.data.readers.columns import Columns, examples, fold, is_known_name, listing, recognise, select
from reloom.data.readers.decoding import UNDECODABLE
from reloom.data.readers.input_file import HEAD, InputFile
from reloom.data.readers.shapes import Row, column

_SAMPLE_ROWS = 200
_TITLE_ROWS = 20  # A header is looked for this far down.


class Table:
    """What the start of a file looks like in one dialect."""

    def __init__(self, file: InputFile, dialect: Dialect) -> None:
        self.file, self.dialect = file, dialect
        split = split_rows(enumerate(file.head.split("\n"), 1), dialect)
        rows = [Row(line, cells) for line, cells in itertools.islice(split, 5 * _SAMPLE_ROWS) if cells is not None]
        self._blank_lines = {row.line for row in rows if not row.filled}
        self.rows = shapes.with_row_names_headed([row for row in rows if row.filled][:_SAMPLE_ROWS])
        widths = collections.Counter(len(row.cells) for row in self.rows if len(row.cells) > 1)
        self.width, agreeing = widths.most_common(1)[0] if widths else (1, 0)
        self.regularity = agreeing / max(1, len(self.rows))
        self.header = self._find_header()

    def read(self) -> Iterator[Example]:
        if not self.rows and self.file.head_is_all and not self.file.head.strip(f" \n{self.dialect.delimiter}"):
            return
        file, delimiter = self.file, self.dialect.delimiter
        header, columns, width, first_line = self._settle()
        context_places, text_place, needed = columns.context, columns.text, max(columns.used) + 1
        folded = [cell.strip().casefold() for cell in header.cells] if header and header.filled else None
        for line, cells in self._split():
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
                if '"' in joined and not self.dialect.quoted and any(map(_is_enclosed, (*contexts, text))):
                    file.tally(line, "Lines whose enclosing quotation marks are kept as text (-format csv drops them)")
                yield from examples(file, line, contexts, text)

    def _split(self) -> Iterator[Split]:
        lines = self.file.lines()
        if not self.dialect.quoted and '"' not in self.file.head:
            # Nothing has told yet whether marks are quoting, so the text from the first one on decides.
            for number, line in lines:
                if '"' in line:
                    lines = self._settle_quoting(itertools.chain([(number, line)], lines))
                    break
                yield number, line.split(self.dialect.delimiter)
        yield from split_rows(lines, self.dialect)

    def _settle_quoting(self, lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
        ahead, size = [], 0
        while size < HEAD and (item := next(lines, None)):
            ahead.append(item)
            size += len(item[1]) + 1
        if is_spreadsheet_quoted("\n".join(line for _, line in ahead), sure_only=True):
            self.dialect = self.dialect._replace(quoted=True)
            self.file.choose(f"spreadsheet quoting, first seen in line {ahead[0][0]}")
        return itertools.chain(ahead, lines)

    def _too_few(self, line: int, found: int, needed: int) -> None:
        name = DELIMITERS[self.dialect.delimiter]
        if found == 1:
            problem = f"there is no {name} between context and response"
            self.file.bad(line, problem, f"Add one, give {self.file.as_text} if the file is plain text")
        else:
            self.file.bad(line, f"it has {found} cells, and column {needed} is needed")

    def _find_header(self) -> tuple[Row, Columns] | None:
        """The first row that names the columns, provided that the rows above it look like titles."""
        wanted = self.file.options.column_names
        by_name = not all(name.isdecimal() for name in wanted)
        for index, row in enumerate(self.rows[:_TITLE_ROWS]):
            above = self.rows[:index]
            if by_name:
                columns = select(wanted, row.cells)
            elif self._lies_among_data(row, above):
                continue
            else:
                first_full_row = all(other.filled < row.filled for other in above)
                columns = recognise(row.cells)
                if not columns and first_full_row and shapes.stands_out(self.rows[index:]):
                    columns = recognise(row.cells, loosely=True)
                if columns and not columns.context and not (first_full_row and self._may_head_text(row)):
                    columns = None
            if columns:
                return row, columns
        return None

    def _lies_among_data(self, row: Row, above: list[Row]) -> bool:
        """Full rows are titles only if a blank row sets them off, which it does not where one follows every row."""
        full = sum(other.filled >= row.filled for other in above)
        if row.line - 1 in self._blank_lines:
            return full > 1 and row.line + 1 in self._blank_lines
        return 0 < full == len(above)

    def _may_head_text(self, row: Row) -> bool:
        """A lone `Text` above a wider table is a title."""
        return row.filled > 1 or self.regularity < 0.5 or (len(row.cells) == 1 and self.dialect.delimiter != "\t")

    def _settle(self) -> tuple[Row | None, Columns, int, int]:
        """Chooses, and says so: the header, the columns, the table's width and its first line of data."""
        file, wanted = self.file, self.file.options.column_names
        rows = self.rows[self._untitled_start() :]
        header, columns = self.header or (shapes.unknown_header(rows), None)
        tabbed, guessed, doubt = self.dialect.delimiter == "\t", False, ""
        if not header:
            stands_out = len(rows) > 3 and shapes.stands_out(rows)
            if stands_out and not wanted and not tabbed:  # CSV usually has one. Among tabs, a short pair is as likely.
                header, guessed = rows[0], True
            elif stands_out or not (wanted or tabbed):
                doubt = "; the first row is read as data (if it is a header, give its names as -columns)"
        rows = [row for row in rows if not header or row.line > header.line]
        width = len(header.cells) if header else max(self.width, 2 * tabbed)
        cells = header.cells if header else [""] * width
        names = [f"'{cell.strip()}'" if fold(cell) else f"column {place + 1}" for place, cell in enumerate(cells)]
        first = header or (rows[0] if rows else Row(1, []))
        if wanted and not (columns := select(wanted, cells)):
            raise file.error(
                first.line,
                f"-columns {file.options.columns} does not match this row: {listing(first.cells)}. "
                "Give names from the header, or numbers from 1.",
            )
        columns = columns or self._guess_columns(rows, width, first, headed=header is not None)
        if guessed:
            numbers = ",".join(str(place + 1) for place in columns.used)
            doubt = f"; the header is a guess (if it is data, give -columns {numbers})"
        quoting = " with spreadsheet quoting" * (self.dialect.quoted and tabbed)
        heading = f", header in line {header.line}" if header else ""
        separator = DELIMITERS[self.dialect.delimiter]
        file.choose(f"{separator}-separated{quoting}{heading}; {columns.describe(names)}{doubt}")
        ignored = [names[i] for i in range(width) if i not in columns.used and column(rows, i)]
        if ignored:
            file.choose(f"{listing(ignored)} {'are' if ignored[1:] else 'is'} ignored (-columns chooses others)")
        return header, columns, width, header.line + 1 if header else first.line if self._untitled_start() else 1

    def _untitled_start(self) -> int:
        """With no known header to say so, leading lone cells are titles only if a blank row or `#` marks them."""
        start = 0
        for index, row in enumerate(self.rows[:_TITLE_ROWS]):
            if row.filled > 1:
                return index if start == index or shapes.unknown_header(self.rows[index:]) else start
            if row.line + 1 in self._blank_lines or row.cells[0].startswith(("#", "sep=")):
                start = index + 1
        return 0

    def _guess_columns(self, rows: list[Row], width: int, first: Row, headed: bool) -> Columns:
        if width == 1:
            return Columns((), 0)
        places = [i for i in range(width) if 2 * len(column(rows, i)) >= len(rows)]
        worded = [i for i in places if not shapes.are_ids(column(rows, i))]
        # Leading numbers are ids or dates. Later ones may be answers.
        after_ids = places[places.index(worded[0]) :] if worded else []
        places = after_ids if len(after_ids) >= 2 else places
        context, text = places[:2] if len(places) > 1 else (0, 1)
        half_known = all(map(shapes.NAME.fullmatch, first.cells)) and any(map(is_known_name, first.cells))
        labelled = shapes.are_labels(column(rows, context))
        if (headed and len(places) > 2 and worded != places[:2]) or (half_known and (not headed or len(worded) < 2)):
            problem = f"cannot tell which columns to use from: {listing(first.cells)}"
        elif shapes.counts_up(column(rows[1:], context)) and not shapes.is_numeric(column(rows[1:], text)):
            problem = f"column {context + 1} looks like row numbers, not contexts"
        elif labelled and width > 2:
            problem = f"column {context + 1} looks like speakers or labels, not contexts"
        else:
            if labelled:
                self.file.choose(
                    f"the contexts look like speakers or labels (-columns {text + 1} reads the text alone)"
                )
            return Columns((context,), text)
        raise self.file.error(
            first.line, f"{problem}. Give -columns CONTEXT,RESPONSE or -columns TEXT, by name or by number from 1."
        )


def _is_enclosed(cell: str) -> bool:
    return len(cell) > 1 and cell[0] == '"' == cell[-1]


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
