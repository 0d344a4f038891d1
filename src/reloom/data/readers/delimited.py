"""Tab-separated pairs and CSV: finds the dialect, and checks each line."""

import itertools
from collections.abc import Iterator

from reloom.data.examples import Example
from reloom.data.readers.cells import DELIMITERS, Dialect, Split, is_spreadsheet_quoted, split_rows
from reloom.data.readers.decoding import UNDECODABLE
from reloom.data.readers.input_file import HEAD, InputFile
from reloom.data.readers.table import Table


class TextTable(Table):
    """A text file in one dialect."""

    file: InputFile

    def __init__(self, file: InputFile, dialect: Dialect) -> None:
        self.dialect, self.tabbed = dialect, dialect.delimiter == "\t"
        super().__init__(file, split_rows(enumerate(file.head.split("\n"), 1), dialect))

    def read(self) -> Iterator[Example]:
        if not self.rows and self.file.head_is_all and not self.file.head.strip(f" \n{self.dialect.delimiter}"):
            return iter(())
        quoting = " with spreadsheet quoting" * (self.dialect.quoted and self.tabbed)
        return self.examples(self._split(), f"{DELIMITERS[self.dialect.delimiter]}-separated{quoting}")

    def _is_sound(self, line: int, cells: list[str], width: int, needed: int) -> bool:
        file, name = self.file, DELIMITERS[self.dialect.delimiter]
        if UNDECODABLE in "".join(cells):
            file.undecodable(line)
        elif len(cells) == 1 < needed:
            problem = f"there is no {name} between context and response"
            file.bad(line, problem, f"Add one, give {file.as_text} if the file is plain text")
        elif len(cells) < needed:
            file.bad(line, f"it has {len(cells)} cells, and column {needed} is needed")
        elif not self.tabbed and "".join(cells[width:]).strip():
            problem = f"it has {len(cells)} cells where the table has {width}"
            file.bad(line, problem, f"Put quotes round a cell that holds a {name}")
        else:
            if not self.dialect.quoted and any(len(c) > 1 and c[0] == '"' == c[-1] for c in cells[:needed]):
                file.tally(line, "Lines whose enclosing quotation marks are kept as text (-format csv drops them)")
            return super()._is_sound(line, cells, width, needed)
        return False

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


def tab_table(file: InputFile) -> TextTable:
    return TextTable(file, Dialect("\t", quoted=is_spreadsheet_quoted(file.head, file.options.format == "pairs")))


def csv_table(file: InputFile) -> TextTable:
    """Takes the delimiter under which a header appears, else the one that makes the rows most alike."""

    def merit(table: TextTable) -> tuple[int, float]:
        if not table.header:
            return 0, table.regularity if table.regularity >= 0.5 else 0.1 * (table.dialect.delimiter == ",")
        header, layout = table.header
        return 1 + (len(header.cells) > 1), bool(layout.context) + 0.1 * (table.dialect.delimiter == ",")

    table = max((TextTable(file, Dialect(delimiter)) for delimiter in DELIMITERS), key=merit)
    rows = [table.header[0]] if table.header else [row for row in table.rows if len(row.cells) > 1]
    if sum(all(cell.startswith(" ") for cell in row.cells[1:] or [""]) for row in rows) > len(rows) / 2:
        return TextTable(file, table.dialect._replace(spaced=True))
    return table
