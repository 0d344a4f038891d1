"""Data sets on the Hugging Face Hub: which files a config and a split stand for."""

import collections
import logging
import posixpath
import re
from collections.abc import Iterable, Sequence
from typing import Any

from reloom.data.folders import is_description
from reloom.data.hub_repository import Files, Repository
from reloom.data.splits import (
    Choice,
    Purpose,
    choose_splits,
    find_splits,
    is_data_file,
    kind_of,
    say_choice,
    split_of,
    validation_splits,
)
from reloom.errors import UserError

logger = logging.getLogger(__name__)

_NAME = re.compile(r"hf:((?:\w[\w.-]*/)?\w[\w.-]*)(?:@([^:]+))?(?::([^:]+))?(?::([^:]+))?", re.ASCII)
_MOST_LISTED = 20


def fetch_splits(source: str, purpose: Purpose, commits: dict[str, str]) -> tuple[Files, Files]:
    """The files for `purpose`, and those that validate beside them. A commit that `commits` lacks is added to it."""
    if not (match := _NAME.fullmatch(source)):
        raise UserError(f"{source} names no data set. Write hf:OWNER/NAME, and after it :CONFIG or :SPLIT or both.")
    repository = Repository(match[1], match[2], commits)
    name, splits, asked = _config(repository, [part for part in match.groups()[2:] if part])
    if asked is None:
        remedy = f"Name one, as in {name}:{next(iter(splits))}."
        choice = choose_splits(name, splits, purpose, remedy)
    elif asked not in splits:
        configs = f" Its configs are {_listed(repository.configs)}." * (len(repository.configs) > 1)
        raise UserError(f"{name} has no split {asked}: its splits are {_listed(splits)}.{configs} Name one of them.")
    else:
        validates = purpose == "both" and kind_of(asked) == "train"
        choice = Choice([asked], validation_splits(splits) if validates else [])
    if empty := [split for split in choice.main + choice.validation if not splits[split]]:
        raise UserError(
            f"{name} has no file of Parquet, Arrow, JSON, CSV or text for its split {empty[0]}. "
            "Download the data yourself, and give its path."
        )
    say_choice(f"{name} (commit {repository.commit[:7]})", splits, choice, purpose)
    main, validation = (repository.fetch([path for split in part for path in splits[split]]) for part in choice)
    return main, validation


def _config(repository: Repository, parts: list[str]) -> tuple[str, dict[str, list[str]], str | None]:
    """A name for the config that `parts` choose, the files of each of its splits, and the split that they ask for."""
    configs = repository.configs or {"default": {}}
    defaults = [name for name, config in configs.items() if name == "default" or config.get("default")]
    if len(parts) == 2 or (parts and parts[0] in configs):
        chosen, *parts = parts
    elif defaults or len(configs) == 1:
        chosen = (defaults or list(configs))[0]
    else:
        raise UserError(
            f"{repository.name} has several configs: {_listed(configs)}. "
            f"Name one, as in {repository.name}:{next(iter(configs))}."
        )
    if chosen not in configs:
        raise UserError(f"{repository.name} has no config {chosen}. It has {_listed(configs)}.")
    with repository.reading_card():
        splits = _splits(configs[chosen], repository.paths)
    if not splits:
        raise UserError(
            f"{repository.name} has no file of Parquet, Arrow, JSON, CSV or text. Loading scripts are not run, and "
            "archives are not unpacked: download the data yourself, and give its path."
        )
    return repository.name + f":{chosen}" * (len(configs) > 1), splits, parts[0] if parts else None


def _splits(config: dict[str, Any], paths: Sequence[str]) -> dict[str, list[str]]:
    """As the card lists them, else as the files' names tell."""
    from fsspec.utils import glob_translate

    folder = config.get("data_dir") or ""
    exists = set(paths).__contains__
    paths = [path for path in paths if is_data_file(path) and not is_description(path, exists)]

    def matching(patterns: str | list[str]) -> list[str]:
        listed = [patterns] if isinstance(patterns, str) else patterns
        rules = [re.compile(glob_translate(posixpath.normpath(posixpath.join(folder, item)))) for item in listed]
        return list(dict.fromkeys(path for rule in rules for path in paths if rule.match(path)))

    if entries := config.get("data_files"):
        if all(isinstance(entry, str) for entry in entries):
            return {"train": matching(entries)}
        return {str(entry["split"]): matching(entry["path"]) for entry in entries}
    inside = {posixpath.relpath(path, folder or "."): path for path in matching("**")}
    endings = collections.Counter(map(_ending, inside))
    # A data set that is published in two formats must not be read twice.
    usual = max(endings, key=lambda ending: (ending != ".txt", endings[ending], ending == ".parquet"), default=None)
    kept = [path for path in inside if _ending(path) == usual]
    if others := [path for path in inside if _ending(path) != usual]:
        logger.info(f"Left out {_listed(others)}, as the data set's files are {usual}.")
    splits = find_splits(kept)
    for path in () if splits else kept:  # On the Hub, a lone test.jsonl is a test split too.
        splits.setdefault(split_of(path) or "train", []).append(path)
    if others := sorted(set(kept).difference(*splits.values())):
        logger.info(f"Left out {_listed(others)} (in no split).")
    return {split: [inside[path] for path in found] for split, found in splits.items()}


def _ending(path: str) -> str:
    return posixpath.splitext(re.sub(r"\.(gz|bz2|xz|zst)$", "", path.lower()))[1]


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:_MOST_LISTED]) + f" and {len(names) - _MOST_LISTED:,} more" * (len(names) > _MOST_LISTED)
