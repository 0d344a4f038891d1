"""A folder that `transformers` loads, for any family in `models/families/`. Neither direction needs PyTorch."""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors.numpy
import tokenizers

from reloom.config.settings import Sizes
from reloom.config.statements import Config, Reference, bound
from reloom.data.pretrained import PRETRAINED_FILES, TEMPLATE_FILE, read_pretrained, read_sampling
from reloom.data.templates import Template, plain_template, template_from_json
from reloom.data.tokenizer import JSON_FILE, TOKENIZER_FILES, SentencePieceTokenizer, tokenizer_from_files
from reloom.errors import UserError
from reloom.formats import checking, folder
from reloom.formats.hub import INDEX_FILE, HubFiles
from reloom.formats.tensors import FileTensor, Tensor, layout, lazy_weight, shape_differences
from reloom.formats.vocabulary import hub_tokenizer
from reloom.layers.specs import Spec, Specs
from reloom.models.building import build_model
from reloom.models.families import GPT2_FAMILY, HUB_FAMILIES, LLAMA, QWEN2, SMOLLM3
from reloom.models.families.family import ConfigKeys, Family, Parameters, Wrapper
from reloom.models.families.matching import MisfitError, classify
from reloom.models.language_model import LanguageModel
from reloom.models.resolving import model_from
from reloom.store.files import to_json
from reloom.store.loading import LoadedModel
from reloom.store.stored import StoredWeights, summarise

CONFIG_FILE = "config.json"
SHARD_BYTES = 2 * 10**9
_GENERATION_FILE = "generation_config.json"
# What a checkpoint holds beside its text model: a vision model, or a head that drafts tokens.
_NOT_TEXT = re.compile(r"(model\.)?(vision_tower|multi_modal_projector|visual|mtp)\.")
_TEXT_BODY = re.compile(r"^(model\.)?language_model\.(model\.)?")
_LONGEST_DEFAULT_SEQUENCE = 1024
_ROWS_AT_ONCE = 8192


@dataclasses.dataclass(frozen=True)
class Outline:
    """What config.json alone tells of a model."""

    settings: Config
    vocab_size: int
    dtype: str  # In which Reloom would hold its matrices.


class _Config(NamedTuple):
    values: dict[str, Any]  # Those of the text model.
    keys: ConfigKeys
    family: Family
    parameters: Parameters
    wrapper: Wrapper | None


def outline(hub: HubFiles) -> Outline:
    _, keys, family, parameters, _ = _read_config(hub)
    _, settings = _build(keys, family, parameters, parameters["vocab_size"])
    is_narrow = keys.get("dtype", keys.get("torch_dtype", None, object), object) == "bfloat16"
    return Outline(settings, parameters["vocab_size"], "bfloat16" if is_narrow else "float32")


def read(
    hub: HubFiles, adapter: HubFiles | None = None, replaced: Mapping[str, FileTensor] | None = None, ties: bool = False
) -> StoredWeights:
    """Its weights are read only as they are used. Of an `adapter`, only the tokenizer is read.

    `replaced` are tensors that the adapter trained whole. Unless it `ties` them, that parts a head from its embedding.
    """
    config, keys, family, parameters, wrapper = _read_config(hub)
    stored, parameters["tied_head"] = _stored_tensors(hub, family, parameters["tied_head"], replaced or {}, ties)
    if grown := (replaced or {}).get(f"{family.names.layers['tokens']}.weight"):
        parameters["vocab_size"] = grown.shape[0] if grown.shape else 0
    vocab_size = parameters["vocab_size"]
    template = _read_template(hub, config | {"vocab_size": vocab_size}, family, adapter)
    tokenizer = template.tokenizer
    # Gemma 3's tokenizer ends with an image token that its text models lack.
    if not set(range(vocab_size, tokenizer.vocab_size)) <= set(tokenizer.control_ids) - set(tokenizer.special):
        raise UserError(
            f"the tokenizer of {hub.source} has {tokenizer.vocab_size} ids, but its model only {vocab_size}. "
            "Put the model's own tokenizer in the folder."
        )
    model, settings = _build(keys, family, parameters, tokenizer.vocab_size)
    source = f"{hub.source}, with those of {adapter.source}," if adapter and replaced else hub.source
    weights = _lazy_weights(list(layout(family.names, model.specs(), vocab_size)), model.specs(), stored, source)
    is_narrow = all(weight.dtype == ml_dtypes.bfloat16 for weight in weights.values() if len(weight.shape) > 1)
    origin = None if replaced else dataclasses.replace(hub.origin, body=wrapper.body if wrapper else None)
    return StoredWeights(weights, template, settings, 0, model.config, origin, "bfloat16" if is_narrow else "float32")


