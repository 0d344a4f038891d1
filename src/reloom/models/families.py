"""Llama, Qwen2, Qwen3 and Gemma 3, as configurations of Reloom's blocks.

All have RMSNorm, rotary positions, grouped-query attention and a gated feed-forward. `Llama` is the plain form.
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
from reloom.models.stacked import StackedModel


@dataclasses.dataclass(frozen=True)
class Family:
    """What no setting changes."""

    activation: str = "swiglu"
    qk_norm: bool = False
    qkv_bias: bool | None = None  # None is `attention_bias`.
    post_norm: bool = False
    scales_embedding: bool = False
    full_every: int | None = None  # If layers slide by default, how often one does not.


FAMILIES = {
    "Llama": Family(),
    "Qwen2": Family(qkv_bias=True),
    "Qwen3": Family(qk_norm=True),
    "Gemma3": Family("geglu", qk_norm=True, post_norm=True, scales_embedding=True, full_every=6),
}


def _constructor(name: str) -> Callable[..., StackedModel]:
    family = FAMILIES[name]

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
            activation=family.activation,
            rotary=True,
            qk_norm=family.qk_norm,
            bias=attention_bias,
            norm_eps=norm_eps,
            post_norm=family.post_norm,
            rope_base=rope_base,
            rope_scaling=scaling,
        )
        options = dataclasses.replace(options, init_std=options.init_std or 0.02)
        out_scale = (2 * n_layers) ** -0.5
        heads = n_heads, head_size(d_model, n_heads, d_head)
        scale = query_scalar and query_scalar**-0.5
        full = AttentionConfig("full", *heads, dropout, options, out_scale, n_kv_heads, scale, family.qkv_bias)
        sliding = dataclasses.replace(full, type="local", window=window)
        if sliding_rope_base is not None:
            own = dataclasses.replace(options, rope_base=sliding_rope_base, rope_scaling=None)
            sliding = dataclasses.replace(sliding, options=own)
        hidden = d_ff or -(-8 * d_model // (3 * 32)) * 32  # As many weights as an ungated one of 4 * d_model.
        mlp = FeedForwardConfig("feed_forward", hidden, dropout, dataclasses.replace(options, bias=mlp_bias), out_scale)
        slides = _sliding_layers(name, n_layers, sliding_layers)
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
            embedding_scale=d_model**0.5 if family.scales_embedding else 1.0,
            norm="rms",
            norm_eps=norm_eps,
            dropout=dropout,
            separate_projections=True,
            recompute=Recompute(),
        )
        return build_stacked(config, mode)

    model.__name__ = model.__qualname__ = name
    return configurable(model)


def _sliding_layers(name: str, n_layers: int, chosen: Sequence[int] | None) -> Sequence[int]:
    if chosen is None:
        period = FAMILIES[name].full_every or 1
        return [layer for layer in range(n_layers) if (layer + 1) % period]
    if not isinstance(chosen, list | tuple) or not all(layer in range(n_layers) for layer in chosen):
        raise UserError(f"{name}.sliding_layers = {chosen!r} is impossible. List layers from 0 to {n_layers - 1}.")
    return chosen


Llama, Qwen2, Qwen3, Gemma3 = map(_constructor, FAMILIES)
