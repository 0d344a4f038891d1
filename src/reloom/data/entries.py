"""Cache entries: folders that are built once under a lock, appear whole, and are rebuilt if damaged."""

import contextlib
import hashlib
import json
import logging
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import numpy.typing as npt

from reloom.atomic import staged
from reloom.resources import user_cache

logger = logging.getLogger(__name__)

FORMAT = 8  # Raise it whenever the same files would give other examples, tokens or sequences.
_MANIFEST = "manifest.json"
_REHASH_BYTES = 32 << 20  # Smaller files are hashed every time.


class Entry(NamedTuple):
    folder: Path
    facts: dict[str, Any]  # What its builder returned.
    digests: dict[str, str]

    def array(self, name: str, dtype: npt.DTypeLike) -> np.ndarray:
        path = self.folder / name
        # A plain view of the mapping slices several times faster than a memmap does.
        return np.asarray(np.memmap(path, dtype, mode="r")) if path.stat().st_size else np.empty(0, dtype)


def cached(root: Path, kind: str, key: object, build: Callable[[Path], dict[str, Any]]) -> Entry:
    """The entry for `key`. If need be, `build` fills an empty folder and returns facts to keep as JSON."""
    folder = root / f"{kind}-{digest([FORMAT, key])}"
    if entry := _load(folder):
        return entry
    root.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(f"{folder}.lock")
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        logger.info(f"Waiting for another process that is writing {folder}.")
        lock.acquire()
    try:
        return _load(folder) or _build(folder, build)
    finally:
        lock.release()


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def file_digest(path: Path) -> str:
    """The SHA-256 of a file. That of a large one is remembered until the file is touched."""
    status = path.stat()
    state = [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    memo = user_cache() / "digests" / digest(state) if status.st_size > _REHASH_BYTES else None
    with contextlib.suppress(OSError, ValueError):
        if memo and len(known := bytes.fromhex(memo.read_text())) == 32:
            return known.hex()
    with path.open("rb") as file:
        result = hashlib.file_digest(file, "sha256").hexdigest()
    if memo:
        with contextlib.suppress(OSError):  # It only saves time.
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(result)
    return result


def _load(folder: Path) -> Entry | None:
    try:
        facts, digests, checksum = json.loads((folder / _MANIFEST).read_bytes())
        if checksum == digest([facts, digests]) and all(file_digest(folder / n) == d for n, d in digests.items()):
            return Entry(folder, facts, digests)
    except (OSError, ValueError, TypeError):
        pass
    return None


def _build(folder: Path, build: Callable[[Path], dict[str, Any]]) -> Entry:
    if folder.exists():
        logger.warning(f"{folder} is damaged; making it again.")
        shutil.rmtree(folder)
    with staged(folder, sole_writer=True) as draft:
        facts = json.loads(json.dumps(build(draft)))
        digests = {path.name: file_digest(path) for path in sorted(draft.iterdir())}
        (draft / _MANIFEST).write_text(json.dumps([facts, digests, digest([facts, digests])]))
    return Entry(folder, facts, digests)
