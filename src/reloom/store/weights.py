"""Finds the weights that `-dir` and `-checkpoint` name, and reads them into NumPy without building a model."""

import logging
import os
import shlex

from etils import epath

from reloom.errors import UserError
from reloom.store import files
from reloom.store.bundle import is_bundle, read_bundle
from reloom.store.record import RunRecord
from reloom.store.run_folder import RunFolder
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
    config_text = _config_of(folder, record, template.tokenizer.vocab_size)
    from reloom.store.reading import read_chosen  # Orbax takes half a second to import, and a bundle needs none.

    step, weights = read_chosen(folder, choice)
    return StoredWeights(weights, template, config_text, step, folder.read_model_config(), record.origin)


def _config_of(folder: RunFolder, record: RunRecord, vocab_size: int) -> str:
    config_text, (path, is_edited) = folder.read_config(), folder.config_file()
    if is_edited:
        logger.warning(f"{path} was edited, which has no effect here: the run keeps the settings that it trained with.")
    elif is_edited is None:
        from reloom.store.edited_config import require_recorded_model  # It imports Trax.

        require_recorded_model(config_text, path, record, vocab_size)
    return config_text


def _no_model(folder: epath.Path) -> UserError:
    if not folder.exists():
        return UserError(f"{folder} does not exist. Give the folder of a run or a bundle, or train a model first.")
    if "export.json" in files.names_in(folder):
        return UserError(f"{folder} is an export for other programs. Give the run or the bundle that it was made from.")
    if {"config.json", "model.pkl.gz"} & set(files.names_in(folder)):
        command = shlex.join(["reloom", "import", "-from", str(folder), "-dir", f"{folder}-bundle"])
        return UserError(f"{folder} is not a run folder or a bundle. Convert it first: {command}")
    return UserError(f"{folder} holds no trained model. Give the folder of a run or a bundle, or train a model first.")
