"""The gated delta rule as a branch. Its equations are in docs/models.md."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from reloom.checks import require_positive
from reloom.config.model import DeltaConfig, GroupedDeltaConfig
from reloom.config.options import BlockOptions
from reloom.errors import UserError
from reloom.kernels import chunks, long_sequences
from reloom.kernels.delta_rule import delta_rule, next_history, short_convolution
from reloom.layers.base import Context, Specs, Weights, dense, dense_specs, norm, norm_specs
from reloom.layers.block import Branch, Cache
from reloom.layers.specs import INTO_STREAM, Spec


def _unit(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + 1e-6)


def _checked_half_lives(value: object) -> tuple[float, float]:
    match value:
        case [int() | float() as shortest, int() | float() as longest] if 0.01 <= shortest <= longest <= 1e12:
            return float(shortest), float(longest)
    raise UserError(
        f"DeltaBlock.half_lives = {value!r} is impossible. Set it to the shortest and the longest, in tokens "
        "from 0.01 to 1e12, such as (4, 4096)."
    )


class GatedDelta(Branch):
    """Each head keeps a matrix from keys to values. The cache is those, and the convolution's last inputs."""

    has_cache = True

    def __init__(
        self,
        n_heads: int,
        d_head: int,
        conv_size: int = 4,
        half_lives: Sequence[float] = (4, 4096),
        dropout: float = 0.0,
        options: BlockOptions | None = None,
        mode: str = "train",
    ) -> None:
        super().__init__(mode)
        require_positive("sizes", n_heads=n_heads, d_head=d_head)
        require_positive("DeltaBlock", conv_size=conv_size or 0)
        self._n_heads, self._d_head, self._conv_size = n_heads, d_head, conv_size
        self._n_key_heads, self._d_key = n_heads, d_head
        self._half_lives = _checked_half_lives(half_lives)
        self._dropout = dropout
        self._options = options or BlockOptions()

    def config(self) -> DeltaConfig | GroupedDeltaConfig:
        sizes = self._n_heads, self._d_head, self._conv_size
        return DeltaConfig("delta", *sizes, self._half_lives, self._dropout, self._options)

    @property
    def _channels(self) -> int:
        """Of the queries, keys and values together."""
        return 2 * self._n_key_heads * self._d_key + self._n_heads * self._d_head

    def weight_specs(self, width: int) -> Specs:
        options, heads, inner = self._options, self._n_heads, self._n_heads * self._d_head
        return {
            **norm_specs("norm", width, options.norm),
            **dense_specs("qkv", width, dict.fromkeys("qkv", inner), options.init_std, options.bias),
            "conv.filters": Spec(
                (self._conv_size, self._channels), (3 * self._conv_size) ** -0.5, axes=(None, "hidden")
            ),
            **dense_specs(
                "rates", width, {"strength": heads, "decay": heads}, options.init_std, False, ("embed", None)
            ),
            "decay.bias": Spec((heads,)),
            "decay.log_scale": Spec((heads,)),
            **norm_specs("head_norm", self._d_head, "rms"),
            **dense_specs("gate", width, inner, options.init_std, options.bias),
            **dense_specs("out", inner, width, options.out_std(inner, 1.0), options.bias, INTO_STREAM),
            **(norm_specs("post_norm", width, options.norm) if options.post_norm else {}),
        }

    def _rates(self, weights: Weights, normed: Array, context: Context) -> tuple[Array, Array]:
        """The log of each token's decay, and the strength of its write: [batch, time, heads]."""
        strength, decay = jnp.split(dense(weights, "rates", normed, context), 2, axis=-1)
        # softplus(0) is log 2, so weights of zero give exactly these half-lives. A lone head has the longest.
        half_lives = np.geomspace(*self._half_lives[::-1], self._n_heads, dtype=np.float32)
        scale = jnp.exp(weights["decay.log_scale"]) / half_lives
        return -scale * jax.nn.softplus(decay + weights["decay.bias"]), jax.nn.sigmoid(strength)

    def _read(self, weights: Weights, x: Array, context: Context, cache: Cache, lengths: Array) -> tuple[Array, Cache]:
        eps, (state, history) = self._options.norm_eps, cache
        normed = norm(weights, "norm", x, eps)
        projected = dense(weights, "qkv", normed, context)
        mixed = jax.nn.silu(short_convolution(projected, weights["conv.filters"], context.positions, history))
        keys, group = self._n_key_heads * self._d_key, self._n_heads // self._n_key_heads
        q, k, v = jnp.split(mixed, (keys, 2 * keys), axis=-1)
        q, k = (_unit(part.reshape(*x.shape[:2], -1, self._d_key)) for part in (q, k))
        if group > 1:
            q, k = jnp.repeat(q, group, axis=2), jnp.repeat(k, group, axis=2)
        v = v.reshape(*x.shape[:2], -1, self._d_head)
        inputs = q * self._d_key**-0.5, k, v, *self._rates(weights, normed, context)
        by_head = (part.swapaxes(1, 2) for part in inputs)
        heads, state = delta_rule(*by_head, state, context.positions, lengths, context.dtype)
        merged = norm(weights, "head_norm", heads, eps).swapaxes(1, 2).reshape(*x.shape[:2], -1)
        y = dense(weights, "out", merged * jax.nn.silu(dense(weights, "gate", normed, context)), context)
        y = norm(weights, "post_norm", y, eps) if self._options.post_norm else y
        return y, (state, next_history(projected, lengths, self._conv_size, history))

    def extend(self, weights: Weights, x: Array, context: Context, cache: Cache, lengths: Array) -> tuple[Array, Cache]:
        length = x.shape[1]
        if length <= long_sequences.LONG_ROW:
            return self._read(weights, x, context, cache, lengths)
        # The cache is all that one stretch needs of the last, so the wide activations never exist at full length.
        count = -(-4 * length // long_sequences.LONG_ROW)
        stretches, positions = chunks.split(x, count), chunks.split(context.positions, count)
        size = stretches.shape[2]
        counted = jnp.clip(lengths - size * jnp.arange(count)[:, None], 0, size)

        def step(cache: Cache, stretch: tuple[Array, Array, Array]) -> tuple[Cache, Array]:
            x, positions, lengths = stretch
            return self._read(weights, x, dataclasses.replace(context, positions=positions), cache, lengths)[::-1]

        cache, updates = jax.lax.scan(jax.checkpoint(step, prevent_cse=False), cache, (stretches, positions, counted))
        return chunks.join(updates, length), cache

    def extendable_span(self, capacity: int) -> int:
        return 1  # Each token overwrites the state, so the cache cannot be rewound.

    def prefill(
        self, weights: Weights, x: Array, context: Context, lengths: Array, capacity: int
    ) -> tuple[Array, Cache]:
        state = jnp.zeros((len(x), self._n_heads, self._d_key, self._d_head))
        history = jnp.zeros((len(x), self._conv_size - 1, self._channels))
        return self.extend(weights, x, context, (state, history), lengths)

    def decode(self, weights: Weights, x: Array, context: Context, cache: Cache) -> tuple[Array, Cache]:
        return self.extend(weights, x, context, cache, jnp.ones(x.shape[0], jnp.int32))

    def update(self, weights: Weights, x: Array, context: Context) -> Array:
        batch, length = x.shape[:2]
        y, _ = self.prefill(weights, x, context, jnp.full(batch, length), length)
        return context.dropout(y, self._dropout)

    def mixing_flops(self, length: int) -> int:
        """The state is read by the key, written, and read by the query."""
        return 6 * self._n_heads * self._d_key * self._d_head


class GroupedDelta(GatedDelta):
    """Qwen3.5's form. Heads share queries and keys, whose size is their own, and the weights alone set the decay."""

    def __init__(self, n_heads: int, d_head: int, n_key_heads: int, d_key: int, conv_size: int, **shared: Any) -> None:
        super().__init__(n_heads, d_head, conv_size, (1, 1), **shared)
        if n_heads % n_key_heads:
            raise UserError(f"{n_key_heads} key heads do not divide the delta rule's {n_heads} heads. Change either.")
        self._n_key_heads, self._d_key = n_key_heads, d_key

    def config(self) -> GroupedDeltaConfig:
        sizes = self._n_heads, self._d_head, self._n_key_heads, self._d_key, self._conv_size
        return GroupedDeltaConfig("grouped_delta", *sizes, self._dropout, self._options)

    def weight_specs(self, width: int) -> Specs:
        return {
            **super().weight_specs(width),
            **dense_specs("qkv", width, self._channels, self._options.init_std, self._options.bias),
            "decay.log_scale": Spec((self._n_heads,), std=2.0, mean=-4.0),  # Half-lives around 50 tokens.
        }
