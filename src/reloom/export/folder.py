"""An export's folder: it appears whole or not at all, and replaces nothing but an earlier export."""

import errno
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reloom import __version__
from reloom.convert.hub_template import RECORD_FILE
from reloom.errors import UserError
from reloom.export.prompting import banned_ids
from reloom.store import files
from reloom.store.bundle import MANIFEST_FILE
from reloom.store.loading import LoadedModel

FORMAT_VERSION = 1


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
        "files": _files_in(folder),
        **details,
    }
    (folder / RECORD_FILE).write_bytes(files.to_json(record))


def read_record(folder: Path, form: str) -> dict[str, Any] | None:
    try:
        record = json.loads((folder / _record_file(form)).read_bytes())
        return record if record["format"] == f"reloom-{form}" and isinstance(record["files"], list | dict) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def require_replaceable(folder: Path, form: str) -> None:
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Give -out a new or empty folder.")
    if not folder.exists() or not any(folder.iterdir()):
        return
    record = read_record(folder, form)
    if record is None:
        raise UserError(f"{folder} is not empty, and is not an earlier {form} export. Give -out a new or empty folder.")
    if foreign := [name for name in _files_in(folder) if name not in (_record_file(form), *record["files"])]:
        raise UserError(f"{folder} holds {foreign[0]}, which no export wrote. Move it, or give -out another folder.")


def disk_full(path: Path) -> OSError:
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))


def local_folder(path: str | os.PathLike[str]) -> Path:
    folder = files.locate(path)
    if files.is_remote(folder):
        raise UserError(f"only a bundle can be written to {folder}. Export to a local folder, then copy it there.")
    return Path(folder).resolve()


def _record_file(form: str) -> str:
    return MANIFEST_FILE if form == "bundle" else RECORD_FILE


def _files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
