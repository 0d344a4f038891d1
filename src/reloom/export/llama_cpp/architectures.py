"""The shapes of model that llama.cpp computes exactly, and the keys that describe one."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from reloom.convert import families
from reloom.convert.traits import sliding_period


@dataclasses.dataclass(frozen=True)
class Architecture:
    name: str  # llama.cpp's.
    traits: Mapping[str, Any]  # As in a `Family`.
    interleaves: bool = False  # Whether RoPE pairs neighbours, where Reloom pairs the halves of a head.
    fuses_qkv: bool = False
    ties_head: bool = True  # Whether the embedding can stand in for the head.


def _without(traits: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in traits.items() if name not in names}


_GPT2 = _without(families.GPT2.traits, "block.norm_eps")
# Where queries have a tensor of their own, their scale goes into it.
_LLAMA = _without(families.LLAMA.traits, "scales_queries", "biases_qkv_alone", "heads_divide_width")
_NO_BIAS = {"block.bias": False, "mlp_bias": False}
_PLAIN_ROPE = {"scales_by_wavelength": False}

ARCHITECTURES = (
    Architecture("gpt2", _GPT2, fuses_qkv=True),
    Architecture(
        "gptneox", _GPT2 | _PLAIN_ROPE | {"block.rotary": True, "positions": "none"}, fuses_qkv=True, ties_head=False
    ),
    # A Qwen2 that misses this row is a Llama with biases.
    Architecture("qwen2", _LLAMA | _NO_BIAS | _PLAIN_ROPE | {"qkv_bias": True, "heads_fill_width": True}),
    Architecture("llama", _LLAMA, interleaves=True),
    Architecture("qwen3", _LLAMA | _NO_BIAS | _PLAIN_ROPE | {"block.qk_norm": True}),
    Architecture("arcee", _LLAMA | _NO_BIAS | {"block.activation": "squared_relu"}, interleaves=True),
    Architecture(
        "gemma3",
        _without(families.GEMMA3.traits, "biases_qkv_alone", "heads_divide_width")
        | _NO_BIAS
        | _PLAIN_ROPE
        | {"slides_regularly": True},
    ),
)


def model_keys(architecture: Architecture, settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` are those of `traits.classify`. Several of these keys would default silently."""
    epsilon = "layer_norm_rms_epsilon" if architecture.traits["block.norm"] == "rms" else "layer_norm_epsilon"
    keys = {
        "context_length": settings["max_len"],
        "embedding_length": settings["d_model"],
        "block_count": settings["n_layers"],
        "feed_forward_length": settings["d_ff"],
        "attention.head_count": settings["n_heads"],
        "attention.head_count_kv": settings["n_kv_heads"],
        "attention.key_length": settings["d_head"],
        "attention.value_length": settings["d_head"],
        f"attention.{epsilon}": float(settings["norm_eps"]),
    }
    if architecture.traits["block.rotary"]:
        keys |= {"rope.dimension_count": settings["d_head"], "rope.freq_base": float(settings["rope_base"])}
        if (scaling := settings["rope_scaling"]) and scaling["kind"] == "linear":
            keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(scaling["factor"])}
    if settings["sliding_layers"]:
        keys |= {
            "attention.sliding_window": settings["window"],
            "attention.sliding_window_pattern": sliding_period(settings["sliding_layers"], settings["n_layers"]),
            "rope.freq_base_swa": float(settings["sliding_rope_base"]),
        }
    if architecture.name == "gptneox":
        keys["use_parallel_residual"] = False
    return {f"{architecture.name}.{key}": value for key, value in keys.items()}
