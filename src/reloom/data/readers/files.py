"""A file being read: its text, and the report of what was chosen, skipped and ignored in it."""

import bz2
import codecs
import contextlib
import gzip
import io
import itertools
import lzma
import re
import shlex
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from reloom.data.examples import Document
from reloom.data.notes import IGNORED, Notes
from reloom.data.options import FEEDBACK, DataOptions
from reloom.errors import UserError

MAX_LINE = 64_000_000  # Characters in a line or a record. Plain text read as one document has no such limit.
BLOCK = 1 << 20  # Characters read at once. The format is recognised from the first block.
_MARK = "\ufeff"  # Files that were joined have a byte order mark at each seam.
_DOS_END = "\x1a"
_MOST_NOTES_OF_KEYS = 8  # Records may each have keys of their own.
MAX_EXPANSION = 200  # Real text shrinks 3 to 10 times.
FREE_EXPANSION_BYTES = 32 << 20  # Up to here any ratio will do.
UNDECODABLE = "\udfff"  # Stands for bad bytes. No valid text holds a lone surrogate.
codecs.register_error("reloom-mark", lambda error: (UNDECODABLE, error.end))

_COMPRESSIONS: dict[bytes, Any] = {rb"\x1f\x8b": gzip.open, rb"BZh[1-9]1AY&SY": bz2.open, rb"\xfd7zXZ\x00": lzma.open}
_MARKS = {  # UTF-32's come first, since one starts with UTF-16's.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as xlsx, CSV or text",
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Office file. Save it as xlsx, CSV or text",
    rb"PAR1\x15": "a Parquet file inside a compressed one. Decompress it first",
    rb"%PDF-\d": "a PDF. Save its text to a file",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard. Decompress it first",
    rb"(?s).{257}ustar[ \x00]": "a tar archive. Unpack it and give the folder",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}

Counter = tuple[dict[str, int], str]  # A key's counts by use, and the use to count.


class NotTextError(UserError):
    def __init__(self, name: str, what: str) -> None:
        super().__init__(f"{name} is {what}.")
        self.what = what


class Report:
    def __init__(self, name: str, options: DataOptions, notes: Notes, number: int, unit: str = "line") -> None:
        """`number` is the file's place among those read, and `unit` what its records are numbered by."""
        self.name, self.options, self.number, self._notes, self._unit = name, options, number, notes, unit
        self._chosen: set[str] = set()
        self._ignored: set[str] = set()
        self._notes_of_keys = 0
        if unit != "line":
            notes.units[str(number)] = unit

    def part(self, name: str) -> "Report":
        """For a part of the file that numbers its own records, such as a sheet."""
        return Report(f"{self.name}, {name}", self.options, self._notes, self.number, self._unit)

    def choose(self, message: str) -> None:
        if message not in self._chosen:
            self._chosen.add(message)
            self._notes.choose(self.number, message)

    def tally(self, line: int, message: str) -> None:
        self._notes.tally(self.number, line, message)

    def hint(self, objective: str) -> str:
        """For a note that bad answers are left out."""
        self._notes.unused_feedback = FEEDBACK[objective]
        return f"-objective {objective} would use them"

    def error(self, line: int, message: str) -> UserError:
        return UserError(f"{self.name}, {self._unit} {line}: {message}")

    def bad(self, line: int, problem: str, remedy: str = "Fix it") -> None:
        """Stops the run, or counts the line if bad ones are to be skipped."""
        if not self.options.skip_bad_lines:
            raise self.error(line, f"{problem}. {remedy}, or give -skip_bad_lines to leave such lines out.")
        self.tally(line, "Bad lines skipped")

    def refusal(self, line: int, problem: str, readings: Mapping[str, str]) -> UserError:
        """`readings` has the flags for each."""
        lines = [f"  to {reading}: {flags}" for reading, flags in readings.items()]
        return self.error(line, "\n".join([f"{problem}. Give one of these:", *lines]))

    def ambiguous(self, line: int, problem: str, readings: Mapping[str, str]) -> None:
        """Returns only under `data.guess`, and the caller then goes on with its guess."""
        if not self.options.guess:
            raise self.refusal(line, problem, readings)
        self.choose(f"{problem}, but data.guess reads it as the run began")

    def flag(self, name: str, *values: str) -> str:
        """As it is typed, with what a flag that lists keys has already."""
        given = {"keep": self.options.keep, "ignore": self.options.ignore}.get(name)
        if name != "keep":  # Names match without their punctuation.
            values = tuple(re.sub(r"(?<![^+])column (?=\d+(\+|$))", "", value).replace(",", " ") for value in values)
        return f"-{name} {shlex.quote(','.join([given, *values] if given else values))}"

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


class Table(NamedTuple):
    """What a container gives: a file's or a sheet's numbered records, or else plain text."""

    file: Report
    form: str  # Its container, for messages.
    records: Iterable[tuple[int, Any]] = ()
    keys: tuple[str, ...] = ()  # Of a grid, whose records are lists of cells.
    columns: Sequence[str] = ()  # These two stand in for the flags of their names.
    turns: Sequence[str] = ()
    documents: Iterable[Document] = ()
    headings: Sequence[str] = ()  # As they are written, for keys that go by their numbers.


