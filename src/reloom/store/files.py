"""Paths and whole-file writes that behave alike on a disk and on object storage."""

import contextlib
import functools
import hashlib
import json
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from etils import epath

from reloom.atomic import staged_file
from reloom.errors import UserError

# Reach buckets through gcsfs instead of TensorFlow. epath reads this once, when it first touches any file.
os.environ.setdefault("EPATH_USE_TF", "0")

_LONGEST_NAME, _LONGEST_PATH = 255, 1000  # In bytes.
_ODD = re.compile(r"[^\w/.,+=@ -]|\.__lock")
_ODD_ON_A_BUCKET = re.compile(r"[\\*?\[\]#\0-\x1f\ud800-\udfff]|/\.\.?(/|$)|\.__lock")
_LINKING = threading.Lock()  # The cache alone lets each thread make a link, and all but one are then deleted.


def locate(path: str | os.PathLike[str]) -> epath.Path:
    text = os.fspath(path)
    if not text:
        raise UserError("the folder's name is empty. Name a folder, or . for the current one.")
    if "://" not in text:
        return epath.Path(_usable(os.path.abspath(os.path.expanduser(text)) if "\0" not in text else text))
    if not text.startswith("gs://") or not text.removeprefix("gs://").strip("/"):
        raise UserError(f"cannot use {text}: a folder is a local path or gs://BUCKET/PATH.")
    if odd := _ODD_ON_A_BUCKET.search(text):
        raise UserError(f"cannot use {text!r}: the storage libraries misread {odd[0]!r}. Choose a name without it.")
    import fsspec.config

    fsspec.config.conf.setdefault("gs", {})["use_listings_cache"] = False  # Other hosts change the folder too.
    return epath.Path(text)


def _usable(path: str) -> str:
    encoded = path.encode(errors="replace")
    if "\0" in path:
        raise UserError(f"cannot use {path!r}: no path can hold a NUL. Choose a name without it.")
    if len(encoded) > _LONGEST_PATH or max(map(len, encoded.split(b"/"))) > _LONGEST_NAME:
        raise UserError(
            f"cannot use {path[:60]}...: a name may have {_LONGEST_NAME} bytes, and a whole path {_LONGEST_PATH:,}. "
            "Choose a shorter one."
        )
    return path


def plain_alias(folder: epath.Path) -> epath.Path:
    """The folder under a name that Orbax reads literally. It takes a backslash for a slash, and [ for a pattern."""
    if is_remote(folder) or not _ODD.search(os.fspath(folder)):
        return folder
    with _LINKING:
        return epath.Path(_link_to(os.fspath(folder)).name) / "link"


@functools.cache
def _link_to(folder: str) -> tempfile.TemporaryDirectory[str]:
    """It lasts as long as the process."""
    holder = tempfile.TemporaryDirectory(prefix="reloom-")
    Path(holder.name, "link").symlink_to(folder)
    return holder


def is_remote(path: epath.Path) -> bool:
    return "://" in os.fspath(path)


def names_in(folder: epath.Path) -> list[str]:
    try:
        names = {entry.name for entry in folder.iterdir()}
    except (FileNotFoundError, NotADirectoryError):
        return []
    # A folder made in the cloud's console has a placeholder object, which gcsfs lists under the folder's own name.
    if is_remote(folder) and folder.name in names and not (folder / folder.name).exists():
        names.remove(folder.name)
    return sorted(names)


def read_if_present(path: epath.Path) -> bytes | None:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


@contextlib.contextmanager
def writing(path: epath.Path) -> Iterator[IO[bytes]]:
    """A reader, or a run that resumes after a crash, finds the old content or the new."""
    if is_remote(path):  # An object appears only when it is closed.
        with path.open("wb") as file:
            try:
                yield file
            except BaseException:
                _discard(file)
                raise
    else:
        with staged_file(Path(path), sole_writer=True) as draft, draft.open("wb") as file:
            yield file


def _discard(upload: Any) -> None:
    """Closing would commit the part written so far, and so would garbage collection."""
    with contextlib.suppress(Exception):  # The first failure is the one to report, and an open upload expires.
        try:
            upload.discard()
        finally:
            upload.closed = True


def write_atomically(path: epath.Path, content: bytes) -> None:
    with writing(path) as file:
        file.write(content)


def to_json(value: Any) -> bytes:
    return (json.dumps(value, indent=1, sort_keys=True) + "\n").encode()


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def stream_sha256(path: epath.Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def read_versioned(path: epath.Path, form: str, newest: int) -> dict[str, Any]:
    """Reads the JSON file that says what a folder is, refusing what this release cannot understand."""
    try:
        content = json.loads(path.read_bytes())
        version = content["format_version"]
        if content["format"] != form or not isinstance(version, int):
            raise ValueError
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Copy the whole folder again.") from None
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged, or is not a {form} file. Restore it, or use another folder.") from None
    if version > newest:
        raise UserError(f"{path} has format version {version}, and this Reloom reads up to {newest}. Upgrade Reloom.")
    return content
