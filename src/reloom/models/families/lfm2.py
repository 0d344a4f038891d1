"""LFM2 and 2.5: most layers mix tokens by a gated short convolution, and the rest by attention with QK-norm."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from reloom.checks import require_positive
from reloom.config.model import AttentionConfig, ConvolutionConfig, ModelConfig
from reloom.models.families import llama
from reloom.models.families.decoder import chosen_layers, decoder, with_mixers
from reloom.models.families.family import EITHER, Architecture, ConfigKeys, Family, Parameters, Setting, with_defaults
from reloom.models.families.keys import read_layers, read_rope, write_layers, write_rope


def _convolving(
    config: ModelConfig, *, conv_layers: Sequence[int] | None = None, conv_size: int = 3, conv_bias: bool = False
) -> ModelConfig:
    def convolution(attention: AttentionConfig) -> ConvolutionConfig:
        options = dataclasses.replace(attention.options, bias=conv_bias)
        return ConvolutionConfig("convolution", conv_size, attention.dropout, options, attention.out_scale)

    require_positive("LFM2", conv_size=conv_size or 0)
    return with_mixers(config, convolution, chosen_layers("LFM2.conv_layers", conv_layers, len(config.blocks), 3))


LFM2 = decoder("LFM2", qk_norm=True, vary=_convolving)

_TRAITS = llama.NO_BIAS | {"block.qk_norm": True, "convolves": EITHER, "slides": False}
_SETTINGS = {key: setting for key, setting in llama.SETTINGS.items() if key != "rms_norm_eps"} | {
    "norm_eps": Setting("norm_eps", 1e-5, float),
    "conv_L_cache": Setting("conv_size", 3),
    "conv_bias": Setting("conv_bias", False, bool),
}


def _read(keys: ConfigKeys, parameters: Parameters) -> Parameters:
    layers, d_ff = range(parameters["n_layers"]), keys.get("block_ff_dim", parameters["d_ff"], int)
    share, multiple = keys.get("block_ffn_dim_multiplier", 1.0, float), keys.get("block_multiple_of", 256, int) or 1
    if keys.get("block_auto_adjust_ff_dim", True, bool):
        d_ff = 2 * d_ff // 3
        if not keys.is_null("block_ffn_dim_multiplier"):
            d_ff = -(-int(share * d_ff) // multiple) * multiple
    attending = keys.get("full_attn_idxs", layers, list)
    return {
        "d_ff": d_ff,
        "tied_head": keys.get("tie_embedding", parameters["tied_head"], bool),
        "conv_layers": read_layers(keys, "conv", [layer not in attending for layer in layers]),
        **read_rope(keys, parameters["max_len"], keys.get("theta", 1e6, float)),
    }


def _write(parameters: Parameters) -> dict[str, Any]:
    layers = write_layers("conv", parameters["conv_layers"], parameters["n_layers"])
    return write_rope(parameters) | layers | {"block_auto_adjust_ff_dim": False}


def _gguf_keys(parameters: Parameters) -> dict[str, Any]:
    layers = range(parameters["n_layers"])
    heads = [0 if layer in parameters["conv_layers"] else parameters["n_kv_heads"] for layer in layers]
    return {"attention.head_count_kv": heads, "shortconv.l_cache": parameters["conv_size"]}


LFM2_FAMILY = Family(
    "LFM2",
    "lfm2",
    "Lfm2ForCausalLM",
    traits=llama.TRAITS | _TRAITS | {"conv_bias": EITHER},
    settings=with_defaults(
        _SETTINGS,
        vocab_size=65536,
        max_position_embeddings=128000,
        hidden_size=2560,
        num_key_value_heads=8,
        intermediate_size=12288,
        tie_word_embeddings=True,
    ),
    fixed={"block_use_swiglu": (True,), "use_pos_enc": (True,)},
    inert="""block_dim block_norm_eps block_mlp_init_scale block_out_init_scale block_use_xavier_init conv_dim
        conv_dim_out conv_use_xavier_init num_heads""",
    read_more=_read,
    write_more=_write,
    names=llama.HUB_NAMES.with_block_layers(
        {
            "mixer.norm": "operator_norm",
            "mixer.q_norm": "self_attn.q_layernorm",
            "mixer.k_norm": "self_attn.k_layernorm",
            "mixer.out": "self_attn.out_proj",
            "mlp.norm": "ffn_norm",
            "mlp.up": {"up": "feed_forward.w3", "gate": "feed_forward.w1"},
            "mlp.down": "feed_forward.w2",
        },
        layers={**llama.HUB_NAMES.layers, "final_norm": "model.embedding_norm"},
        convolving={"mixer.up": "conv.in_proj", "mixer.conv": "conv.conv", "mixer.out": "conv.out_proj"},
    ),
    gguf=(
        Architecture(
            "lfm2",
            llama.GGUF_TRAITS | _TRAITS | {"heads_fill_width": True},
            dataclasses.replace(
                llama.GGUF_NAMES,
                layers={**llama.GGUF_NAMES.layers, "final_norm": "token_embd_norm"},
                convolving={
                    "mixer.up": "shortconv.in_proj",
                    "mixer.conv": "shortconv.conv",
                    "mixer.out": "shortconv.out_proj",
                },
            ),
            keys=_gguf_keys,
            ollama_tokenizers=("llama-bpe", "dbrx"),
        ),
    ),
)
