"""GPT-2: LayerNorm, learned positions and GELU, unless `block.*` says otherwise."""

from reloom.models.families import llama
from reloom.models.families.family import Architecture, Family, Setting, WeightNames
from reloom.models.named import GPT2 as GPT2

_TRAITS = {
    "block.norm": "layer",
    "block.rotary": False,
    "block.qk_norm": False,
    "block.bias": True,
    "block.activation": "gelu",
    "block.post_norm": False,
    "positions": "learned",
    "qkv_bias": True,
    "mlp_bias": True,
    "scales_embedding": False,
    "scales_queries": False,
    "shares_heads": False,
    "heads_fill_width": True,
    "slides": False,
}
_GGUF_NAMES = llama.GGUF_NAMES.with_block_layers({"mixer.qkv": "attn_qkv", "mlp.up": "ffn_up"})

GPT2_FAMILY = Family(
    "GPT2",
    "gpt2",
    "GPT2LMHeadModel",
    traits=_TRAITS | {"block.norm_eps": 1e-5},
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
    read_more=lambda keys, parameters: {},
    write_more=lambda parameters: dict.fromkeys(("embd_pdrop", "attn_pdrop"), parameters["dropout"]),
    names=WeightNames(
        {
            "tokens": "transformer.wte",
            "positions": "transformer.wpe",
            "final_norm": "transformer.ln_f",
            "head": "lm_head",
        },
        "transformer.h.{}",
        {
            "mixer.norm": "ln_1",
            "mixer.qkv": "attn.c_attn",
            "mixer.out": "attn.c_proj",
            "mlp.norm": "ln_2",
            "mlp.up": "mlp.c_fc",
            "mlp.down": "mlp.c_proj",
        },
        transposes=False,
    ),
    buffers=(".attn.bias", ".attn.masked_bias"),
    gguf=(
        Architecture("gpt2", _TRAITS, _GGUF_NAMES),
        Architecture(
            "gptneox",
            _TRAITS | {"block.rotary": True, "positions": "none"},
            _GGUF_NAMES,
            ties_head=False,
            keys=lambda parameters: {"use_parallel_residual": False},
        ),
    ),
    is_strict=False,  # Published GPT-2s carry years of leftovers.
)
