"""A report as a file, as text and as JSON."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from etils import epath

from reloom.errors import UserError
from reloom.report.page import is_page, render_page
from reloom.report.picture import render_picture
from reloom.report.runs import Run, share_a_tokenizer
from reloom.report.settings import differing_keys
from reloom.report.spread import groups_of
from reloom.report.table import make_tables
from reloom.store import files, ownership

_RENDERERS = {"html": render_page, "htm": render_page, "png": render_picture}


def require_usable(out: str) -> None:
    if not out.lower().endswith(tuple(f".{suffix}" for suffix in _RENDERERS)):
        raise UserError(f"-out {out} names no known kind of file. End it in .html or .png.")
    ownership.require_writable(_target(out), "-out", is_page)


def write_report(runs: Sequence[Run], out: str) -> str:
    """Returns the file's full name."""
    ownership.write_file(_target(out), _RENDERERS[out.lower().rpartition(".")[2]](runs), "-out", is_page)
    return str(files.locate(out))


def as_text(runs: Sequence[Run]) -> str:
    return "\n\n".join(table.as_text() for table in make_tables(runs))


def as_json(runs: Sequence[Run]) -> dict[str, Any]:
    keys = differing_keys([run.settings for run in runs])
    rows = [
        dataclasses.asdict(run.summary())
        | {
            "settings": {key: run.settings.get(key) for key in keys},
            "by_position": run.positions and run.positions.to_json()["by_position"],
            "leaks": run.leaks,
        }
        for run in runs
    ]
    groups = [group.to_json() for group in groups_of(runs)]
    return {"same_tokenizer": share_a_tokenizer(runs), "runs": rows, "groups": groups}


def _target(out: str) -> epath.Path:
    path = files.locate(out)
    return path if files.is_remote(path) else files.locate(os.path.realpath(path))
