"""Turns the names that users give (files, folders, globs, URLs, data sets) into local files."""

import collections
import contextlib
import dataclasses
import json
import logging
import os
import re
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reloom.data.download import download, fetched_once, is_url, public_name, redacted
from reloom.data.folders import (
    Purpose,
    as_patterns,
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
from reloom.environment import load_tensorflow
from reloom.errors import UserError

logger = logging.getLogger(__name__)

TFDS_PREFIX = "tfds:"
MAX_TOKENIZER_BYTES = 256 << 20
_COMPRESSED = re.compile(r"\.(gz|bz2|xz)$")


class Source(NamedTuple):
    name: str  # For messages.
    path: Path
    suffix: str  # A hint at the format.
    named: bool = True  # False if it was found in a folder or by a glob.
    validates: bool = False  # Whether it is of the validation split of a source that trains.
    is_held: bool = False  # Whether it is read to be scored, so that a `split` key gives its validation records.


@dataclasses.dataclass(frozen=True)
class Locations:
    """Where a run's source names lead."""

    base: Path | None = None  # Relative names are found from here, else from the working directory.
    addresses: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)  # Full URLs, by public name.
    # The commit of each Hub data set and the digest of each URL's content. Finding a source adds its own.
    revisions: dict[str, str] = dataclasses.field(default_factory=dict)
    parts: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False, compare=False)  # See `find_parts`.

    @property
    def root(self) -> Path:
        return Path(self.base or "")


def find_sources(
    names: str | Sequence[str], purpose: Purpose = "train", locations: Locations | None = None
) -> list[Source]:
    """In the order given; a folder's or a glob's files in the order of their names. Each file comes once."""
    locations = locations or Locations()
    names = [names] if isinstance(names, str | os.PathLike) else names
    mentions = collections.Counter(map(os.fspath, names))
    patterns, again = as_patterns(list(mentions), locations.root), [name for name, n in mentions.items() if n > 1]
    named = [*dict.fromkeys(patterns.get(name, name) for name in mentions), *again]
    named = without_own(named, locations.root)
    places = {Path(name): place for place, name in enumerate(mentions)}
    found: dict[tuple[Path, bool], Source] = {}
    repeats = 0
    for name in named if purpose == "val" else _without_test_split(named, again, locations.root):
        sources = _expand(name, purpose, locations)
        if name not in mentions and all(Path(source.name) in places for source in sources):
            sources.sort(key=lambda source: places[Path(source.name)])
        for source in sources:
            source = source._replace(is_held=purpose == "val" or source.validates)
            repeats += found.setdefault((source.path.resolve(), source.validates), source) is not source
    if repeats:
        logger.info(f"Ignored {counted(repeats, 'repeated mention')} of a file: each is read once.")
    return list(found.values())


def find_tokenizer(
    name: str, symbols: Mapping[str, str] | None = None, locations: Locations | None = None
) -> Tokenizer:
    """Loads a SentencePiece model from a path or a URL."""
    locations = locations or Locations()
    path = _downloaded(name, locations) if is_url(name) else locations.root / os.path.expanduser(name)
    name = public_name(name)
    if not os.path.isfile(path):
        raise UserError(
            f"-tokenizer {redacted(name)} is not a file. Give a SentencePiece model, such as a run's {MODEL_FILE}."
        )
    refusal = UserError(f"-tokenizer {name} is no SentencePiece model. Give the .model file, not the .vocab file.")
    if path.stat().st_size > MAX_TOKENIZER_BYTES:
        raise refusal
    try:
        return tokenizer_from_files({MODEL_FILE: path.read_bytes(), SYMBOLS_FILE: symbols_file(symbols or {})})
    except UserError:
        raise refusal from None


def _expand(name: str, purpose: Purpose, locations: Locations) -> list[Source]:
    if is_url(name):
        shown = public_name(name)
        return [Source(shown, _downloaded(name, locations), _suffix(shown.partition("#")[0]))]
    expanded = os.path.expanduser(name)
    if os.path.isfile(path := locations.root / expanded):
        return [Source(name, path, _suffix(name))]
    if name.startswith(TFDS_PREFIX):
        return [Source(name, _fetch_tfds(name), ".jsonl")]
    if name.startswith(HUB_PREFIX) and not os.path.exists(path):
        asked, beside = fetch_splits(name, purpose, locations.revisions)
        return [Source(file, at, _suffix(file), validates=file not in asked) for file, at in (asked | beside).items()]
    if os.path.exists(path) and not os.path.isdir(path):
        raise UserError(f"{name} is a pipe or a device, and data is read more than once. Save it to a file first.")
    if (files := data_files(expanded, locations.root)) is None:
        raise UserError(_missing(name, locations.root))
    return _of_folder(name, files, purpose, locations.root)


