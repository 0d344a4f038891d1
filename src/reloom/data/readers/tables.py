"""Tables as records: finds the delimiter, the header and, where no name is known, the columns."""

import collections
import csv
import itertools
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from reloom.data.readers import files, schemas
from reloom.data.readers.files import UNDECODABLE, Report, Table, TextFile, listing
from reloom.data.readers.rows import holds_examples, is_conversation
from reloom.data.readers.schemas import EXACT, find, fold, is_one_of, is_paired, match, meaning, parted, select
from reloom.data.readers.turns import assistant_readings
from reloom.data.readers.values import decoded
from reloom.errors import UserError

MAX_COLUMNS = 10_000
_DELIMITERS = {"\t": "tab", ";": "semicolon", ",": "comma", "|": "bar"}  # The earlier wins a tie.
_PROMPTS = ("prompt", "question", "instruction", "query", "problem", "input")  # Headings that need no answer's.
_SAMPLE_ROWS = 200
_TITLE_ROWS = 20  # A header is looked for this far down.
_TELLING_ROWS = 20  # Fewer may repeat or count up by chance.
_LONGEST_LONE_PAIR = 2000  # A file of one longer line is a book, even if it has a tab.
_QUOTED_CELL = re.compile(r'(?:^|(?<=\t))"((?:[^"]|"")*+)"(?=\t|$)', re.MULTILINE)
_HEADING = re.compile(r"\s*([^\W\d][\w.]{0,60}(?<!\.)([ -]\w{1,20}){0,2})?\s*")  # As programs write them.
_NAME = re.compile(r"\s*[^\W\d]{1,20}([ -]\(?[^\W\d]{1,20}\)?){0,2}[:\s]*")
_LABEL = re.compile(r"[\w-]{1,40}( \w{1,20}){0,2}:?")
_CLASS = re.compile(r"-?\d|pos(itive)?|neg(ative)?|neutral|spam|ham|__label__\S+")
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,:/ T-]*((?<=:\d\d)\+\d\d:?\d\d|(?<=\.\d{3})\d*\+\d\d:?\d\d|Z|UTC|[AP]M)?\s*")
_CODE = re.compile(r"\s*([A-Za-z]{1,12}[-_]?\d[\d_-]*|(?=.*\d)[\da-fA-F-]{8,})\s*")  # L1045, or a hash.

Split = tuple[int, list[str] | None]  # The line in which it starts, and its cells; None if its quoting is broken.


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


