"""Which family a `ModelConfig` belongs to, whatever gin called it, and its parameters in that family's terms."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from reloom.config.model import (
    AttentionConfig,
    ConvolutionConfig,
    FeedForwardConfig,
    GroupedDeltaConfig,
    ModelConfig,
    Variant,
)
from reloom.models.families.decoder import all_but_every, with_mixers
from reloom.models.families.family import Architecture, Family, Parameters

# What few families have, and so none may have unless it says so.
_RARE = """
    joint_qk_norm gated rotates_part rotates_partly grows_queries caps_attention caps_logits multiplies convolves
    conv_bias has_delta
""".split()  # noqa: SIM905
_PLAIN = dict.fromkeys(_RARE, False) | {"pre_norm": True}
_USUAL: dict[type, dict[str, Any]] = {
    Family: _PLAIN | {"rope_kind": (None, "linear", "llama3", "yarn")},
    Architecture: _PLAIN | {"rope_kind": (None, "linear", "yarn"), "has_own_betas": False},
}
# How a refusal describes a trait's value. The others are shown as bindings.
_DESCRIPTIONS: dict[tuple[str, Any], str] = {
    ("positions", "none"): "has no table of learned positions",
    ("positions", "learned"): "has a table of positions",
    ("positions", "axial"): "has axial tables of learned positions",
    ("heads_fill_width", False): "has heads whose sizes do not add up to sizes.d_model",
    ("heads_divide_width", False): "has a sizes.n_heads that does not divide sizes.d_model",
    ("slides", True): "has a LocalBlock or sliding layers",
    ("slides", False): "has no sliding layers",
    ("slides_partly", True): "has both sliding and full layers",
    **{(f"slides_with_own_{what}", True): "has a sliding_rope_base" for what in ("rope", "base")},
    ("slides_with_scaling", True): "scales the positions of its sliding layers",
    ("scales_queries", True): "has a query_scalar",
    ("shares_heads", True): "has n_kv_heads",
    ("slides_regularly", False): "has sliding_layers that do not repeat at a fixed period",
    **{("rope_kind", k): f"has a rope_scaling of kind {k!r}" for k in ("linear", "llama3", "yarn", "longrope")},
    ("has_own_betas", True): "has a rope_scaling with its own beta_fast or beta_slow",
    ("rotates_partly", True): "has layers without rotary positions",
    ("rotates_three_in_four", False): "has rotary_layers that are not three of every four",
    ("has_regular_delta", False): "has delta_layers at no fixed period, or whose keys and values differ in size",
}
_MIXERS = ("full", "local", "convolution", "grouped_delta")
_SHORTEST_CONTEXT = 2000
_Shape = TypeVar("_Shape", Family, Architecture)


class MisfitError(Exception):
    """Why a format cannot hold a model. Its message finishes the sentence 'this model ...'."""


class _Branches(NamedTuple):
    """One of each kind. Either attention may stand in for the other."""

    full: AttentionConfig
    sliding: AttentionConfig
    mlp: FeedForwardConfig
    convolution: ConvolutionConfig | None
    delta: GroupedDeltaConfig | None


def classify(config: ModelConfig, families: Sequence[_Shape]) -> tuple[_Shape, Parameters]:
    """A family that computes what this model does, and the values of that family's gin parameters.

    It is the one that the model is named for, or else the first.
    """
    branches = _branches(config)
    parameters = _parameters(config, branches)
    traits = _traits(config, branches, parameters)

    def misfits(family: _Shape) -> list[str]:
        wanted = {**_USUAL[type(family)], **family.traits}
        return [name for name, x in wanted.items() if traits[name] not in (x if isinstance(x, tuple) else [x])]

    family = min(families, key=lambda family: (len(misfits(family)), family.name != config.name))
    if names := misfits(family):
        reasons = (_DESCRIPTIONS.get((name, traits[name]), f"has {name} = {traits[name]!r}") for name in names)
        raise MisfitError(f"{' and '.join(reasons)}, unlike {family.name}, the nearest")
    return family, parameters


def classify_for_gguf(config: ModelConfig, architectures: Sequence[Architecture]) -> tuple[Architecture, Parameters]:
    """llama.cpp has no window for most shapes. Up to the length of a long one, it is exact without."""
    try:
        return classify(config, architectures)
    except MisfitError:
        window = _branches(config).sliding.window
        if window is None or window < min(config.max_len, _SHORTEST_CONTEXT):
            raise
    full = with_mixers(config, lambda x: dataclasses.replace(x, type="full", window=None), _layers(config, "local"))
    return classify(dataclasses.replace(full, max_len=min(window, config.max_len)), architectures)


def _branches(config: ModelConfig) -> _Branches:
    if not config.blocks:
        raise MisfitError("is built of Trax's own layers")
    if config.encoder:
        raise MisfitError("has an encoder")
    if config.reversible:
        raise MisfitError("is reversible")
    found: dict[str, Any] = {}
    for block in config.blocks:
        branches: dict[str, Any] = dict(block.branches or ())
        types = [(name, branch.type) for name, branch in branches.items()]
        if types not in ([("mixer", kind), ("mlp", "feed_forward")] for kind in _MIXERS):
            raise MisfitError(f"has a {block.name}, which is not attention followed by a feed-forward layer")
        for branch in branches.values():
            if _meaning(found.setdefault(branch.type, branch)) != _meaning(branch):
                raise MisfitError(f"has a {block.name} that differs from its other blocks")
    if not {"full", "local"} & found.keys():
        raise MisfitError("has no layer of attention")
    full, sliding = found.get("full") or found["local"], found.get("local") or found["full"]
    but_for_range = dict.fromkeys(("type", "window", "rope_base", "rope_scaling"))
    if _meaning(full) | but_for_range != _meaning(sliding) | but_for_range:
        raise MisfitError("has a LocalBlock whose attention differs from its other blocks'")
    mlp = found["feed_forward"]
    norms = {(o.norm, o.norm_eps, o.post_norm) for o in (full.options, mlp.options)}
    if norms != {(config.norm, config.norm_eps, mlp.options.post_norm)}:
        raise MisfitError("has norms of several kinds")
    return _Branches(full, sliding, mlp, found.get("convolution"), found.get("grouped_delta"))


def _meaning(branch: Any) -> dict[str, Any]:
    """Its fields and options, less those that matter in training alone, and `rotary`, which is told by layer."""
    fields = vars(branch) | vars(branch.options) | {"activation": branch.options.activation or "relu"}
    unused = ["options", "dropout", "out_scale", "init_std", "zero_init", "chunk_tokens", "rotary"]
    return fields | dict.fromkeys(unused + ["activation"] * isinstance(branch, AttentionConfig))


def _parameters(config: ModelConfig, branches: _Branches) -> Parameters:
    full, sliding, mlp, convolution, delta = branches
    variant, delta_layers = full.variant or Variant(), _layers(config, "grouped_delta")
    scalar = full.scale**-2 if full.scale else full.d_head
    own = "vocab_size max_len d_model tied_head norm_eps embedding_scale logit_divisor logit_cap"
    return {
        **{name: getattr(config, name) for name in own.split()},
        "dropout": float(config.dropout),
        "n_layers": len(config.blocks),
        "n_heads": full.n_heads,
        "n_kv_heads": full.n_kv_heads or full.n_heads,
        "d_head": full.d_head,
        "d_ff": mlp.d_ff,
        "attention_bias": full.options.bias,
        "mlp_bias": mlp.options.bias,
        "query_scalar": round(scalar) if math.isclose(scalar, round(scalar)) else scalar,
        "attention_scale": full.scale or full.d_head**-0.5,
        "attention_cap": variant.soft_cap,
        "residual_scale": variant.multiplier,
        "window": sliding.window,
        "sliding_layers": _layers(config, "local"),
        "sliding_period": _period(_layers(config, "local"), len(config.blocks)),
        "rotary_layers": [layer for layer, mixer in enumerate(_mixers(config)) if mixer.options.rotary],
        "rotary_share": variant.rotary_share,
        "rope_base": full.options.rope_base,
        "rope_scaling": full.options.rope_scaling and dataclasses.asdict(full.options.rope_scaling),
        "sliding_rope_base": sliding.options.rope_base,
        "conv_layers": _layers(config, "convolution"),
        "conv_size": getattr(convolution or delta, "conv_size", 2),
        "conv_bias": convolution is not None and convolution.options.bias,
        "delta_layers": delta_layers,
        "delta_period": _period(delta_layers, len(config.blocks)),
        "delta_heads": delta.n_heads if delta else 1,
        "delta_d_head": delta.d_head if delta else 1,
        "delta_key_heads": delta.n_key_heads if delta else 1,
        "delta_d_key": delta.d_key if delta else 1,
    }


def _traits(config: ModelConfig, branches: _Branches, parameters: Parameters) -> dict[str, Any]:
    full, sliding, mlp, convolution, delta = branches
    options, variant, scaling = full.options, full.variant or Variant(), full.options.rope_scaling
    qkv_bias = options.bias if full.qkv_bias is None else full.qkv_bias
    n_layers, rotary = len(config.blocks), parameters["rotary_layers"]
    return {
        **{f"block.{name}": value for name, value in vars(options).items()},
        "block.activation": mlp.options.activation or "relu",
        "block.rotary": bool(rotary),
        **{name: getattr(variant, name) for name in ("pre_norm", "joint_qk_norm", "gated")},
        "positions": config.positions,
        "tied_head": config.tied_head,
        "joint_projections": len(config.joint_projections),
        "qkv_bias": qkv_bias,
        "mlp_bias": mlp.options.bias,
        "biases_qkv_alone": qkv_bias != options.bias,
        "scales_embedding": {1.0: False, config.d_model**0.5: True}.get(config.embedding_scale, "otherwise"),
        "scales_queries": not math.isclose(parameters["query_scalar"], full.d_head),
        "multiplies": (variant.multiplier, config.logit_divisor) != (1, 1),
        "caps_attention": variant.soft_cap is not None,
        "caps_logits": config.logit_cap is not None,
        "shares_heads": full.n_kv_heads not in (None, full.n_heads),
        "heads_fill_width": full.n_heads * full.d_head == config.d_model,
        "heads_divide_width": config.d_model % full.n_heads == 0,
        "slides": sliding.type == "local",
        "slides_partly": sliding.type != full.type,
        "slides_regularly": parameters["sliding_period"] is not None,
        "slides_with_own_base": sliding.options.rope_base != options.rope_base,
        "slides_with_own_rope": (sliding.options.rope_base, sliding.options.rope_scaling)
        != (options.rope_base, scaling),
        "slides_with_scaling": sliding.type == "local" and sliding.options.rope_scaling is not None,
        "rope_kind": scaling and scaling.kind,
        "has_own_betas": scaling is not None and (scaling.beta_fast, scaling.beta_slow) != (32, 1),
        "grows_queries": scaling is not None and scaling.query_growth != 0,
        "rotates_part": variant.rotary_share != 1,
        "rotates_partly": 0 < len(rotary) < n_layers,
        "rotates_three_in_four": rotary == all_but_every(4, n_layers),
        "convolves": convolution is not None,
        "conv_bias": parameters["conv_bias"],
        "has_delta": delta is not None,
        "has_regular_delta": bool(delta and delta.d_key == delta.d_head and parameters["delta_period"]),
    }


def _mixers(config: ModelConfig) -> list[Any]:
    return [(block.branches or ())[0][1] for block in config.blocks]


def _layers(config: ModelConfig, kind: str) -> list[int]:
    return [layer for layer, mixer in enumerate(_mixers(config)) if mixer.type == kind]


def _period(layers: Sequence[int], n_layers: int) -> int | None:
    """The n for which these are all the layers but each nth, if there is one."""
    period = next(layer for layer in range(n_layers + 1) if layer not in layers) + 1
    return period if layers == all_but_every(period, n_layers) else None
