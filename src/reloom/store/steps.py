"""The folder of checkpoints as Orbax lays it out. Listing it needs no Orbax and writes nothing."""

import contextlib
import math
import re
from collections.abc import Mapping

from etils import epath

from reloom.store import files
from reloom.store.manifest import MANIFEST_FILE, DamagedError, Manifest

DRAFT_SUFFIX = ".orbax-checkpoint-tmp"  # On a disk, a checkpoint counts once it has lost this,
COMMIT_FILE = "commit_success.txt"  # and on object storage once it holds this.
DISCARDED = "discarded.unfinished"
_LEFTOVER = re.compile(rf"(\d+|\d+\.old|discarded)\.unfinished|\d+{re.escape(DRAFT_SUFFIX)}.*")


def finished(root: epath.Path) -> list[int]:
    return sorted(int(name) for name in files.names_in(root) if name.isdecimal() and _is_finished(root / name))


def scores(root: epath.Path) -> dict[int, float | None]:
    found: dict[int, float | None] = dict.fromkeys(finished(root))
    for step in found:
        with contextlib.suppress(DamagedError):
            found[step] = Manifest.read(root / str(step)).score
    return found


def ranked(scores: Mapping[int, float | None]) -> list[int]:
    """The steps from the lowest score to the highest, and then those without one, newest first."""
    return sorted(scores, key=lambda step: (math.inf if (score := scores[step]) is None else score, -step))


def sweep(root: epath.Path) -> None:
    """Removes discarded checkpoints, and what a save that was killed or failed left behind."""
    for name in files.names_in(root):
        if _LEFTOVER.fullmatch(name) or (name.isdecimal() and not _is_finished(root / name)):
            (root / name).rmtree()


def adopt_version_1(root: epath.Path) -> None:
    """On object storage Orbax prunes only what it sees as committed. The mark changes nothing else."""
    for step in finished(root) if files.is_remote(root) else ():
        if not (mark := root / str(step) / COMMIT_FILE).exists():
            mark.write_bytes(b"")


def _is_finished(checkpoint: epath.Path) -> bool:
    return not files.is_remote(checkpoint) or any((checkpoint / name).exists() for name in (COMMIT_FILE, MANIFEST_FILE))
