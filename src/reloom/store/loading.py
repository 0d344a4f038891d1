"""Reads a model from a run folder or a bundle. It writes nothing, so it is safe while the run is training."""

import dataclasses
import logging
import os
import shlex
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from reloom.checks import PRECISIONS, QUANTIZED_TYPES, require_choice
from reloom.config import trust
from reloom.config.options import LoRAConfig
from reloom.config.statements import Config
from reloom.data.options import DataOptions
from reloom.data.templates import Template
from reloom.data.tokenizer import Tokenizer
from reloom.environment import memory_bytes
from reloom.errors import UserError
from reloom.kernels.precision import fastest_precision
from reloom.layers.rounding import bytes_of, held_shapes, hold, quantized_bytes, with_rounding
from reloom.models.building import build_model
from reloom.models.language_model import LanguageModel
from reloom.models.lora import AdaptedModel
from reloom.models.resolving import model_from
from reloom.models.streaming import report_rounding
from reloom.parallel.sharding import weight_shardings
from reloom.parallel.startup import start_for_inference
from reloom.store import files
from reloom.store.bundle import is_bundle, read_bundle
from reloom.store.results import read_classes
from reloom.store.run_folder import INDEX_FILE, RunFolder
from reloom.store.stored import Origin, StoredWeights, differences, require_room_for_weights, summarise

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
    spec, record, template = folder.read_spec(), folder.read_record(), folder.read_template()
    if spec is None or record is None or template is None:
        raise _no_model(folder.path)
    if edited := folder.edited_config():
        logger.warning(
            f"{edited} was edited, which has no effect here: the run keeps the settings that it trained with."
        )
    from reloom.store.checkpoints import read_chosen  # Orbax takes half a second to import, and a bundle needs none.

    step, weights = read_chosen(folder, choice)
    if template.choices and (classes := read_classes(folder.path)) and classes["step"] == step:
        template = dataclasses.replace(template, calibration=classes["calibration"])
    settings = spec.settings.model_part()
    return StoredWeights(weights, template, settings, step, spec.model, record.origin, record.precision)


def is_run(path: str) -> bool:
    return (files.locate(path) / INDEX_FILE).exists() and not is_bundle(path)


def _no_model(folder: epath.Path) -> UserError:
    if not folder.exists():
        return UserError(f"{folder} does not exist. Give the folder of a run or a bundle, or train a model first.")
    if "export.json" in files.names_in(folder):
        return UserError(f"{folder} is an export for other programs. Give the run or the bundle that it was made from.")
    if {"config.json", "model.pkl.gz"} & set(files.names_in(folder)):
        command = shlex.join(["reloom", "import", "-from", str(folder), "-dir", f"{folder}-bundle"])
        return UserError(f"{folder} is not a run folder or a bundle. Convert it first: {command}")
    return UserError(f"{folder} holds no trained model. Give the folder of a run or a bundle, or train a model first.")


@dataclasses.dataclass(frozen=True)
class LoadedAdapter:
    config: LoRAConfig
    weights: dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class LoadedModel:
    """If it was trained with adapters, they are merged into `weights`, and kept in `adapter` too."""

    model: LanguageModel
    weights: dict[str, Any]  # Arrays on their devices, or `Rounded`. See also `open_model`.
    template: Template
    settings: Config  # Those of the model alone.
    step: int
    name: str
    adapter: LoadedAdapter | None = None
    origin: Origin | None = None
    stored_precision: str = "float32"
    precision: str = "float32"
    divergence: float | None = None  # What quantising its weights has cost.
    rounding: str | None = None  # The type that its matrices are held in, if not their own.

    @property
    def tokenizer(self) -> Tokenizer:
        return self.template.tokenizer

    @property
    def kind(self) -> str:
        return self.template.kind

    def stored(self) -> StoredWeights:
        """What a bundle of it holds. Merged adapters make it another model than its origin."""
        origin = None if self.adapter else self.origin
        described = self.template, self.settings, self.step, self.model.config
        return StoredWeights(self.weights, *described, origin, self.stored_precision)


