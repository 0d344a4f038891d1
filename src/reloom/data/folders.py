"""The data files in a folder, or that a glob matches. What is left out is said, hidden files aside."""

import functools
import glob
import itertools
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from reloom.data.notes import counted
from reloom.data.tokenizer import MODEL_FILE, SYMBOLS_FILE

logger = logging.getLogger(__name__)

_NOT_DATA = re.compile(
    r"readme([._-].*)?|(licen[cs]e|copying)(-[\w.]+)?(\.(txt|md|rst))?|desktop\.ini|thumbs\.db|~\$.*|.*(~|\.bak)",
    re.IGNORECASE,
)
_MARKS_OF_A_MODEL = (".run.lock", "run.json", "model.safetensors")
_WRITTEN_BY_A_RUN = ("cache", "checkpoints", "run.json", "metrics.jsonl", "config.gin", MODEL_FILE, SYMBOLS_FILE)


def data_files(folder_or_pattern: str) -> list[str] | None:
    """In the order of their names. None if nothing matches."""
    if os.path.isdir(folder_or_pattern):
        base, matches = Path(folder_or_pattern), [folder_or_pattern]
    else:
        parts = Path(folder_or_pattern).parts
        base = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), parts))
        if not (matches := sorted(glob.glob(folder_or_pattern, recursive=True))):
            return None
    holds_model = functools.cache(_holds_model)

    def objection(file: str) -> tuple[str, str] | None:
        """What to leave out, and why."""
        steps = Path(os.path.relpath(file, base)).parts
        for depth in range(1, len(steps)):
            if holds_model(folder := base.joinpath(*steps[:depth])):
                return str(folder), "a run folder or a bundle"
        if holds_model(base) and (steps[0].removeprefix("run-") in _WRITTEN_BY_A_RUN or ".tfevents." in steps[-1]):
            return str(base / steps[0]), "a run's own file"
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
        others = f" and {counted(len(names) - 1, 'other')}" * (len(names) > 1)
        logger.info(f"Left out {min(names)}{others} ({reason}).")
    return files


def _holds_model(folder: Path) -> bool:
    return any((folder / name).exists() for name in _MARKS_OF_A_MODEL)


def _walk(path: str, seen: set[str]) -> Iterator[str]:
    """Follows links, and enters each folder once."""
    if not os.path.isdir(path):
        yield path
    elif (real := os.path.realpath(path)) not in seen:
        seen.add(real)
        for name in sorted(os.listdir(path)):
            if not name.startswith(".") and name != "__MACOSX":
                yield from _walk(os.path.join(path, name), seen)
