"""Which family a `ModelConfig` belongs to, whatever gin called it, and its parameters in that family's terms."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeVar

from reloom.config.model import AttentionConfig, FeedForwardConfig, ModelConfig
from reloom.models.families.family import Architecture, Family, Parameters

# How a refusal describes a trait that is the opposite of a family's. The others are shown as bindings.
_OPPOSITES = {
    ("positions", "learned"): "has no table of learned positions",
    ("positions", "none"): "has a table of positions",
    ("heads_fill_width", True): "has heads whose sizes do not add up to sizes.d_model",
    ("heads_divide_width", True): "has a sizes.n_heads that does not divide sizes.d_model",
    ("slides", False): "has a LocalBlock or sliding layers",
    ("slides_with_own_rope", False): "has a sliding_rope_base",
    ("slides_with_scaling", False): "scales the positions of its sliding layers",
    ("scales_queries", False): "has a query_scalar",
    ("shares_heads", False): "has n_kv_heads",
    ("slides_regularly", True): "has sliding_layers that do not repeat at a fixed period",
    ("scales_by_wavelength", False): "has a rope_scaling of kind 'llama3'",
}
_Shape = TypeVar("_Shape", Family, Architecture)


class MisfitError(Exception):
    """Why a format cannot hold a model. Its message finishes the sentence 'this model ...'."""


def classify(config: ModelConfig, families: Sequence[_Shape]) -> tuple[_Shape, Parameters]:
    """The first family that computes what this model does, and the values of that family's gin parameters."""
    full, sliding, mlp = _branches(config)
    traits = _traits(config, full, sliding, mlp)
    misfits = [[name for name, value in family.traits.items() if traits[name] != value] for family in families]
    family, names = min(zip(families, misfits, strict=True), key=lambda pair: len(pair[1]))
    if names:
        reasons = (_OPPOSITES.get((n, family.traits[n]), f"has {n} = {traits[n]!r}") for n in names)
        raise MisfitError(f"{' and '.join(reasons)}, unlike {family.name}, the nearest")
    return family, _parameters(config, full, sliding, mlp)


def sliding_period(sliding_layers: Sequence[int], n_layers: int) -> int | None:
    """The n for which every layer slides but each nth, if there is one."""
    period = next(layer for layer in range(n_layers + 1) if layer not in sliding_layers) + 1
    return period if list(sliding_layers) == [layer for layer in range(n_layers) if (layer + 1) % period] else None


def _branches(config: ModelConfig) -> tuple[AttentionConfig, AttentionConfig, FeedForwardConfig]:
    """The attention of full layers, that of sliding layers, and the feed-forward. Either attention may stand in."""
    if not config.blocks:
        raise MisfitError("is built of Trax's own layers")
    if config.encoder:
        raise MisfitError("has an encoder")
    if config.reversible:
        raise MisfitError("is reversible")
    found: dict[str, Any] = {}
    for block in config.blocks:
        branches = dict(block.branches or ())
        types: list[tuple[str, str]] = [(name, branch.type) for name, branch in branches.items()]
        if types not in ([("mixer", kind), ("mlp", "feed_forward")] for kind in ("full", "local")):
            raise MisfitError(f"has a {block.name}, which is not attention followed by a feed-forward layer")
        for branch in branches.values():
            if _meaning(found.setdefault(branch.type, branch)) != _meaning(branch):
                raise MisfitError(f"has a {block.name} that differs from its other blocks")
    full, sliding = found.get("full") or found["local"], found.get("local") or found["full"]
    but_for_range = dict.fromkeys(("type", "window", "rope_base", "rope_scaling"))
    if _meaning(full) | but_for_range != _meaning(sliding) | but_for_range:
        raise MisfitError("has a LocalBlock whose attention differs from its other blocks'")
    mlp = found["feed_forward"]
    norms = {(o.norm, o.norm_eps, o.post_norm) for o in (full.options, mlp.options)}
    if norms != {(config.norm, config.norm_eps, mlp.options.post_norm)}:
        raise MisfitError("has norms of several kinds")
    return full, sliding, mlp


def _meaning(branch: Any) -> dict[str, Any]:
    """Its fields and options, less those that matter in training alone."""
    fields = vars(branch) | vars(branch.options) | {"activation": branch.options.activation or "relu"}
    unused = ["options", "dropout", "out_scale", "init_std", "zero_init", "chunk_tokens"]
    return fields | dict.fromkeys(unused + ["activation"] * isinstance(branch, AttentionConfig))


def _traits(
    config: ModelConfig, full: AttentionConfig, sliding: AttentionConfig, mlp: FeedForwardConfig
) -> dict[str, Any]:
    options = full.options
    qkv_bias = options.bias if full.qkv_bias is None else full.qkv_bias
    scales = {1.0: False, config.d_model**0.5: True}
    return {
        **{f"block.{name}": value for name, value in vars(options).items()},
        "block.activation": mlp.options.activation or "relu",
        "positions": config.positions,
        "qkv_bias": qkv_bias,
        "mlp_bias": mlp.options.bias,
        "biases_qkv_alone": qkv_bias != options.bias,
        "scales_embedding": scales.get(config.embedding_scale, config.embedding_scale),
        "scales_queries": not math.isclose(_query_scalar(full), full.d_head),
        "shares_heads": full.n_kv_heads not in (None, full.n_heads),
        "heads_fill_width": full.n_heads * full.d_head == config.d_model,
        "heads_divide_width": config.d_model % full.n_heads == 0,
        "slides": sliding.type == "local",
        "slides_with_own_rope": _rope(sliding) != _rope(full),
        "slides_with_scaling": sliding.type == "local" and sliding.options.rope_scaling is not None,
        "slides_regularly": sliding_period(_sliding_layers(config), len(config.blocks)) is not None,
        "scales_by_wavelength": options.rope_scaling is not None and options.rope_scaling.kind == "llama3",
    }


def _parameters(
    config: ModelConfig, full: AttentionConfig, sliding: AttentionConfig, mlp: FeedForwardConfig
) -> Parameters:
    return {
        **{name: getattr(config, name) for name in ("vocab_size", "max_len", "d_model", "tied_head", "norm_eps")},
        "dropout": float(config.dropout),
        "n_layers": len(config.blocks),
        "n_heads": full.n_heads,
        "n_kv_heads": full.n_kv_heads or full.n_heads,
        "d_head": full.d_head,
        "d_ff": mlp.d_ff,
        "attention_bias": full.options.bias,
        "mlp_bias": mlp.options.bias,
        "query_scalar": _query_scalar(full),
        "window": sliding.window,
        "sliding_layers": _sliding_layers(config),
        "rope_base": full.options.rope_base,
        "rope_scaling": full.options.rope_scaling and dataclasses.asdict(full.options.rope_scaling),
        "sliding_rope_base": sliding.options.rope_base,
    }


def _sliding_layers(config: ModelConfig) -> list[int]:
    return [layer for layer, block in enumerate(config.blocks) if (block.branches or ())[0][1].type == "local"]


def _rope(attention: AttentionConfig) -> tuple[Any, ...]:
    return attention.options.rope_base, attention.options.rope_scaling


def _query_scalar(attention: AttentionConfig) -> float:
    scalar = attention.scale**-2 if attention.scale else attention.d_head
    return round(scalar) if math.isclose(scalar, round(scalar)) else scalar
