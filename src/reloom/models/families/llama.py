"""Llama, the plain form of the decoder. SmolLM2 is one. Its variants start from these tables."""

from reloom.models.families.decoder import decoder
from reloom.models.families.family import Architecture, Family, Setting, WeightNames
from reloom.models.families.keys import read_rope, write_rope

Llama = decoder("Llama")

SETTINGS = {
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
ATTENTION_BIAS = {"attention_bias": Setting("attention_bias", False, bool)}
MLP_BIAS = {"mlp_bias": Setting("mlp_bias", False, bool)}
SILU = {"hidden_act": ("silu", "swish")}
NO_BIAS = {"block.bias": False, "qkv_bias": False, "mlp_bias": False}
_DECODER = {
    "block.norm": "rms",
    "block.rotary": True,
    "block.qk_norm": False,
    "block.activation": "swiglu",
    "block.post_norm": False,
    "positions": "none",
    "scales_embedding": False,
    "slides_with_own_rope": False,
}
TRAITS = _DECODER | {"scales_queries": False}
HUB_NAMES = WeightNames(
    {"tokens": "model.embed_tokens", "final_norm": "model.norm", "head": "lm_head"},
    "model.layers.{}",
    {
        "mixer.norm": "input_layernorm",
        "mixer.qkv": {"q": "self_attn.q_proj", "k": "self_attn.k_proj", "v": "self_attn.v_proj"},
        "mixer.q_norm": "self_attn.q_norm",
        "mixer.k_norm": "self_attn.k_norm",
        "mixer.out": "self_attn.o_proj",
        "mlp.norm": "post_attention_layernorm",
        "mlp.up": {"up": "mlp.up_proj", "gate": "mlp.gate_proj"},
        "mlp.down": "mlp.down_proj",
    },
)

# Queries have a tensor of their own in a GGUF file, so any scale can go into it.
GGUF_TRAITS = _DECODER | {"slides": False}
ANY_FREQUENCIES = {"rope_kind": (None, "linear", "llama3", "yarn")}  # Where llama.cpp reads a table of them.
GGUF_NAMES = WeightNames(
    {"tokens": "token_embd", "positions": "position_embd", "final_norm": "output_norm", "head": "output"},
    "blk.{}",
    {
        "mixer.norm": "attn_norm",
        "mixer.qkv": {"q": "attn_q", "k": "attn_k", "v": "attn_v"},
        "mixer.q_norm": "attn_q_norm",
        "mixer.k_norm": "attn_k_norm",
        "mixer.out": "attn_output",
        "mlp.norm": "ffn_norm",
        "mlp.up": {"up": "ffn_up", "gate": "ffn_gate"},
        "mlp.down": "ffn_down",
    },
    filter_axes=(),
)

LLAMA = Family(
    "Llama",
    "llama",
    "LlamaForCausalLM",
    traits=TRAITS | {"biases_qkv_alone": False, "heads_divide_width": True, "slides": False},
    settings=SETTINGS | ATTENTION_BIAS | MLP_BIAS,
    fixed=SILU | {"rope_interleaved": (False,)},
    read_more=lambda keys, parameters: read_rope(keys, parameters["max_len"]),
    write_more=write_rope,
    names=HUB_NAMES,
    gguf=(
        Architecture("llama", GGUF_TRAITS | ANY_FREQUENCIES, GGUF_NAMES, interleaves=True),
        Architecture(
            "arcee",
            GGUF_TRAITS | ANY_FREQUENCIES | NO_BIAS | {"block.activation": "squared_relu"},
            GGUF_NAMES.with_block_layers({"mlp.up": "ffn_up"}),
            interleaves=True,
        ),
    ),
)
