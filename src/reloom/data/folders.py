"""The data files in a folder or a glob, and the splits that their names show. What is left out is reported."""

import contextlib
import functools
import glob
import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from reloom.data.entries import file_digest
from reloom.data.notes import counted
from reloom.data.tokenizer import MODEL_FILE, SYMBOLS_FILE
from reloom.errors import UserError

logger = logging.getLogger(__name__)

Purpose = Literal["train", "val", "both"]  # What a source is given for. With 'both', there is no -val.
_KINDS = {  # A name with words of several kinds has the first, so that no doubtful file trains.
    "test": "test|testing",
    "eval": "eval|evaluation",
    "validation": "validation|valid|val|dev",
    "train": "train|training",
}
_NOT_DATA = re.compile(
    r"readme([._-].*)?|(licen[cs]e|copying)(-[\w.]+)?(\.(txt|md|rst))?|desktop\.ini|thumbs\.db|~\$.*|.*(~|\.bak)",
    re.IGNORECASE,
)
_MARKS_OF_A_MODEL = (".run.lock", "run.json", "model.safetensors")
_LARGEST_RECORD = 1 << 20
_WRITTEN_BY_A_RUN = re.compile(
    rf"(run-)*(cache|checkpoints|run\.json|metrics\.jsonl|config\.gin|{MODEL_FILE}|{SYMBOLS_FILE})"
)
_RUN_RECORDS = re.compile(r"(train|val)-[0-9a-f]{16}\.(jsonl|unfinished)")
_SAMPLES_FILE, _SAMPLE_KEYS = "samples.json", {"context", "model", "expected"}
_WORDS = {kind: re.compile(rf"(?<![a-z])({words})(?:set)?(?![a-z])") for kind, words in _KINDS.items()}
_CAMEL_BREAK = re.compile("(?<=[a-z])(?=Train|Test|Val|Dev|Eval|Data)")  # chatTest and testData, but not DevOps.
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}.*")
_SHARDED = "shard"
_COMPRESSED = r"(\.(gz|bz2|xz|zst))?"
_RECORDS = re.compile(rf".*\.(parquet|pq|arrow|feather|jsonl?|ndjson|[ct]sv|xlsx|ya?ml){_COMPRESSED}", re.IGNORECASE)
_TEXT = re.compile(rf".*\.(txt|text|raw|tokens){_COMPRESSED}", re.IGNORECASE)


class Choice(NamedTuple):
    """Names of splits."""

    main: list[str]
    validation: list[str]


class _Mark(NamedTuple):
    split: str | None
    form: str = ""  # The name without the split's word and any numbers.
    is_exact: bool = False  # Whether that word is all of a file's or a folder's name.


def is_data_file(path: str) -> bool:
    return bool(_RECORDS.fullmatch(path) or _TEXT.fullmatch(path))


def split_of(path: str) -> str | None:
    """Such as 'train' or 'test_sft', for a path inside a data set."""
    return _mark(path).split


def find_splits(paths: Sequence[str]) -> dict[str, list[str]]:
    """The files of each split, or nothing if these are not splits: night-train.txt beside the-test.txt is chance."""
    marks = {path: _mark(path) for path in paths}
    splits: dict[str, list[str]] = {}
    for path, mark in marks.items():
        splits.setdefault(mark.split or "", []).append(path)
    rest = splits.pop("", [])
    is_whole = not any(map(is_data_file, rest))
    records = [mark for path, mark in marks.items() if _RECORDS.fullmatch(path)]
    kinds: dict[str, set[str | None]] = {}  # Among names of one form. Plainly named records need not share one.
    is_plain = is_whole or any(mark.is_exact for mark in records)
    for path, (split, form, _) in marks.items():
        if split and is_data_file(path):
            kinds.setdefault("" if is_plain and _RECORDS.fullmatch(path) else form, set()).add(kind_of(split))
    if any(len(found) > 1 and ("train" in found or is_whole) for found in kinds.values()):
        return splits
    if is_whole and any(map(kind_of, splits)) and records and all(mark.form == _SHARDED for mark in records):
        return splits
    if not is_whole and any(mark.is_exact and mark.split == "test" for mark in records):  # Such as data and test.
        return splits | {"train": sorted(rest + splits.get("train", []))}
    return {}


def kind_of(split: str) -> str | None:
    return next((kind for kind, word in _WORDS.items() if word.search(split.lower())), None)


