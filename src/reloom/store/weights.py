"""Finds the weights that `-dir` and `-checkpoint` name, and reads them into NumPy without building a model."""

import logging
import os

import numpy as np
from etils import epath

from reloom.errors import UserError
from reloom.store import checksums, files, snapshot
from reloom.store.bundle import is_bundle, read_bundle
from reloom.store.checkpoints import Checkpoints
from reloom.store.differences import summarise
from reloom.store.run_folder import RunFolder
from reloom.store.snapshot import WEIGHTS_PREFIX, DamagedError, Manifest
from reloom.store.stored import StoredWeights

logger = logging.getLogger(__name__)


def read_weights(path: str | os.PathLike[str], checkpoint: str | int = "best") -> StoredWeights:
    choice = str(checkpoint)
    if choice not in ("best", "latest") and not choice.isdecimal():
        raise UserError(f"-checkpoint takes latest, best or a step number, not {choice!r}.")
    if is_bundle(path):
        stored = read_bundle(path)
        if choice.isdecimal() and int(choice) != stored.step:
            raise UserError(f"the bundle {path} holds step {stored.step} only. Leave out -checkpoint.")
        return stored
    folder = RunFolder(path)
    record, template = folder.read_record(), folder.read_template()
    if record is None or template is None:
        raise _no_model(folder.path)
    step, weights = _read_chosen(Checkpoints(folder), folder.path, choice)
    return StoredWeights(weights, template, folder.read_config(), step, folder.read_model_config(), record.origin)


def _read_chosen(checkpoints: Checkpoints, folder: epath.Path, choice: str) -> tuple[int, dict[str, np.ndarray]]:
    damage: dict[int, str] = {}
    # Listed afresh each time: a run in progress may delete a checkpoint while it is being read.
    while candidates := [step for step in _candidates(checkpoints, choice) if step not in damage]:
        step = candidates[0]
        try:
            weights = _read_step(checkpoints.path(step))
        except DamagedError as error:
            if step in checkpoints.steps():
                damage[step] = str(error)
            continue
        for damaged, reason in damage.items():
            logger.warning(f"the checkpoint of step {damaged} is damaged ({reason}); using step {step}.")
        return step, weights
    if damage:
        problems = summarise([f"step {step} is damaged: {reason}" for step, reason in damage.items()])
        raise UserError(f"cannot read {folder}:{problems}\nRestore it from a copy, or choose another -checkpoint.")
    if steps := checkpoints.steps():
        raise UserError(f"{folder} has no checkpoint of step {choice}. It has steps {', '.join(map(str, steps))}.")
    raise UserError(f"{folder} has no checkpoint yet. Let `reloom train -dir {folder}` reach its first one.")


def _candidates(checkpoints: Checkpoints, choice: str) -> list[int]:
    if choice == "best":
        return checkpoints.ranked()
    return [step for step in reversed(checkpoints.steps()) if choice == "latest" or step == int(choice)]


def _read_step(path: epath.Path) -> dict[str, np.ndarray]:
    manifest = Manifest.read(path)
    targets = {name: shape for name, shape in manifest.shapes().items() if name.startswith(WEIGHTS_PREFIX)}
    arrays = snapshot.read_arrays(path, targets)
    manifest.require_checksums(
        {name: checksums.combine([checksums.local_sum(array)]) for name, array in arrays.items()}
    )
    return {name.removeprefix(WEIGHTS_PREFIX): array for name, array in arrays.items()}


def _no_model(folder: epath.Path) -> UserError:
    if not folder.exists():
        return UserError(f"{folder} does not exist. Give the folder of a run or a bundle, or train a model first.")
    if "export.json" in files.names_in(folder):
        return UserError(f"{folder} is an export for other programs. Give the run or the bundle that it was made from.")
    if {"config.json", "model.pkl.gz"} & set(files.names_in(folder)):
        return UserError(f"{folder} is not a run folder or a bundle. Convert it first: reloom import -from {folder}")
    return UserError(f"{folder} holds no trained model. Give the folder of a run or a bundle, or train a model first.")