def _read_config(hub: HubFiles) -> _Config:
    if (config := hub.read_json(CONFIG_FILE)) is None:
        raise hub.missing(CONFIG_FILE, "Give the folder of a Hugging Face model, or a Trax model.pkl.gz.")
    keys = ConfigKeys(config, f"the {CONFIG_FILE} of {hub.source}")
    _refuse_quantized(keys, hub.source)
    model_type, known = keys.get("model_type", None, str), {family.model_type: family for family in HUB_FAMILIES}
    if wrapping := [f for f in HUB_FAMILIES if f.wrapper and f.wrapper.model_type == model_type]:
        config = _text_config(keys, wrapping[0])
        keys = ConfigKeys(config, f"text_config in {keys.where}")
        _refuse_quantized(keys, hub.source)
        model_type = keys.get("model_type", None, str)
    if model_type not in known:
        raise UserError(
            f"{hub.source} is a model of type {model_type!r}, and only {', '.join(map(repr, known))} can be imported. "
            "Try HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    family = known[model_type]
    return _Config(config, keys, family, family.read_config(keys), wrapping[0].wrapper if wrapping else None)


def _refuse_quantized(keys: ConfigKeys, source: str) -> None:
    for key in ("quantization_config", "quantization"):  # The second is MLX's.
        if keys.get(key, None, object):
            raise UserError(
                f"{source} has a {key}. Use the model that it was quantized from, whose name may end in -BF16. "
                "Reloom's own -quantize then saves the memory."
            )


def _text_config(keys: ConfigKeys, family: Family) -> dict[str, Any]:
    """With what the outer config says of the text model. Its other keys are for images."""
    assert family.wrapper is not None
    keys.require("architectures", ([family.wrapper.hub_class],))
    if not (text := keys.get("text_config", {}, dict)):
        raise UserError(f"{keys.where} is damaged: it has no text_config. Restore it.")
    shared = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype", "auto_map")
    is_tied = keys.get("tie_word_embeddings", family.wrapper.ties_head, bool) or text.get("tie_word_embeddings")
    outer = {key: keys.get(key, None, object) for key in shared if key in keys}
    return {"model_type": family.model_type} | text | outer | {"tie_word_embeddings": bool(is_tied)}


def text_name(name: str) -> str | None:
    """What a tensor or module would be called in a text model saved alone. None if it is no part of that."""
    if _NOT_TEXT.match(name):
        return None
    return _TEXT_BODY.sub("model.", name).replace("model.lm_head", "lm_head")


def _build(keys: ConfigKeys, family: Family, parameters: Parameters, vocab_size: int) -> tuple[LanguageModel, Config]:
    sizes = {field.name for field in dataclasses.fields(Sizes)}
    values = {
        "run.model": Reference(family.name),
        "data.max_length": min(parameters["max_len"], _LONGEST_DEFAULT_SEQUENCE),
        **{f"{'sizes' if name in sizes else family.name}.{name}": value for name, value in parameters.items()},
    }
    del values[f"{family.name}.vocab_size"]  # The tokenizer gives it.
    try:
        return model_from(bound(values, keys.where), vocab_size)
    except UserError as error:
        raise UserError(f"{keys.where} describes no model that can be built: {error}") from None


def _stored_tensors(
    hub: HubFiles, family: Family, tied: bool, replaced: Mapping[str, FileTensor], ties: bool
) -> tuple[dict[str, FileTensor], bool]:
    """Under their full names, without constants or a second copy of the embedding; and whether the head is tied."""
    embedding, head = (f"{family.names.layers[layer]}.weight" for layer in ("tokens", "head"))
    body = embedding.partition(".")[0] + "."
    renamed = ((text_name(name), tensor) for name, tensor in hub.tensors().items())
    tensors = {name: tensor for name, tensor in renamed if name and not name.endswith(family.buffers)}
    if not any(name.startswith(body) for name in tensors):  # It was saved without its head.
        tensors = {name if name == head else body + name: tensor for name, tensor in tensors.items()}
    if tied and (either := replaced.get(embedding, replaced.get(head))):
        shared = either if ties else tensors.get(embedding, either)
        tensors |= {embedding: shared, head: shared if ties else tensors.get(head, shared)}
    tensors |= replaced
    if tied and head in tensors:
        # As in `transformers`, a head that differs from the embedding wins over the config.
        tied = _are_equal(tensors[head], tensors.setdefault(embedding, tensors[head]))
        if tied:
            del tensors[head]
    return tensors, tied


def _are_equal(first: FileTensor, second: FileTensor) -> bool:
    if first.shape != second.shape or len(first.shape) != 2:
        return False
    rows = first.shape[0]
    spans = (slice(start, min(start + _ROWS_AT_ONCE, rows)) for start in range(0, rows, _ROWS_AT_ONCE))
    return first is second or all(np.array_equal(first.read(span), second.read(span)) for span in spans)


def _lazy_weights(
    wanted: Sequence[Tensor], specs: Specs, stored: Mapping[str, FileTensor], source: str
) -> dict[str, Any]:
    """Every tensor must be used, and have the shape that the config implies."""
    if problems := shape_differences(stored, {tensor.name: tensor.shape for tensor in wanted}):
        raise UserError(f"the weights of {source} do not fit its {CONFIG_FILE}:{summarise(problems)}")
    by_weight = itertools.groupby(wanted, lambda tensor: tensor.weight)
    return {weight: lazy_weight(list(tensors), stored, specs[weight].shape) for weight, tensors in by_weight}


def _read_template(model: HubFiles, config: dict[str, Any], family: Family, adapter: HubFiles | None) -> Template:
    """An adapter that comes with a tokenizer was trained with that one."""
    hub = adapter if adapter and adapter.find(JSON_FILE) else model
    record = hub.read_json(folder.RECORD_FILE) or {}
    if record.get("format") in ("reloom-huggingface", "reloom-peft"):  # It keeps the run's own tokenizer too.
        if "template" not in record:
            raise UserError(f"the {folder.RECORD_FILE} of {hub.source} has no template. Export its run again.")
        return template_from_json(record["template"], tokenizer_from_files(_read_files(hub, TOKENIZER_FILES)))
    tokenizer_files = (name for name in PRETRAINED_FILES if name not in (CONFIG_FILE, _GENERATION_FILE))
    files = _read_files(model, [_GENERATION_FILE]) | _read_files(hub, tokenizer_files)
    files[CONFIG_FILE] = json.dumps(config).encode()
    return dataclasses.replace(_foreign_template(hub, family, files), sampling=read_sampling(files))


def _foreign_template(hub: HubFiles, family: Family, files: dict[str, bytes]) -> Template:
    if JSON_FILE not in files:
        if family is not GPT2_FAMILY:
            raise hub.missing(JSON_FILE, "Load its tokenizer in transformers, and `save_pretrained` it there.")
        files[JSON_FILE] = _from_vocabulary(hub)
    if family is not GPT2_FAMILY:
        return read_pretrained(files)
    # A GPT-2 continues a bare prompt, whether or not it has a template for conversations.
    if TEMPLATE_FILE in files or (hub.read_json("tokenizer_config.json") or {}).get("chat_template"):
        return read_pretrained(files).with_kind("text")
    return plain_template("text", tokenizer_from_files({JSON_FILE: files[JSON_FILE]}))


def _read_files(hub: HubFiles, names: Iterable[str]) -> dict[str, bytes]:
    return {name: path.read_bytes() for name in names if (path := hub.find(name))}


def _from_vocabulary(hub: HubFiles) -> bytes:
    """The tokenizer.json of a GPT-2 that is older than that format."""
    vocabulary, merges = hub.find("vocab.json"), hub.find("merges.txt")
    if not (vocabulary and merges):
        raise hub.missing("tokenizer.json, nor vocab.json with merges.txt", "Save the tokenizer there too.")
    try:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocabulary), str(merges)))
    except Exception as error:  # The library raises nothing more specific.
        raise UserError(f"{vocabulary} or {merges} is damaged ({error}). Copy or download them again.") from None
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer.to_str().encode()


