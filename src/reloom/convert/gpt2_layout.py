"""What Hugging Face calls the weights of a GPT-2. Its `Conv1D` kernels are [in, out], as ours are."""

EMBEDDING, HEAD = "tokens.embedding", "head.kernel"
BODY_PREFIX = "transformer."
HUB_HEAD = "lm_head.weight"  # The one kernel that is [out, in].

_BLOCK_LAYERS = {
    "mixer.norm": "ln_1",
    "mixer.qkv": "attn.c_attn",
    "mixer.out": "attn.c_proj",
    "mlp.norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}


def hub_names(n_layers: int) -> dict[str, str]:
    """Our name for each weight of the body, and theirs, without `BODY_PREFIX`."""
    layers = {
        f"blocks.{i}.{ours}": f"h.{i}.{theirs}" for i in range(n_layers) for ours, theirs in _BLOCK_LAYERS.items()
    }
    names = {EMBEDDING: "wte.weight", "positions.embedding": "wpe.weight"}
    for ours, theirs in {**layers, "final_norm": "ln_f"}.items():
        names[f"{ours}.{'scale' if ours.endswith('norm') else 'kernel'}"] = f"{theirs}.weight"
        names[f"{ours}.bias"] = f"{theirs}.bias"
    return names
