"""Recognises what `import -from` or `train -init_from` was given, and reads it."""

import dataclasses
import math
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from reloom.errors import UserError
from reloom.formats import huggingface, peft, trax
from reloom.formats.hub import HubFiles, is_hub_id
from reloom.formats.huggingface import Outline
from reloom.formats.trax import TraxOptions
from reloom.formats.vocabulary import without_paths
from reloom.parallel.startup import start_for_inference
from reloom.store import files, ownership
from reloom.store.bundle import MANIFEST_FILE, is_bundle, write_bundle
from reloom.store.loading import read_weights
from reloom.store.stored import StoredWeights

_TRAX_FILE = "model.pkl.gz"


def read_source(name: str) -> StoredWeights:
    """A run, a bundle, or a Hugging Face model or adapter by its folder or Hub id. A local path wins over a Hub id."""
    return _read_hub(name) if _is_foreign(name) else read_weights(name)


def read_outline(name: str) -> Outline | None:
    """That of a Hugging Face model, for which no weight is read or downloaded. None for any other source."""
    hub = HubFiles(name)
    return huggingface.outline(hub) if _is_foreign(name) and not hub.find(peft.CONFIG_FILE) else None


def import_model(
    source: str, out: str, options: TraxOptions, trust_code: bool = False, base: str | None = None
) -> dict[str, Any]:
    ownership.require_replaceable(files.locate(out), MANIFEST_FILE, "bundle")  # Before any download.
    start_for_inference()
    stored = _read(source, options, trust_code, base)
    if broken := [name for name, weight in stored.weights.items() if not np.isfinite(np.asarray(weight)).all()]:
        raise UserError(f"the weight {broken[0]} of {source} holds NaN or infinity. Import an earlier checkpoint.")
    write_bundle(out, dataclasses.replace(stored, template=without_paths(stored.template)))
    return {
        "dir": str(files.locate(out)),
        "parameters": sum(math.prod(weight.shape) for weight in stored.weights.values()),
        "vocab_size": stored.tokenizer.vocab_size,
        "kind": stored.kind,
        "step": stored.step,
    }


def _read(source: str, options: TraxOptions, trust_code: bool, base: str | None) -> StoredWeights:
    path = Path(source).expanduser()
    if not source or "://" in source:
        raise UserError(f"-from takes a local path or a Hub id such as distilbert/distilgpt2, not {source!r}.")
    if _is_ours(path):
        raise UserError(f"{source} is Reloom's own already. Give it to a command as -dir, or to train as -init_from.")
    if (path / _TRAX_FILE).is_file():
        path /= _TRAX_FILE
    if path.is_file():
        if path.suffix in (".json", ".safetensors", ".bin"):
            raise UserError(
                f"-from takes a Hugging Face model's whole folder. Try -from {shlex.quote(str(path.parent))}"
            )
        _refuse_base(source, base)
        return trax.read(path, options, trust_code)
    if not path.exists() and not is_hub_id(source):
        raise UserError(f"{source} does not exist. Give -from a Trax {_TRAX_FILE}, a folder or a Hub id.")
    if given := [name for name, value in dataclasses.asdict(options).items() if value or value == 0]:
        raise UserError(f"-{given[0]} describes a Trax checkpoint, and {source} holds no {_TRAX_FILE}. Leave it out.")
    return _read_hub(source, base)


def _read_hub(source: str, base: str | None = None) -> StoredWeights:
    hub = HubFiles(source)
    if hub.find(peft.CONFIG_FILE):
        return peft.read(hub, base)
    _refuse_base(source, base)
    return huggingface.read(hub)


def _refuse_base(source: str, base: str | None) -> None:
    if base is not None:
        raise UserError(f"-base names the base of a PEFT adapter, and {source} is not one. Leave it out.")


def _is_foreign(name: str) -> bool:
    path = Path(name).expanduser()
    has_config = any((path / file).is_file() for file in (huggingface.CONFIG_FILE, peft.CONFIG_FILE))
    return (has_config and not _is_ours(path)) or (is_hub_id(name) and not path.exists())


def _is_ours(path: Path) -> bool:
    return path.is_dir() and (is_bundle(path) or (path / "run.json").is_file())
