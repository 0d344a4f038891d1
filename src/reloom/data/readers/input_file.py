"""A text file being read: its lines, and the faults of its encoding."""

import io
import itertools
from collections.abc import Iterator

from reloom.data.notes import Notes
from reloom.data.options import DataOptions
from reloom.data.readers.decoding import UNDECODABLE
from reloom.data.readers.file_report import FileReport
from reloom.errors import UserError

MAX_LINE = 64_000_000  # Characters in a line or a record. Plain text read as one document has no such limit.
HEAD = 1 << 20  # Characters from which the format is recognised.
_BLOCK = 1 << 18
_MARK = "\ufeff"  # Files that were joined have a byte order mark at each seam.
_DOS_END = "\x1a"


class InputFile(FileReport):
    def __init__(self, name: str, text: io.TextIOWrapper, options: DataOptions, notes: Notes, number: int) -> None:
        super().__init__(name, options, notes, number)
        self._text = text
        self._start = text.read(HEAD)
        self.head_is_all = len(self._start) < HEAD
        self._start = self._start.lstrip(_MARK)
        # The start of the file, ending with a whole line unless it is all one line.
        self.head = self._start if self.head_is_all else self._start.rpartition("\n")[0] or self._start
        self._check_encoding()

    @property
    def as_text(self) -> str:
        """The flags that read this file as plain text."""
        return "-format text" + " without -columns" * bool(self.options.columns)

    def blocks(self) -> Iterator[tuple[int, str]]:
        """The text, once, in blocks; each with the number of the line in which it starts."""
        line = 1
        for block in itertools.chain([self._start], iter(lambda: self._text.read(_BLOCK), "")):
            yield line, block
            line += block.count("\n")

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines without their ends. Only a newline ends one; a form feed or U+2028 is text."""
        unfinished: list[str] = []
        size, number = 0, 1
        for _, block in self.blocks():
            *lines, rest = block.split("\n")
            if size + len(lines[0] if lines else rest) > MAX_LINE:
                raise self.too_long(number)
            if lines:
                lines[0] = "".join([*unfinished, lines[0]])
                unfinished, size = [], 0
            unfinished.append(rest)
            size += len(rest)
            for line in lines:
                yield number, line.lstrip(_MARK)
                number += 1
        if last := "".join(unfinished).lstrip(_MARK).rstrip(_DOS_END):
            yield number, last

    def undecodable(self, line: int, skipped: str = "Lines skipped that do not decode") -> None:
        if not self.options.skip_bad_lines:
            raise self._encoding_error(line)
        self.tally(line, skipped)

    def too_long(self, line: int) -> UserError:
        return self.error(
            line,
            f"this line or record is over the limit of {MAX_LINE:,} characters. "
            f"Split it, or give {self.as_text} to read the file as one document.",
        )

    def _encoding_error(self, line: int) -> UserError:
        encoding = self._text.encoding.removesuffix("-sig").upper()
        return self.error(
            line,
            f"this is not {encoding} text. Name the file's encoding, as in -encoding cp1252 (Western), "
            f"cp949 (Korean), shift_jis or gb18030, or save it as UTF-8. "
            "If only a few lines are damaged, give -skip_bad_lines.",
        )

    def _check_encoding(self) -> None:
        encoding = self._text.encoding
        if not encoding.startswith("utf-8"):
            self.choose(f"decoded as {encoding}")
        if UNDECODABLE in self._start and not self.options.skip_bad_lines:
            # Said first, since every other complaint about such a file would mislead.
            self.undecodable(self._start.count("\n", 0, self._start.index(UNDECODABLE)) + 1)
        if encoding == self.options.encoding and _is_utf8_misread(self.head, encoding):
            self.choose(f"it looks like UTF-8, which -encoding {encoding} garbles")


def _is_utf8_misread(text: str, encoding: str) -> bool:
    try:
        data = text.replace(UNDECODABLE, "").encode(encoding)
        return not data.isascii() and data.decode() != text
    except UnicodeError:
        return False
