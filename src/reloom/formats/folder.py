"""An export's folder: it appears whole or not at all, and replaces nothing but an unchanged export."""

import contextlib
import errno
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from reloom import __version__
from reloom.atomic import staged
from reloom.errors import UserError
from reloom.formats.checking import banned_ids
from reloom.store import files, ownership
from reloom.store.bundle import MANIFEST_FILE
from reloom.store.loading import LoadedModel

RECORD_FILE = "export.json"
EXTRAS = "assets.extra"  # Where a SavedModel keeps files that its graph does not read.
FORMAT_VERSION = 1


@contextlib.contextmanager
def replacing(out: Path, form: str) -> Iterator[Path]:
    """An empty draft, which takes the place of `out` if the block succeeds."""
    with staged(out) as draft:
        yield draft
        require_replaceable(out, form)  # Asked again, since an export may take minutes.


def write_files(folder: Path, contents: Mapping[str, bytes]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        (folder / name).write_bytes(content)


def write_record(folder: Path, form: str, loaded: LoadedModel, **details: Any) -> None:
    """Says what the export is and how to prompt it, and lists every file written so far."""
    tokenizer = loaded.tokenizer
    record = {
        "format": f"reloom-{form}",
        "format_version": FORMAT_VERSION,
        "reloom_version": __version__,
        "model": loaded.model.name,
        "step": loaded.step,
        "kind": loaded.kind,
        "vocab_size": tokenizer.vocab_size,
        "special_ids": tokenizer.special._asdict(),
        "end_ids": list(loaded.template.end_ids),
        "banned_ids": banned_ids(loaded.template),
        "template": loaded.template.to_json(),
        "files": ownership.listing(folder),
        **details,
    }
    (folder / RECORD_FILE).write_bytes(ownership.sealed(record))


def require_replaceable(folder: Path, form: str) -> None:
    ownership.require_replaceable(files.locate(folder), MANIFEST_FILE if form == "bundle" else RECORD_FILE, form)


def next_version(out: Path) -> Path:
    """Of a SavedModel. Earlier ones stay, so that a server can switch to the new one without a gap, or go back."""
    if out.exists() and not out.is_dir():
        raise UserError(f"{out} is a file. Give -out a new or empty folder.")
    versions = [entry for entry in out.iterdir() if not entry.name.startswith(".")] if out.exists() else []
    for entry in versions:
        record = files.locate(entry / EXTRAS / RECORD_FILE)
        if not entry.name.isdecimal() or not ownership.read_record(record, "savedmodel"):
            raise UserError(
                f"{out} holds {entry.name}, which is not an earlier savedmodel export. Choose another -out."
            )
    return out / str(max((int(entry.name) for entry in versions), default=0) + 1)


def disk_full(path: Path) -> OSError:
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))


def local_folder(path: str | os.PathLike[str]) -> Path:
    folder = files.locate(path)
    if files.is_remote(folder):
        raise UserError(f"only a bundle can be written to {folder}. Export to a local folder, then copy it there.")
    return Path(folder).resolve()
