"""Local files and folders that appear whole or not at all, even after a kill or a power cut."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from reloom.errors import UserError


@contextlib.contextmanager
def staged_file(path: Path, sole_writer: bool = False) -> Iterator[Path]:
    """A name to write to. What is there takes the place of `path` if the block succeeds, and vanishes if it does not.

    A `sole_writer`, such as the holder of a lock, also clears away what a killed one left.
    """
    draft = path.with_name(f".{path.name}{'' if sole_writer else f'.{uuid.uuid4().hex[:8]}'}.reloom-draft")
    earlier = draft.with_suffix(".reloom-earlier")
    _remove(draft, earlier)
    try:
        yield draft
        flush_tree(draft)
        if draft.is_dir() and path.exists():  # A rename replaces a file, but not a folder that holds any.
            path.rename(earlier)
        draft.replace(path)
    finally:
        if os.path.exists(earlier) and not path.exists():
            earlier.rename(path)
        _remove(draft, earlier)


@contextlib.contextmanager
def staged(folder: Path, sole_writer: bool = False) -> Iterator[Path]:
    """The same for a folder, which starts empty."""
    with staged_file(folder, sole_writer) as draft:
        try:
            draft.mkdir(parents=True)
        except FileExistsError as error:
            raise UserError(f"{error.filename} is a file, so it cannot hold {folder}. Choose another folder.") from None
        yield draft


def flush_tree(root: Path) -> None:
    for path in (*root.rglob("*"), root):
        flush(path)


def flush(path: Path) -> None:
    """Makes a file's content, or a folder's entries, outlast a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove(*paths: Path) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            path.unlink()