def choose_splits(name: str, splits: Collection[str], purpose: Purpose, remedy: str) -> Choice:
    """`remedy` says how to name a split oneself."""
    if purpose == "val":
        main = validation_splits(splits) or _preferred(splits, "test") or list(splits) * (len(splits) == 1)
    else:
        main = _preferred(splits, "train")
    if not main or (purpose != "val" and len(main) > 1):
        problem = (
            "several train splits" if main else f"no {'validation or test' if purpose == 'val' else 'train'} split"
        )
        raise UserError(f"{name} has {problem}: its splits are {', '.join(splits)}. {remedy}")
    return Choice(main, validation_splits(splits) if purpose == "both" else [])


def validation_splits(splits: Collection[str]) -> list[str]:
    return _preferred(splits, "validation") or _preferred(splits, "eval")


def say_choice(name: str, files: Mapping[str, Sequence[str]], choice: Choice, purpose: Purpose) -> None:
    def listed(splits: Sequence[str]) -> str:
        return " and ".join(f"{split} ({_some(files[split])})" for split in splits)

    parts = [f"{'validating' if purpose == 'val' else 'training'} on its split {listed(choice.main)}"]
    if choice.validation:
        parts.append(f"validating on {listed(choice.validation)}")
    if rest := [split for split in files if files[split] and split not in choice.main + choice.validation]:
        parts.append(f"leaving out {listed(rest)}")
    logger.info(f"{name}: {'; '.join(parts)}.")


def _some(paths: Sequence[str]) -> str:
    return ", ".join(paths) if len(paths) < 3 else f"{paths[0]} and {len(paths) - 1:,} more files"


def _preferred(splits: Collection[str], kind: str) -> list[str]:
    """Of those of one kind, the plainly named one, else the one for supervised fine-tuning, else all."""
    found = [split for split in splits if kind_of(split) == kind]
    return [kind] if kind in found else [split for split in found if split.endswith("_sft")] or found


def _mark(path: str) -> _Mark:
    *folders, file = path.lower().split("/")
    shard = _SHARD.fullmatch(file)
    if shard and kind_of(shard[1]) and "test" not in folders:
        return _Mark(shard[1], _SHARDED, True)
    marks = []
    *folders, file = _CAMEL_BREAK.sub("_", path).lower().split("/")
    for depth, part in enumerate([*folders, file]):
        if kind := kind_of(part):
            is_folder, rest = depth < len(folders), re.sub(r"\d", "", _WORDS[kind].sub("", part))
            is_exact = not (rest if is_folder else rest.partition(".")[0]).strip("-_ ")
            split = part if is_folder and part.endswith(("_sft", "_gen", "_prefs")) else kind
            marks.append(_Mark(split, "/".join([*folders[:depth], rest, ""]), is_exact))
    if marks:  # An exact name counts first, a test's above all, and then the innermost.
        return max(reversed(marks), key=lambda mark: (mark.is_exact and mark.split == "test", mark.is_exact))
    return _Mark(shard[1], _SHARDED) if shard and shard[1] != "data" else _Mark(None)  # `save_to_disk` names all so.


def data_files(folder_or_pattern: str, root: Path = Path()) -> list[str] | None:
    """In the order of their names, which like the pattern are relative to `root`. None if nothing matches."""
    if os.path.isdir(root / folder_or_pattern):
        matches = [folder_or_pattern]
    elif not (matches := sorted(glob.glob(folder_or_pattern, root_dir=root, recursive=True))):
        return None
    base = base_of(folder_or_pattern, root)
    holds_model = functools.cache(_holds_model)
    own_names = _own_names(root / base)

    def objection(file: str) -> tuple[str, str] | None:
        """What to leave out, and why."""
        steps = Path(os.path.relpath(file, base)).parts
        for depth in range(1, len(steps)):
            if holds_model(root / (folder := base.joinpath(*steps[:depth]))):
                return str(folder), "a run folder or a bundle"
        if steps[0] in own_names or _is_own_anywhere(root / file):
            return str(base / steps[0]) if steps[0] in own_names else file, "a run's own file"
        if _NOT_DATA.fullmatch(steps[-1]):
            return file, "a README, a licence, a backup or a system file; name it to include it"
        return None if os.path.isfile(root / file) else (file, "a broken link, a pipe or a device")

    files, seen = [], set[str]()
    left_out: dict[str, set[str]] = {}
    for file in sorted({file for match in matches for file in _walk(match, root, seen)}):
        if found := objection(file):
            left_out.setdefault(found[1], set()).add(found[0])
        else:
            files.append(file)
    for reason, names in left_out.items():
        say_left_out(names, reason)
    return files


def base_of(folder_or_pattern: str, root: Path) -> Path:
    """The folder itself, or that in which the pattern starts."""
    path = Path(folder_or_pattern)
    if os.path.isdir(root / path):
        return path
    return Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))


