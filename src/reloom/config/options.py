"""Choices that gin makes once for a whole model: `block.*`, `recompute.*` and `lora.*`."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from reloom.checks import require_above_zero, require_choice, require_patterns, require_positive, require_share
from reloom.config.registry import configurable
from reloom.errors import UserError

ACTIVATIONS = ("relu", "gelu", "squared_relu", "swiglu", "geglu")
RECOMPUTE_POLICIES = ("none", "all", "keep_products", "offload", "disk")


class Value:
    """A frozen dataclass that is stored as JSON. A key that this release does not know is refused."""

    __pydantic_config__ = {"extra": "forbid"}  # noqa: RUF012

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(self, name, value)


@dataclasses.dataclass(frozen=True)
class RopeScaling(Value):
    """Stretches rotary wavelengths by `factor`: all of them ('linear'), or the long ones ('llama3', 'yarn').

    'longrope' has a factor for each: `long_factors` in a model set up for more than `original_max_len` tokens.
    """

    kind: str
    factor: float
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_len: int = 8192
    # YaRN keeps a wave that turns more often than the first in the original length, and stretches one below the second.
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()
    attention_factor: float | None = None  # On what is rotated. None is the kind's own.
    query_growth: float = 0.0  # Queries grow by this times the log of how many original lengths they are in.

    def __post_init__(self) -> None:
        require_choice("rope_scaling.kind", self.kind, ("linear", "llama3", "yarn", "longrope"))
        self._set(short_factors=tuple(self.short_factors), long_factors=tuple(self.long_factors))
        for name in ("factor", "low_freq_factor", "original_max_len", "beta_fast", "beta_slow"):
            require_above_zero(f"rope_scaling.{name}", getattr(self, name) or 0)
        for factor in (*self.short_factors, *self.long_factors):
            require_above_zero("each of rope_scaling's factors", factor or 0)
        require_above_zero(
            "rope_scaling.high_freq_factor less the low one", self.high_freq_factor - self.low_freq_factor
        )
        if self.attention_factor is None:
            stretch = math.log(max(self.factor, 1))
            own = {
                "yarn": 1 + 0.1 * stretch,
                "longrope": (1 + stretch / math.log(max(self.original_max_len, 2))) ** 0.5,
            }
            self._set(attention_factor=own.get(self.kind, 1.0))
        require_above_zero("rope_scaling.attention_factor", self.attention_factor)

    def factors(self, max_len: int) -> tuple[float, ...]:
        return self.long_factors if max_len > self.original_max_len else self.short_factors


@dataclasses.dataclass(frozen=True)
class BlockOptions(Value):
    """Options of every attention block: `block.*` in gin."""

    norm: str = "layer"
    activation: str | None = None  # None is the model's own: ReLU for Reformer, GELU for GPT-2.
    rotary: bool = False
    qk_norm: bool = False
    zero_init: bool = False
    bias: bool = True
    init_std: float | None = None  # None is the model's own.
    chunk_tokens: int = 4096
    norm_eps: float = 1e-5
    post_norm: bool = False
    rope_base: float = 10_000.0
    rope_scaling: RopeScaling | None = None  # Gin gives it as a dict.

    def __post_init__(self) -> None:
        require_choice("block.norm", self.norm, ("layer", "rms"))
        require_choice("block.activation", self.activation, (None, *ACTIVATIONS))
        for name in ("init_std", "norm_eps", "rope_base"):
            require_above_zero(f"block.{name}", getattr(self, name))
        require_positive("block", chunk_tokens=self.chunk_tokens)
        self._set(
            **{name: bool(getattr(self, name)) for name in ("rotary", "qk_norm", "zero_init", "bias", "post_norm")}
        )
        scaling: Any = self.rope_scaling
        if not isinstance(scaling, RopeScaling | None):
            known = [field.name for field in dataclasses.fields(RopeScaling)]
            if not (isinstance(scaling, Mapping) and {"kind", "factor"} <= scaling.keys() <= set(known)):
                raise UserError(
                    f"rope_scaling = {scaling!r} is impossible. Write a dict such as "
                    f"{{'kind': 'linear', 'factor': 2}}; its keys are {', '.join(known)}."
                )
            self._set(rope_scaling=RopeScaling(**scaling))

    def out_std(self, inputs: int, scale: float) -> float:
        """How a projection back into the residual stream starts."""
        return 0.0 if self.zero_init else scale * (self.init_std or inputs**-0.5)


@dataclasses.dataclass(frozen=True)
class Recompute(Value):
    """What the backward pass of an ordinary stack computes again instead of keeping."""

    mixer: str = "none"
    mlp: str = "none"

    def __post_init__(self) -> None:
        require_choice("recompute.mixer", self.mixer, RECOMPUTE_POLICIES)
        require_choice("recompute.mlp", self.mlp, RECOMPUTE_POLICIES)


@dataclasses.dataclass(frozen=True)
class LoRAConfig(Value):
    """Low-rank adapters (Hu et al., 2021) on the dense layers that `layers` matches. No rank means no adapters."""

    rank: int | None = None
    alpha: float = 32.0
    dropout: float = 0.0
    layers: tuple[str, ...] = ("*",)

    def __post_init__(self) -> None:
        require_positive("lora", rank=self.rank)
        require_above_zero("lora.alpha", self.alpha)
        require_share("lora.dropout", self.dropout)
        self._set(layers=require_patterns("lora.layers", self.layers, "*.mixer.*"))

    @property
    def scale(self) -> float:
        return self.alpha / (self.rank or 1)


configurable(BlockOptions, "block")
configurable(Recompute, "recompute")
configurable(LoRAConfig, "lora")
