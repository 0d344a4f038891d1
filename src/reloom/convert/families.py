"""One table for each family that Hugging Face and Reloom share. Import reads it one way, and export the other."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple


class Setting(NamedTuple):
    """A key of config.json: the gin parameter that it becomes, and its value in `transformers` when it is absent."""

    ours: str
    default: Any
    type: type = int


@dataclasses.dataclass(frozen=True)
class Family:
    name: str  # In gin.
    model_type: str
    architecture: str
    settings: Mapping[str, Setting]
    fixed: Mapping[str, tuple[Any, ...]]  # Keys that may have only these values, which all mean the same.
    traits: Mapping[str, Any]  # What a model must be like to be exported as this family; see traits.py.
    body: str  # The prefix of every module but the head.
    blocks: str
    # Our layers, and their modules. A fused kernel lists the module of each part, in its own order.
    layers: Mapping[str, str]
    block_layers: Mapping[str, str | Mapping[str, str]]
    buffers: tuple[str, ...]  # The endings of constants that older releases of `transformers` saved.
    transposes: bool = True  # Whether its kernels are [out, in]. Ours are [in, out].
    norm_offset: float = 0.0  # What its norms add to their stored scale.
    sliding: Literal["last_layers", "pattern"] | None = None  # How config.json says which layers slide.

    @property
    def rotary(self) -> bool:
        return self.traits["block.rotary"]


GPT2 = Family(
    "GPT2",
    "gpt2",
    "GPT2LMHeadModel",
    settings={
        "vocab_size": Setting("vocab_size", 50257),
        "n_positions": Setting("max_len", 1024),
        "n_embd": Setting("d_model", 768),
        "n_layer": Setting("n_layers", 12),
        "n_head": Setting("n_heads", 12),
        "n_inner": Setting("d_ff", None),
        "resid_pdrop": Setting("dropout", 0.1, float),
        "tie_word_embeddings": Setting("tied_head", True, bool),
    },
    fixed={
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "layer_norm_epsilon": (1e-5,),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
        "add_cross_attention": (False,),
    },
    traits={
        "block.norm": "layer",
        "block.rotary": False,
        "block.qk_norm": False,
        "block.bias": True,
        "block.activation": "gelu",
        "block.post_norm": False,
        "block.norm_eps": 1e-5,
        "positions": "learned",
        "qkv_bias": True,
        "mlp_bias": True,
        "scales_embedding": False,
        "scales_queries": False,
        "shares_heads": False,
        "heads_fill_width": True,
        "slides": False,
    },
    body="transformer",
    blocks="h",
    layers={"tokens": "wte", "positions": "wpe", "final_norm": "ln_f"},
    block_layers={
        "mixer.norm": "ln_1",
        "mixer.qkv": "attn.c_attn",
        "mixer.out": "attn.c_proj",
        "mlp.norm": "ln_2",
        "mlp.up": "mlp.c_fc",
        "mlp.down": "mlp.c_proj",
    },
    buffers=(".attn.bias", ".attn.masked_bias"),
    transposes=False,
)

_SETTINGS = {
    "vocab_size": Setting("vocab_size", 32000),
    "max_position_embeddings": Setting("max_len", 2048),
    "hidden_size": Setting("d_model", 4096),
    "num_hidden_layers": Setting("n_layers", 32),
    "num_attention_heads": Setting("n_heads", 32),
    "num_key_value_heads": Setting("n_kv_heads", None),
    "head_dim": Setting("d_head", None),
    "intermediate_size": Setting("d_ff", 11008),
    "rms_norm_eps": Setting("norm_eps", 1e-6, float),
    "tie_word_embeddings": Setting("tied_head", False, bool),
}
_ATTENTION_BIAS = {"attention_bias": Setting("attention_bias", False, bool)}
_TRAITS = {
    "block.norm": "rms",
    "block.rotary": True,
    "block.qk_norm": False,
    "block.activation": "swiglu",
    "block.post_norm": False,
    "positions": "none",
    "scales_embedding": False,
    "scales_queries": False,
    "slides_with_own_rope": False,
}
_QK_NORMS = {"mixer.q_norm": "self_attn.q_norm", "mixer.k_norm": "self_attn.k_norm"}


def _with_defaults(settings: Mapping[str, Setting], **defaults: Any) -> dict[str, Setting]:
    return {key: setting._replace(default=defaults.get(key, setting.default)) for key, setting in settings.items()}


LLAMA = Family(
    "Llama",
    "llama",
    "LlamaForCausalLM",
    settings=_SETTINGS | _ATTENTION_BIAS | {"mlp_bias": Setting("mlp_bias", False, bool)},
    fixed={"hidden_act": ("silu", "swish"), "rope_interleaved": (False,)},
    traits=_TRAITS | {"biases_qkv_alone": False, "heads_divide_width": True, "slides": False},
    body="model",
    blocks="layers",
    layers={"tokens": "embed_tokens", "final_norm": "norm"},
    block_layers={
        "mixer.norm": "input_layernorm",
        "mixer.qkv": {"q": "self_attn.q_proj", "k": "self_attn.k_proj", "v": "self_attn.v_proj"},
        "mixer.out": "self_attn.o_proj",
        "mlp.norm": "post_attention_layernorm",
        "mlp.up": {"up": "mlp.up_proj", "gate": "mlp.gate_proj"},
        "mlp.down": "mlp.down_proj",
    },
    buffers=(".rotary_emb.inv_freq",),
)

QWEN2 = dataclasses.replace(
    LLAMA,
    name="Qwen2",
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    settings=_with_defaults(
        _SETTINGS, vocab_size=151936, max_position_embeddings=32768, num_key_value_heads=32, intermediate_size=22016
    ),
    fixed={"hidden_act": ("silu", "swish"), "use_mrope": (False,)},
    traits=_TRAITS | {"block.bias": False, "qkv_bias": True, "mlp_bias": False},
    sliding="last_layers",
)

QWEN3 = dataclasses.replace(
    QWEN2,
    name="Qwen3",
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    settings=_with_defaults(QWEN2.settings, head_dim=128) | _ATTENTION_BIAS,
    traits=_TRAITS | {"block.qk_norm": True, "biases_qkv_alone": False, "mlp_bias": False},
    block_layers={**LLAMA.block_layers, **_QK_NORMS},
)

GEMMA3 = dataclasses.replace(
    LLAMA,
    name="Gemma3",
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    settings=_with_defaults(
        _SETTINGS | _ATTENTION_BIAS | {"query_pre_attn_scalar": Setting("query_scalar", 256, float)},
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
    traits={
        "block.norm": "rms",
        "block.rotary": True,
        "block.qk_norm": True,
        "block.activation": "geglu",
        "block.post_norm": True,
        "positions": "none",
        "scales_embedding": True,
        "biases_qkv_alone": False,
        "mlp_bias": False,
        "heads_divide_width": True,
        "slides_with_scaling": False,
    },
    block_layers={
        **QWEN3.block_layers,
        "mixer.post_norm": "post_attention_layernorm",
        "mlp.norm": "pre_feedforward_layernorm",
        "mlp.post_norm": "post_feedforward_layernorm",
    },
    norm_offset=1.0,
    sliding="pattern",
)

FAMILIES = (GPT2, LLAMA, QWEN2, QWEN3, GEMMA3)
