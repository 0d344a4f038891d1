"""Reads a data file: a container gives its records, a schema says what their keys mean, and rows become examples."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator

from reloom.data.examples import Example
from reloom.data.notes import MAX_KEYS, Notes, progress
from reloom.data.options import DataOptions
from reloom.data.readers.containers import FORMATS, tables
from reloom.data.readers.judges import MOST_VALUES, split_of, watched
from reloom.data.readers.reading import Reading
from reloom.data.readers.rows import Row, Rows
from reloom.data.readers.values import BadRecordError
from reloom.data.sources import Source
from reloom.errors import UserError

_FIRST_ROWS = 200


class DataFile:
    def __init__(self, source: Source, options: DataOptions, number: int = 0) -> None:
        """`number` is its place among the files that are read."""
        self._source, self._options, self._number = source, options, number
        self._values: dict[str, collections.Counter[str]] = {}
        self._is_surveyed = False

    def read(self, notes: Notes, advance: Callable[[int], None]) -> Iterator[Example]:
        """`advance` is told of the bytes that are done."""
        source, options = self._source, self._options
        may_be_text = FORMATS.get(source.suffix) == "yaml" and not (options.format or options.wanted)
        if may_be_text and (options.guess or not (source.named or self._first_row())):  # Such as a program's settings.
            options = dataclasses.replace(DataOptions(format="text"), encoding=options.encoding)
        for table in tables(source, options, notes, self._number, advance):
            yield from Reading(table, self, source.is_held).examples()

    def rows(self) -> Iterator[Row]:
        """Without the bad ones, and with no report."""
        options = dataclasses.replace(self._options, skip_bad_lines=True)
        with progress("Checking", self._source.path.stat().st_size) as advance:
            for table in tables(self._source, options, Notes(), self._number, advance):
                rows = Rows(table)
                for line, record in table.records:
                    yield from rows.of(line, record)

    def first_rows(self) -> list[Row]:
        return list(itertools.islice(self.rows(), _FIRST_ROWS))

    def values(self, key: str) -> collections.Counter[str]:
        """It takes a pass of its own, since a file may be sorted by the key."""
        if key not in self._values and not self._is_surveyed:
            found: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
            for row in self.rows():
                with contextlib.suppress(BadRecordError):
                    for name, value in watched(row):
                        if (name in found or len(found) < MAX_KEYS) and len(found[name]) <= MOST_VALUES:
                            found[name][value] += 1
                if len(found[key]) > MOST_VALUES:
                    self._values[key] = found[key]
                    break
            else:
                self._values, self._is_surveyed = found, True
        return self._values.get(key, collections.Counter())

    def splits(self) -> set[str]:
        """Those that a key of its records names."""
        row = self._first_row()
        keys = [key for sort, key in row.layout.judges if sort == "split"] if row else []
        kept = [name.casefold() for name in self._options.kept]
        return {s for key in keys if key.casefold() not in kept for s in map(split_of, self.values(key)) if s}

    def _first_row(self) -> Row | None:
        """None if its first record gives none. Reading it says why."""
        with contextlib.suppress(UserError):
            for table in tables(self._source, self._options, Notes(), self._number, lambda _: None):
                for line, record in itertools.islice(table.records, 1):
                    return next(Rows(table).of(line, record), None)
        return None
