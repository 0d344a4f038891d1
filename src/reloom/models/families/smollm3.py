"""SmolLM3: a Llama in which some layers have no rotary positions."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from reloom.config.model import AttentionConfig, ModelConfig
from reloom.models.families import llama
from reloom.models.families.decoder import chosen_layers, decoder, with_mixers
from reloom.models.families.family import EITHER, Architecture, ConfigKeys, Family, Parameters, with_defaults
from reloom.models.families.keys import periodic, read_rope, read_sliding, read_window, write_rope, write_sliding


def _partly_rotary(config: ModelConfig, *, rotary_layers: Sequence[int] | None = None) -> ModelConfig:
    def unrotated(attention: AttentionConfig) -> AttentionConfig:
        return dataclasses.replace(attention, options=dataclasses.replace(attention.options, rotary=False))

    rotary = chosen_layers("SmolLM3.rotary_layers", rotary_layers, len(config.blocks), 4)
    return with_mixers(config, unrotated, set(range(len(config.blocks))) - set(rotary))


SmolLM3 = decoder("SmolLM3", vary=_partly_rotary)


def _read(keys: ConfigKeys, parameters: Parameters) -> Parameters:
    """Despite its name, `no_rope_layers` has a 1 for each layer that rotates."""
    count = parameters["n_layers"]
    rotates = keys.get("no_rope_layers", periodic(keys.get("no_rope_layer_interval", 4, int), count), list)[:count]
    if len(rotates) < count or any(flag not in (0, 1) for flag in rotates):
        raise keys.unsupported("no_rope_layers", f"Reloom needs 0 or 1 for each of {count} layers")
    window = read_window(keys, None)
    window = window if keys.get("use_sliding_window", False, bool) else None
    return {
        "rotary_layers": [layer for layer in range(count) if rotates[layer]],
        **read_sliding(keys, window, [window is not None and not flag for flag in rotates]),
        **read_rope(keys, parameters["max_len"], 2e6),
    }


def _write(parameters: Parameters) -> dict[str, Any]:
    rotates = [int(layer in parameters["rotary_layers"]) for layer in range(parameters["n_layers"])]
    own = {"no_rope_layers": rotates, "use_sliding_window": bool(parameters["sliding_layers"])}
    return write_rope(parameters) | write_sliding(parameters) | own


SMOLLM3 = Family(
    "SmolLM3",
    "smollm3",
    "SmolLM3ForCausalLM",
    traits=llama.TRAITS | {"biases_qkv_alone": False, "rotates_partly": EITHER},
    settings=with_defaults(
        llama.SETTINGS | llama.ATTENTION_BIAS | llama.MLP_BIAS,
        vocab_size=128256,
        max_position_embeddings=32768,
        hidden_size=2048,
        num_hidden_layers=36,
        num_attention_heads=16,
        num_key_value_heads=4,
        tie_word_embeddings=True,
    ),
    fixed=llama.SILU,
    inert="max_window_layers",
    read_more=_read,
    write_more=_write,
    names=llama.HUB_NAMES,
    gguf=(
        Architecture(
            "smollm3",
            llama.GGUF_TRAITS | llama.NO_BIAS | {"rotates_partly": True, "rotates_three_in_four": True},
            llama.GGUF_NAMES,
            interleaves=True,
        ),
    ),
)
