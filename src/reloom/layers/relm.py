"""The layers of ReLM. Their equations are in docs/models.md."""

import jax
import jax.numpy as jnp
from jax import Array

from reloom.checks import require_choice, require_positive
from reloom.config.model import LoConfig, LoUConfig
from reloom.config.registry import configurable
from reloom.kernels.long_sequences import map_if_long
from reloom.kernels.recurrence import gated_average
from reloom.layers.base import (
    Context,
    NamedLayer,
    Specs,
    Weights,
    dense,
    dense_specs,
    norm,
    norm_specs,
    prefixed,
    scope,
)
from reloom.layers.block import Branch, Cache, TokenwiseBranch
from reloom.layers.feed_forward import swiglu
from reloom.layers.specs import INTO_STREAM


@configurable
class SwiGLU(NamedLayer):
    def __init__(self, d_hidden: int | None = None) -> None:
        super().__init__()
        require_positive("SwiGLU", d_hidden=d_hidden)
        self._d_hidden = d_hidden

    @property
    def d_hidden(self) -> int | None:
        return self._d_hidden

    def weight_specs(self, width: int) -> Specs:
        hidden = self._d_hidden or width
        return dense_specs("up", width, 2 * hidden) | dense_specs("down", hidden, width, axes=INTO_STREAM)

    def apply(self, weights: Weights, x: Array, context: Context) -> Array:
        return dense(weights, "down", swiglu(dense(weights, "up", x, context)), context)


@configurable
class LoU(Branch):
    """A gated running average in place of attention. `gate='raw', wiring='published'` is its first form."""

    has_cache = True

    def __init__(
        self,
        gate: str = "sigmoid",
        wiring: str = "residual",
        dropout: float = 0.0,
        mode: str = "train",
        swiglu: SwiGLU | None = None,
    ) -> None:
        super().__init__(mode)
        require_choice("LoU.gate", gate, ("sigmoid", "raw"))
        require_choice("LoU.wiring", wiring, ("residual", "published"))
        self._gate, self._wiring, self._dropout = gate, wiring, dropout
        self._swiglu = swiglu or SwiGLU()

    def config(self) -> LoUConfig:
        return LoUConfig("lou", self._gate, self._wiring, self._swiglu.d_hidden, self._dropout)

    @property
    def residual(self) -> bool:  # type: ignore[override]
        return self._wiring == "residual"

    def weight_specs(self, width: int) -> Specs:
        return {
            **norm_specs("norm", width),
            **dense_specs("qkv", width, 3 * width),
            **dense_specs("gate", width, 1),
            **norm_specs("mixed_norm", width),
            **prefixed("swiglu", self._swiglu.weight_specs(width)),
        }

    def _run(self, weights: Weights, x: Array, context: Context, previous: Array | None = None) -> tuple[Array, Array]:
        """The update and the states: of whole sequences, or of tokens that follow the state `previous`."""
        normed = norm(weights, "norm", x)
        q, k, v = jnp.split(dense(weights, "qkv", normed, context), 3, axis=-1)
        signal = (jnp.tanh(q) + 1) * (jnp.tanh(k) + 1) / 4
        gate = jnp.sum(normed * weights["gate.kernel"][:, 0], -1) + weights["gate.bias"]
        if self._gate == "sigmoid":
            gate = jax.nn.sigmoid(gate)
        if previous is None:
            states = gated_average(gate, signal, context.positions)
        elif x.shape[1] == 1:
            states = gate[..., None] * signal + (1 - gate[..., None]) * previous
        else:  # The state goes in front, as an example's first token.
            gate, positions = (jnp.pad(values, ((0, 0), (1, 0))) for values in (gate, context.positions))
            states = gated_average(gate, jnp.concatenate([previous, signal], axis=1), positions)[:, 1:]

        def finish(weights: Weights, mixed: Array) -> Array:
            return self._swiglu.apply(scope(weights, "swiglu"), norm(weights, "mixed_norm", mixed), context)

        update = map_if_long(finish, weights, v * states + (normed if self.residual else x))
        return context.dropout(update, self._dropout), states

    def update(self, weights: Weights, x: Array, context: Context) -> Array:
        return self._run(weights, x, context)[0]

    def prefill(
        self, weights: Weights, x: Array, context: Context, lengths: Array, capacity: int
    ) -> tuple[Array, Cache]:
        update, states = self._run(weights, x, context)
        return update, jnp.take_along_axis(states, lengths[:, None, None] - 1, axis=1)

    def decode(self, weights: Weights, x: Array, context: Context, cache: Cache) -> tuple[Array, Cache]:
        return self._run(weights, x, context, cache)

    def extendable_span(self, capacity: int) -> int:
        return int(type(self) is LoU)  # Each token overwrites the state. A subclass may mix its own way.

    def extend(self, weights: Weights, x: Array, context: Context, cache: Cache, lengths: Array) -> tuple[Array, Cache]:
        update, states = self._run(weights, x, context, cache)
        return update, jnp.take_along_axis(states, lengths[:, None, None] - 1, axis=1)


@configurable
class Lo(TokenwiseBranch):
    """A narrow feed-forward branch, normalised on its way out."""

    def __init__(self, d_hidden: int = 64, dropout: float = 0.0, mode: str = "train") -> None:
        super().__init__(dropout, mode=mode)
        require_positive("Lo", d_hidden=d_hidden)
        self._d_hidden = d_hidden

    def config(self) -> LoConfig:
        return LoConfig("lo", self._d_hidden, self._dropout)

    def weight_specs(self, width: int) -> Specs:
        return {
            **dense_specs("up", width, self._d_hidden),
            **dense_specs("down", self._d_hidden, width, axes=INTO_STREAM),
            **norm_specs("norm", width),
        }

    def transform(self, weights: Weights, x: Array, context: Context) -> Array:
        hidden = jax.nn.silu(dense(weights, "up", x, context))
        return norm(weights, "norm", dense(weights, "down", hidden, context))