class Grid:
    """What the first rows of a table look like."""

    delimiter = ""  # A sheet has none.

    def __init__(self, file: Report, start: Iterable[Split]) -> None:
        self.file = file
        rows = [_Row(line, cells) for line, cells in itertools.islice(start, 5 * _SAMPLE_ROWS) if cells is not None]
        self._blank_lines = {row.line for row in rows if not row.filled}
        self.rows = [row for row in rows if row.line not in self._blank_lines][:_SAMPLE_ROWS]
        head, *body = self.rows or [_Row(1, [])]
        is_shifted = len(head.cells) > 1 and all(len(row.cells) == len(head.cells) + 1 for row in body)
        if is_shifted and _counts_up(_column(body, 0), at_least=2):  # R gives its row numbers no heading.
            self.rows[0] = _Row(head.line, ["", *head.cells])
        widths = collections.Counter(len(row.cells) for row in self.rows if len(row.cells) > 1)
        self.width, agreeing = widths.most_common(1)[0] if widths else (1, 0)
        self.regularity = agreeing / max(1, len(self.rows))
        self.header = self._find_header()

    def table(self, rows: Iterable[Split], form: str) -> Table:
        if (count := max(self.width, len(self.header.cells) if self.header else 0)) > MAX_COLUMNS:
            raise UserError(
                f"{self.file.name} has {count:,} columns, and the limit is {MAX_COLUMNS:,}. "
                "Save just those that you need, or give -format text if it is no table."
            )
        header, keys, wanted, first_line = self._settle()
        layout = select(wanted, keys) if wanted else match(keys)
        needed = 1 + max(map(keys.index, (*layout.context, layout.response))) if layout else 1
        form += f", header in line {header.line}" if header else ""
        table = Table(self.file, form, self._records(rows, header, len(keys), needed, first_line), keys)
        table = table._replace(headings=header.cells if header else ())
        return table._replace(turns=wanted) if self.file.options.turns else table._replace(columns=wanted)

    def _records(
        self, rows: Iterable[Split], header: _Row | None, width: int, needed: int, first_line: int
    ) -> Iterator[tuple[int, list[str]]]:
        file, headings = self.file, _folded(header.cells) if header and header.filled else None
        for line, cells in rows:
            text = "?" if cells is None else "".join(cells)
            if not text or text.isspace():
                file.tally(line, "Blank lines skipped")
            elif line < first_line:
                if not header or line < header.line:
                    file.tally(line, "Title lines skipped")
            elif cells is None:
                file.bad(line, "a quoted cell is not closed where it should be", 'Write a mark within quotes as ""')
            elif headings and cells[0].strip().casefold() == headings[0] and _folded(cells) == headings:
                file.tally(line, "Repeated headers skipped")
            elif len(cells) == width and '"' not in text and UNDECODABLE not in text:
                yield line, cells
            elif self._is_sound(line, cells, width, needed):
                yield line, cells[:width] + [""] * (width - len(cells))

    def _is_sound(self, line: int, cells: list[str], width: int, needed: int) -> bool:
        if "".join(cells[width:]).strip():
            self.file.tally(line, f"Lines whose cells after column {width} are ignored")
        return True

    def _find_header(self) -> _Row | None:
        """The first row that names the columns, provided that the rows above it look like titles."""
        wanted = self.file.options.wanted
        for index, row in enumerate(self.rows[:_TITLE_ROWS]):
            if len(row.cells) > MAX_COLUMNS:
                break
            above, keys = self.rows[:index], _keys(row.cells)
            if not all(name.isdecimal() for name in wanted):
                if select(wanted, keys) or select([name.partition(".")[0] for name in wanted], keys):
                    return row
            elif not self._lies_among_data(row, above):
                is_first = all(other.filled < row.filled for other in above)
                asks = self.file.options.feedback == "prompts" and not {*map(fold, keys)}.isdisjoint(_PROMPTS)
                if _pair_fit(keys) == EXACT or (is_first and (asks or self._heads(index, keys))):
                    return row
        return None

    def _heads(self, index: int, keys: tuple[str, ...]) -> bool:
        """Whether a row is a header although it does not name a pair in so many words."""
        row, *below = self.rows[index : index + 2]
        layout, are_headings = match(keys), all(map(_HEADING.fullmatch, row.cells))
        is_tabbed = self.delimiter == "\t"
        if (fit := _pair_fit(keys)) is not None:
            is_alone = are_headings and bool(below) and _pair_fit(_keys(below[0].cells)) is None
            return _stands_out(self.rows[index:]) or (is_alone and (fit < schemas.PHRASE or not is_tabbed))
        is_talk = any(is_one_of(key, schemas.MESSAGES) for key in keys)
        data = self.rows[index + 1 : index + (_TITLE_ROWS if is_talk else 2)]
        is_nested = any(holds_examples(cell) for other in data for cell in other.cells) or (is_talk and not data)
        is_labelled = row.filled > 1 and any(is_one_of(key, schemas.CLASS) for key in keys)
        is_labelled = is_labelled and not self.file.options.guess
        if (layout and layout.context) or (are_headings and (is_nested or is_labelled)):
            return True
        # A lone `Text` above a wider table is a title.
        return bool(layout) and (row.filled > 1 or self.regularity < 0.5 or (len(keys) == 1 and not is_tabbed))

    def _lies_among_data(self, row: _Row, above: list[_Row]) -> bool:
        """Full rows are titles only if a blank row sets them off, which it does not where one follows every row."""
        full = sum(other.filled >= row.filled for other in above)
        if row.line - 1 in self._blank_lines:
            return full > 1 and row.line + 1 in self._blank_lines
        return 0 < full == len(above)

    def _settle(self) -> tuple[_Row | None, tuple[str, ...], list[str], int]:
        """The header, the columns' keys, those to use unless their names tell, and the first line of data."""
        file, wanted, is_tabbed = self.file, list(self.file.options.wanted), self.delimiter == "\t"
        rows = self.rows[(start := self._untitled_start()) :]
        header, is_guess = self.header or _unknown_header(rows), False
        if not header:
            stands_out = len(rows) > 3 and _stands_out(rows)
            if stands_out and not (wanted or is_tabbed):  # CSV mostly has one. Among tabs, a short pair is as likely.
                header, is_guess = rows[0], True
            elif stands_out or not (wanted or is_tabbed):
                file.choose("the first row is read as data (if it is a header, give its names as -columns)")
        rows = [row for row in rows if not header or row.line > header.line]
        keys = _keys(header.cells if header else [""] * max(self.width, 2 * is_tabbed))
        first = header or (rows[0] if rows else _Row(1, []))
        wanted = parted(wanted, keys)
        if not all(find(name, keys) or find(name.partition(".")[0], keys) for name in wanted):
            raise file.error(
                first.line,
                f"{'-turns' if file.options.turns else '-columns'} {','.join(file.options.wanted)} does not match "
                f"this row: {listing(first.cells)}. Give names from the header, or numbers from 1.",
            )
        wanted = [find(name, keys) or name for name in wanted]
        letters = tuple(string.ascii_uppercase[: max(0, len(keys) - 2)])
        last = {*_column(rows, len(keys) - 1)}
        if not (wanted or header) and 3 <= len(letters) <= 10 and last and last <= {*letters}:  # As MMLU has it.
            keys = ("question", *letters, "answer")
        elif not (wanted or self.header):
            wanted = self._guess_columns(rows, keys, first, header is not None)
            if is_guess:
                numbers = ",".join(str(keys.index(key) + 1) for key in wanted)
                file.choose(f"the header is a guess (if it is data, give -columns {numbers})")
        return header, keys, wanted, header.line + 1 if header else first.line if start else 1

    def _untitled_start(self) -> int:
        """With no known header to say so, leading lone cells are titles only if a blank row or `#` marks them."""
        start = 0
        for index, row in enumerate(self.rows[:_TITLE_ROWS]):
            if row.filled > 1:
                return index if start == index or _unknown_header(self.rows[index:]) else start
            if row.line + 1 in self._blank_lines or row.cells[0].startswith(("#", "sep=")):
                start = index + 1
        return 0

    def _guess_columns(self, rows: list[_Row], keys: tuple[str, ...], first: _Row, is_headed: bool) -> list[str]:
        """The first two after any ids, unless something speaks against them."""
        file, columns = self.file, {key: _column(rows, place) for place, key in enumerate(keys)}
        filled = [key for key in keys if 2 * len(columns[key]) >= len(rows)]
        worded = [key for key in filled if not _are_ids(columns[key])]
        if len(keys) == 1 or (rows and worded and is_conversation(decoded(columns[worded[0]][0]))):
            return worded[:1] or [keys[0]]
        after_ids = filled[filled.index(worded[0]) :] if worded else []  # Later numbers may be answers.
        usable = after_ids if len(after_ids) > 1 else filled
        one, other = usable[:2] if len(usable) > 1 else keys[:2]
        pairs = [(one, other), (other, one)]
        if len(worded) > 2:
            *_, second, longest = sorted(worded, key=lambda key: sum(map(len, columns[key])))
            pairs.insert(0, (second, longest) if keys.index(second) < keys.index(longest) else (longest, second))
        # By name where there is one: with numbers, a header that was only guessed would be read as data.
        readings = {f"learn {two} as the answer to {one}": file.flag("columns", one, two) for one, two in pairs}
        readings[f"learn {pairs[0][1]} as documents"] = file.flag("columns", pairs[0][1])
        is_half_known = all(map(_NAME.fullmatch, first.cells)) and any(
            is_paired(cell) and meaning(cell).fit == EXACT and len(fold(cell)) > 1 for cell in first.cells
        )
        if is_half_known and not is_headed and len(first.cells) > keys.index(other):
            named = [first.cells[keys.index(key)].strip() for key in (one, other)]
            readings = {"read it as a header": file.flag("columns", *named)}
            readings["read it as data"] = file.flag("columns", one, other)
        has_choice = is_headed and len(usable) > 2 and worded != [one, other]
        if has_choice or (is_half_known and (not is_headed or len(worded) < 2)):
            problem = f"cannot tell which columns to use from: {listing(first.cells)}"
            raise file.refusal(first.line, f"{problem}. -columns CONTEXT,RESPONSE takes any of them", readings)
        contexts, name = columns[one], f"column {keys.index(one) + 1}"
        if _counts_up(contexts[1:]) and not _is_numeric(columns[other][1:]):
            raise file.refusal(first.line, f"{name} looks like row numbers, not contexts", readings)
        is_suspect = len(worded) > 2 or not {"speaker", "character", "interlocutor"}.isdisjoint(schemas.words(one))
        if _are_labels(contexts, columns[other], is_suspect):
            if not _is_numeric(contexts):
                readings |= assistant_readings(file, dict.fromkeys(contexts), file.flag("turns", one, other))
            file.ambiguous(first.line, f"{name} looks like speakers or labels, not contexts", readings)
        return [one, other]