def export(loaded: LoadedModel, out: Path) -> float:
    with folder.replacing(out, "huggingface") as draft:
        return write(loaded, draft)


def family_of(loaded: LoadedModel, form: str) -> tuple[Family, Parameters]:
    try:
        return classify(loaded.model.config, HUB_FAMILIES)
    except MisfitError as reason:
        raise UserError(
            f"the {form} format holds the architectures {', '.join(f.name for f in HUB_FAMILIES)} only, and this "
            f"{loaded.model.name} {reason}. Train with -config llama, which exports to it, or use -format bundle, "
            "stablehlo or savedmodel."
        ) from None


def write(loaded: LoadedModel, out: Path) -> float:
    """Returns how far the logits of the written files are from the model's."""
    family, parameters = family_of(loaded, "huggingface")
    tokenizer, specs, weights = loaded.tokenizer, loaded.model.specs(), dict[str, Any](loaded.weights)
    if family is QWEN2 and isinstance(tokenizer, SentencePieceTokenizer):
        # `AutoTokenizer` would swap this tokenizer for Qwen's, but a Llama with one bias at zero is the same model.
        # SmolLM3 is a Llama that can slide too.
        family, parameters = SMOLLM3 if parameters["sliding_layers"] else LLAMA, parameters | {"attention_bias": True}
        for name in (f"blocks.{layer}.mixer.out.bias" for layer in range(parameters["n_layers"])):
            specs[name], weights[name] = Spec((parameters["d_model"],)), np.zeros(parameters["d_model"], np.float32)
    is_narrow = all(_fits_bfloat16(weight) for weight in weights.values() if len(weight.shape) > 1)
    ids = _special_ids(loaded.template)
    contents = {
        CONFIG_FILE: to_json(family.write_config(parameters) | ids | {"dtype": "bfloat16" if is_narrow else "float32"}),
        **generation_config(loaded.template),
        **hub_tokenizer(loaded.template, loaded.model.max_len),
    }
    folder.write_files(out, contents)
    _write_shards(out, list(layout(family.names, specs, loaded.model.vocab_size)), weights, is_narrow)
    folder.write_record(out, "huggingface", loaded)
    stored = read(HubFiles(str(out)))
    assert stored.model_config is not None
    exported = dataclasses.replace(loaded, model=build_model(stored.model_config), weights=stored.weights)
    return checking.require_same_model(exported, loaded)


