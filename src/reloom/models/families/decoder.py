"""What Llama and its variants share: a gin model, and config.json's keys for rotary positions and sliding layers.

All have RMSNorm, rotary positions, grouped-query attention and a gated feed-forward. Each key has an older and a newer
spelling. Both are read, and the older is written, which every release of `transformers` reads, and other programs too.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from reloom.checks import require_above_zero, require_positive, require_share
from reloom.config.model import AttentionConfig, BlockConfig, FeedForwardConfig, ModelConfig
from reloom.config.options import BlockOptions, Recompute
from reloom.config.registry import configurable
from reloom.errors import UserError
from reloom.models.blocks import head_size
from reloom.models.building import build_stacked
from reloom.models.families.family import ConfigKeys, Parameters
from reloom.models.stacked import StackedModel

FULL, SLIDING = "full_attention", "sliding_attention"
# For each kind of scaling, its keys and the fields of `RopeScaling`.
_SCALINGS: dict[str, dict[str, str]] = {
    "default": {},
    "linear": {"factor": "factor"},
    "llama3": {
        "factor": "factor",
        "low_freq_factor": "low_freq_factor",
        "high_freq_factor": "high_freq_factor",
        "original_max_position_embeddings": "original_max_len",
    },
}


def decoder(
    name: str,
    activation: str = "swiglu",
    qk_norm: bool = False,
    qkv_bias: bool | None = None,  # None is `attention_bias`.
    post_norm: bool = False,
    scales_embedding: bool = False,
    full_every: int = 1,  # How often a layer does not slide, by default.
) -> Callable[..., StackedModel]:
    """Registers a model with gin. These arguments are what no binding changes."""

    def model(
        vocab_size: int,
        max_len: int = 2048,
        d_model: int = 256,
        n_layers: int = 4,
        n_heads: int = 4,
        n_kv_heads: int | None = None,
        d_head: int | None = None,
        d_ff: int | None = None,
        tied_head: bool = True,
        norm_eps: float = 1e-6,
        attention_bias: bool = False,
        mlp_bias: bool = False,
        query_scalar: float | None = None,
        rope_base: float = 10_000.0,
        rope_scaling: Mapping[str, Any] | None = None,
        window: int = 512,
        sliding_layers: Sequence[int] | None = None,
        sliding_rope_base: float | None = None,
        dropout: float = 0.0,
        mode: str = "train",
    ) -> StackedModel:
        """`sliding_layers` see `window` tokens. With `sliding_rope_base`, they use that base, and no scaling."""
        require_positive(name, max_len=max_len, n_layers=n_layers, n_kv_heads=n_kv_heads, d_ff=d_ff, window=window)
        require_above_zero(f"{name}.query_scalar", query_scalar)
        require_share("sizes.dropout", dropout)
        scaling: Any = rope_scaling
        # The options left out, which say how weights start and how work is chunked, come from `block.*`.
        options = BlockOptions(
            norm="rms",
            activation=activation,
            rotary=True,
            qk_norm=qk_norm,
            bias=attention_bias,
            norm_eps=norm_eps,
            post_norm=post_norm,
            rope_base=rope_base,
            rope_scaling=scaling,
        )
        options = dataclasses.replace(options, init_std=options.init_std or 0.02)
        out_scale = (2 * n_layers) ** -0.5
        heads = n_heads, head_size(d_model, n_heads, d_head)
        scale = query_scalar and query_scalar**-0.5
        full = AttentionConfig("full", *heads, dropout, options, out_scale, n_kv_heads, scale, qkv_bias)
        sliding = dataclasses.replace(full, type="local", window=window)
        if sliding_rope_base is not None:
            own = dataclasses.replace(options, rope_base=sliding_rope_base, rope_scaling=None)
            sliding = dataclasses.replace(sliding, options=own)
        hidden = d_ff or -(-8 * d_model // (3 * 32)) * 32  # As many weights as an ungated one of 4 * d_model.
        mlp = FeedForwardConfig("feed_forward", hidden, dropout, dataclasses.replace(options, bias=mlp_bias), out_scale)
        slides = _sliding_layers(name, n_layers, sliding_layers, full_every)
        config = ModelConfig(
            name,
            vocab_size,
            max_len,
            d_model,
            tuple(
                BlockConfig(f"{name}Block", (("mixer", sliding if layer in slides else full), ("mlp", mlp)))
                for layer in range(n_layers)
            ),
            tied_head=bool(tied_head),
            embedding_scale=d_model**0.5 if scales_embedding else 1.0,
            norm="rms",
            norm_eps=norm_eps,
            dropout=dropout,
            separate_projections=True,
            recompute=Recompute(),
        )
        return build_stacked(config, mode)

    model.__name__ = model.__qualname__ = name
    return configurable(model)


def _sliding_layers(name: str, n_layers: int, chosen: Sequence[int] | None, full_every: int) -> Sequence[int]:
    if chosen is None:
        return [layer for layer in range(n_layers) if (layer + 1) % full_every]
    if not isinstance(chosen, list | tuple) or not all(layer in range(n_layers) for layer in chosen):
        raise UserError(f"{name}.sliding_layers = {chosen!r} is impossible. List layers from 0 to {n_layers - 1}.")
    return chosen


def read_rope(
    keys: ConfigKeys, max_len: int, rope: Mapping[str, Any] | None = None, base: float | None = None
) -> Parameters:
    """`rope` and `base` stand in for the usual keys, where each kind of layer has its own."""
    keys.require("partial_rotary_factor", (1.0,))
    older, newer = (keys.get(key, {}, dict) for key in ("rope_scaling", "rope_parameters"))
    own = ConfigKeys(older or newer if rope is None else rope, f"the RoPE scaling in {keys.where}")
    own.require("partial_rotary_factor", (1.0,))
    older_kind = own.require("type", tuple(_SCALINGS))
    kind = own.require("rope_type", tuple(dict.fromkeys((older_kind, *_SCALINGS))))
    defaults = {"original_max_position_embeddings": max_len}
    scaling = {ours: own.get(key, defaults.get(key), float) for key, ours in _SCALINGS[kind].items()}
    if absent := [key for key, ours in _SCALINGS[kind].items() if scaling[ours] is None]:
        raise own.unsupported(absent[0], f"{kind} scaling needs a number")
    theta = own.get("rope_theta", keys.get("rope_theta", 1e4, float) if base is None else base, float)
    own.require_all_read()
    return {"rope_base": float(theta), "rope_scaling": {"kind": kind, **scaling} if scaling else None}


def write_rope(parameters: Parameters) -> dict[str, Any]:
    config: dict[str, Any] = {"rope_theta": float(parameters["rope_base"])}
    if scaling := parameters["rope_scaling"]:
        fields = {key: scaling[ours] for key, ours in _SCALINGS[scaling["kind"]].items()}
        floats = {key: float(value) for key, value in fields.items() if key.endswith("factor")}
        config["rope_scaling"] = {"rope_type": scaling["kind"], **fields, **floats}
    return config


def read_window(keys: ConfigKeys) -> int | None:
    return None if keys.is_null("sliding_window") else keys.get("sliding_window", 4096, int)


def read_sliding(keys: ConfigKeys, window: int | None, slides: Sequence[bool]) -> Parameters:
    """`slides` is what the older keys say of each layer."""
    types = keys.get("layer_types", [SLIDING if slide else FULL for slide in slides], list)
    if len(types) != len(slides) or any(kind not in (FULL, SLIDING) for kind in types):
        raise keys.unsupported("layer_types", f"Reloom needs {FULL} or {SLIDING} for each of {len(slides)} layers")
    sliding = [layer for layer, kind in enumerate(types) if kind == SLIDING]
    if sliding and not window:
        raise keys.unsupported("layer_types", "no sliding_window is in use")
    return {"sliding_layers": sliding} | ({"window": window} if sliding else {})


def write_sliding(parameters: Parameters) -> dict[str, Any]:
    sliding = parameters["sliding_layers"]
    types = [SLIDING if layer in sliding else FULL for layer in range(parameters["n_layers"])]
    return {"layer_types": types} | ({"sliding_window": parameters["window"]} if sliding else {})