def load_model(
    path: str | os.PathLike[str],
    checkpoint: str | int = "best",
    trust_code: bool = False,
    mesh: jax.sharding.Mesh | None = None,
    precision: str = "float32",
    quantize: str | None = None,
    decodes: bool = True,
) -> LoadedModel:
    """The model on its devices, a weight at a time. 'auto' is the fastest precision to decode in, or else to score."""
    require_choice("-precision", precision, PRECISIONS)
    if quantize is not None:
        require_choice("-quantize", quantize, QUANTIZED_TYPES)
    loaded = open_model(path, checkpoint, trust_code)
    model, is_cpu = loaded.model, jax.default_backend() == "cpu"
    if precision == "auto":
        may_round = is_cpu and loaded.stored_precision == "bfloat16"
        precision = fastest_precision(model.config.d_model, decodes) if may_round else "float32"
    rounding = quantize or (None if precision == "float32" else precision)
    specs = with_rounding(model.specs(), rounding)
    if quantize and not any(spec.rounding for spec in specs.values()):
        raise UserError(f"{model.name} is one of Trax's own models, which cannot be quantised. Leave out -quantize.")
    if is_cpu and (size := bytes_of(held_shapes(specs))) > memory_bytes():
        require_room_for_weights(size, quantized_bytes(specs))
    placed = weight_shardings(specs, mesh) if mesh is not None else {}
    weights = {name: hold(loaded.weights[name], spec, precision, placed.get(name)) for name, spec in specs.items()}
    cost = report_rounding(model, loaded.tokenizer, loaded.weights, weights, quantize) if quantize else None
    return dataclasses.replace(loaded, weights=weights, precision=precision, divergence=cost, rounding=rounding)


def open_model(path: str | os.PathLike[str], checkpoint: str | int = "best", trust_code: bool = False) -> LoadedModel:
    """With its weights as stored. Without `trust_code`, its settings may run only what `config/trust.py` allows."""
    start_for_inference()
    folder = files.locate(path)
    stored = read_weights(folder, checkpoint)
    model = build_stored_model(stored, trust_code, not is_bundle(folder))
    if problems := differences(widened(stored.weights), widened(model.weight_shapes())):
        raise UserError(
            f"the weights in {folder} do not fit the model of its config:{summarise(problems)}\n"
            "Restore the config that they were saved with."
        )
    values, settings, adapter = stored.weights, stored.settings, None
    if isinstance(model, AdaptedModel):
        adapter = LoadedAdapter(model.lora, {name: np.asarray(values[name]) for name in model.adapter_specs()})
        model, values, settings = model.base, model.merged(values), settings.without("lora")
    described = stored.template, settings, stored.step, folder.name
    return LoadedModel(model, dict(values), *described, adapter, stored.origin, stored.precision)


def with_max_length(loaded: LoadedModel, max_length: int | None) -> LoadedModel:
    """The model with another window than it was trained with. None keeps that."""
    if max_length is None:
        return loaded
    DataOptions(max_length=max_length)  # The same limits hold as in training.
    return dataclasses.replace(loaded, model=loaded.model.with_max_len(max_length))


def build_stored_model(stored: StoredWeights, trusted: bool, is_run: bool = False) -> LanguageModel:
    """From its JSON where that is enough, which runs no gin."""
    config, vocab_size = stored.model_config, stored.tokenizer.vocab_size
    if config is None or config.needs_gin:
        return model_from(stored.settings if trusted else trust.confined(stored.settings, is_run), vocab_size)[0]
    if config.vocab_size != vocab_size:
        raise UserError(
            f"the stored model has {config.vocab_size:,} ids, and its tokenizer {vocab_size:,}. Export it again."
        )
    return build_model(config)


def widened(weights: Mapping[str, Any]) -> dict[str, jax.ShapeDtypeStruct]:
    """Their shapes and types, for comparing. A weight may be stored in bfloat16, which float32 holds exactly."""
    return {
        name: jax.ShapeDtypeStruct(x.shape, jnp.float32 if x.dtype == jnp.bfloat16 else x.dtype)
        for name, x in weights.items()
    }
