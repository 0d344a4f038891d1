"""The gin model that Llama and its variants share: RMSNorm, rotary positions, grouped queries, a gated feed-forward."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from reloom.checks import require_above_zero, require_positive, require_share
from reloom.config.model import AttentionConfig, BlockConfig, BranchConfig, FeedForwardConfig, ModelConfig, Variant
from reloom.config.options import BlockOptions, Recompute
from reloom.config.registry import configurable
from reloom.errors import UserError
from reloom.models.blocks import head_size
from reloom.models.building import build_stacked
from reloom.models.stacked import StackedModel


def decoder(
    name: str,
    activation: str = "swiglu",
    qk_norm: bool = False,
    qkv_bias: bool | None = None,  # None is `attention_bias`.
    post_norm: bool = False,
    scales_embedding: bool = False,
    full_every: int = 1,  # How often a layer does not slide, by default.
    vary: Callable[..., ModelConfig] = lambda config: config,
) -> Callable[..., StackedModel]:
    """Registers a model with gin. These arguments are what no binding changes.

    `vary` makes any other change to its config. Its keyword-only parameters become the model's too.
    """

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
        **own: Any,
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
            unscaled = dataclasses.replace(options, rope_base=sliding_rope_base, rope_scaling=None)
            sliding = dataclasses.replace(sliding, options=unscaled)
        hidden = d_ff or -(-8 * d_model // (3 * 32)) * 32  # As many weights as an ungated one of 4 * d_model.
        mlp = FeedForwardConfig("feed_forward", hidden, dropout, dataclasses.replace(options, bias=mlp_bias), out_scale)
        slides = chosen_layers(f"{name}.sliding_layers", sliding_layers, n_layers, full_every)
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
        return build_stacked(vary(config, **own), mode)

    (*shared, _), (_, *added) = (inspect.signature(function).parameters.values() for function in (model, vary))
    model.__signature__ = inspect.Signature([*shared, *added])  # type: ignore[attr-defined]
    model.__name__ = model.__qualname__ = name
    return configurable(model)


def all_but_every(period: int, n_layers: int) -> list[int]:
    return [layer for layer in range(n_layers) if (layer + 1) % period]


def chosen_layers(setting: str, chosen: Sequence[int] | None, n_layers: int, period: int) -> Sequence[int]:
    if chosen is None:
        return all_but_every(period, n_layers)
    if not isinstance(chosen, list | tuple) or not all(layer in range(n_layers) for layer in chosen):
        raise UserError(f"{setting} = {chosen!r} is impossible. List layers from 0 to {n_layers - 1}.")
    return chosen


def with_mixers(
    config: ModelConfig, change: Callable[[Any], BranchConfig], layers: Collection[int] | None = None
) -> ModelConfig:
    """Changes the attention of `layers`, or of all."""
    blocks = list(config.blocks)
    for layer in range(len(blocks)) if layers is None else set(layers):
        (name, attention), mlp = blocks[layer].branches or ()
        blocks[layer] = dataclasses.replace(blocks[layer], branches=((name, change(attention)), mlp))
    return dataclasses.replace(config, blocks=tuple(blocks))


def with_variant(config: ModelConfig, variant: Variant) -> ModelConfig:
    def varied(branches: Any) -> Any:
        return tuple((name, dataclasses.replace(branch, variant=variant)) for name, branch in branches)

    blocks = (dataclasses.replace(block, branches=varied(block.branches)) for block in config.blocks)
    return config if variant == Variant() else dataclasses.replace(config, blocks=tuple(blocks))
