"""OLMo 2: a norm after each branch and none before, and QK-norm across the heads. OLMo 3 adds sliding layers."""

import dataclasses
from typing import Any

from reloom.config.model import ModelConfig, Variant
from reloom.models.families import llama
from reloom.models.families.decoder import decoder, with_variant
from reloom.models.families.family import EITHER, Architecture, ConfigKeys, Family, Parameters, with_defaults
from reloom.models.families.keys import (
    FULL,
    SLIDING,
    periodic,
    read_sliding,
    read_two_ropes,
    read_window,
    write_rope,
    write_sliding,
)


def _normed_after(config: ModelConfig) -> ModelConfig:
    return with_variant(config, Variant(pre_norm=False, joint_qk_norm=True))


OLMo2 = decoder("OLMo2", qk_norm=True, post_norm=True, vary=_normed_after)
OLMo3 = decoder("OLMo3", qk_norm=True, post_norm=True, full_every=4, vary=_normed_after)

_BASE = 500_000.0
_TRAITS = {"block.qk_norm": True, "joint_qk_norm": True, "block.post_norm": True, "pre_norm": False, "mlp_bias": False}
_SLIDES = {"slides": EITHER, "slides_with_own_rope": EITHER, "slides_with_scaling": False}


def _read_third(keys: ConfigKeys, parameters: Parameters) -> Parameters:
    sliding = read_sliding(keys, read_window(keys), periodic(4, parameters["n_layers"]))
    return sliding | read_two_ropes(keys, parameters["max_len"], _BASE)


def _write_third(parameters: Parameters) -> dict[str, Any]:
    """With the older keys alone, releases of `transformers` agree on the sliding layers' base only if it is usual."""
    config = write_rope(parameters) | write_sliding(parameters)
    bases = {FULL: parameters["rope_base"], SLIDING: parameters["sliding_rope_base"]}
    if set(bases.values()) != {_BASE}:
        ropes = {kind: {"rope_type": "default", "rope_theta": float(base)} for kind, base in bases.items()}
        config["rope_parameters"] = ropes | {FULL: ropes[FULL] | config.get("rope_scaling", {})}
    return config


OLMO2 = Family(
    "OLMo2",
    "olmo2",
    "Olmo2ForCausalLM",
    traits=llama.TRAITS | _TRAITS | {"biases_qkv_alone": False, "slides": False},
    settings=with_defaults(llama.SETTINGS | llama.ATTENTION_BIAS, vocab_size=50304, rms_norm_eps=1e-5),
    fixed=llama.SILU,
    read_more=llama.LLAMA.read_more,
    write_more=write_rope,
    names=llama.HUB_NAMES.with_block_layers(
        {"mixer.post_norm": "post_attention_layernorm", "mlp.post_norm": "post_feedforward_layernorm"}
    ),
    gguf=(
        Architecture(
            "olmo2",
            llama.GGUF_TRAITS
            | _TRAITS
            | _SLIDES
            | llama.NO_BIAS
            | {"heads_fill_width": True, "slides_regularly": True, "slides_with_own_base": False},
            llama.GGUF_NAMES.with_block_layers(
                {"mixer.post_norm": "post_attention_norm", "mlp.post_norm": "post_ffw_norm"}
            ),
            ties_head=False,
        ),
    ),
)

OLMO3 = dataclasses.replace(
    OLMO2,
    name="OLMo3",
    model_type="olmo3",
    hub_class="Olmo3ForCausalLM",
    traits={**OLMO2.traits, **_SLIDES},
    read_more=_read_third,
    write_more=_write_third,
    gguf=(),
)
