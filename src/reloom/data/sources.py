"""Turns the names that users give (files, folders, globs, URLs, data sets) into local files."""

import dataclasses
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from reloom.data import tfds
from reloom.data.download import download, is_url, public_name
from reloom.data.folders import base_of, data_files, is_description, say_left_out, without_own
from reloom.data.hub import fetch_splits
from reloom.data.hub_repository import PREFIX as HUB_PREFIX
from reloom.data.notes import counted
from reloom.data.splits import Purpose, choose_splits, find_splits, kind_of, say_choice
from reloom.data.tokenizer import MODEL_FILE, SYMBOLS_FILE, Tokenizer, symbols_file, tokenizer_from_files
from reloom.errors import UserError

logger = logging.getLogger(__name__)

MAX_TOKENIZER_BYTES = 256 << 20
_COMPRESSED = re.compile(r"\.(gz|bz2|xz)$")
_CONTAINERS = (".parquet", ".pq", ".arrow", ".feather", ".xlsx", ".xlsm")


class Source(NamedTuple):
    name: str  # For messages.
    path: Path
    suffix: str  # A hint at the format.
    named: bool = True  # False if it was found in a folder or by a glob.
    validates: bool = False  # Whether it is of the validation split of a source that trains.


@dataclasses.dataclass(frozen=True)
class Pins:
    """What a run keeps, so that its sources' names mean the same files when it resumes."""

    reads_splits: bool = True  # False for a run from before folders had splits, or files other than text.
    commits: dict[str, str] = dataclasses.field(default_factory=dict)  # Of Hub data sets. Finding one adds it.


def find_sources(names: str | Sequence[str], purpose: Purpose = "train", pins: Pins | None = None) -> list[Source]:
    """In the order given; a folder's or a glob's files in the order of their names. Each file comes once."""
    names = [os.fspath(names)] if isinstance(names, str | os.PathLike) else without_own(list(map(os.fspath, names)))
    found: dict[tuple[Path, bool], Source] = {}
    repeats, pins = 0, pins or Pins()
    for name in names:
        for source in _expand(name, purpose, pins):
            repeats += found.setdefault((source.path.resolve(), source.validates), source) is not source
    if repeats:
        logger.info(f"Ignored {counted(repeats, 'repeated mention')} of a file: each is read once.")
    if purpose != "val" and len(files := list(filter(os.path.isfile, names))) > 1:  # As a shell's * gives them.
        _warn_of_test_split(files, Path(os.path.commonpath(map(os.path.abspath, files))), "Give their folder instead")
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


def _expand(name: str, purpose: Purpose, pins: Pins) -> list[Source]:
    path = os.path.expanduser(name)
    if is_url(name):
        return [Source(public_name(name), download(name), _suffix(public_name(name)))]
    if os.path.isfile(path):
        return [Source(name, Path(path), _suffix(name))]
    if name.startswith(tfds.PREFIX):
        return [Source(name, tfds.fetch_split(name), ".jsonl")]
    if name.startswith(HUB_PREFIX) and not os.path.exists(path):
        asked, beside = fetch_splits(name, purpose, pins.commits)
        return [Source(file, at, _suffix(file), validates=file not in asked) for file, at in (asked | beside).items()]
    if os.path.exists(path) and not os.path.isdir(path):
        raise UserError(f"{name} is a pipe or a device, and data is read more than once. Save it to a file first.")
    if (files := data_files(path)) is None:
        raise UserError(_missing(name))
    return _of_folder(name, files, base_of(path), purpose, pins)


def _of_folder(name: str, files: list[str], base: Path, purpose: Purpose, pins: Pins) -> list[Source]:
    if pins.reads_splits:
        kept, reason = [file for file in files if not is_description(file)], "it describes the data set"
    else:
        kept, reason = [file for file in files if _suffix(file) not in _CONTAINERS], "this run began without it"
    if len(kept) < len(files):
        say_left_out(set(files) - set(kept), reason)
    if not kept:
        raise UserError(f"{name} holds no data files. Check the path.")
    main, validation = _of_splits(name, kept, base, purpose) if pins.reads_splits else (kept, [])
    if purpose != "val" and not pins.reads_splits:
        _warn_of_test_split(kept, base, "This run began so, and resumes so. A new run would leave it out")
    return [
        Source(file, Path(file), _suffix(file), named=False, validates=part is validation)
        for part in (main, validation)
        for file in part
    ]


def _splits(files: Sequence[str], base: Path) -> dict[str, list[str]]:
    inside = {Path(os.path.relpath(file, base)).as_posix(): file for file in files}
    return {split: [inside[path] for path in paths] for split, paths in find_splits(list(inside)).items()}


def _of_splits(name: str, files: list[str], base: Path, purpose: Purpose) -> tuple[list[str], list[str]]:
    """The files for `purpose`, and those that validate beside them."""
    splits = _splits(files, base)
    if not splits or (len(splits) == 1 and not os.path.isdir(os.path.expanduser(name))):  # A glob may choose a split.
        return files, []
    choice = choose_splits(name, splits, purpose, "Name the files of the one that you want.")
    say_choice(name, splits, choice, purpose)
    if rest := set(files).difference(*splits.values()):
        say_left_out(rest, "in no split; name it to include it")
    main, validation = (sorted(file for split in part for file in splits[split]) for part in choice)
    return main, validation


def _warn_of_test_split(files: Sequence[str], base: Path, remedy: str) -> None:
    splits = _splits(files, base)
    if len(splits) > 1 and (tests := [split for split in splits if kind_of(split) == "test"]):
        logger.warning(f"{splits[tests[0]][0]} is named as a test split, yet it is among the training files. {remedy}.")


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
