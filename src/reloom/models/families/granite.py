"""Granite: a Llama with four multipliers. Granite 4's dense models are the same, with a fused feed-forward."""

import dataclasses
from typing import Any

from reloom.checks import require_above_zero
from reloom.config.model import ModelConfig, Variant
from reloom.models.families import llama
from reloom.models.families.decoder import decoder, with_mixers, with_variant
from reloom.models.families.family import EITHER, Architecture, ConfigKeys, Family, Fused, Parameters, Setting
from reloom.models.families.keys import FULL, read_rope, write_rope

# As config.json, gin and llama.cpp name them.
_MULTIPLIERS = [
    ("embedding_multiplier", "embedding_scale", "embedding_scale"),
    ("attention_multiplier", "attention_scale", "attention.scale"),
    ("residual_multiplier", "residual_scale", "residual_scale"),
    ("logits_scaling", "logit_divisor", "logit_scale"),
]


def _multiplied(
    config: ModelConfig,
    *,
    embedding_scale: float = 1.0,
    attention_scale: float | None = None,
    residual_scale: float = 1.0,
    logit_divisor: float = 1.0,
) -> ModelConfig:
    values = embedding_scale, attention_scale, residual_scale, logit_divisor
    for (_, name, _), value in zip(_MULTIPLIERS, values, strict=True):
        require_above_zero(f"{config.name}.{name}", value)
    config = with_mixers(config, lambda mixer: dataclasses.replace(mixer, scale=attention_scale or mixer.scale))
    return dataclasses.replace(
        with_variant(config, Variant(multiplier=residual_scale)),
        embedding_scale=embedding_scale,
        logit_divisor=logit_divisor,
        joint_projections=("mlp.up",) * (config.name == "Granite4"),
    )


Granite, Granite4 = (decoder(name, vary=_multiplied) for name in ("Granite", "Granite4"))

_TRAITS = {"scales_embedding": (*EITHER, "otherwise"), "scales_queries": EITHER, "multiplies": EITHER, "slides": False}
_SETTINGS = llama.SETTINGS | llama.ATTENTION_BIAS | {key: Setting(ours, 1.0, float) for key, ours, _ in _MULTIPLIERS}


def _read_fourth(keys: ConfigKeys, parameters: Parameters) -> Parameters:
    types = keys.get("layer_types", [], list)
    if len(types) != parameters["n_layers"] or any(kind not in ("attention", FULL) for kind in types):
        raise keys.unsupported("layer_types", "Reloom has no Mamba layers. The models without -h- have none")
    if keys.get("num_local_experts", 8, int):
        raise keys.unsupported("num_local_experts", "Reloom has no mixtures of experts")
    if keys.get("position_embedding_type", None, str) != "rope":
        raise keys.unsupported("position_embedding_type", "Reloom has only 'rope'")
    return read_rope(keys, parameters["max_len"])


def _write_fourth(parameters: Parameters) -> dict[str, Any]:
    dense = {"num_local_experts": 0, "num_experts_per_tok": 0, "intermediate_size": parameters["d_ff"]}
    layers = {"layer_types": ["attention"] * parameters["n_layers"], "mamba_n_heads": 1}
    return write_rope(parameters) | dense | layers | {"position_embedding_type": "rope"}


GRANITE = Family(
    "Granite",
    "granite",
    "GraniteForCausalLM",
    traits=llama.TRAITS | _TRAITS | {"biases_qkv_alone": False},
    settings=_SETTINGS | llama.MLP_BIAS,
    fixed=llama.SILU,
    read_more=llama.LLAMA.read_more,
    write_more=write_rope,
    names=llama.HUB_NAMES,
    gguf=(
        Architecture(
            "granite",
            llama.GGUF_TRAITS | _TRAITS,
            llama.GGUF_NAMES,
            interleaves=True,
            keys=lambda parameters: {key: float(parameters[ours]) for _, ours, key in _MULTIPLIERS},
            query_scalar=lambda parameters: parameters["query_scalar"],
        ),
    ),
)

GRANITE4 = Family(
    "Granite4",
    "granitemoehybrid",
    "GraniteMoeHybridForCausalLM",
    traits={**GRANITE.traits, "mlp_bias": False, "joint_projections": 1},
    settings={key: setting for key, setting in _SETTINGS.items() if setting.ours != "d_ff"}
    | {"shared_intermediate_size": Setting("d_ff", 1024)},
    fixed=llama.SILU | {"normalization_function": ("rmsnorm",)},
    inert="""intermediate_size init_method num_experts_per_tok output_router_logits router_aux_loss_coef time_step_limit
        mamba_chunk_size mamba_conv_bias mamba_d_conv mamba_d_head mamba_d_state mamba_expand mamba_n_groups
        mamba_n_heads mamba_proj_bias time_step_min time_step_max""",
    read_more=_read_fourth,
    write_more=_write_fourth,
    names=llama.HUB_NAMES.with_block_layers(
        {"mlp.up": Fused("shared_mlp.input_linear", ("gate", "up")), "mlp.down": "shared_mlp.output_linear"}
    ),
)
