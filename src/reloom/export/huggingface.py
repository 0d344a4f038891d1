"""Exports a model of any family in `convert.families` as a folder that `transformers` loads. It needs no PyTorch."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from reloom.convert import families, hub_config, tensors
from reloom.convert.families import Family
from reloom.convert.from_huggingface import read_huggingface
from reloom.convert.hub_files import INDEX_FILE, WEIGHTS_FILE, HubFiles
from reloom.convert.traits import NoFamilyError, classify
from reloom.data.tokenizer import SentencePieceTokenizer
from reloom.errors import UserError
from reloom.export import checking, folder
from reloom.export.hub_tokenizer import tokenizer_files
from reloom.export.prompting import banned_ids
from reloom.layers.specs import Spec
from reloom.store.files import to_json
from reloom.store.loading import LoadedModel, build_stored_model

logger = logging.getLogger(__name__)

SHARD_BYTES = 2 * 10**9


def export(loaded: LoadedModel, out: Path) -> float:
    family_of(loaded, "huggingface")
    with folder.replacing(out, "huggingface") as draft:
        return write(loaded, draft)


def family_of(loaded: LoadedModel, form: str) -> tuple[Family, dict[str, Any]]:
    try:
        return classify(loaded.model.config, families.FAMILIES)
    except NoFamilyError as reason:
        raise UserError(
            f"the {form} format holds the architectures {', '.join(f.name for f in families.FAMILIES)} only, and this "
            f"{loaded.model.name} {reason}. Train with -config llama, which exports to it, or use -format bundle, "
            "stablehlo or savedmodel."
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
    dtype = "bfloat16" if all(_fits_bfloat16(weight) for weight in weights.values() if weight.ndim > 1) else "float32"
    ends, banned = loaded.template.end_ids, banned_ids(loaded.template)
    ids = {
        "bos_token_id": tokenizer.special.start,
        "eos_token_id": list(ends) if ends[1:] else ends[0],
        "pad_token_id": tokenizer.special.pad,
    }
    contents = {
        "config.json": to_json(hub_config.write_config(family, settings) | ids | {"dtype": dtype}),
        "generation_config.json": to_json(ids | ({"suppress_tokens": banned} if banned else {})),
        **tokenizer_files(loaded.template, loaded.model.max_len),
    }
    folder.write_files(out, contents)
    named = tensors.hub_tensors(family, specs, weights, loaded.model.vocab_size)
    if dtype == "bfloat16":
        named = ((name, tensor.astype(jnp.bfloat16) if _fits_bfloat16(tensor) else tensor) for name, tensor in named)
    _write_shards(out, named)
    folder.write_record(out, "huggingface", loaded)
    stored = read_huggingface(HubFiles(str(out)))
    reloaded: dict[str, Any] = {name: np.asarray(weight, np.float32) for name, weight in stored.weights.items()}
    model = build_stored_model(stored, trusted=False)
    return checking.require_same_model(dataclasses.replace(loaded, model=model, weights=reloaded), loaded)


def _fits_bfloat16(weight: Any) -> bool:
    values = np.asarray(weight)
    return np.array_equal(values.astype(jnp.bfloat16), values)


def _write_shards(out: Path, named: Iterable[tuple[str, np.ndarray]]) -> None:
    shards, size = [], 0
    for number, shard in enumerate(_shards(named)):
        (out / str(number)).write_bytes(safetensors.numpy.save(shard, metadata={"format": "pt"}))
        shards.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
    if len(shards) == 1:
        (out / "0").rename(out / WEIGHTS_FILE)
        return
    places: dict[str, str] = {}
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
