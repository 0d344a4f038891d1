"""The keys of a published config.json of each family. Long lists of numbers are stand-ins."""

import json

import pytest

from reloom.errors import UserError
from reloom.formats.importing import read_outline
from reloom.models.families import GGUF_ARCHITECTURES, HUB_FAMILIES
from reloom.models.families.matching import classify, classify_for_gguf
from reloom.models.resolving import model_from

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


def config(model_type, hub_class, sizes, **keys):
    names = "vocab_size max_position_embeddings hidden_size intermediate_size num_hidden_layers num_attention_heads"
    usual = {"torch_dtype": "bfloat16", "use_cache": True, "initializer_range": 0.02, "attention_dropout": 0.0}
    sized = dict(zip([*names.split(), "num_key_value_heads"], sizes, strict=True))
    return {"model_type": model_type, "architectures": hub_class and [f"{hub_class}ForCausalLM"]} | usual | sized | keys


def beside_vision(model_type, hub_class, text, **keys):
    own = {"model_type": model_type, "architectures": [f"{hub_class}ForConditionalGeneration"]}
    return own | {"text_config": text, "vision_config": {"patch_size": 14}} | keys


SILU = {"hidden_act": "silu", "rms_norm_eps": 1e-5, "tie_word_embeddings": False}
TIED = SILU | {"tie_word_embeddings": True, "attention_bias": False}
YARN = {"rope_type": "yarn", "beta_fast": 32.0, "beta_slow": 1.0}
ORIGINAL = "original_max_position_embeddings"
# fmt: off
CONFIGS = {
    "Mistral-7B-v0.1": config(
        "mistral", "Mistral", (32000, 32768, 4096, 14336, 32, 32, 8), **SILU, rope_theta=1e4, sliding_window=4096),
    "Ministral-8B-Instruct-2410": config(
        "mistral", "Mistral", (131072, 32768, 4096, 12288, 36, 32, 8), **SILU, head_dim=128, rope_theta=1e8,
        sliding_window=32768, layer_types=[FULL, SLIDING, SLIDING, SLIDING] * 9),
    "Ministral-3-3B": beside_vision(
        "mistral3", "Mistral3",
        config("ministral3", None, (131072, 262144, 3072, 9216, 26, 32, 8), **SILU | {"tie_word_embeddings": True},
               head_dim=128, sliding_window=None,
               rope_parameters=YARN | {"type": "yarn", "factor": 16.0, ORIGINAL: 16384, "rope_theta": 1e6,
                                       "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}),
        image_token_index=10, multimodal_projector_bias=False, projector_hidden_act="gelu", spatial_merge_size=2),
    "gemma-2b": config(
        "gemma", "Gemma", (256000, 8192, 2048, 16384, 18, 8, 1), head_dim=256, hidden_act="gelu", attention_bias=False,
        hidden_activation=None, rms_norm_eps=1e-6, rope_scaling=None, rope_theta=1e4),
    "gemma-2-9b": config(
        "gemma2", "Gemma2", (256000, 8192, 3584, 14336, 42, 16, 8), head_dim=256, attention_bias=False,
        attn_logit_softcapping=50.0, final_logit_softcapping=30.0, cache_implementation="hybrid", rms_norm_eps=1e-6,
        hidden_act="gelu_pytorch_tanh", hidden_activation="gelu_pytorch_tanh", query_pre_attn_scalar=256,
        rope_theta=1e4, sliding_window=4096, sliding_window_size=4096),
    "gemma-3-4b-it": beside_vision(
        "gemma3", "Gemma3",
        {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34,
         "rope_scaling": {"factor": 8.0, "rope_type": "linear"}, "sliding_window": 1024},
        boi_token_index=255999, eoi_token_index=256000, image_token_index=262144, mm_tokens_per_image=256,
        eos_token_id=[1, 106], torch_dtype="bfloat16"),
    "SmolLM3-3B": config(
        "smollm3", "SmolLM3", (128256, 65536, 2048, 11008, 36, 16, 4), **TIED | {"rms_norm_eps": 1e-6}, mlp_bias=False,
        layer_types=[FULL] * 36, max_window_layers=28, no_rope_layer_interval=4, no_rope_layers=[1, 1, 1, 0] * 9,
        pretraining_tp=2, rope_scaling=None, rope_theta=5e6, sliding_window=None, use_sliding_window=False),
    "granite-3.3-8b": config(
        "granite", "Granite", (49159, 131072, 4096, 12800, 40, 32, 8), **TIED, mlp_bias=False, rope_theta=1e7,
        attention_multiplier=0.0078125, embedding_multiplier=12.0, logits_scaling=16.0, residual_multiplier=0.22),
    "granite-4.0-350m": config(
        "granitemoehybrid", "GraniteMoeHybrid", (100352, 32768, 1024, 2048, 28, 16, 4), **TIED, rope_theta=10_000_000,
        attention_multiplier=0.015625, embedding_multiplier=12, logits_scaling=4, residual_multiplier=0.263,
        init_method="mup", layer_types=["attention"] * 28, mamba_chunk_size=256, mamba_conv_bias=True, mamba_d_conv=4,
        mamba_d_head=16, mamba_d_state=256, mamba_expand=2, mamba_n_groups=1, mamba_n_heads=128, mamba_proj_bias=False,
        normalization_function="rmsnorm", num_experts_per_tok=0, num_local_experts=0, output_router_logits=False,
        position_embedding_type="rope", router_aux_loss_coef=0.01, shared_intermediate_size=2048),
    "Phi-3-mini-4k-instruct": config(
        "phi3", "Phi3", (32064, 4096, 3072, 8192, 32, 32, 32), **SILU, **{ORIGINAL: 4096}, rope_theta=1e4,
        sliding_window=2047, embd_pdrop=0.0, resid_pdrop=0.0, auto_map={"AutoConfig": "configuration_phi3.Phi3Config"}),
    "Phi-4-mini-instruct": config(
        "phi3", "Phi3", (200064, 131072, 3072, 8192, 32, 24, 8), **TIED, **{ORIGINAL: 4096}, rope_theta=1e4,
        sliding_window=262144, full_attn_mod=1, interpolate_factor=1, lm_head_bias=False, mlp_bias=False,
        partial_rotary_factor=0.75,
        rope_scaling={"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2] * 48}),
    "OLMo-2-0425-1B-Instruct": config(
        "olmo2", "Olmo2", (100352, 4096, 2048, 8192, 16, 16, 16), **SILU | {"rms_norm_eps": 1e-6}, attention_bias=False,
        rope_scaling=None, rope_theta=500000),
    "Olmo-3-7B": config(
        "olmo3", "Olmo3", (100278, 65536, 4096, 11008, 32, 32, 32), **SILU | {"rms_norm_eps": 1e-6}, rope_theta=500000,
        sliding_window=4096, layer_types=[SLIDING, SLIDING, SLIDING, FULL] * 8,
        rope_scaling=YARN | {"attention_factor": 1.2079441541679836, "factor": 8.0, ORIGINAL: 8192}),
    "LFM2.5-1.2B": config(
        "lfm2", "Lfm2", (65536, 128000, 2048, 12288, 16, 32, 8), block_auto_adjust_ff_dim=True, block_dim=2048,
        block_ff_dim=12288, block_ffn_dim_multiplier=1.0, block_mlp_init_scale=1.0, block_multiple_of=256,
        block_norm_eps=1e-5, block_out_init_scale=1.0, block_use_swiglu=True, block_use_xavier_init=True,
        conv_L_cache=3, conv_bias=False, conv_dim=2048, conv_dim_out=2048, conv_use_xavier_init=True,
        full_attn_idxs=None,
        layer_types=["conv", "conv", FULL] * 3 + ["conv", FULL] * 3 + ["conv"], norm_eps=1e-5, num_heads=32,
        rope_theta=1e6, theta=1e6, tie_embedding=True, use_pos_enc=True, model_name="LiquidAI/LFM2.5-1.2B-Thinking"),
    "Qwen3.5-0.8B": beside_vision(
        "qwen3_5", "Qwen3_5",
        config("qwen3_5_text", None, (248320, 262144, 1024, 3584, 24, 8, 2), **TIED | {"rms_norm_eps": 1e-6},
               head_dim=256, attn_output_gate=True, full_attention_interval=4, layer_types=([LINEAR] * 3 + [FULL]) * 6,
               linear_conv_kernel_dim=4, linear_key_head_dim=128, linear_num_key_heads=16, linear_num_value_heads=16,
               linear_value_head_dim=128, mlp_only_layers=[], mtp_num_hidden_layers=1,
               mtp_use_dedicated_embeddings=False, mamba_ssm_dtype="float32",
               rope_parameters={"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default",
                                "rope_theta": 10_000_000, "partial_rotary_factor": 0.25}),
        tie_word_embeddings=True, image_token_id=248056, video_token_id=248057, vision_start_token_id=248053),
}
# The text model's billions of parameters, the type that it exports as, and its architecture and context in llama.cpp.
EXPECTED = {
    "Mistral-7B-v0.1": (7.24, "mistral", "llama", 4096),
    "Ministral-8B-Instruct-2410": (8.02, "ministral", "llama", 32768),
    "Ministral-3-3B": (3.43, "ministral3", "mistral3", 262144),
    "gemma-2b": (2.51, "gemma", "gemma", 8192),
    "gemma-2-9b": (9.24, "gemma2", "gemma2", 8192),
    "gemma-3-4b-it": (3.88, "gemma3_text", "gemma3", 131072),
    "SmolLM3-3B": (3.08, "smollm3", "smollm3", 65536),
    "granite-3.3-8b": (8.17, "granite", "granite", 131072),
    "granite-4.0-350m": (0.35, "granitemoehybrid", "granite", 32768),
    "Phi-3-mini-4k-instruct": (3.82, "phi3", "llama", 2047),
    "Phi-4-mini-instruct": (3.84, "phi3", "phi3", 4096),
    "OLMo-2-0425-1B-Instruct": (1.48, "olmo2", "olmo2", 4096),
    "Olmo-3-7B": (7.30, "olmo3", "olmo2", 65536),
    "LFM2.5-1.2B": (1.17, "lfm2", "lfm2", 128000),
    "Qwen3.5-0.8B": (0.75, "qwen3_5_text", "qwen35", 262144),
}
# fmt: on


def model_of(values, folder):
    (folder / "config.json").write_text(json.dumps(values))
    outline = read_outline(str(folder))
    assert outline.dtype == "bfloat16"
    return model_from(outline.settings, outline.vocab_size)[0]


@pytest.mark.parametrize("name", CONFIGS)
def test_a_published_config_gives_a_model_of_the_published_size_that_exports_back(name, tmp_path):
    model = model_of(CONFIGS[name], tmp_path)
    family, parameters = classify(model.config, HUB_FAMILIES)
    architecture, for_gguf = classify_for_gguf(model.config, GGUF_ARCHITECTURES)
    size = round(model.n_parameters() / 1e9, 2)
    assert (size, family.model_type, architecture.name, for_gguf["max_len"]) == EXPECTED[name]
    again = model_of(family.write_config(parameters) | {"dtype": "bfloat16"}, tmp_path)
    assert all(path.endswith(".name") for path in again.config.differences(model.config))


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("Ministral-3-3B", {"quantization_config": {"quant_method": "fp8"}}, "-BF16"),
        ("Phi-4-mini-instruct", {"quantization": {"bits": 4}}, "has a quantization"),
        ("Phi-4-mini-instruct", {"partial_rotary_factor": 0.5}, "needs 32 short_factors"),
        ("Phi-4-mini-instruct", {"lm_head_bias": True}, "lm_head_bias = True"),
        ("gemma-2b", {"hidden_activation": "gelu"}, "hidden_activation = 'gelu'"),
        ("gemma-3-4b-it", {"architectures": ["ShieldGemma2ForImageClassification"]}, "ShieldGemma2"),
        ("gemma-3-4b-it", {"text_config": None}, "has no text_config"),
        ("granite-4.0-350m", {"layer_types": ["mamba"] * 28}, "no Mamba layers"),
        ("granite-4.0-350m", {"num_local_experts": 64}, "no mixtures of experts"),
        ("granite-4.0-350m", {"position_embedding_type": "nope"}, "position_embedding_type"),
        ("granite-3.3-8b", {"logits_scaling": 0}, "logit_divisor = 0"),
        ("SmolLM3-3B", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("LFM2.5-1.2B", {"block_use_swiglu": False}, "block_use_swiglu"),
        ("Olmo-3-7B", {"clip_qkv": 8.0}, "sets clip_qkv"),
        ("Qwen3.5-0.8B", {"model_type": "qwen3_5_moe"}, "of type 'qwen3_5_moe'"),
    ],
)
def test_a_key_that_would_compute_something_else_is_refused(name, changes, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        model_of(CONFIGS[name] | changes, tmp_path)
