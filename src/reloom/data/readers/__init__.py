"""Reads a data file: a container gives its records, a schema says what their keys mean, and rows become examples."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator

from reloom.data.examples import Example
from reloom.data.notes import Notes, progress
from reloom.data.options import DataOptions
from reloom.data.readers.containers import FORMATS, tables
from reloom.data.readers.feedback import FeedbackReading, PromptRows
from reloom.data.readers.judges import Survey
from reloom.data.readers.reading import Reading
from reloom.data.readers.rows import Row, Rows
from reloom.data.sources import Source
from reloom.errors import UserError


class DataFile:
    def __init__(self, source: Source, options: DataOptions, number: int = 0) -> None:
        """`number` is its place among the files that are read."""
        self._source, self._options, self._number = source, options, number
        self._survey = Survey(self._rows)
        self._rows_of = PromptRows if options.feedback == "prompts" else Rows

    def read(self, notes: Notes, advance: Callable[[int], None]) -> Iterator[Example]:
        """`advance` is told of the bytes that are done."""
        source, options = self._source, self._options
        may_be_text = FORMATS.get(source.suffix) == "yaml" and not (options.format or options.wanted)
        if may_be_text and (options.guess or not (source.named or self._first_row())):  # Such as a program's settings.
            options = dataclasses.replace(DataOptions(format="text"), encoding=options.encoding)
        for table in tables(source, options, notes, self._number, advance):
            reading = FeedbackReading if options.feedback else Reading
            yield from reading(table, self._survey, source.is_held).examples()

    def _rows(self) -> Iterator[Row]:
        """Without the bad ones, and with no report."""
        options = dataclasses.replace(self._options, skip_bad_lines=True)
        with progress("Checking", self._source.path.stat().st_size) as advance:
            for table in tables(self._source, options, Notes(), self._number, advance):
                rows = self._rows_of(table)
                for line, record in table.records:
                    yield from rows.of(line, record)

    def splits(self) -> set[str]:
        """Those that a key of its records names."""
        row = self._first_row()
        keys = [key for sort, key in row.layout.judges if sort == "split"] if row else []
        kept = [name.casefold() for name in self._options.kept]
        return {split for key in keys if key.casefold() not in kept for split in self._survey.splits(key)}

    def _first_row(self) -> Row | None:
        """None if its first record gives none. Reading it says why."""
        with contextlib.suppress(UserError):
            for table in tables(self._source, self._options, Notes(), self._number, lambda _: None):
                for line, record in itertools.islice(table.records, 1):
                    return next(self._rows_of(table).of(line, record), None)
        return None
