"""The examples in a list of sources."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from reloom.data.entries import file_digest
from reloom.data.examples import Example, document
from reloom.data.notes import Notes
from reloom.data.options import DataOptions
from reloom.errors import UserError


class Corpus:
    def __init__(self, sources: str | Sequence[str], options: DataOptions, turn_break: str) -> None:
        self.names = [sources] if isinstance(sources, str) else list(sources)
        for name in self.names:
            if not Path(name).is_file():
                raise UserError(f"{name} does not exist. Check the path.")
        self.key = [file_digest(Path(name)) for name in self.names]

    def read(self, notes: Notes, activity: str | None = None) -> Iterator[Example]:
        for name in self.names:
            text = Path(name).read_text("utf-8-sig")
            lines = [line for line in text.split("\n") if line.strip()]
            if all("\t" in line for line in lines):
                yield from (Example(line.split("\t")[0], line.split("\t")[1]) for line in lines)
            else:
                yield from document([text])
