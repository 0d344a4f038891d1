"""Reads the weights of one of a run's checkpoints, even while the run is training."""

import logging

import numpy as np
from etils import epath

from reloom.errors import UserError
from reloom.store import checksums, items, steps
from reloom.store.checkpoints import Checkpoints
from reloom.store.differences import summarise
from reloom.store.manifest import WEIGHTS_PREFIX, DamagedError, Manifest
from reloom.store.run_folder import RunFolder

logger = logging.getLogger(__name__)


def read_chosen(run: RunFolder, choice: str) -> tuple[int, dict[str, np.ndarray]]:
    checkpoints, folder = Checkpoints(run), run.path
    damage: dict[int, str] = {}
    # Listed afresh each time: a run in progress may delete a checkpoint while it is being read.
    while candidates := [step for step in _candidates(checkpoints, choice) if step not in damage]:
        step = candidates[0]
        try:
            manifest = Manifest.read(checkpoints.path(step))
            weights = _read(checkpoints.path(step), manifest, WEIGHTS_PREFIX)
        except DamagedError as error:
            if step in checkpoints.steps():
                damage[step] = str(error)
            continue
        if choice == "best":
            damage |= _passed_over(run, step)
        for damaged, reason in damage.items():
            logger.warning(f"the checkpoint of step {damaged} is damaged ({reason}); using step {step}.")
        if manifest.frozen:
            with checkpoints.reading_frozen(manifest) as frozen:
                weights |= _read(checkpoints.frozen_path, frozen)
        return step, weights
    existing = checkpoints.steps()
    if damage:
        problems = summarise([f"step {step} is damaged: {reason}" for step, reason in damage.items()])
        other = f", or choose -checkpoint {max(left)}" if (left := {*existing} - {*damage}) else ""
        raise UserError(f"cannot read {folder}:{problems}\nRestore it from a copy{other}.")
    if existing:
        raise UserError(f"{folder} has no checkpoint of step {choice}. It has steps {', '.join(map(str, existing))}.")
    run.require_checkpoints_kept()
    raise UserError(f"{folder} has no checkpoint yet. Let the command that trains it reach its first one.")


def _passed_over(run: RunFolder, chosen: int) -> dict[int, str]:
    """The checkpoints that may be better but cannot be ranked. It warns if a better one is gone altogether."""
    found, damage = steps.manifests(run.checkpoints_dir)
    scores = {step: manifest.score for step, manifest in found.items()}
    if found and not damage and (warning := steps.lost_best(found[max(found)].progress, scores)):
        logger.warning(f"{warning}; using step {chosen}.")
    return damage


def _candidates(checkpoints: Checkpoints, choice: str) -> list[int]:
    if choice == "best":
        return checkpoints.ranked()
    return [step for step in reversed(checkpoints.steps()) if choice == "latest" or step == int(choice)]


def _read(checkpoint: epath.Path, manifest: Manifest, prefix: str = "") -> dict[str, np.ndarray]:
    arrays = items.read_arrays(
        checkpoint, {name: x for name, x in manifest.shapes().items() if name.startswith(prefix)}
    )
    manifest.require_checksums({name: checksums.combine([checksums.local_sum(x)]) for name, x in arrays.items()})
    return {name.removeprefix(prefix): array for name, array in arrays.items()}
