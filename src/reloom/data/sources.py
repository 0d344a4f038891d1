"""Turns the names that users give (files, folders, globs, URLs, data sets) into local files."""

import contextlib
import dataclasses
import json
import logging
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reloom.data.download import download, fetched_once, is_url, public_name
from reloom.data.folders import (
    Purpose,
    base_of,
    choose_splits,
    data_files,
    find_splits,
    is_description,
    kind_of,
    say_choice,
    say_left_out,
    without_own,
)
from reloom.data.hub import PREFIX as HUB_PREFIX
from reloom.data.hub import fetch_splits
from reloom.data.notes import counted
from reloom.data.tokenizer import MODEL_FILE, SYMBOLS_FILE, Tokenizer, symbols_file, tokenizer_from_files
from reloom.errors import UserError

logger = logging.getLogger(__name__)

PREFIX = "tfds:"
MAX_TOKENIZER_BYTES = 256 << 20
_COMPRESSED = re.compile(r"\.(gz|bz2|xz)$")
_CONTAINERS = (".parquet", ".pq", ".arrow", ".feather", ".xlsx", ".xlsm")


def fetch_split(source: str) -> Path:
    """`source` is `tfds:NAME[:SPLIT]`. The name may have a config and a version, as in `name/config:1.0.0`."""
    match = re.fullmatch(r"([^:]+(?::[\d*]+\.[\d*]+\.[\d*]+)?)(?::(.+))?", source.removeprefix(PREFIX))
    if not match:
        raise UserError(f"{source} names no data set. Write tfds:NAME or tfds:NAME:SPLIT.")
    name, split = match[1], match[2] or "train"
    return fetched_once(f"{PREFIX}{name}:{split}", lambda target: _copy(name, split, target))


def _copy(name: str, split: str, target: Path) -> None:
    import tensorflow_datasets as tfds

    logger.info(f"Copying the {split} split of {name} from TensorFlow Datasets to {target.with_suffix('')}.")
    with contextlib.redirect_stdout(sys.stderr):  # Standard output is for results.
        try:
            builder = tfds.builder(name, try_gcs=False)
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
            records = builder.as_dataset(split=split, shuffle_files=False)
        except tfds.core.DatasetNotFoundError:
            raise UserError(f"TensorFlow Datasets has no data set {name}. Check the name in its catalogue.") from None
        except Exception as error:  # A changed download and a bad archive each have a kind that TFDS does not export.
            raise UserError(
                f"Cannot load {PREFIX}{name}:{split}: {str(error).strip()[:500]}\n"
                "Check the name and the split, or prepare the data set with `tfds build` first. "
                "If its source has changed, download the files yourself and give their path."
            ) from None
        with target.open("w", encoding="utf-8", errors="surrogateescape") as file:
            for record in tfds.as_numpy(records):
                file.write(json.dumps(_plain(record), ensure_ascii=False) + "\n")


def _plain(value: Any) -> Any:
    """Text and single numbers, in their structure. Images and other arrays become null."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")  # The reader reports bytes that are not UTF-8.
    if isinstance(value, np.ndarray) and value.dtype == object:
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else None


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
    if name.startswith(PREFIX):
        return [Source(name, fetch_split(name), ".jsonl")]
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
