"""The data files in a folder, or that a glob matches. What is left out is said, hidden files aside."""

import contextlib
import functools
import glob
import itertools
import json
import logging
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from reloom.data.entries import file_digest
from reloom.data.notes import counted
from reloom.data.tokenizer import MODEL_FILE, SYMBOLS_FILE

logger = logging.getLogger(__name__)

_NOT_DATA = re.compile(
    r"readme([._-].*)?|(licen[cs]e|copying)(-[\w.]+)?(\.(txt|md|rst))?|desktop\.ini|thumbs\.db|~\$.*|.*(~|\.bak)",
    re.IGNORECASE,
)
_MARKS_OF_A_MODEL = (".run.lock", "run.json", "model.safetensors")
_LARGEST_RECORD = 1 << 20
_WRITTEN_BY_A_RUN = re.compile(
    rf"(run-)*(cache|checkpoints|run\.json|metrics\.jsonl|config(\.earlier)*\.gin|{MODEL_FILE}|{SYMBOLS_FILE})"
    r"|samples(\.earlier)+\.json"
)
_RECORDS = re.compile(r"(train|val)-[0-9a-f]{16}\.(jsonl|unfinished)")


def data_files(folder_or_pattern: str) -> list[str] | None:
    """In the order of their names. None if nothing matches."""
    if os.path.isdir(folder_or_pattern):
        matches = [folder_or_pattern]
    elif not (matches := sorted(glob.glob(folder_or_pattern, recursive=True))):
        return None
    base = base_of(folder_or_pattern)
    holds_model = functools.cache(_holds_model)
    own_names = _own_names(base)

    def objection(file: str) -> tuple[str, str] | None:
        """What to leave out, and why."""
        steps = Path(os.path.relpath(file, base)).parts
        for depth in range(1, len(steps)):
            if holds_model(folder := base.joinpath(*steps[:depth])):
                return str(folder), "a run folder or a bundle"
        if steps[0] in own_names or _is_own_anywhere(file):
            return str(base / steps[0]) if steps[0] in own_names else file, "a run's own file"
        if _NOT_DATA.fullmatch(steps[-1]):
            return file, "a README, a licence, a backup or a system file; name it to include it"
        return None if os.path.isfile(file) else (file, "a broken link, a pipe or a device")

    files, seen = [], set[str]()
    left_out: dict[str, set[str]] = {}
    for file in sorted({file for match in matches for file in _walk(match, seen)}):
        if found := objection(file):
            left_out.setdefault(found[1], set()).add(found[0])
        else:
            files.append(file)
    for reason, names in left_out.items():
        say_left_out(names, reason)
    return files


def base_of(folder_or_pattern: str) -> Path:
    """The folder itself, or that in which the pattern starts."""
    path = Path(folder_or_pattern)
    return (
        path if os.path.isdir(path) else Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
    )


def is_description(file: str, exists: Callable[[str], bool] = os.path.exists) -> bool:
    """Whether `datasets` keeps this file beside the data: its metadata, or a result that it cached."""
    folder, name = os.path.split(file)
    if name == "state.json" or re.fullmatch(r"cache-\w+\.arrow", name):
        return exists(os.path.join(folder, "dataset_info.json"))
    return name in ("dataset_info.json", "dataset_infos.json", "dataset_dict.json") or bool(_NOT_DATA.fullmatch(name))


def without_own(names: Sequence[str]) -> list[str]:
    """A shell's `*` in a run folder gives what Reloom wrote along with the data. A lone name is always meant."""
    own_names = functools.cache(_own_names)

    def is_own(path: Path) -> bool:
        if not own_names(path.parent):
            return False
        if path.name in own_names(path.parent) or _is_export(path):
            return True
        inside = list(_walk(str(path), set()))
        return bool(inside) and all(map(_is_own_anywhere, inside))

    own = [name for name in names if is_own(Path(name))] if len(names) > 1 else []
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
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):  # It may be no run's.
        index = json.loads((folder / "run.json").read_bytes())
        names.update(index["files"].values())
        # A run that began in format version 1 has no receipt for its samples, even once it is upgraded.
        if index["format_version"] == 1 or not index["record"].get("holds_out_groups"):
            names.add("samples.json")
    return names


def _is_own_anywhere(file: str) -> bool:
    """TensorBoard's events, records from Python, and what still matches its receipt, such as a report."""
    folder, name = os.path.split(file)
    if ".tfevents." in name or (Path(folder).name == "records" and _RECORDS.fullmatch(name)):
        return True
    receipt = Path(folder, f".{name}.reloom-sha256")
    return os.path.isfile(receipt) and os.path.isfile(file) and file_digest(Path(file)).encode() in receipt.read_bytes()


def _walk(path: str, seen: set[str]) -> Iterator[str]:
    """Follows links, and enters each folder once."""
    if not os.path.isdir(path):
        yield path
    elif (real := os.path.realpath(path)) not in seen:
        seen.add(real)
        for name in sorted(os.listdir(path)):
            if not name.startswith(".") and name != "__MACOSX":
                yield from _walk(os.path.join(path, name), seen)
