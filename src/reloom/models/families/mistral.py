"""Mistral, a Llama whose layers may all slide; Ministral, where some do; and Ministral 3, with YaRN."""

import dataclasses
from typing import Any

from reloom.models.families import llama
from reloom.models.families.decoder import decoder
from reloom.models.families.family import EITHER, Architecture, ConfigKeys, Family, Parameters, Wrapper, with_defaults
from reloom.models.families.keys import (
    ORIGINAL,
    read_one_window,
    read_rope,
    read_sliding,
    read_window,
    rope_keys,
    write_one_window,
    write_rope,
    write_sliding,
)

Mistral, Ministral, Ministral3 = map(decoder, ("Mistral", "Ministral", "Ministral3"))

_GROWTH = "llama_4_scaling_beta"
_USUAL_YARN = {"type": "yarn", "rope_theta": 1e6, "factor": 16, ORIGINAL: 16384, "attention_factor": 1.0, _GROWTH: 0.1}
_THIRD = {"rope_kind": "yarn", "grows_queries": EITHER}


def _read(keys: ConfigKeys, parameters: Parameters) -> Parameters:
    """`transformers` takes a Mistral that has `layer_types` for a Ministral."""
    rope = read_rope(keys, parameters["max_len"])
    if "layer_types" in keys:
        return rope | read_sliding(keys, read_window(keys), [True] * parameters["n_layers"])
    return rope | read_one_window(keys, parameters, 4096)


def _read_third(keys: ConfigKeys, parameters: Parameters) -> Parameters:
    given = rope_keys(keys, _USUAL_YARN)
    given.get("max_position_embeddings", None, int)
    growth, rope = given.get(_GROWTH, 0.0, float), read_rope(keys, parameters["max_len"], rope=given)
    if (rope["rope_scaling"] or {}).get("kind") != "yarn":
        raise given.unsupported("rope_type", "Reloom has only 'yarn' in this family")
    rope["rope_scaling"]["query_growth"] = growth
    return rope | read_one_window(keys, parameters, None)


def _write_third(parameters: Parameters) -> dict[str, Any]:
    rope = write_rope(parameters)
    own = {"rope_theta": rope["rope_theta"], _GROWTH: float(parameters["rope_scaling"]["query_growth"])}
    return {"rope_parameters": rope["rope_scaling"] | own} | write_one_window(parameters)


def _gguf_keys(parameters: Parameters) -> dict[str, Any]:
    """A log multiplier of 1 turns off llama.cpp's own factor for YaRN."""
    return {
        "attention.temperature_scale": float(parameters["rope_scaling"]["query_growth"]),
        "rope.scaling.yarn_log_multiplier": 1.0,
        "rope.scaling.attn_factor": float(parameters["rope_scaling"]["attention_factor"]),
    }


MISTRAL = Family(
    "Mistral",
    "mistral",
    "MistralForCausalLM",
    traits=llama.TRAITS | llama.NO_BIAS | {"slides_partly": False},
    settings=with_defaults(
        llama.SETTINGS, max_position_embeddings=131072, num_key_value_heads=8, intermediate_size=14336
    ),
    fixed=llama.SILU | {"attention_bias": (False,), "mlp_bias": (False,)},
    read_more=_read,
    write_more=lambda parameters: write_rope(parameters) | write_one_window(parameters),
    names=llama.HUB_NAMES,
    wrapper=Wrapper("mistral3", "Mistral3ForConditionalGeneration"),
)

MINISTRAL = dataclasses.replace(
    MISTRAL,
    name="Ministral",
    model_type="ministral",
    hub_class="MinistralForCausalLM",
    traits=llama.TRAITS | llama.NO_BIAS,
    write_more=lambda parameters: write_rope(parameters) | write_one_window(parameters) | write_sliding(parameters),
)

MINISTRAL3 = dataclasses.replace(
    MISTRAL,
    name="Ministral3",
    model_type="ministral3",
    hub_class="Ministral3ForCausalLM",
    traits={**MISTRAL.traits, **_THIRD},
    settings=with_defaults(
        MISTRAL.settings,
        vocab_size=131072,
        max_position_embeddings=262144,
        num_hidden_layers=34,
        head_dim=128,
        rms_norm_eps=1e-5,
    ),
    read_more=_read_third,
    write_more=_write_third,
    gguf=(
        Architecture(
            "mistral3",
            llama.GGUF_TRAITS | llama.NO_BIAS | _THIRD,
            llama.GGUF_NAMES,
            interleaves=True,
            keys=_gguf_keys,
            ollama_tokenizers=("tekken",),
        ),
    ),
)
