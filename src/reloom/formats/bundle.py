"""Exports a bundle, the durable form that every command reads."""

import logging
import os
from pathlib import Path

import numpy as np

from reloom.config import trust
from reloom.config.statements import Config
from reloom.errors import UserError
from reloom.formats import checking, folder
from reloom.store import files
from reloom.store.bundle import write_bundle
from reloom.store.loading import LoadedModel, open_model

logger = logging.getLogger(__name__)


def export(loaded: LoadedModel, out: str | os.PathLike[str]) -> float:
    if files.is_remote(files.locate(out)):  # Object storage cannot rename a draft.
        return _write_and_check(loaded, out)
    with folder.replacing(Path(out), "bundle") as draft:
        return _write_and_check(loaded, draft)


def _write_and_check(loaded: LoadedModel, out: str | os.PathLike[str]) -> float:
    write_bundle(out, loaded.stored())
    needs_trust = _needs_trust(loaded.settings)
    reloaded = open_model(out, trust_code=needs_trust)
    if reloaded.tokenizer.fingerprint != loaded.tokenizer.fingerprint:
        raise checking.mismatch("its tokenizer differs")
    if reloaded.template.to_json() != loaded.template.to_json():
        raise checking.mismatch("its template differs")
    for name, weight in loaded.weights.items():
        if not np.array_equal(weight, reloaded.weights[name], equal_nan=True):
            raise checking.mismatch(f"the weight {name} differs")
    difference = checking.require_same_model(reloaded, loaded)
    if needs_trust:
        logger.warning(
            "this config uses your own code, which a bundle does not hold. Loading it needs that and -trust_code."
        )
    return difference


def _needs_trust(settings: Config) -> bool:
    try:
        trust.confined(settings)
    except UserError:
        return True
    return False
