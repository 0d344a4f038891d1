"""Recognises what `reloom import` was given, and makes a bundle of it."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np

from reloom.convert.from_huggingface import read_huggingface
from reloom.convert.from_trax import TraxOptions, read_trax
from reloom.errors import UserError
from reloom.store import files
from reloom.store.bundle import StoredWeights, is_bundle, write_bundle

_TRAX_FILE = "model.pkl.gz"


def import_model(source: str, out: str, options: TraxOptions, trust_code: bool = False) -> dict[str, Any]:
    stored = _read(source, options, trust_code)
    if broken := [name for name, weight in stored.weights.items() if not np.isfinite(weight).all()]:
        raise UserError(f"the weight {broken[0]} of {source} holds NaN or infinity. Import an earlier checkpoint.")
    write_bundle(out, stored.weights, stored.config_text, stored.tokenizer, stored.kind, stored.step)
    return {
        "dir": str(files.locate(out)),
        "parameters": sum(math.prod(weight.shape) for weight in stored.weights.values()),
        "vocab_size": stored.tokenizer.vocab_size,
        "kind": stored.kind,
        "step": stored.step,
    }


def _read(source: str, options: TraxOptions, trust_code: bool) -> StoredWeights:
    path = Path(source).expanduser()
    if not source or "://" in source:
        raise UserError(f"-from takes a local path or a Hub id such as distilbert/distilgpt2, not {source!r}.")
    if path.is_dir() and (is_bundle(path) or (path / "run.json").is_file()):
        raise UserError(f"{source} is Reloom's own already. Give it to any command as -dir.")
    if (path / _TRAX_FILE).is_file():
        path /= _TRAX_FILE
    if path.is_file():
        if path.suffix in (".json", ".safetensors", ".bin"):
            raise UserError(f"-from takes a Hugging Face model's whole folder. Try -from {path.parent}")
        return read_trax(path, options, trust_code)
    if not path.exists() and (source.startswith(("/", ".", "~")) or source.endswith(".gz") or source.count("/") > 1):
        raise UserError(f"{source} does not exist. Give -from a Trax {_TRAX_FILE}, a folder or a Hub id.")
    if given := [name for name, value in dataclasses.asdict(options).items() if value or value == 0]:
        raise UserError(f"-{given[0]} describes a Trax checkpoint, and {source} holds no {_TRAX_FILE}. Leave it out.")
    return read_huggingface(str(path) if path.is_dir() else source)
