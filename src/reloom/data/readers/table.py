"""Tables as records: finds the header and, where no name is known, the columns."""

import collections
import itertools
import re
from collections.abc import Iterable, Iterator

from reloom.data.examples import Example
from reloom.data.readers import names, nesting, shapes
from reloom.data.readers.cells import Split
from reloom.data.readers.decoding import UNDECODABLE
from reloom.data.readers.file_report import FileReport
from reloom.data.readers.layout import Layout, recognise, select
from reloom.data.readers.mapping import map_records
from reloom.data.readers.names import fold, listing
from reloom.data.readers.nesting import is_conversation
from reloom.data.readers.shapes import Row, column
from reloom.data.readers.threads import SPEAKER_WORDS, script_keys, script_remedy
from reloom.data.readers.turns import turn_keys
from reloom.data.readers.values import Record, decoded

_SAMPLE_ROWS = 200
_TITLE_ROWS = 20  # A header is looked for this far down.


class Table:
    """What the first rows of a table look like."""

    tabbed = False

    def __init__(self, file: FileReport, start: Iterable[Split]) -> None:
        self.file = file
        rows = [Row(line, cells) for line, cells in itertools.islice(start, 5 * _SAMPLE_ROWS) if cells is not None]
        self._blank_lines = {row.line for row in rows if not row.filled}
        self.rows = shapes.with_row_names_headed([row for row in rows if row.filled][:_SAMPLE_ROWS])
        widths = collections.Counter(len(row.cells) for row in self.rows if len(row.cells) > 1)
        self.width, agreeing = widths.most_common(1)[0] if widths else (1, 0)
        self.regularity = agreeing / max(1, len(self.rows))
        self.header = self._find_header()

    def examples(self, rows: Iterable[Split], form: str) -> Iterator[Example]:
        header, keys, wanted, first_line = self._settle()
        layout = (select(wanted, keys) if wanted else recognise(keys)) or Layout()
        used = [keys.index(key) for key in (*layout.context, layout.text) if key]
        sample = [row for row in self.rows if row.line >= first_line]
        margins = [
            key for i, key in enumerate(keys) if key == f"column {i + 1}" and not (i in used or column(sample, i))
        ]
        records = self._records(rows, header, keys, max(used, default=0) + 1, first_line)
        if margins:
            records = ((line, nesting.without(record, *margins)) for line, record in records)
        return map_records(self.file, records, form + (f", header in line {header.line}" if header else ""), wanted)

    def _records(
        self, rows: Iterable[Split], header: Row | None, keys: tuple[str, ...], needed: int, first_line: int
    ) -> Iterator[tuple[int, Record]]:
        file, width = self.file, len(keys)
        folded = [cell.strip().casefold() for cell in header.cells] if header and header.filled else None
        for line, cells in rows:
            joined = "".join(cells) if cells is not None else "?"
            if not joined or joined.isspace():
                file.tally(line, "Blank lines skipped")
            elif line < first_line:
                if not header or line < header.line:
                    file.tally(line, "Title lines skipped")
            elif cells is None:
                file.bad(line, "a quoted cell is not closed where it should be", 'Write a mark within quotes as ""')
            elif (
                folded and cells[0].strip().casefold() == folded[0] and [c.strip().casefold() for c in cells] == folded
            ):
                file.tally(line, "Repeated headers skipped")
            elif len(cells) == width and '"' not in joined and UNDECODABLE not in joined:
                yield line, dict(zip(keys, cells))  # noqa: B905
            elif self._is_sound(line, cells, width, needed):
                yield line, dict(zip(keys, cells + [""] * width, strict=False))

    def _is_sound(self, line: int, cells: list[str], width: int, needed: int) -> bool:
        if "".join(cells[width:]).strip():
            self.file.tally(line, f"Lines whose cells after column {width} are ignored")
        return True

    def _find_header(self) -> tuple[Row, Layout] | None:
        """The first row that names the columns, provided that the rows above it look like titles."""
        wanted = self.file.options.wanted
        by_name = not all(name.isdecimal() for name in wanted)
        for index, row in enumerate(self.rows[:_TITLE_ROWS]):
            above, keys = self.rows[:index], _keys(row.cells)
            if by_name:
                layout = select(wanted, keys) or select([name.partition(".")[0] for name in wanted], keys)
            elif self._lies_among_data(row, above):
                continue
            else:
                layout = recognise(keys)
                is_first = all(other.filled < row.filled for other in above)
                if not (layout.context and layout.fit == names.EXACT) and not (is_first and self._heads(index, layout)):
                    continue
            if layout:
                return row, layout
        return None

    def _heads(self, index: int, layout: Layout) -> bool:
        """Whether a row is a header although it does not name a pair in so many words."""
        row, *below = self.rows[index : index + 2]
        keys, are_headings = _keys(row.cells), all(map(shapes.HEADING.fullmatch, row.cells))
        if layout.context:
            is_alone = are_headings and bool(below) and not recognise(_keys(below[0].cells)).context
            return shapes.stands_out(self.rows[index:]) or (is_alone and (layout.fit < names.PHRASE or not self.tabbed))
        data = self.rows[index + 1 : index + (_TITLE_ROWS if layout.conversations else 2)]
        holds_json = any(nesting.offer(cell) == nesting.EXAMPLES for other in data for cell in other.cells)
        holds_json = holds_json or (bool(layout.conversations) and not data)
        is_turn = {"role", "text"} <= turn_keys(keys).keys() and fold(turn_keys(keys)["role"]) in ("role", "sender")
        if script_keys(keys) or (are_headings and (holds_json or is_turn)):
            return True
        return layout.text is not None and self._may_head_text(row)

    def _lies_among_data(self, row: Row, above: list[Row]) -> bool:
        """Full rows are titles only if a blank row sets them off, which it does not where one follows every row."""
        full = sum(other.filled >= row.filled for other in above)
        if row.line - 1 in self._blank_lines:
            return full > 1 and row.line + 1 in self._blank_lines
        return 0 < full == len(above)

    def _may_head_text(self, row: Row) -> bool:
        """A lone `Text` above a wider table is a title."""
        return row.filled > 1 or self.regularity < 0.5 or (len(row.cells) == 1 and not self.tabbed)

    def _settle(self) -> tuple[Row | None, tuple[str, ...], list[str], int]:
        """The header, the columns' keys, those to use unless their names tell, and the first line of data."""
        file, wanted = self.file, list(self.file.options.wanted)
        rows = self.rows[self._untitled_start() :]
        header = self.header[0] if self.header else shapes.unknown_header(rows)
        tabbed, guessed = self.tabbed, False
        if not header:
            stands_out = len(rows) > 3 and shapes.stands_out(rows)
            if stands_out and not wanted and not tabbed:  # CSV usually has one. Among tabs, a short pair is as likely.
                header, guessed = rows[0], True
            elif stands_out or not (wanted or tabbed):
                file.choose("the first row is read as data (if it is a header, give its names as -columns)")
        rows = [row for row in rows if not header or row.line > header.line]
        keys = _keys(header.cells if header else [""] * max(self.width, 2 * tabbed))
        first = header or (rows[0] if rows else Row(1, []))
        wanted = names.parted(wanted, keys)
        if not all(names.find(name, keys) or names.find(name.partition(".")[0], keys) for name in wanted):
            flag = "-turns" if file.options.turns else "-columns"
            raise file.error(
                first.line,
                f"{flag} {','.join(file.options.wanted)} does not match this row: {listing(first.cells)}. "
                "Give names from the header, or numbers from 1.",
            )
        wanted = [names.find(name, keys) or name for name in wanted]
        if not (wanted or self.header):
            places = self._guess_columns(rows, keys, first, headed=header is not None)
            wanted = [keys[place] for place in places]
            if guessed:
                file.choose(f"the header is a guess (if it is data, give -columns {_numbers(places)})")
        return header, keys, wanted, header.line + 1 if header else first.line if self._untitled_start() else 1

    def _untitled_start(self) -> int:
        """With no known header to say so, leading lone cells are titles only if a blank row or `#` marks them."""
        start = 0
        for index, row in enumerate(self.rows[:_TITLE_ROWS]):
            if row.filled > 1:
                return index if start == index or shapes.unknown_header(self.rows[index:]) else start
            if row.line + 1 in self._blank_lines or row.cells[0].startswith(("#", "sep=")):
                start = index + 1
        return 0

    def _guess_columns(self, rows: list[Row], keys: tuple[str, ...], first: Row, headed: bool) -> list[int]:
        if (width := len(keys)) == 1:
            return [0]
        conversations = [
            i for i in range(width) if rows and is_conversation(decoded("".join(rows[0].cells[i : i + 1])))
        ]
        if len(conversations) == 1 and all(shapes.are_ids(column(rows, i)) for i in range(conversations[0])):
            return conversations
        places = [i for i in range(width) if 2 * len(column(rows, i)) >= len(rows)]
        worded = [i for i in places if not shapes.are_ids(column(rows, i))]
        # Leading numbers are ids or dates. Later ones may be answers.
        after_ids = places[places.index(worded[0]) :] if worded else []
        places = after_ids if len(after_ids) >= 2 else places
        context, text = places[:2] if len(places) > 1 else (0, 1)
        half_known = all(map(shapes.NAME.fullmatch, first.cells)) and any(map(names.is_paired, first.cells))
        labelled = shapes.are_labels(contexts := column(rows, context))
        is_speaker = SPEAKER_WORDS & {*names.words(keys[context])} and 2 * len(set(contexts)) <= len(contexts)
        # By name where there is one: with numbers, a header that was only guessed would be read as data.
        as_script = script_remedy([re.sub(r"^column (?=\d+$)", "", keys[place]) for place in (context, text)], "")
        if (headed and len(places) > 2 and worded != places[:2]) or (half_known and (not headed or len(worded) < 2)):
            problem = f"cannot tell which columns to use from: {listing(first.cells)}"
        elif shapes.counts_up(column(rows[1:], context)) and not shapes.is_numeric(column(rows[1:], text)):
            problem = f"column {context + 1} looks like row numbers, not contexts"
        elif is_speaker or (labelled and width > 2):
            raise self.file.error(first.line, f"column {context + 1} looks like speakers, not contexts. {as_script}.")
        else:
            if labelled:
                self.file.choose(f"the contexts look like speakers or labels. {as_script}")
            return [context, text]
        remedy = "Give -columns CONTEXT,RESPONSE or -columns TEXT, by name or by number from 1"
        raise self.file.error(first.line, f"{problem}. {remedy}; for a script, -turns SPEAKER,TEXT.")


def _keys(cells: list[str]) -> tuple[str, ...]:
    """A column whose name is missing or taken goes by its number."""
    keys: dict[str, None] = {}
    for place, cell in enumerate(cells, 1):
        is_free = fold(cell[:200]) and cell.strip() not in keys and not re.fullmatch(r"column \d+", cell.strip())
        keys[cell.strip() if is_free else f"column {place}"] = None
    return tuple(keys)


def _numbers(places: list[int]) -> str:
    return ",".join(str(place + 1) for place in places)
