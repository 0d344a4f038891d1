"""Turns the names that users give (files, folders, globs, URLs, data sets) into local files."""

import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from reloom.data import tfds
from reloom.data.download import download, is_url, public_name
from reloom.data.folders import data_files, without_own
from reloom.data.notes import counted
from reloom.data.tokenizer import MODEL_FILE, SYMBOLS_FILE, Tokenizer, symbols_file, tokenizer_from_files
from reloom.errors import UserError

logger = logging.getLogger(__name__)

MAX_TOKENIZER_BYTES = 256 << 20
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
    for name in [names] if isinstance(names, str | os.PathLike) else without_own(list(map(os.fspath, names))):
        for source in _expand(os.fspath(name)):
            repeats += found.setdefault(source.path.resolve(), source) is not source
    if repeats:
        logger.info(f"Ignored {counted(repeats, 'repeated mention')} of a file: each is read once.")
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
    if os.path.exists(path) and not os.path.isdir(path):
        raise UserError(f"{name} is a pipe or a device, and data is read more than once. Save it to a file first.")
    if (files := data_files(path)) is None:
        raise UserError(_missing(name))
    if not files:
        raise UserError(f"{name} holds no data files. Check the path.")
    return [Source(file, Path(file), _suffix(file), named=False) for file in files]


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