class _TextGrid(Grid):
    file: TextFile

    def __init__(self, file: TextFile, delimiter: str, is_quoted: bool = True, is_spaced: bool = False) -> None:
        self.delimiter, self._is_quoted, self.is_spaced = delimiter, is_quoted, is_spaced
        super().__init__(file, self._split(enumerate(file.head.split("\n"), 1)))

    def read(self) -> Table:
        form = f"{_DELIMITERS[self.delimiter]}-separated"
        if not self.rows and self.file.head_is_all and not self.file.head.strip(f" \n{self.delimiter}"):
            return Table(self.file, form)
        form += " with spreadsheet quoting" * (self._is_quoted and self.delimiter == "\t")
        lines = self.file.lines()
        is_open = not self._is_quoted and '"' not in self.file.head
        return self.table(self._split_until_quoted(lines) if is_open else self._split(lines), form)

    def _is_sound(self, line: int, cells: list[str], width: int, needed: int) -> bool:
        file, name = self.file, _DELIMITERS[self.delimiter]
        may_be_wider = name == "tab" and (file.options.columns or file.options.guess or needed < width)
        if UNDECODABLE in "".join(cells):
            file.undecodable(line)
        elif len(cells) == 1 < needed:
            problem = f"there is no {name} between context and response"
            file.bad(line, problem, f"Add one, give {file.as_text} if the file is plain text")
        elif len(cells) < needed:
            file.bad(line, f"it has {len(cells)} cells, and column {needed} is needed")
        elif not may_be_wider and "".join(cells[width:]).strip():
            remedy = f"Put quotes round a cell that holds a {name}"
            remedy += ", give -columns to drop the rest" if name == "tab" else ""
            file.bad(line, f"it has {len(cells)} cells where the table has {width}", remedy)
        else:
            if not self._is_quoted and any(len(c) > 1 and c[0] == '"' == c[-1] for c in cells[:needed]):
                file.tally(line, "Lines whose enclosing quotation marks are kept as text (-format csv drops them)")
            return super()._is_sound(line, cells, width, needed)
        return False

    def _split_until_quoted(self, lines: Iterator[tuple[int, str]]) -> Iterator[Split]:
        """Nothing has told yet whether marks are quoting, so the text from the first one on decides."""
        for number, line in lines:
            if '"' in line:
                ahead = [(number, line), *itertools.islice(lines, 5 * _SAMPLE_ROWS)]
                if _is_spreadsheet_quoted("\n".join(line for _, line in ahead), sure_only=True):
                    self._is_quoted = True
                    self.file.choose(f"spreadsheet quoting, first seen in line {number}")
                yield from self._split(itertools.chain(ahead, lines))
            else:
                yield number, line.split(self.delimiter)

    def _split(self, lines: Iterator[tuple[int, str]]) -> Iterator[Split]:
        csv.field_size_limit(max(csv.field_size_limit(), files.MAX_LINE))
        delimiter, is_quoted, is_spaced = self.delimiter, self._is_quoted, self.is_spaced
        returned: collections.deque[tuple[int, str]] = collections.deque()
        further: list[tuple[int, str]] = []

        def take() -> tuple[int, str] | None:
            return returned.popleft() if returned else next(lines, None)

        def record(line: str) -> Iterator[str]:
            yield line + "\n"
            while item := take():
                further.append(item)
                yield item[1] + "\n"

        for number, line in iter(take, None) if is_quoted else lines:
            if not is_spaced and not (is_quoted and '"' in line):
                yield number, line.split(delimiter)
                continue
            further.clear()
            try:
                cells = next(csv.reader(record(line), delimiter=delimiter, skipinitialspace=is_spaced, strict=True))
            except csv.Error:
                cells = None
                returned.extendleft(reversed(further))  # A quote left open must not swallow the rows after it.
            yield number, cells