def generation_config(template: Template) -> dict[str, bytes]:
    banned = checking.banned_ids(template)
    settings = _special_ids(template) | _sampling(template) | ({"suppress_tokens": banned} if banned else {})
    return {_GENERATION_FILE: to_json(settings)}


def _special_ids(template: Template) -> dict[str, Any]:
    special, ends = template.tokenizer.special, list(template.end_ids)
    return {"bos_token_id": special.start, "eos_token_id": ends if ends[1:] else ends[0], "pad_token_id": special.pad}


def _sampling(template: Template) -> dict[str, Any]:
    """The inverse of `read_sampling`. `transformers` refuses a sampler's settings where it does not sample."""
    penalty = {name: value for name, value in template.sampling.items() if name == "repetition_penalty"}
    if template.sampling.get("temperature") == 0:
        return penalty | {"do_sample": False}
    return template.sampling | ({"do_sample": True} if template.sampling != penalty else {})


def _fits_bfloat16(weight: Any) -> bool:
    values = np.asarray(weight)
    return np.array_equal(values.astype(ml_dtypes.bfloat16), values)


def _write_shards(out: Path, tensors: Sequence[Tensor], weights: Mapping[str, Any], is_narrow: bool) -> None:
    """It holds one shard at a time. If the matrices are bfloat16, so is each vector that loses nothing by it."""
    from huggingface_hub import split_state_dict_into_shards_factory

    def dtype(tensor: Tensor) -> np.dtype:
        fits = is_narrow and (len(tensor.shape) > 1 or _fits_bfloat16(tensor.read(weights)))
        return np.dtype(ml_dtypes.bfloat16 if fits else np.float32)

    named = {tensor.name: tensor for tensor in tensors}
    split = split_state_dict_into_shards_factory(
        named,
        get_storage_size=lambda tensor: math.prod(tensor.shape) * dtype(tensor).itemsize,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    for file, names in split.filename_to_tensors.items():
        shard = {name: named[name].read(weights).astype(dtype(named[name]), copy=False) for name in names}
        (out / file).write_bytes(safetensors.numpy.save(shard, metadata={"format": "pt"}))
    if split.is_sharded:
        (out / INDEX_FILE).write_bytes(to_json({"metadata": split.metadata, "weight_map": split.tensor_to_filename}))
