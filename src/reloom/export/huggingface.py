"""Exports a model of any family in `convert.families` as a folder that `transformers` loads. It needs no PyTorch."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from reloom.atomic import staged
from reloom.convert import families, hub_config, tensors
from reloom.convert.families import Family
from reloom.convert.from_huggingface import read_huggingface
from reloom.convert.hub_files import INDEX_FILE, WEIGHTS_FILE, HubFiles
from reloom.convert.traits import NoFamilyError, classify
from reloom.data.tokenizer import JSON_FILE, SentencePieceTokenizer
from reloom.errors import UserError
from reloom.export import checking, folder
from reloom.export.hub_tokenizer import require_same_ids, tokenizer_files
from reloom.layers.specs import Spec
from reloom.models.resolving import build_saved_model
from reloom.store.files import to_json
from reloom.store.loading import LoadedModel

logger = logging.getLogger(__name__)

SHARD_BYTES = 2 * 10**9
_ROLES = {"bos": "start", "eos": "end", "pad": "pad"}


def export(loaded: LoadedModel, out: Path) -> float:
    family_of(loaded, "huggingface")
    with staged(out) as draft:
        return write(loaded, draft)


def family_of(loaded: LoadedModel, form: str) -> tuple[Family, dict[str, Any]]:
    try:
        return classify(loaded.model.config)
    except NoFamilyError as reason:
        raise UserError(
            f"the {form} format holds the architectures {', '.join(f.name for f in families.FAMILIES)} only, and this "
            f"{loaded.model.name} {reason}. Use -format bundle, stablehlo or savedmodel."
        ) from None


def write(loaded: LoadedModel, out: Path) -> float:
    """Returns how far the logits of the written files are from the model's."""
    family, settings = family_of(loaded, "huggingface")
    tokenizer, specs, weights = loaded.tokenizer, loaded.model.specs(), dict[str, Any](loaded.weights)
    if family is families.QWEN2 and isinstance(tokenizer, SentencePieceTokenizer):
        # `AutoTokenizer` would swap this tokenizer for Qwen's, but a Llama with one bias at zero is the same model.
        if settings["sliding_layers"]:
            logger.warning("AutoTokenizer misreads this Qwen2's tokenizer. Load it with PreTrainedTokenizerFast.")
        else:
            family, settings = families.LLAMA, settings | {"attention_bias": True}
            for name in (f"blocks.{layer}.mixer.out.bias" for layer in range(settings["n_layers"])):
                specs[name], weights[name] = Spec((settings["d_model"],)), np.zeros(settings["d_model"], np.float32)
    is_narrow = all(weight.dtype == jnp.bfloat16 for weight in weights.values() if weight.ndim > 1)
    ids = {f"{name}_token_id": getattr(tokenizer.special, role) for name, role in _ROLES.items()}
    config = hub_config.write_config(family, settings) | ids | {"dtype": "bfloat16" if is_narrow else "float32"}
    generation = ids | ({"suppress_tokens": list(tokenizer.control_ids)} if tokenizer.control_ids else {})
    folder.write_files(out, {"config.json": to_json(config), "generation_config.json": to_json(generation)})
    folder.write_files(out, tokenizer_files(tokenizer, loaded.kind, loaded.model.max_len))
    _write_shards(out, tensors.hub_tensors(family, specs, weights, loaded.model.vocab_size))
    folder.write_record(out, "huggingface", loaded)
    require_same_ids((out / JSON_FILE).read_bytes(), tokenizer, loaded.kind)
    return _check(loaded, out)


def _write_shards(out: Path, named: Iterable[tuple[str, np.ndarray]]) -> None:
    shards, size = [], 0
    for number, shard in enumerate(_shards(named)):
        (out / str(number)).write_bytes(safetensors.numpy.save(shard, metadata={"format": "pt"}))
        shards.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
    if len(shards) == 1:
        (out / "0").rename(out / WEIGHTS_FILE)
        return
    places = {}
    for number, names in enumerate(shards):
        path = (out / str(number)).rename(out / f"model-{number + 1:05}-of-{len(shards):05}.safetensors")
        places |= dict.fromkeys(names, path.name)
    (out / INDEX_FILE).write_bytes(to_json({"metadata": {"total_size": size}, "weight_map": places}))


def _shards(named: Iterable[tuple[str, np.ndarray]]) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    for name, tensor in named:
        if shard and sum(held.nbytes for held in shard.values()) + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard = {}
        shard[name] = tensor
    yield shard


def _check(loaded: LoadedModel, export: Path) -> float:
    stored = read_huggingface(HubFiles(str(export)))
    model = build_saved_model(stored.config_text, stored.tokenizer.vocab_size, trusted=False)
    reloaded = dataclasses.replace(loaded, model=model, weights={n: np.asarray(w) for n, w in stored.weights.items()})
    prompt = checking.framed_probe(loaded)
    return checking.require_same_logits(checking.full_pass(reloaded, prompt), checking.full_pass(loaded, prompt))
