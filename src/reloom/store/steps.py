"""The folder of checkpoints as Orbax lays it out. Listing it needs no Orbax and writes nothing."""

import math
import re
from collections.abc import Mapping
from typing import Any

from etils import epath

from reloom.store import files
from reloom.store.manifest import BEST_LOSS, MANIFEST_FILE, DamagedError, Manifest

DRAFT_SUFFIX = ".orbax-checkpoint-tmp"  # On a disk, a checkpoint counts once it has lost this,
COMMIT_FILE = "commit_success.txt"  # and on object storage once it holds this.
_LEFTOVER = re.compile(rf"\d+(\.old)?\.unfinished|\d+{re.escape(DRAFT_SUFFIX)}.*")


def finished(root: epath.Path) -> list[int]:
    return sorted(int(name) for name in files.names_in(root) if name.isdecimal() and _is_finished(root / name))


def manifests(root: epath.Path) -> tuple[dict[int, Manifest], dict[int, str]]:
    """Those that can be read, and what is wrong with the others."""
    found, damage = {}, {}
    for step in finished(root):
        try:
            found[step] = Manifest.read(root / str(step))
        except DamagedError as error:
            if step in finished(root):  # Otherwise a run in progress has just discarded it.
                damage[step] = str(error)
    return found, damage


def scores(root: epath.Path) -> dict[int, float | None]:
    """Of the checkpoints whose manifests can be read."""
    return {step: manifest.score for step, manifest in manifests(root)[0].items()}


def ranked(scores: Mapping[int, float | None]) -> list[int]:
    """The steps from the lowest score to the highest, and then those without one, newest first."""
    return sorted(scores, key=lambda step: (math.inf if (score := scores[step]) is None else score, -step))


def lost_best(progress: Mapping[str, Any], scores: Mapping[int, float | None]) -> str | None:
    """Says so if the newest checkpoint's `progress` knows of a better score than any that is left."""
    best = progress.get(BEST_LOSS)
    if best is None or any(score is not None and score <= best for score in scores.values()):
        return None
    return f"the best checkpoint, with a validation loss of {best:.4f}, is gone"


def sweep(root: epath.Path) -> None:
    """Removes discarded checkpoints, and what a save that was killed or failed left behind."""
    for name in files.names_in(root):
        if _LEFTOVER.fullmatch(name) or (name.isdecimal() and not _is_finished(root / name)):
            (root / name).rmtree()


def prune(root: epath.Path, keep: int) -> None:
    """Keeps the newest, the best, and any that cannot be ranked. The rest stop counting at once, and `sweep` ends them.

    Orbax's own pruning deletes a bucket's objects in any order, so a kill could leave half a checkpoint that counts.
    """
    known = scores(root)
    for step in known.keys() - {*sorted(known)[-keep:], *ranked(known)[:1]}:
        if files.is_remote(root):
            for mark in (COMMIT_FILE, MANIFEST_FILE):
                (root / str(step) / mark).unlink(missing_ok=True)
        else:
            (root / str(step)).rename(root / f"{step}.old.unfinished")


def _is_finished(checkpoint: epath.Path) -> bool:
    return not files.is_remote(checkpoint) or any((checkpoint / name).exists() for name in (COMMIT_FILE, MANIFEST_FILE))