class TextFile(Report):
    def __init__(
        self, name: str, path: Path, options: DataOptions, notes: Notes, number: int, advance: Callable[[int], None]
    ) -> None:
        super().__init__(name, options, notes, number)
        self._encoding = find_encoding(name, path, options.encoding)
        blocks = text_blocks(name, path, self._encoding, advance)
        first = next(blocks, "")
        self.head_is_all, first = len(first) < BLOCK, first.lstrip(_MARK)
        self.blocks = itertools.chain([first], blocks)
        self.head = first if self.head_is_all else first.rpartition("\n")[0] or first  # Whole lines, if it has any.
        self.as_text = "-format text without -columns" if options.columns else "-format text"
        if not self._encoding.startswith("utf-8"):
            self.choose(f"decoded as {self._encoding}")
        if UNDECODABLE in first and not options.skip_bad_lines:  # Any other complaint about it would mislead.
            self.undecodable(first.count("\n", 0, first.index(UNDECODABLE)) + 1)
        if self._encoding == options.encoding and _is_utf8_misread(self.head, self._encoding):
            self.choose(f"it looks like UTF-8, which -encoding {self._encoding} garbles")

    def lines(self) -> Iterator[tuple[int, str]]:
        """Numbered lines without their ends. Only a newline ends one; a form feed or U+2028 is text."""
        unfinished, number = "", 1
        for block in self.blocks:
            first, *others = block.split("\n")
            unfinished += first
            if len(unfinished) > MAX_LINE:
                raise self.too_long(number)
            if others:
                lines, unfinished = [unfinished, *others[:-1]], others[-1]
                yield from enumerate([line.lstrip(_MARK) for line in lines], number)
                number += len(lines)
        if last := unfinished.lstrip(_MARK).rstrip(_DOS_END):
            yield number, last

    def decodable(self) -> Iterator[str]:
        """The blocks. A line may be a whole book, so only the bad bytes go."""
        line = 1
        for block in self.blocks:
            *stretches, last = block.split(UNDECODABLE)
            for stretch in stretches:
                line += stretch.count("\n")
                self.undecodable(line, "Bytes skipped that do not decode")
            line += last.count("\n")
            yield "".join(stretches) + last

    def sound_lines(self) -> Iterator[tuple[int, str]]:
        for number, line in self.lines():
            if UNDECODABLE in line:
                self.undecodable(number)
            else:
                yield number, line

    def undecodable(self, line: int, skipped: str = "Lines skipped that do not decode") -> None:
        if not self.options.skip_bad_lines:
            raise self.error(
                line,
                f"this is not {self._encoding.removesuffix('-sig').upper()} text. Name the file's encoding, as in "
                "-encoding cp1252 (Western), cp949 (Korean), shift_jis or gb18030, or save it as UTF-8. "
                "If only a few lines are damaged, give -skip_bad_lines.",
            )
        self.tally(line, skipped)

    def too_long(self, line: int) -> UserError:
        return self.error(
            line,
            f"this line or record is over the limit of {MAX_LINE:,} characters. "
            f"Split it, or give {self.as_text} to read the file as one document.",
        )


def _is_utf8_misread(text: str, encoding: str) -> bool:
    try:
        data = text.replace(UNDECODABLE, "").encode(encoding)
        return not data.isascii() and data.decode() != text
    except UnicodeError:
        return False


def require_modest_expansion(name: str, stored: int, produced: int, remedy: str) -> None:
    if produced > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * stored):
        raise UserError(
            f"{name} expands more than {MAX_EXPANSION} times, the limit for a compressed file. "
            f"If it really is your data, {remedy}."
        )


@contextlib.contextmanager
def _decompressed(name: str, path: Path) -> Iterator[tuple[BinaryIO, Any]]:
    """The file, and its content."""
    with path.open("rb") as file:
        openers = [opener for magic, opener in _COMPRESSIONS.items() if re.match(magic, file.peek(16))]
        try:
            yield file, openers[0](file) if openers else file
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UserError(f"{name} is damaged or cut short ({error}). Copy or download it again.") from None


def text_blocks(name: str, path: Path, encoding: str, advance: Callable[[int], None]) -> Iterator[str]:
    """Every kind of line end reads as a newline, and bytes that do not decode as `UNDECODABLE`."""
    with _decompressed(name, path) as (file, content):
        text, done = io.TextIOWrapper(content, encoding, errors="reloom-mark"), 0
        while block := text.read(BLOCK):
            require_modest_expansion(name, file.tell(), content.tell(), "decompress it first")
            advance(file.tell() - done)
            done = file.tell()
            yield block


def find_encoding(name: str, path: Path, asked: str | None) -> str:
    with _decompressed(name, path) as (file, content):
        start = content.read(4096)
        produced = content.seek(FREE_EXPANSION_BYTES + 1)  # The limit is met before any time goes into parsing.
        require_modest_expansion(name, file.tell(), produced, "decompress it first")
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    for magic, what in _NOT_TEXT.items():
        if re.match(magic, start):
            raise NotTextError(name, what)
    if asked and codecs.lookup(asked).name not in ("utf-16", "utf-32"):  # Those two need a mark to tell the order.
        return asked
    if asked and codecs.lookup(asked).name == "utf-32":
        return "utf-32-be" if start.startswith(b"\0\0") else "utf-32-le"
    # In UTF-16, spaces, newlines and Latin letters have a zero byte, always on the same side.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if asked or (max(even, odd) > len(start) / 50 and max(even, odd) > max(2, 8 * min(even, odd))):
        return "utf-16-be" if even > odd else "utf-16-le"
    if even + odd > max(2, len(start) / 1000):
        raise NotTextError(name, "not text. If it is, name its encoding with -encoding")
    return "utf-8"


def quoted(keys: Iterable[str]) -> list[str]:
    return [key if re.fullmatch(r"column \d+", key) else f"'{key}'" for key in keys]


def listing(names: Sequence[str]) -> str:
    shown = ", ".join(name if len(name) <= 60 else f"{name[:60]}..." for name in names[:12])
    return shown + (", ..." if names[12:] else "")
