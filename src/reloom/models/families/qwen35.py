"""Qwen3.5: the gated delta rule in three layers of four, and gated attention with partly rotary heads in the rest."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from reloom.checks import require_positive
from reloom.config.model import AttentionConfig, GroupedDeltaConfig, ModelConfig, Variant
from reloom.models.families import llama
from reloom.models.families.decoder import chosen_layers, decoder, with_mixers, with_variant
from reloom.models.families.family import (
    EITHER,
    Architecture,
    ConfigKeys,
    Family,
    Parameters,
    Setting,
    Wrapper,
    with_defaults,
)
from reloom.models.families.keys import (
    periodic,
    read_layers,
    read_rope,
    read_rotary_share,
    rope_keys,
    write_layers,
    write_rope,
)


def _hybrid(
    config: ModelConfig,
    *,
    rotary_share: float = 0.25,
    delta_layers: Sequence[int] | None = None,
    delta_heads: int = 4,
    delta_d_head: int = 64,
    delta_key_heads: int = 4,
    delta_d_key: int = 64,
    conv_size: int = 4,
) -> ModelConfig:
    def delta(attention: AttentionConfig) -> GroupedDeltaConfig:
        sizes = delta_heads, delta_d_head, delta_key_heads, delta_d_key, conv_size
        options = dataclasses.replace(attention.options, bias=False)
        return GroupedDeltaConfig("grouped_delta", *sizes, attention.dropout, options)

    require_positive("Qwen35", delta_heads=delta_heads, delta_d_head=delta_d_head, conv_size=conv_size)
    require_positive("Qwen35", delta_key_heads=delta_key_heads, delta_d_key=delta_d_key)
    config = with_variant(config, Variant(gated=True, rotary_share=rotary_share))
    return with_mixers(config, delta, chosen_layers("Qwen35.delta_layers", delta_layers, len(config.blocks), 4))


Qwen35 = decoder("Qwen35", qk_norm=True, vary=_hybrid)

_LINEAR = "linear_attention"
_TRAITS = {"block.qk_norm": True, "gated": True, "rotates_part": EITHER, "has_delta": EITHER, "slides": False}
_SETTINGS = {
    "linear_num_value_heads": Setting("delta_heads", 32),
    "linear_value_head_dim": Setting("delta_d_head", 128),
    "linear_num_key_heads": Setting("delta_key_heads", 16),
    "linear_key_head_dim": Setting("delta_d_key", 128),
    "linear_conv_kernel_dim": Setting("conv_size", 4),
}


def _read(keys: ConfigKeys, parameters: Parameters) -> Parameters:
    rope, period = rope_keys(keys), keys.get("full_attention_interval", 4, int)
    for key in ("mrope_section", "mrope_interleaved"):  # They place an image's patches. In text, all three axes agree.
        rope.get(key, None, object)
    return {
        "delta_layers": read_layers(keys, _LINEAR, periodic(period, parameters["n_layers"])),
        **read_rotary_share(keys, rope, 0.25),
        **read_rope(keys, parameters["max_len"], rope=rope, is_partial=True),
    }


def _write(parameters: Parameters) -> dict[str, Any]:
    layers = write_layers(_LINEAR, parameters["delta_layers"], parameters["n_layers"])
    return write_rope(parameters) | layers | {"partial_rotary_factor": float(parameters["rotary_share"])}


def _gguf_keys(parameters: Parameters) -> dict[str, Any]:
    pairs = int(parameters["d_head"] * parameters["rotary_share"]) // 2
    return {
        "full_attention_interval": parameters["delta_period"],
        "rope.dimension_sections": [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0],
        "ssm.conv_kernel": parameters["conv_size"],
        "ssm.state_size": parameters["delta_d_key"],
        "ssm.group_count": parameters["delta_key_heads"],
        "ssm.time_step_rank": parameters["delta_heads"],
        "ssm.inner_size": parameters["delta_heads"] * parameters["delta_d_head"],
    }


def _gguf_changes(parameters: Parameters) -> dict[str, dict[str, Any]]:
    """llama.cpp deals the heads out to the key heads in turn, where ours that share one are neighbours."""
    count, size, key_heads = (parameters[f"delta_{name}"] for name in ("heads", "d_head", "key_heads"))
    heads = np.arange(count).reshape(key_heads, -1).T.ravel()
    values, keys = (heads[:, None] * size + np.arange(size)).ravel(), 2 * key_heads * parameters["delta_d_key"]
    return {
        **{name: {"rows": np.r_[:keys, keys + values]} for name in ("attn_qkv.weight", "ssm_conv1d.weight")},
        **{name: {"rows": heads} for name in ("ssm_dt.bias", "ssm_beta.weight")},
        "ssm_alpha.weight": {"rows": count + heads},
        "ssm_a": {"rows": heads, "is_exponential": True, "factor": -1.0},
        "attn_gate.weight": {"rows": values},
        "ssm_out.weight": {"columns": values},
    }


QWEN35 = Family(
    "Qwen35",
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    traits=llama.TRAITS | _TRAITS | {"biases_qkv_alone": False, "mlp_bias": False},
    settings=with_defaults(
        llama.SETTINGS | llama.ATTENTION_BIAS | _SETTINGS,
        vocab_size=248320,
        max_position_embeddings=32768,
        num_attention_heads=16,
        num_key_value_heads=4,
        head_dim=256,
        intermediate_size=12288,
    ),
    fixed=llama.SILU | {"attn_output_gate": (True,), "output_gate_type": ("swish", "silu")},
    inert="mamba_ssm_dtype mlp_only_layers mtp_num_hidden_layers mtp_use_dedicated_embeddings",
    read_more=_read,
    write_more=_write,
    names=dataclasses.replace(
        llama.HUB_NAMES,
        norm_offset=1.0,
        convolving={
            "mixer.qkv": "linear_attn.in_proj_qkv",
            "mixer.gate": "linear_attn.in_proj_z",
            "mixer.rates": {"strength": "linear_attn.in_proj_b", "decay": "linear_attn.in_proj_a"},
            "mixer.conv": "linear_attn.conv1d",
            "mixer.decay.bias": "linear_attn.dt_bias",
            "mixer.decay.log_scale": "linear_attn.A_log",
            "mixer.head_norm.scale": "linear_attn.norm.weight",
            "mixer.out": "linear_attn.out_proj",
        },
    ),
    wrapper=Wrapper("qwen3_5", "Qwen3_5ForConditionalGeneration", ties_head=False, body=None),
    gguf=(
        Architecture(
            "qwen35",
            llama.GGUF_TRAITS | _TRAITS | llama.NO_BIAS | {"has_delta": True, "has_regular_delta": True},
            llama.GGUF_NAMES.with_block_layers(
                {"mlp.norm": "post_attention_norm"},
                convolving={
                    "mixer.qkv": "attn_qkv",
                    "mixer.gate": "attn_gate",
                    "mixer.rates": {"strength": "ssm_beta", "decay": "ssm_alpha"},
                    "mixer.conv": "ssm_conv1d",
                    "mixer.decay.bias": "ssm_dt.bias",
                    "mixer.decay.log_scale": "ssm_a",
                    "mixer.head_norm": "ssm_norm",
                    "mixer.out": "ssm_out",
                },
            ),
            keys=_gguf_keys,
            changes=_gguf_changes,
            ollama_tokenizers=("qwen35",),
        ),
    ),
)
