"""A small config.json for each family, with awkward sizes, and unusual values for the keys that change the result."""

_SIZES = {
    "vocab_size": 311,  # More than its tokenizer has.
    "hidden_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": 41,
    "max_position_embeddings": 128,
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
}
WINDOW = 33  # Of the families that llama.cpp runs only within their window.
_SOME_SLIDE = {"layer_types": ["sliding_attention", "full_attention"]}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
_GEMMA = {"head_dim": 10, "query_pre_attn_scalar": 7, "sliding_window": 6}
_GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.4, "residual_multiplier": 0.3, "logits_scaling": 1.7}
_EYES = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "image_size": 28}


def _text(model_type, **keys):
    return _SIZES | {"model_type": model_type, **keys}


def _beside_vision(model_type, text, vision):
    return {"model_type": model_type, "text_config": text, "vision_config": vision, "tie_word_embeddings": True}


CONFIGS = {
    "qwen3 with yarn": _text("qwen3", head_dim=14, rope_parameters=_YARN | {"rope_theta": 30.0, "beta_fast": 32}),
    "mistral": _text("mistral", head_dim=10, sliding_window=WINDOW),
    "ministral": _text("ministral", head_dim=10, sliding_window=WINDOW, **_SOME_SLIDE),
    "ministral3": _beside_vision(
        "mistral3",
        _text(
            "ministral3",
            head_dim=10,
            rope_parameters=_YARN | {"rope_theta": 50.0, "mscale": 2, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.4},
        ),
        _EYES | {"model_type": "pixtral", "head_dim": 4, "patch_size": 14},
    ),
    "gemma": _text("gemma", head_dim=10),
    "gemma2": _text("gemma2", attn_logit_softcapping=1.5, final_logit_softcapping=4.0, **_GEMMA),
    "gemma3 4b": _beside_vision("gemma3", _text("gemma3_text", **_GEMMA, **_SOME_SLIDE), _EYES | {"patch_size": 14})
    | {"mm_tokens_per_image": 4},
    "smollm3": _text("smollm3", num_hidden_layers=4, rope_theta=70.0),
    "granite": _text("granite", attention_bias=True, mlp_bias=True, **_GRANITE),
    "granite4": _text(
        "granitemoehybrid",
        shared_intermediate_size=29,
        num_local_experts=0,
        layer_types=["attention"] * 2,
        position_embedding_type="rope",
        mamba_n_heads=4,
        tie_word_embeddings=True,
        **_GRANITE,
    ),
    "phi3": _text(
        "phi3",
        partial_rotary_factor=0.5,
        original_max_position_embeddings=96,
        max_position_embeddings=384,
        rope_scaling={"type": "longrope", "short_factor": [1.0, 1.3, 2.0], "long_factor": [2.0, 5.0, 9.0]},
        tie_word_embeddings=True,
    ),
    "sliding phi3": _text("phi3", sliding_window=WINDOW),
    "olmo2": _text("olmo2", rms_norm_eps=1e-2),
    "olmo3": _text(
        "olmo3",
        sliding_window=6,
        rope_parameters={
            "full_attention": _YARN | {"rope_theta": 40.0, "attention_factor": 1.3},
            "sliding_attention": {"rope_type": "default", "rope_theta": 40.0},
        },
        **_SOME_SLIDE,
    ),
    "lfm2": _text("lfm2", full_attn_idxs=[1], conv_L_cache=4, block_multiple_of=5, block_ffn_dim_multiplier=1.3),
    "qwen3.5": _beside_vision(
        "qwen3_5",
        _text(
            "qwen3_5_text",
            head_dim=16,
            layer_types=["linear_attention", "full_attention"],
            linear_num_key_heads=2,
            linear_num_value_heads=6,
            linear_key_head_dim=8,
            linear_value_head_dim=8,
            linear_conv_kernel_dim=3,
            rope_parameters={"rope_theta": 60.0, "partial_rotary_factor": 0.75, "mrope_section": [2, 2, 2]},
            tie_word_embeddings=True,
        ),
        {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 48, "patch_size": 2},
    ),
}
# llama.cpp has no form for these.
BEYOND_GGUF = {
    "lfm2 with biases": CONFIGS["lfm2"] | {"conv_bias": True, "tie_word_embeddings": False},
    "qwen3.5 alone": CONFIGS["qwen3.5"]["text_config"]
    | {
        "linear_value_head_dim": 5,
        "attention_bias": True,
        "rope_parameters": _YARN | {"beta_fast": 2, "beta_slow": 0.1},
    },
}
