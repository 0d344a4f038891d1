"""Imports a Hugging Face GPT-2, from a folder or the Hub."""

from typing import Any

import numpy as np
import tokenizers

from reloom.convert.gpt2_layout import BODY_PREFIX, EMBEDDING, HEAD, HUB_HEAD, hub_names
from reloom.convert.hub_files import HubFiles
from reloom.data.tokenizer import BYTE_LEVEL_FILE, TOKENIZER_FILES, Tokenizer, tokenizer_from_files
from reloom.errors import UserError
from reloom.export import folder
from reloom.models.resolving import resolve_model_config
from reloom.store import snapshot
from reloom.store.bundle import StoredWeights

# A config.json may leave out any of these defaults of transformers.
_SIZES = {"vocab_size": 50257, "n_positions": 1024, "n_embd": 768, "n_layer": 12, "n_head": 12}
_SUPPORTED = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),  # Three spellings of one function.
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}
_MASK_BUFFERS = (".attn.bias", ".attn.masked_bias")


def read_huggingface(source: str) -> StoredWeights:
    hub = HubFiles(source)
    config = _read_config(hub)
    record = (hub.folder and folder.read_record(hub.folder, "huggingface")) or {}
    tokenizer = _read_tokenizer(hub, is_ours=bool(record))
    if tokenizer.vocab_size > config["vocab_size"]:
        raise UserError(
            f"the tokenizer of {source} has {tokenizer.vocab_size} ids, but its model only {config['vocab_size']}. "
            "Put the model's own tokenizer in the folder."
        )
    model, config_text = resolve_model_config(_gin_text(config), tokenizer.vocab_size)
    shapes = model.weight_shapes()
    tensors = {name.removeprefix(BODY_PREFIX): tensor for name, tensor in hub.read_weights().items()}
    tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith(_MASK_BUFFERS)}
    names = hub_names(config["n_layer"])
    if HEAD in shapes:
        names[HEAD] = HUB_HEAD
    elif HUB_HEAD in tensors:  # Tied, and saved twice or under the head's name alone.
        tensors.setdefault(names[EMBEDDING], tensors.pop(HUB_HEAD))

    by_token = np.broadcast_to(np.float32(0), (config["vocab_size"], config["n_embd"]))
    wanted = {theirs: by_token if ours in (EMBEDDING, HEAD) else shapes[ours] for ours, theirs in names.items()}
    if problems := snapshot.differences(tensors, wanted):
        raise UserError(f"the weights of {source} do not fit its config.json:{snapshot.summarise(problems)}")
    weights = {ours: tensors[theirs] for ours, theirs in names.items()}
    for name in {EMBEDDING, HEAD} & weights.keys():
        padding = shapes[EMBEDDING].shape[0] - tokenizer.vocab_size
        table = np.pad(weights[name][: tokenizer.vocab_size], ((0, padding), (0, 0)))
        weights[name] = table.T if name == HEAD else table
    return StoredWeights(weights, tokenizer, "pairs" if record.get("kind") == "pairs" else "text", config_text, 0)


def _read_config(hub: HubFiles) -> dict[str, Any]:
    config = hub.read_json("config.json")
    if config is None:
        raise hub.missing("config.json", "Give -from a Hugging Face GPT-2 or a Trax model.pkl.gz.")
    if config.get("model_type") != "gpt2":
        raise UserError(
            f"{hub.source} is a model of type {config.get('model_type')!r}, and only 'gpt2' can be imported. "
            "Try distilbert/distilgpt2 or openai-community/gpt2."
        )
    for name, allowed in _SUPPORTED.items():
        if config.get(name, allowed[0]) not in allowed:
            raise UserError(
                f"{hub.source} has {name} = {config[name]!r}, where Reloom's GPT2 has {allowed[0]!r}. "
                "It would compute something else, so it cannot be imported."
            )
    config = _SIZES | {"n_inner": None, "resid_pdrop": 0.1} | config
    types: dict[str, Any] = dict.fromkeys(_SIZES, int) | {"n_inner": int | None, "resid_pdrop": int | float}
    for name, expected in types.items():  # They go into gin text, where only numbers are inert.
        if not isinstance(config[name], expected):
            raise UserError(f"the config.json of {hub.source} is damaged: {name} is {config[name]!r}. Restore it.")
    return config


def _gin_text(config: dict[str, Any]) -> str:
    bindings = {
        "run.model": "@GPT2",
        "GPT2.tied_head": bool(config.get("tie_word_embeddings", True)),
        "data.max_length": config["n_positions"],
        "sizes.d_model": config["n_embd"],
        "sizes.n_layers": config["n_layer"],
        "sizes.n_heads": config["n_head"],
        "sizes.d_ff": config["n_inner"],
        "sizes.dropout": config["resid_pdrop"],
    }
    return "".join(f"{key} = {value}\n" for key, value in bindings.items())


def _read_tokenizer(hub: HubFiles, is_ours: bool) -> Tokenizer:
    """Our own export keeps the run's SentencePiece model beside its translation."""
    paths = {name: hub.find(name) for name in (TOKENIZER_FILES if is_ours else [BYTE_LEVEL_FILE])}
    if files := {name: path.read_bytes() for name, path in paths.items() if path}:
        return tokenizer_from_files(files)
    vocabulary, merges = hub.find("vocab.json"), hub.find("merges.txt")
    if not (vocabulary and merges):
        raise hub.missing("tokenizer.json, nor vocab.json with merges.txt", "Save the tokenizer there too.")
    try:
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocabulary), str(merges)))
    except Exception as error:  # The library raises nothing more specific.
        raise UserError(f"{vocabulary} or {merges} is damaged ({error}). Copy or download them again.") from None
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer_from_files({BYTE_LEVEL_FILE: tokenizer.to_str().encode()})
