"""A local folder that appears whole or not at all."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from reloom.errors import UserError
from reloom.store import files


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """An empty draft that takes the place of `folder` if the block succeeds, and vanishes if it does not."""
    draft = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.unfinished")
    earlier = draft.with_suffix(".earlier")
    try:
        draft.mkdir(parents=True)
    except FileExistsError as error:
        raise UserError(f"{error.filename} is a file, so it cannot hold {folder}. Choose another folder.") from None
    try:
        yield draft
        for path in (*draft.rglob("*"), draft):
            files.flush_to_disk(files.locate(path))
        if folder.exists():
            folder.rename(earlier)
        draft.rename(folder)
    finally:
        if earlier.exists() and not folder.exists():
            earlier.rename(folder)
        shutil.rmtree(draft, ignore_errors=True)
        shutil.rmtree(earlier, ignore_errors=True)
