"""Turns the names that users give (files, folders, globs, URLs, data sets) into local files."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from reloom.console import say
from reloom.data import tfds
from reloom.data.download import download, is_url, public_name
from reloom.data.notes import counted
from reloom.data.tokenizer import MODEL_FILE, SYMBOLS_FILE, Tokenizer, symbols_file, tokenizer_from_files
from reloom.errors import UserError

MAX_TOKENIZER_BYTES = 256 << 20
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|copying)([._-].*)?", re.IGNORECASE)
_COMPRESSED = re.compile(r"\.(gz|bz2|xz)$")


class Source(NamedTuple):
    name: str  # For messages.
    path: Path
    suffix: str  # A hint at the format.
    named: bool = True  # False if it was found in a folder or by a glob.


def find_sources(names: str | Sequence[str]) -> list[Source]:
    """In the order given; a folder's or a glob's files in the order of their names. Each file comes once."""
    found: dict[Path, Source] = {}
    repeats = 0
    for name in [names] if isinstance(names, str | os.PathLike) else names:
        for source in _expand(os.fspath(name)):
            repeats += found.setdefault(source.path.resolve(), source) is not source
    if repeats:
        say(f"Ignored {counted(repeats, 'repeated mention')} of a file: each is read once.")
    return list(found.values())


def find_tokenizer(name: str, symbols: Mapping[str, str] | None = None) -> Tokenizer:
    """Loads a SentencePiece model from a path or a URL."""
    path, name = (download(name), public_name(name)) if is_url(name) else (Path(os.path.expanduser(name)), name)
    if not os.path.isfile(path):
        raise UserError(f"-tokenizer {name} is not a file. Give a SentencePiece model, such as a run's {MODEL_FILE}.")
    refusal = UserError(f"-tokenizer {name} is no SentencePiece model. Give the .model file, not the .vocab file.")
    if path.stat().st_size > MAX_TOKENIZER_BYTES:
        raise refusal
    try:
        return tokenizer_from_files({MODEL_FILE: path.read_bytes(), SYMBOLS_FILE: symbols_file(symbols or {})})
    except UserError:
        raise refusal from None


def _expand(name: str) -> list[Source]:
    path = os.path.expanduser(name)
    if is_url(name):
        return [Source(public_name(name), download(name), _suffix(public_name(name)))]
    if os.path.isfile(path):
        return [Source(name, Path(path), _suffix(name))]
    if name.startswith(tfds.PREFIX):
        return [Source(name, tfds.fetch_split(name), ".jsonl")]
    if os.path.isdir(path):
        matches = [path]
    elif os.path.exists(path):
        raise UserError(f"{name} is a pipe or a device, and data is read more than once. Save it to a file first.")
    elif not (matches := sorted(glob.glob(path, recursive=True))):
        raise UserError(_missing(name))
    files = list(dict.fromkeys(file for match in matches for file in _files_under(match)))
    if about := [file for file in files if _ABOUT_THE_DATA.fullmatch(os.path.basename(file))]:
        others = f" and {counted(len(about) - 1, 'more file')} like it" if about[1:] else ""
        say(f"Left out {about[0]}{others}. Name such a file to include it.")
    if not (files := sorted(set(files) - set(about))):
        raise UserError(f"{name} holds no data files. Check the path.")
    return [Source(file, Path(file), _suffix(file), named=False) for file in files]


def _files_under(path: str) -> Iterator[str]:
    if os.path.isfile(path):
        yield path
    for folder, subfolders, files in os.walk(path):
        # A run folder inside the data must not become data.
        subfolders[:] = sorted(
            name for name in subfolders if name[0] != "." and not os.path.exists(os.path.join(folder, name, MODEL_FILE))
        )
        paths = (os.path.join(folder, name) for name in sorted(files) if name[0] != ".")
        yield from filter(os.path.isfile, paths)


def _missing(name: str) -> str:
    if "://" in name:
        return f"Cannot read {name}: only http:// and https:// addresses are fetched. Copy it to a local file first."
    if "," in name and all(map(os.path.exists, name.split(","))):
        return f"{name} does not exist. To give several files, separate them with spaces, not commas."
    if any(mark in name for mark in "*?["):
        return f"No file matches {name}. Check the pattern."
    return f"{name} does not exist. Check the path."


def _suffix(name: str) -> str:
    return os.path.splitext(_COMPRESSED.sub("", name.lower()))[1]
