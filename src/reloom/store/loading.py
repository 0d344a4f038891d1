"""Reads a model from a run folder or a bundle. It writes nothing, so it is safe while the run is training."""

import dataclasses
import os

import jax
import numpy as np

from reloom.data.tokenizer import Tokenizer
from reloom.errors import UserError
from reloom.models.language_model import LanguageModel
from reloom.models.resolving import build_saved_model
from reloom.parallel.sharding import weight_shardings
from reloom.store import files, snapshot
from reloom.store.bundle import is_bundle
from reloom.store.weights import read_weights


@dataclasses.dataclass(frozen=True)
class LoadedModel:
    model: LanguageModel
    weights: dict[str, jax.Array]
    tokenizer: Tokenizer
    kind: str
    config_text: str
    step: int
    name: str


def load_model(
    path: str | os.PathLike[str],
    checkpoint: str | int = "best",
    trust_code: bool = False,
    mesh: jax.sharding.Mesh | None = None,
) -> LoadedModel:
    """A run folder's config is the user's own and may run their code. A bundle's may only with `trust_code`."""
    folder = files.locate(path)
    stored = read_weights(folder, checkpoint)
    model = build_saved_model(stored.config_text, stored.tokenizer.vocab_size, trust_code or not is_bundle(folder))
    shapes = model.weight_shapes()
    if problems := snapshot.differences(stored.weights, shapes):
        raise UserError(
            f"the weights in {folder} do not fit the model of its config:{snapshot.summarise(problems)}\n"
            "Restore the config that they were saved with."
        )
    ordered: dict[str, np.ndarray] = {name: stored.weights[name] for name in shapes}
    weights = jax.device_put(ordered, weight_shardings(model.specs(), mesh) if mesh is not None else None)
    return LoadedModel(model, weights, stored.tokenizer, stored.kind, stored.config_text, stored.step, folder.name)
