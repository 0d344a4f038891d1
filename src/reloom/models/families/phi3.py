"""Phi-3, 3.5 and 4: a Llama with fused matrices, LongRoPE, and rotary positions on a part of each head."""

import dataclasses
from typing import Any

from reloom.config.model import ModelConfig, Variant
from reloom.config.options import RopeScaling
from reloom.models.families import llama
from reloom.models.families.decoder import decoder, with_variant
from reloom.models.families.family import EITHER, Architecture, ConfigKeys, Family, Fused, Parameters, with_defaults
from reloom.models.families.keys import (
    ORIGINAL,
    read_one_window,
    read_rotary_share,
    rope_keys,
    write_one_window,
)


def _fused(config: ModelConfig, *, rotary_share: float = 1.0) -> ModelConfig:
    config = with_variant(config, Variant(rotary_share=rotary_share))
    return dataclasses.replace(config, joint_projections=("mixer.qkv", "mlp.up"))


Phi3 = decoder("Phi3", vary=_fused)

_KINDS = ("default", "longrope", "su", "yarn")  # In this family, the last two are older names of the second.
_TRAITS = llama.NO_BIAS | {"rotates_part": EITHER, "rope_kind": (None, "longrope")}


def _read(keys: ConfigKeys, parameters: Parameters) -> Parameters:
    """`transformers` takes the long factors once a sequence outgrows the original length, and reads it all again.

    Here the model's own length chooses, as in llama.cpp. So that starts as the original one, where the two agree.
    """
    rope, original, max_len = rope_keys(keys), keys.get(ORIGINAL, 4096, int), parameters["max_len"]
    base = rope.get("rope_theta", keys.get("rope_theta", 1e4, float), float)
    own = read_one_window(keys, parameters, None) | read_rotary_share(keys, rope, 1.0) | {"rope_base": float(base)}
    if rope.require("rope_type", tuple(dict.fromkeys((rope.require("type", _KINDS), *_KINDS)))) != "default":
        short, long = (rope.get(f"{length}_factor", [], list) for length in ("short", "long"))
        own["max_len"] = max_len if short == long else min(max_len, original)
        own["rope_scaling"] = {
            "kind": "longrope",
            "factor": rope.get("factor", max_len / (original or 1), float),
            "attention_factor": rope.get("attention_factor", None, float),
            "original_max_len": original,
            "short_factors": short,
            "long_factors": long,
        }
    rope.require_all_read([ORIGINAL])
    return own


def _write(parameters: Parameters) -> dict[str, Any]:
    rope = {"rope_theta": float(parameters["rope_base"]), "partial_rotary_factor": float(parameters["rotary_share"])}
    if parameters["rope_scaling"]:
        scaling = RopeScaling(**parameters["rope_scaling"])
        longest = max(round(scaling.factor * scaling.original_max_len), parameters["max_len"])
        factors = {"short_factor": scaling.factors(parameters["max_len"]), "long_factor": scaling.long_factors}
        usual = dataclasses.replace(scaling, factor=longest / scaling.original_max_len, attention_factor=None)
        # Older releases refuse a fourth key.
        own = (
            {} if usual.attention_factor == scaling.attention_factor else {"attention_factor": scaling.attention_factor}
        )
        rope |= {"max_position_embeddings": longest, ORIGINAL: scaling.original_max_len}
        return rope | write_one_window(parameters) | {"rope_scaling": {"type": "longrope", **factors, **own}}
    return rope | write_one_window(parameters) | {ORIGINAL: parameters["max_len"]}


PHI3 = Family(
    "Phi3",
    "phi3",
    "Phi3ForCausalLM",
    traits=llama.TRAITS | _TRAITS | {"slides_partly": False, "joint_projections": 2},
    settings=with_defaults(
        llama.SETTINGS,
        vocab_size=32064,
        max_position_embeddings=4096,
        hidden_size=3072,
        intermediate_size=8192,
        rms_norm_eps=1e-5,
    ),
    fixed=llama.SILU | dict.fromkeys(("attention_bias", "mlp_bias", "lm_head_bias"), (False,)),
    inert="auto_map resid_pdrop full_attn_mod interpolate_factor",  # The code that it maps to is now in `transformers`.
    read_more=_read,
    write_more=_write,
    names=llama.HUB_NAMES.with_block_layers(
        {"mixer.qkv": "self_attn.qkv_proj", "mlp.up": Fused("mlp.gate_up_proj", ("gate", "up"))}
    ),
    gguf=(
        Architecture(
            "phi3",
            llama.GGUF_TRAITS | _TRAITS | {"heads_fill_width": True, "scales_queries": False},
            llama.GGUF_NAMES.with_block_layers({"mixer.qkv": "attn_qkv", "mlp.up": Fused("ffn_up", ("gate", "up"))}),
        ),
    ),
)