def tab_grid(file: TextFile) -> _TextGrid:
    return _TextGrid(file, "\t", _is_spreadsheet_quoted(file.head, file.options.format == "pairs"))


def csv_grid(file: TextFile) -> _TextGrid:
    """Takes the delimiter under which a header appears, else the one that makes the rows most alike."""

    def merit(grid: _TextGrid) -> tuple[int, float]:
        usual = 0.1 * (grid.delimiter == ",")
        if not grid.header:
            return 0, grid.regularity if grid.regularity >= 0.5 else usual
        return 1 + (len(grid.header.cells) > 1), (_pair_fit(_keys(grid.header.cells)) is not None) + usual

    grid = max((_TextGrid(file, mark) for mark in _DELIMITERS if mark in file.head or mark == ","), key=merit)
    rows = [grid.header] if grid.header else [row for row in grid.rows if len(row.cells) > 1]
    if sum(all(cell.startswith(" ") for cell in row.cells[1:] or [""]) for row in rows) > len(rows) / 2:
        return _TextGrid(file, grid.delimiter, is_spaced=True)
    return grid


def find_grid(file: TextFile, is_named_as_table: bool, is_named: bool) -> _TextGrid | None:
    """For a file whose name does not say what it holds."""
    lines = [line.strip() for line in file.head.split("\n", 2000)[:2000] if line.strip()]
    if len(lines) == 1 and len(lines[0]) > _LONGEST_LONE_PAIR and not (is_named_as_table or file.options.wanted):
        return None
    tabs = tab_grid(file)
    paired = sum(row.filled > 1 for row in tabs.rows)  # Indenting is not separating.
    # In doubt it is a table: a wrong table stops with a message, whereas a wrong document would train.
    is_headed = tabs.header is not None and tabs.header.filled > 1
    if (is_headed and paired > 1) or (paired and paired >= len(tabs.rows) * (0.5 if paired < 3 else 0.3)):
        return tabs
    other = csv_grid(file)
    is_regular = other.regularity >= 0.9 and len(other.rows) > 2
    if (other.regularity >= 0.5 and other.header and other.header.filled > 1) or file.options.wanted:
        return other
    if is_named_as_table:
        return other if is_regular else tabs
    if is_regular and is_named and not other.is_spaced and any(map(str.isalpha, lines[0])):
        problem = f"it may be prose, or a {_DELIMITERS[other.delimiter]}-separated table without a header"
        file.ambiguous(1, problem, {"read a table": "-format csv", "read one document": "-format text"})
    return None


