"""Imports a Hugging Face model of any family. Its weights are read only as they are used."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from reloom.config.statements import Config
from reloom.convert import hub_config, tensors
from reloom.convert.families import Family
from reloom.convert.hub_files import HubFiles
from reloom.convert.hub_template import read_template
from reloom.errors import UserError
from reloom.models.language_model import LanguageModel
from reloom.models.resolving import resolve_model_config
from reloom.store.stored import StoredWeights


@dataclasses.dataclass(frozen=True)
class Outline:
    """What config.json alone tells of a model."""

    settings: Config
    vocab_size: int
    dtype: str  # In which Reloom would hold its matrices.


def outline_huggingface(hub: HubFiles) -> Outline:
    config = _read_config(hub)
    family, settings = hub_config.read_config(config, hub.source)
    _, bindings = _resolve(hub, family, settings, settings["vocab_size"])
    is_narrow = (config.get("dtype") or config.get("torch_dtype")) == "bfloat16"
    return Outline(bindings, settings["vocab_size"], "bfloat16" if is_narrow else "float32")


def read_huggingface(hub: HubFiles, adapter: HubFiles | None = None) -> StoredWeights:
    """Of an `adapter`, only the tokenizer is read."""
    family, settings = hub_config.read_config(_read_config(hub), hub.source)
    template = read_template(hub, family, adapter)
    tokenizer, vocab_size = template.tokenizer, settings["vocab_size"]
    # Gemma 3's tokenizer ends with an image token that its text models lack.
    if not set(range(vocab_size, tokenizer.vocab_size)) <= set(tokenizer.control_ids) - set(tokenizer.special):
        raise UserError(
            f"the tokenizer of {hub.source} has {tokenizer.vocab_size} ids, but its model only {vocab_size}. "
            "Put the model's own tokenizer in the folder."
        )
    stored, settings["tied_head"] = tensors.tidied(family, hub.tensors(), settings["tied_head"])
    model, bindings = _resolve(hub, family, settings, tokenizer.vocab_size)
    weights = tensors.our_weights(family, model.specs(), stored, vocab_size, hub.source)
    return StoredWeights(weights, template, bindings, 0, model.config, hub.origin)


def _read_config(hub: HubFiles) -> dict[str, Any]:
    config = hub.read_json("config.json")
    if config is None:
        raise hub.missing("config.json", "Give the folder of a Hugging Face model, or a Trax model.pkl.gz.")
    return config


def _resolve(
    hub: HubFiles, family: Family, settings: Mapping[str, Any], vocab_size: int
) -> tuple[LanguageModel, Config]:
    try:
        return resolve_model_config(hub_config.gin_text(family, settings), vocab_size)
    except UserError as error:
        raise UserError(f"the config.json of {hub.source} describes no model that can be built: {error}") from None
