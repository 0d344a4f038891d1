"""One rule for every file outside Reloom's caches: replace it only if Reloom wrote it and nobody has changed it.

The proof is the SHA-256 noted when the file was written. A folder notes those of its files in its record (run.json,
manifest.json or export.json). A lone file has a hidden receipt beside it. Any other file is the user's.
"""

import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from etils import epath

from reloom.data.entries import file_digest
from reloom.errors import UserError
from reloom.store import files

SEAL = "record_sha256"
PENDING = ".reloom-pending"  # In a bucket, which cannot rename: the whole new folder, until it has been copied over.


def exists(path: epath.Path) -> bool:
    """True of a dangling link too."""
    return path.exists() if files.is_remote(path) else os.path.lexists(path)


def checksum(path: epath.Path) -> str | None:
    """None for anything but a plain file."""
    if not files.is_remote(path):
        return file_digest(Path(path)) if os.path.isfile(path) and not os.path.islink(path) else None
    return files.stream_sha256(path) if path.exists() and not path.is_dir() else None


def is_replaceable(path: epath.Path, written: Collection[str]) -> bool:
    """`written` holds the checksums of what Reloom wrote there."""
    return not exists(path) or checksum(path) in written


def free_name(folder: epath.Path, name: str) -> str:
    """Where a run's file goes when the user has one of that name."""
    while exists(folder / name):
        name = f"run-{name}"
    return name


def has_receipt(path: epath.Path) -> bool:
    return bool(_noted(path))


def may_write(path: epath.Path) -> bool:
    """An empty file with no receipt, as from `mktemp`, holds nothing to lose."""
    return is_replaceable(path, _noted(path) or [files.sha256(b"")])


def require_writable(path: epath.Path, flag: str) -> None:
    if path.is_dir():
        raise UserError(f"{flag} {path} is a folder. Give it another name, that of a file.")
    if not may_write(path):
        cause = "was changed after Reloom wrote it" if has_receipt(path) else "exists, and Reloom did not write it"
        raise UserError(f"{path} {cause}. Move or delete it, or give {flag} another name.")


def write_file(path: epath.Path, content: bytes, flag: str) -> None:
    """Writes a lone file and its receipt. The receipt goes first and covers both contents, so a kill does no harm."""
    require_writable(path, flag)
    if not files.is_remote(path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    noted = filter(None, [checksum(path), files.sha256(content)])
    files.write_atomically(_receipt(path), "".join(f"{value}\n" for value in noted).encode())
    files.write_atomically(path, content)


def sealed(record: dict[str, Any]) -> bytes:
    """A folder's record as a file, with a checksum of itself."""
    return files.to_json(record | {SEAL: files.sha256(files.to_json(json.loads(files.to_json(record))))})


def listing(folder: Path) -> dict[str, dict[str, Any]]:
    """The `files` of a record, for all that `folder` holds."""
    found = sorted(path for path in folder.rglob("*") if path.is_file())
    return {p.relative_to(folder).as_posix(): {"bytes": p.stat().st_size, "sha256": file_digest(p)} for p in found}


def read_record(path: epath.Path, form: str) -> dict[str, Any] | None:
    try:
        record = json.loads(path.read_bytes())
        return record if record["format"] == f"reloom-{form}" and isinstance(record["files"], dict) else None
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None


def require_replaceable(folder: epath.Path, record_file: str, form: str) -> None:
    """Refuses unless `folder` is new, empty or as Reloom left it, which may be half replaced from `PENDING`."""
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Name a new or empty folder.")
    if not set(files.names_in(folder)) - {PENDING}:
        return
    found = (read_record(place / record_file, form) for place in (folder, folder / PENDING))
    if not (records := [record for record in found if record and SEAL in record]):
        raise UserError(
            f"{folder} is not empty, and is not an earlier {form} export with a checksum of every file. "
            "Name a new or empty folder."
        )
    for name in (name for name in _entries(folder) if not name.startswith(f"{PENDING}/")):
        if not (listing := [record for record in records if name == record_file or name in record["files"]]):
            raise UserError(f"{folder} holds {name}, which Reloom did not write. Name a new folder, or move that out.")
        if not any(_is_as_recorded(folder / name, record, None if name == record_file else name) for record in listing):
            raise UserError(
                f"{folder / name} was changed after Reloom wrote it. Name a new folder, or move or delete {folder}."
            )


def _is_as_recorded(path: epath.Path, record: dict[str, Any], name: str | None) -> bool:
    if name is None:
        return path.read_bytes() == sealed({k: v for k, v in record.items() if k != SEAL})
    return isinstance(entry := record["files"][name], dict) and is_replaceable(path, [str(entry.get("sha256"))])


def _entries(folder: epath.Path, prefix: str = "") -> Iterator[str]:
    """Files, links and empty folders."""
    for name in files.names_in(folder):
        path = folder / name
        if path.is_dir() and not os.path.islink(path) and files.names_in(path):
            yield from _entries(path, f"{prefix}{name}/")
        else:
            yield prefix + name


def _receipt(path: epath.Path) -> epath.Path:
    return path.with_name(f".{path.name}.reloom-sha256")


def _noted(path: epath.Path) -> list[str]:
    return (files.read_if_present(_receipt(path)) or b"").decode(errors="replace").split()