def is_description(file: str, exists: Callable[[str], bool] = os.path.exists) -> bool:
    """Whether `datasets` keeps this file beside the data: its metadata, or a result that it cached."""
    folder, name = os.path.split(file)
    if name == "state.json" or re.fullmatch(r"cache-\w+\.arrow", name):
        return exists(os.path.join(folder, "dataset_info.json"))
    return name in ("dataset_info.json", "dataset_infos.json", "dataset_dict.json") or bool(_NOT_DATA.fullmatch(name))


def as_patterns(names: Sequence[str], root: Path) -> dict[str, str]:
    """For the names that are all that a shell's `*` or `*.csv` gives, that pattern. They then act as it does."""
    given = {os.path.normpath(name): name for name in names if os.path.lexists(root / name)}

    @functools.cache
    def matches(pattern: str) -> list[str]:
        found = []
        for path in map(os.path.normpath, glob.iglob(pattern, root_dir=root)):
            if path not in given:
                return []
            found.append(given[path])
        return found

    patterns: dict[str, str] = {}
    for name in given.values() if len(given) > 1 else ():
        path = Path(name)
        files = ["*", *[f"*{glob.escape(path.suffix)}"] * bool(path.suffix), glob.escape(path.name)]
        folders = [Path(glob.escape(str(path.parent))), Path(glob.escape(str(path.parent.parent)), "*")]
        tried = [] if name in patterns else [str(folder / file) for folder in folders for file in files]
        fitting = [pattern for pattern in tried if matches(pattern)[1:] and name in matches(pattern)]
        if widest := max(fitting, key=lambda pattern: len(matches(pattern)), default=None):
            patterns = dict.fromkeys(matches(widest), widest) | patterns
    return patterns


def without_own(names: Sequence[str], root: Path) -> list[str]:
    """A shell's `*` in a run folder gives what Reloom wrote along with the data. A lone name is always meant."""
    own_names = functools.cache(_own_names)

    def is_own(path: Path) -> bool:
        if not own_names(path.parent):
            return False
        if path.name in own_names(path.parent) or _is_export(path):
            return True
        inside = [path / file for file in _walk("", path, set())]
        return bool(inside) and all(map(_is_own_anywhere, inside))

    own = [name for name in names if is_own(root / name)] if len(names) > 1 else []
    if not own or len(own) == len(names):
        return list(names)
    say_left_out(own, "Reloom wrote it")
    return [name for name in names if name not in own]


def say_left_out(names: Collection[str], reason: str) -> None:
    others = f" and {counted(len(names) - 1, 'other')}" * (len(names) > 1)
    logger.info(f"Left out {min(names)}{others} ({reason}).")


def _holds_model(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in _MARKS_OF_A_MODEL) or _is_export(folder)


def _is_export(folder: Path) -> bool:
    """By what its record says, since data may well be named export.json."""
    for path in filter(os.path.isfile, (folder / "export.json", folder / "manifest.json")):
        with contextlib.suppress(OSError), path.open("rb") as record:
            if b'\n "format": "reloom-' in record.read(_LARGEST_RECORD):
                return True
    return False


def _own_names(folder: Path) -> set[str]:
    """The entries that are a run's own, if the folder holds one."""
    if not _holds_model(folder):
        return set()
    names = set(filter(_WRITTEN_BY_A_RUN.fullmatch, os.listdir(folder)))
    unlike_a_run = contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError)
    with unlike_a_run:
        names.update(json.loads((folder / "run.json").read_bytes())["files"].values())
    with unlike_a_run, (folder / _SAMPLES_FILE).open("rb") as file:  # It may lack its receipt.
        if all(sample.keys() - {"base"} == _SAMPLE_KEYS for sample in json.loads(file.read(_LARGEST_RECORD))):
            names.add(_SAMPLES_FILE)
    return names


def _is_own_anywhere(file: Path) -> bool:
    """TensorBoard's events, records from Python, and what still matches its receipt, such as a report."""
    if ".tfevents." in file.name or (file.parent.name == "records" and _RUN_RECORDS.fullmatch(file.name)):
        return True
    receipt = file.parent / f".{file.name}.reloom-sha256"
    return os.path.isfile(receipt) and os.path.isfile(file) and file_digest(file).encode() in receipt.read_bytes()


def _walk(path: str, root: Path, seen: set[str]) -> Iterator[str]:
    """Follows links, and enters each folder once."""
    if not os.path.isdir(root / path):
        yield path
    elif (real := os.path.realpath(root / path)) not in seen:
        seen.add(real)
        for name in sorted(os.listdir(root / path)):
            if not name.startswith(".") and name != "__MACOSX":
                yield from _walk(os.path.join(path, name), root, seen)
