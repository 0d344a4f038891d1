"""Gemma 3's text models: a norm after each branch too, and sliding layers with a RoPE of their own."""

from typing import Any

from reloom.models.families import llama
from reloom.models.families.decoder import (
    FULL,
    SLIDING,
    decoder,
    read_rope,
    read_sliding,
    read_window,
    write_rope,
    write_sliding,
)
from reloom.models.families.family import Architecture, ConfigKeys, Family, Parameters, Setting, with_defaults

Gemma3 = decoder("Gemma3", "geglu", qk_norm=True, post_norm=True, scales_embedding=True, full_every=6)

_TRAITS = {
    "block.norm": "rms",
    "block.rotary": True,
    "block.qk_norm": True,
    "block.activation": "geglu",
    "block.post_norm": True,
    "positions": "none",
    "scales_embedding": True,
    "mlp_bias": False,
    "slides_with_scaling": False,
}


def _read_attention(keys: ConfigKeys, parameters: Parameters) -> Parameters:
    keys.get("_sliding_window_pattern", None, int)  # `transformers` writes it, but reads only the other.
    period, max_len = keys.get("sliding_window_pattern", 6, int) or 1, parameters["max_len"]
    slides = [(layer + 1) % period != 0 for layer in range(parameters["n_layers"])]
    by_layer = ConfigKeys(keys.get("rope_parameters", {}, dict), f"rope_parameters in {keys.where}")
    full, sliding = by_layer.get(FULL, {}, dict) | keys.get("rope_scaling", {}, dict), by_layer.get(SLIDING, {}, dict)
    by_layer.require_all_read()
    own = read_rope(keys, max_len, sliding, keys.get("rope_local_base_freq", 1e4, float))
    if own["rope_scaling"]:
        raise keys.unsupported("rope_parameters", "Reloom does not scale the positions of sliding layers")
    return {
        **read_sliding(keys, read_window(keys), slides),
        **read_rope(keys, max_len, full, keys.get("rope_theta", 1e6, float)),
        "sliding_rope_base": own["rope_base"],
    }


def _write_attention(parameters: Parameters) -> dict[str, Any]:
    own = {"rope_local_base_freq": float(parameters["sliding_rope_base"])}
    return write_rope(parameters) | write_sliding(parameters) | own


def _gguf_query_scalar(parameters: Parameters) -> int:
    """llama.cpp knows the 27B model by its depth, and scales its queries by the width for each head."""
    return parameters["d_model"] // parameters["n_heads"] if parameters["n_layers"] == 62 else parameters["d_head"]


GEMMA3 = Family(
    "Gemma3",
    "gemma3_text",
    "Gemma3ForCausalLM",
    traits=_TRAITS | {"biases_qkv_alone": False, "heads_divide_width": True},
    settings=with_defaults(
        llama.SETTINGS | llama.ATTENTION_BIAS | {"query_pre_attn_scalar": Setting("query_scalar", 256, float)},
        vocab_size=262208,
        max_position_embeddings=131072,
        hidden_size=2304,
        num_hidden_layers=26,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        intermediate_size=9216,
        tie_word_embeddings=True,
    ),
    fixed={
        "hidden_activation": ("gelu_pytorch_tanh", "gelu_new", "gelu_fast"),
        "attn_logit_softcapping": (None,),
        "final_logit_softcapping": (None,),
        "use_bidirectional_attention": (False, None),
    },
    read_more=_read_attention,
    write_more=_write_attention,
    names=llama.HUB_NAMES.with_block_layers(
        {
            "mixer.post_norm": "post_attention_layernorm",
            "mlp.norm": "pre_feedforward_layernorm",
            "mlp.post_norm": "post_feedforward_layernorm",
        },
        norm_offset=1.0,
    ),
    buffers=llama.LLAMA.buffers,
    gguf=(
        Architecture(
            "gemma3",
            _TRAITS | llama.NO_BIAS | llama.PLAIN_ROPE | {"slides_regularly": True},
            llama.GGUF_NAMES.with_block_layers(
                {"mixer.post_norm": "post_attention_norm", "mlp.post_norm": "post_ffw_norm"}
            ),
            query_scalar=_gguf_query_scalar,
        ),
    ),
)
