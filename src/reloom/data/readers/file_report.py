"""Where the readers of one file report their choices, their faults, and what became of each key."""

from collections.abc import Iterable, Mapping

from reloom.data.notes import IGNORED, Notes
from reloom.data.options import DataOptions
from reloom.data.readers.names import listing, quoted
from reloom.errors import UserError

_MOST_NOTES_OF_KEYS = 8  # Records may each have keys of their own.

Counter = tuple[dict[str, int], str]  # A key's counts by use, and the use to count.


class FileReport:
    def __init__(self, name: str, options: DataOptions, notes: Notes, number: int, unit: str = "line") -> None:
        """`number` is the file's place among those read, and `unit` what its records are numbered by."""
        self.name, self.options, self.number, self._notes, self._unit = name, options, number, notes, unit
        self._chosen: set[str] = set()
        self._ignored: set[str] = set()
        self._notes_of_keys = 0
        if unit != "line":
            notes.units[str(number)] = unit

    def part(self, name: str) -> "FileReport":
        """For a part of the file that numbers its own records, such as a sheet."""
        return FileReport(f"{self.name}, {name}", self.options, self._notes, self.number, self._unit)

    def choose(self, message: str) -> None:
        if message not in self._chosen:
            self._chosen.add(message)
            self._notes.choose(self.number, message)

    def tally(self, line: int, message: str) -> None:
        self._notes.tally(self.number, line, message)

    def error(self, line: int, message: str) -> UserError:
        return UserError(f"{self.name}, {self._unit} {line}: {message}")

    def bad(self, line: int, problem: str, remedy: str = "Fix it") -> None:
        """Stops the run, or counts the line if bad ones are to be skipped."""
        if not self.options.skip_bad_lines:
            raise self.error(line, f"{problem}. {remedy}, or give -skip_bad_lines to leave such lines out.")
        self.tally(line, "Bad lines skipped")

    def account(self, keys: Iterable[str], uses: Mapping[str, str], within: str = "") -> list[Counter]:
        """Counts each key under its use, or as ignored, which it says once. `within` is their object's path."""
        counters, new = [], []
        for key in keys:
            path, use = f"{within}.{key}" if within else key, uses.get(key, IGNORED)
            counters.append((self._notes.count_key(path, use), use))
            if use == IGNORED and self._notes_of_keys <= _MOST_NOTES_OF_KEYS and path not in self._ignored:
                new.append(path)
        if new:
            self._ignored.update(new)
            self._notes_of_keys += 1
            if self._notes_of_keys > _MOST_NOTES_OF_KEYS:
                self.choose("more keys are ignored, which `reloom inspect` lists")
            else:
                hint = "" if within else " (-columns chooses others)"
                self.choose(f"{listing(quoted(new))} {'are' if new[1:] else 'is'} ignored{hint}")
        return counters
