"""What reading chose, skipped and changed, kept apart from file names so that a cache can repeat it."""

import dataclasses
from collections.abc import Sequence

IGNORED = "ignored"
MAX_KEYS = 1000


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@dataclasses.dataclass
class Notes:
    """Plain JSON inside. Files are numbered in the order they are read."""

    choices: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # Message: first file, files.
    tallies: dict[str, list[int]] = dataclasses.field(default_factory=dict)  # Message: first file, its line, count.
    keys: dict[str, dict[str, int]] = dataclasses.field(default_factory=dict)  # A key's path: how often each use.
    units: dict[str, str] = dataclasses.field(default_factory=dict)  # File: what it has in place of lines.

    def count_key(self, path: str, use: str) -> dict[str, int]:
        """Returns the key's counts."""
        if path not in self.keys and len(self.keys) >= MAX_KEYS:  # Records may each have keys of their own.
            path = "(further keys)"
        counts = self.keys.setdefault(path, {})
        counts[use] = counts.get(use, 0) + 1
        return counts

    def choose(self, file: int, message: str) -> None:
        self.choices.setdefault(message, [file, 0])[1] += 1

    def tally(self, file: int, line: int, message: str) -> None:
        self.tallies.setdefault(message, [file, line, 0])[2] += 1

    def lines(self, names: Sequence[str]) -> list[str]:
        lines = []
        for message, (file, files) in self.choices.items():
            others = f" and {counted(files - 1, 'more file')}" if files > 1 else ""
            lines.append(f"{names[file]}{others}: {message}.")
        for message, (file, line, count) in self.tallies.items():
            lines.append(f"{message}: {count:,} (first in {names[file]}, {self.units.get(str(file), 'line')} {line}).")
        return lines