def _downloaded(url: str, locations: Locations) -> Path:
    name, address = public_name(url), locations.addresses.get(url, url)
    revision = locations.revisions.get(name)
    if revision is None or address != name or url in locations.addresses:
        path, locations.revisions[name] = download(address, revision)
        return path
    # A run does not store whether its URL had a secret part, so only the same content shows that it had none.
    try:
        path, found = download(name, revision)
        if found == revision:
            return path
        problem = f"{name} gives other content."
    except UserError as error:
        problem = str(error).partition(" Check the address")[0]
    raise UserError(
        f"This run's copy of {name} is no longer in the cache. {problem} Give the full URL again, with its password "
        "or query if it has one. If the file has changed, go on from the run's weights with -init_from."
    )


def _of_folder(name: str, files: list[str], purpose: Purpose, root: Path) -> list[Source]:
    kept = [file for file in files if not is_description(str(root / file))]
    if len(kept) < len(files):
        say_left_out(set(files) - set(kept), "it describes the data set")
    if not kept:
        raise UserError(f"{name} holds no data files. Check the path.")
    main, validation = _of_splits(name, kept, purpose, root)
    return [
        Source(file, root / file, _suffix(file), named=False, validates=part is validation)
        for part in (main, validation)
        for file in part
    ]


def _splits(files: Sequence[str], base: Path) -> dict[str, list[str]]:
    inside = {Path(os.path.relpath(file, base)).as_posix(): file for file in files}
    return {split: [inside[path] for path in paths] for split, paths in find_splits(list(inside)).items()}


def _of_splits(name: str, files: list[str], purpose: Purpose, root: Path) -> tuple[list[str], list[str]]:
    """The files for `purpose`, and those that validate beside them."""
    expanded = os.path.expanduser(name)
    splits = _splits(files, base_of(expanded, root))
    if not splits or (len(splits) == 1 and not os.path.isdir(root / expanded)):  # A glob may choose a split.
        return files, []
    choice = choose_splits(name, splits, purpose, "Name the files of the one that you want.")
    say_choice(name, splits, choice, purpose)
    if rest := set(files).difference(*splits.values()):
        say_left_out(rest, "in no split; name it to include it")
    main, validation = (sorted(file for split in part for file in splits[split]) for part in choice)
    return main, validation


def _without_test_split(names: list[str], again: Collection[str], root: Path) -> list[str]:
    """A pattern such as t* names the test split along with the train split."""
    files = [name for name in names if os.path.isfile(root / name)]
    splits = _splits(files, Path(os.path.commonpath(map(os.path.abspath, files)))) if len(files) > 1 else {}
    tests = {file for split in splits if kind_of(split) == "test" and len(splits) > 1 for file in splits[split]}
    if tests := tests.difference(again):
        say_left_out(tests, "a test split; name it twice to train on it")
    return [name for name in names if name not in tests]


def _missing(name: str, root: Path) -> str:
    name = redacted(public_name(name))
    if "://" in name:
        return f"Cannot read {name}: only http:// and https:// addresses are fetched. Copy it to a local file first."
    if "," in name and all(os.path.exists(root / part) for part in name.split(",")):
        return f"{name} does not exist. To give several files, separate them with spaces, not commas."
    if any(mark in name for mark in "*?["):
        return f"No file matches {name}. Check the pattern."
    return f"{name} does not exist. Check the path."


def _suffix(name: str) -> str:
    return os.path.splitext(_COMPRESSED.sub("", name.lower()))[1]


def _fetch_tfds(source: str) -> Path:
    """`source` is `tfds:NAME[:SPLIT]`. The name may have a config and a version, as in `name/config:1.0.0`."""
    match = re.fullmatch(r"([^:]+(?::[\d*]+\.[\d*]+\.[\d*]+)?)(?::(.+))?", source.removeprefix(TFDS_PREFIX))
    if not match:
        raise UserError(f"{source} names no data set. Write tfds:NAME or tfds:NAME:SPLIT.")
    name, split = match[1], match[2] or "train"
    return fetched_once(f"{TFDS_PREFIX}{name}:{split}", lambda target: _copy_tfds(name, split, target))


def _copy_tfds(name: str, split: str, target: Path) -> None:
    load_tensorflow()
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
                f"Cannot load {TFDS_PREFIX}{name}:{split}: {str(error).strip()[:500]}\n"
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
