"""Tells a data set's splits from its files' names, and chooses those that train and validate."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from reloom.errors import UserError

logger = logging.getLogger(__name__)

Purpose = Literal["train", "val", "both"]  # What a source is given for. With 'both', there is no -val.

_KINDS = {  # A name with words of several kinds has the first, so that no doubtful file trains.
    "test": "test|testing",
    "eval": "eval|evaluation",
    "validation": "validation|valid|val|dev",
    "train": "train|training",
}
_WORDS = {kind: re.compile(rf"(?<![a-z])({words})(?:set)?(?![a-z])") for kind, words in _KINDS.items()}
_CAMEL_BREAK = re.compile("(?<=[a-z])(?=Train|Test|Val|Dev|Eval|Data)")  # chatTest and testData, but not DevOps.
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}.*")
_SHARDED = "shard"
_COMPRESSED = r"(\.(gz|bz2|xz|zst))?"
_RECORDS = re.compile(rf".*\.(parquet|pq|arrow|feather|jsonl?|ndjson|[ct]sv|xlsx){_COMPRESSED}", re.IGNORECASE)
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