def _is_spreadsheet_quoted(head: str, sure_only: bool) -> bool:
    """Whether the quotation marks in tab-separated text are quoting rather than text.

    A spreadsheet quotes a cell only for a reason, and leaves no quotation mark outside a quoted cell.
    """
    if not ('\t"' in head or '\n"' in head or head.startswith('"')):  # No cell opens with one.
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


def _keys(cells: Sequence[str]) -> tuple[str, ...]:
    """A column with no name, or with that of an earlier one, goes by its number."""
    keys: dict[str, None] = {}
    for number, name in enumerate(map(str.strip, cells), 1):
        is_free = fold(name[:200]) and name not in keys and not re.fullmatch(r"column \d+", name)
        keys[name if is_free else f"column {number}"] = None
    return tuple(keys)


def _folded(cells: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in cells]


def _pair_fit(keys: tuple[str, ...]) -> int | None:
    """How plainly the names are those of a context and a response, if they are."""
    if not (layout := match(keys)) or not layout.context or layout.name in ("script", "reply tree"):
        return None
    return max(min(meaning(key).fit for key in layout.context), meaning(layout.response).fit * (layout.name != "quiz"))


def _column(rows: list[_Row], place: int) -> list[str]:
    """The cells that have something in them."""
    return [row.cells[place] for row in rows if place < len(row.cells) and row.cells[place].strip()]


