"""The folder of checkpoints, and each one's manifest. Listing them needs no Orbax and writes nothing."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from etils import epath

from reloom.store import files
from reloom.store.migrate import OLD_MANIFEST

if TYPE_CHECKING:
    import jax

MANIFEST_ITEM = "manifest"
MANIFEST_FILE = "checkpoint.json"
WEIGHTS_PREFIX = "weights."
REFERENCE = "reference"  # Among the frozen weights, before the names of trained ones as they were at the start.
BEST_LOSS = "best_loss"  # In `progress`: the lowest score that any checkpoint has had so far.
DRAFT_SUFFIX = ".orbax-checkpoint-tmp"  # On a disk, a checkpoint counts once it has lost this,
COMMIT_FILE = "commit_success.txt"  # and on object storage once it holds this.


class DamagedError(Exception):
    """Says what is wrong with a checkpoint."""


@dataclasses.dataclass(frozen=True)
class Manifest:
    step: int
    score: float | None
    progress: dict[str, Any]
    arrays: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)  # By name: shape, dtype, checksum.
    frozen: str | None = None  # The `digest` of the frozen weights that go with these arrays.

    def encode(self) -> bytes:
        content = json.loads(json.dumps(dataclasses.asdict(self)))  # As it will be read back.
        return files.to_json({**content, "sha256": files.sha256(files.to_json(content))})

    @classmethod
    def read(cls, checkpoint: epath.Path) -> "Manifest":
        for path in (checkpoint / MANIFEST_ITEM / MANIFEST_FILE, checkpoint / OLD_MANIFEST):
            if (text := files.read_if_present(path)) is not None:
                break
        else:
            raise DamagedError(f"{MANIFEST_FILE} is missing")
        try:
            content = json.loads(text)
            if content.pop("sha256") != files.sha256(files.to_json(content)):
                raise ValueError
        except (ValueError, KeyError, TypeError, AttributeError):
            raise DamagedError(f"{MANIFEST_FILE} does not match its checksum") from None
        return cls(**{field.name: content[field.name] for field in dataclasses.fields(cls) if field.name in content})

    @property
    def digest(self) -> str:
        return files.sha256(files.to_json(self.arrays | self.progress))

    def shapes(self) -> dict[str, "jax.ShapeDtypeStruct"]:
        import jax  # Listing checkpoints does without it.

        return {
            name: jax.ShapeDtypeStruct(tuple(entry["shape"]), np.dtype(entry["dtype"]))
            for name, entry in self.arrays.items()
        }

    def require_checksums(self, checksums: Mapping[str, str]) -> None:
        for name, checksum in checksums.items():
            if checksum != self.arrays[name]["checksum"]:
                raise DamagedError(f"{name} does not match its checksum")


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


def scores(root: epath.Path, after: int) -> dict[int, float | None]:
    """Of the checkpoints whose manifests can be read. Those up to step `after` count as unscored."""
    return {step: manifest.score if step > after else None for step, manifest in manifests(root)[0].items()}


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


def prune(root: epath.Path, keep: int, scored_after: int) -> None:
    """Keeps the newest, the best, and any that cannot be ranked. The rest stop counting at once, and `sweep` ends them.

    Orbax's own pruning deletes a bucket's objects in any order, so a kill could leave half a checkpoint that counts.
    """
    known = scores(root, scored_after)
    for step in known.keys() - {*sorted(known)[-keep:], *ranked(known)[:1]}:
        if files.is_remote(root):
            for mark in (COMMIT_FILE, OLD_MANIFEST):
                (root / str(step) / mark).unlink(missing_ok=True)
        else:
            (root / str(step)).rename(root / f"{step}.old.unfinished")


def _is_finished(checkpoint: epath.Path) -> bool:
    return not files.is_remote(checkpoint) or any((checkpoint / name).exists() for name in (COMMIT_FILE, OLD_MANIFEST))
