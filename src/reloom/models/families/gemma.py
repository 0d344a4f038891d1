"""Gemma: a GELU gate and a scaled embedding.

Gemma 2 adds a norm after each branch, sliding layers and soft caps. Gemma 3 has QK-norm in place of the caps, and its
sliding layers have a RoPE of their own.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

from reloom.checks import require_above_zero
from reloom.config.model import ModelConfig, Variant
from reloom.models.families import llama
from reloom.models.families.decoder import decoder, with_variant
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
    read_rope,
    read_sliding,
    read_two_ropes,
    read_window,
    write_rope,
    write_sliding,
)


def _capped(config: ModelConfig, *, attention_cap: float | None = 50.0, logit_cap: float | None = 30.0) -> ModelConfig:
    require_above_zero("Gemma2.attention_cap", attention_cap)
    require_above_zero("Gemma2.logit_cap", logit_cap)
    return dataclasses.replace(with_variant(config, Variant(soft_cap=attention_cap)), logit_cap=logit_cap)


Gemma = decoder("Gemma", "geglu", scales_embedding=True)
Gemma2 = decoder("Gemma2", "geglu", post_norm=True, scales_embedding=True, full_every=2, vary=_capped)
Gemma3 = decoder("Gemma3", "geglu", qk_norm=True, post_norm=True, scales_embedding=True, full_every=6)

_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
_CAPS = {"attn_logit_softcapping": ("attention_cap", 50.0), "final_logit_softcapping": ("logit_cap", 30.0)}
_FIRST = llama.TRAITS | {"block.activation": "geglu", "scales_embedding": True, "mlp_bias": False}
_LATER = _FIRST | {"block.post_norm": True, "scales_queries": EITHER}
_THIRD = _LATER | {"block.qk_norm": True, "slides_with_own_rope": EITHER, "slides_with_scaling": False}
_IN_HUB = {"biases_qkv_alone": False, "heads_divide_width": True}
_IN_GGUF = llama.NO_BIAS | {"slides_regularly": True, "scales_queries": EITHER}
_GGUF_NAMES = llama.GGUF_NAMES.with_block_layers(
    {"mixer.post_norm": "post_attention_norm", "mlp.post_norm": "post_ffw_norm"}
)


def _read_second(keys: ConfigKeys, parameters: Parameters) -> Parameters:
    caps = {ours: None if keys.is_null(key) else keys.get(key, usual, float) for key, (ours, usual) in _CAPS.items()}
    sliding = read_sliding(keys, read_window(keys), periodic(2, parameters["n_layers"]))
    return caps | sliding | read_rope(keys, parameters["max_len"])


def _write_second(parameters: Parameters) -> dict[str, Any]:
    caps = {key: parameters[ours] for key, (ours, _) in _CAPS.items()}
    return write_rope(parameters) | write_sliding(parameters) | caps


def _read_third(keys: ConfigKeys, parameters: Parameters) -> Parameters:
    slides = periodic(keys.get("sliding_window_pattern", 6, int), parameters["n_layers"])
    ropes = read_two_ropes(keys, parameters["max_len"], 1e6, keys.get("rope_local_base_freq", 1e4, float))
    return read_sliding(keys, read_window(keys), slides) | ropes


def _write_third(parameters: Parameters) -> dict[str, Any]:
    own = {"rope_local_base_freq": float(parameters["sliding_rope_base"])}
    return write_rope(parameters) | write_sliding(parameters) | own


def _query_scalar(depth: int) -> Callable[[Parameters], float]:
    """llama.cpp knows each 27B model by its depth, and scales its queries by the width for each head."""
    return lambda p: p["d_model"] // p["n_heads"] if p["n_layers"] == depth else p["d_head"]


GEMMA = Family(
    "Gemma",
    "gemma",
    "GemmaForCausalLM",
    traits=_FIRST | {"biases_qkv_alone": False, "slides": False},
    settings=with_defaults(
        llama.SETTINGS | llama.ATTENTION_BIAS,
        vocab_size=256000,
        max_position_embeddings=8192,
        hidden_size=3072,
        num_hidden_layers=28,
        num_attention_heads=16,
        num_key_value_heads=16,
        head_dim=256,
        intermediate_size=24576,
        tie_word_embeddings=True,
    ),
    # Its first releases say 'gelu', and mean the approximation.
    fixed={"hidden_act": (*_GELU, "gelu"), "hidden_activation": _GELU, "use_bidirectional_attention": (False,)},
    read_more=llama.LLAMA.read_more,
    write_more=write_rope,
    names=dataclasses.replace(llama.HUB_NAMES, norm_offset=1.0),
    gguf=(Architecture("gemma", _FIRST | _IN_GGUF | {"slides": False, "tied_head": True}, llama.GGUF_NAMES),),
)

GEMMA2 = Family(
    "Gemma2",
    "gemma2",
    "Gemma2ForCausalLM",
    traits=_LATER | _IN_HUB | {"caps_attention": EITHER, "caps_logits": EITHER},
    settings=with_defaults(
        {**GEMMA.settings, "query_pre_attn_scalar": Setting("query_scalar", 256, float)},
        hidden_size=2304,
        num_hidden_layers=26,
        num_attention_heads=8,
        num_key_value_heads=4,
        intermediate_size=9216,
    ),
    fixed={"hidden_activation": _GELU, "use_bidirectional_attention": (False,)},
    inert="hidden_act sliding_window_size",
    read_more=_read_second,
    write_more=_write_second,
    names=GEMMA.names.with_block_layers(
        {
            "mixer.post_norm": "post_attention_layernorm",
            "mlp.norm": "pre_feedforward_layernorm",
            "mlp.post_norm": "post_feedforward_layernorm",
        }
    ),
    gguf=(
        Architecture(
            "gemma2",
            _LATER
            | _IN_GGUF
            | {"caps_attention": True, "caps_logits": True, "slides": True, "rope_kind": None, "tied_head": True},
            _GGUF_NAMES,
            keys=lambda parameters: {key: float(parameters[ours]) for key, (ours, _) in _CAPS.items()},
            query_scalar=_query_scalar(46),
        ),
    ),
)

GEMMA3 = Family(
    "Gemma3",
    "gemma3_text",
    "Gemma3ForCausalLM",
    traits=_THIRD | _IN_HUB,
    settings=with_defaults(GEMMA2.settings, vocab_size=262208, max_position_embeddings=131072),
    fixed={**GEMMA2.fixed, **dict.fromkeys(_CAPS, (None,))},
    inert="_sliding_window_pattern",
    read_more=_read_third,
    write_more=_write_third,
    names=GEMMA2.names,
    wrapper=Wrapper("gemma3", "Gemma3ForConditionalGeneration"),
    gguf=(
        Architecture(
            "gemma3",
            _THIRD | _IN_GGUF | {"rope_kind": (None, "linear")},
            _GGUF_NAMES,
            query_scalar=_query_scalar(62),
            ollama_tokenizers=("llama",),
        ),
    ),
)