def _is_numeric(cells: list[str]) -> bool:
    """Dates and times count."""
    return bool(cells) and all(map(_NUMBER.fullmatch, cells))


def _are_ids(cells: list[str]) -> bool:
    return _is_numeric(cells) or (len(cells) > 2 and all(map(_CODE.fullmatch, cells)))


def _counts_up(cells: list[str], at_least: int = _TELLING_ROWS) -> bool:
    if len(cells) < at_least or not all(cell.strip().isdecimal() and len(cell) < 20 for cell in cells):
        return False
    return all(before < after for before, after in itertools.pairwise(map(int, cells)))


def _are_labels(cells: list[str], texts: list[str], is_suspect: bool) -> bool:
    """A few short names or numbers, over and over, before texts that differ. Of a suspect, repeats are enough."""
    labels, distinct = set(_folded(cells)), len(set(texts))
    if not cells or not all(map(_LABEL.fullmatch, labels)):
        return False
    if is_suspect and 2 * len(labels) <= len(cells):
        return True
    if len(labels) >= distinct or 2 * sum(" " in text.strip() or len(text) > 12 for text in texts) < len(texts):
        return False
    return all(map(_CLASS.fullmatch, labels)) or (len(cells) >= _TELLING_ROWS and 4 * len(labels) <= distinct)


def _stands_out(rows: list[_Row]) -> bool:
    """Whether the first row is all short names, and hardly any other row is."""
    first, *others = (all(map(_NAME.fullmatch, filter(str.strip, row.cells))) for row in rows)
    return first and sum(others) <= len(others) / 10


def _unknown_header(rows: list[_Row]) -> _Row | None:
    """A first row of short names shows itself by having a word above a column of numbers."""
    if len(rows) < 2 or len(cells := rows[0].cells) < 2:
        return None
    are_numeric = (_is_numeric(_column(rows[1:], place)) for place in range(len(cells)))
    if (named := cells[not cells[0] :]) == [str(place) for place in range(len(named))] and not all(are_numeric):
        return _Row(rows[0].line, [""] * len(cells))  # Pandas' 0, 1 and so on would clash with those of -columns.
    are_names = all(_NAME.fullmatch(cell) or cell.strip() in ("", "#", "No.") for cell in cells)
    return rows[0] if are_names and len(rows) > 2 and len(cells) > 2 and any(are_numeric) else None
