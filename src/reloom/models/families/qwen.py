"""Qwen2, a Llama with biases on queries, keys and values; and Qwen3, with QK-norm instead."""

import dataclasses
from typing import Any

from reloom.models.families import llama
from reloom.models.families.decoder import decoder
from reloom.models.families.family import Architecture, ConfigKeys, Family, Parameters, with_defaults
from reloom.models.families.keys import read_rope, read_sliding, read_window, write_rope, write_sliding

Qwen2 = decoder("Qwen2", qkv_bias=True)
Qwen3 = decoder("Qwen3", qk_norm=True)

_GGUF_TRAITS = llama.GGUF_TRAITS | llama.NO_BIAS


def _read_attention(keys: ConfigKeys, parameters: Parameters) -> Parameters:
    """If any layers slide, the last ones do."""
    window, first = read_window(keys), keys.get("max_window_layers", 28, int)
    window = window if keys.get("use_sliding_window", False, bool) else None
    slides = [window is not None and layer >= first for layer in range(parameters["n_layers"])]
    return read_sliding(keys, window, slides) | read_rope(keys, parameters["max_len"])


def _write_attention(parameters: Parameters) -> dict[str, Any]:
    in_use = {"use_sliding_window": bool(parameters["sliding_layers"])}
    return write_rope(parameters) | write_sliding(parameters) | in_use


QWEN2 = Family(
    "Qwen2",
    "qwen2",
    "Qwen2ForCausalLM",
    traits=llama.TRAITS | {"block.bias": False, "qkv_bias": True, "mlp_bias": False},
    settings=with_defaults(
        llama.SETTINGS,
        vocab_size=151936,
        max_position_embeddings=32768,
        num_key_value_heads=32,
        intermediate_size=22016,
    ),
    fixed=llama.SILU | {"use_mrope": (False,)},
    read_more=_read_attention,
    write_more=_write_attention,
    names=llama.HUB_NAMES,
    gguf=(Architecture("qwen2", _GGUF_TRAITS | {"qkv_bias": True, "heads_fill_width": True}, llama.GGUF_NAMES),),
)

QWEN3 = dataclasses.replace(
    QWEN2,
    name="Qwen3",
    model_type="qwen3",
    hub_class="Qwen3ForCausalLM",
    traits=llama.TRAITS | {"block.qk_norm": True, "biases_qkv_alone": False, "mlp_bias": False},
    settings=with_defaults(QWEN2.settings, head_dim=128) | llama.ATTENTION_BIAS,
    gguf=(
        Architecture("qwen3", _GGUF_TRAITS | {"block.qk_norm": True}, llama.GGUF_NAMES, ollama_tokenizers=("qwen2",)),
    ),
)
