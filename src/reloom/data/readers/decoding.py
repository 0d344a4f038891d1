"""From a file's bytes to text: compression, encodings and line ends."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from reloom.data.sources import Source
from reloom.errors import UserError

MAX_EXPANSION = 200  # Real text shrinks 3 to 10 times.
FREE_EXPANSION_BYTES = 32 << 20  # Up to here any ratio will do.
UNDECODABLE = "\udfff"  # Stands for bad bytes. No valid text holds a lone surrogate.
codecs.register_error("reloom-mark", lambda error: (UNDECODABLE, error.end))

_COMPRESSIONS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}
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


class NotTextError(UserError):
    def __init__(self, name: str, what: str) -> None:
        super().__init__(f"{name} is {what}.")
        self.what = what


def require_modest_expansion(name: str, stored: int, produced: int, remedy: str) -> None:
    if produced > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * stored):
        raise UserError(
            f"{name} expands more than {MAX_EXPANSION} times, the limit for a compressed file. "
            f"If it really is your data, {remedy}."
        )


@contextlib.contextmanager
def open_text(source: Source, encoding: str | None, advance: Callable[[int], None]) -> Iterator[io.TextIOWrapper]:
    """Every kind of line end reads as a newline, and bytes that do not decode as `UNDECODABLE`."""
    with source.path.open("rb") as file:
        start = file.peek(16)
        opener = next((opener for magic, opener in _COMPRESSIONS.items() if re.match(magic, start)), None)
        with opener(file) if opener else contextlib.nullcontext(file) as content:
            # One large read reaches the expansion limit before any time goes into parsing.
            buffer_size = FREE_EXPANSION_BYTES + 1 if opener else 1 << 20
            data = io.BufferedReader(_Metered(source.name, file, content, advance), buffer_size)
            encoding = _choose_encoding(source.name, data.peek()[:4096], encoding)
            yield io.TextIOWrapper(data, encoding, errors="reloom-mark")


class _Metered(io.RawIOBase):
    """Reports progress, and watches how far compressed content expands."""

    def __init__(self, name: str, file: BinaryIO, content: Any, advance: Callable[[int], None]) -> None:
        self._name, self._file, self._content, self._advance = name, file, content, advance
        self._consumed = self._produced = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._content.readinto(buffer)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UserError(f"{self._name} is damaged or cut short ({error}). Copy or download it again.") from None
        self._advance(self._file.tell() - self._consumed)
        self._consumed, self._produced = self._file.tell(), self._produced + count
        require_modest_expansion(self._name, self._consumed, self._produced, "decompress it first")
        return count


def _choose_encoding(name: str, start: bytes, asked: str | None) -> str:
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
