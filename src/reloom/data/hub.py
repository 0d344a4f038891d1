"""Data sets on the Hugging Face Hub: one commit's files, and which of them a config and a split stand for."""

import collections
import contextlib
import json
import logging
import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from reloom.data import download
from reloom.data.folders import (
    Choice,
    Purpose,
    choose_splits,
    find_splits,
    is_data_file,
    is_description,
    kind_of,
    say_choice,
    split_of,
    validation_splits,
)
from reloom.data.notes import counted
from reloom.errors import RunError, UserError

logger = logging.getLogger(__name__)

PREFIX = "hf:"
_CARD = "README.md"
Files = dict[str, Path]  # By a name for messages.
_NAME = re.compile(r"hf:((?:\w[\w.-]*/)?\w[\w.-]*)(?:@([^:]+))?(?::([^:]+))?(?::([^:]+))?", re.ASCII)
_MOST_LISTED = 20
_SELDOM_DATA = (".txt", ".yaml", ".yml")


class Repository:
    def __init__(self, repository: str, revision: str | None, commits: dict[str, str]) -> None:
        """A commit that `commits` lacks is asked of the Hub, or else of its cache, and added."""
        import huggingface_hub

        self.name, self._id = f"{PREFIX}{repository}" + f"@{revision}" * bool(revision), repository
        self.commit = commits.get(self.name, "")
        with self._explaining():
            self.commit = commits[self.name] = self.commit or (
                huggingface_hub.HfApi().resolve_revision(repository, repo_type="dataset", revision=revision).resolved
            )
            listing = download.fetched_once(f"{PREFIX}{repository}@{self.commit}", self._list)
        self._sizes: dict[str, int] = json.loads(listing.read_bytes())
        self.paths = sorted(path for path in self._sizes if not re.search(r"(^|/)(\.|__)", path))
        self.configs = self._read_card() if _CARD in self._sizes else {}

    def fetch(self, paths: Sequence[str]) -> Files:
        import huggingface_hub

        cached = {
            path: huggingface_hub.try_to_load_from_cache(self._id, path, revision=self.commit, repo_type="dataset")
            for path in paths
        }
        if missing := [path for path, found in cached.items() if not isinstance(found, str)]:
            if (size := sum(self._sizes[path] for path in missing)) > download.MAX_DOWNLOAD_BYTES:
                raise UserError(
                    f"{self.name} is over the download limit of {download.MAX_DOWNLOAD_BYTES >> 30} GiB. "
                    "Name a smaller config, or download some of its files and give their folder."
                )
            logger.info(f"Downloading {counted(len(missing), 'file')} of {self.name} ({size / 1e6:,.1f} MB).")
        return {f"{self.name}/{path}": self._download(path) for path in paths}

    def _list(self, target: Path) -> None:
        import huggingface_hub

        tree = huggingface_hub.HfApi().list_repo_tree(
            self._id, recursive=True, revision=self.commit, repo_type="dataset"
        )
        target.write_text(json.dumps({entry.path: entry.size for entry in tree if hasattr(entry, "size")}))

    def _download(self, path: str) -> Path:
        import huggingface_hub

        with self._explaining():
            return Path(huggingface_hub.hf_hub_download(self._id, path, revision=self.commit, repo_type="dataset"))

    def _read_card(self) -> dict[str, dict[str, Any]]:
        import huggingface_hub

        path = self._download(_CARD)
        with self.reading_card():
            configs = (huggingface_hub.metadata_load(path) or {}).get("configs") or []
            # Older cards list bare names here, which say nothing of the files.
            return {str(config["config_name"]): config for config in configs if not isinstance(config, str)}

    @contextlib.contextmanager
    def reading_card(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # A card is free-form YAML, which may be wrong in any way.
            raise UserError(
                f"the configs in the {_CARD} of {self.name} are malformed ({_first_line(error)}). "
                "Download the data yourself, and give its path."
            ) from None

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        import huggingface_hub
        from huggingface_hub import errors

        login = "`hf auth login` or HF_TOKEN"
        try:
            yield
        except errors.HFValidationError:
            raise UserError(f"{self.name} names no data set. Write hf:OWNER/NAME.") from None
        except (errors.HTTPError, errors.RevisionResolutionError, errors.EntryNotFoundError, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # Of the local disk.
                raise
            cause = error if isinstance(error, errors.HTTPError) else error.__cause__ or error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            if huggingface_hub.is_offline_mode():
                message = "has not been downloaded, and HF_HUB_OFFLINE is set. Unset it, and run again"
            elif isinstance(cause, errors.GatedRepoError):
                message = f"is gated. Accept its terms at https://huggingface.co/datasets/{self._id}, and use {login}"
            elif isinstance(cause, errors.RevisionNotFoundError) and self.commit:
                message = (
                    f"no longer has the commit {self.commit}, which this run began with, and no whole copy is cached "
                    "here. Restore the Hugging Face cache, or go on from the run's weights with -init_from"
                )
            elif isinstance(cause, errors.RevisionNotFoundError):
                message = "is not a branch, tag or commit of that data set. Check what follows the @"
            elif status in (401, 403, 404):
                message = f"is not on the Hub, or is private (status {status}). Check the name, or use {login}"
            else:
                raise RunError(
                    f"the Hugging Face Hub failed to give {self.name} "
                    f"({f'status {status}' if status else _first_line(cause)}). Check the connection and try again."
                ) from None
            raise UserError(f"{self.name} {message}.") from None


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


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
    usual = max(
        endings, key=lambda ending: (ending not in _SELDOM_DATA, endings[ending], ending == ".parquet"), default=None
    )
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
