"""Trax layers whose weights have names."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from reloom.compat import tl
from reloom.kernels.dropout import dropout, mix
from reloom.kernels.norm import normalise
from reloom.layers.specs import FROM_STREAM, Axes, Spec, Specs, name_hash
from reloom.layers.swap import Swap
from reloom.layers.weights import MATMUL, project

Weights = Mapping[str, Array]  # But a kernel that `dense` reads may be in any form of layers/weights.py.


def scope(weights: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The entries under `prefix`, without it."""
    return {name[len(prefix) + 1 :]: value for name, value in weights.items() if name.startswith(f"{prefix}.")}


def prefixed(prefix: str, entries: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}.{name}": value for name, value in entries.items()}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Context:
    """What a layer knows besides its input."""

    # [batch, time]. They restart at 0 with each packed example, which is all that keeps examples apart.
    positions: Array
    # A uint32 that is new each training step, and None outside training.
    seed: Array | None = None
    # Tells the micro-batches of a step apart, for dropout alone.
    micro_batch: Array | int = 0
    # For cross-attention: the encoder's output, and the first and last place in it that each token may read.
    memory: tuple[Array, Array, Array] | None = None
    # [batch, time]. The ids that the model read, for a branch that hashes them.
    tokens: Array | None = None
    # [batch, time, answers]. Where answers share a prompt, as in kernels/branching.py. Only full attention reads it.
    branches: Array | None = None
    # The type of matmuls' operands.
    dtype: DTypeLike = dataclasses.field(default=jnp.float32, metadata={"static": True})
    # The most tokens that the model is set up for, which chooses the factors of LongRoPE.
    max_len: int = dataclasses.field(default=0, metadata={"static": True})
    # Into how many parts the batch is cut across devices, so that chunk sizes hold for each device.
    shards: int = dataclasses.field(default=1, metadata={"static": True})
    # Whether the head skips tokens that are not scored. That costs a little where all are.
    scored_only: bool = dataclasses.field(default=False, metadata={"static": True})
    # Whether layers run as a loop outside training even if their weights are not stacked.
    looped: bool = dataclasses.field(default=False, metadata={"static": True})
    # A reversible stack whose activations take at most this many bytes keeps them, and so runs forward only once.
    activation_budget: float = dataclasses.field(default=0, metadata={"static": True})
    # Where the policy 'disk' keeps activations. Only a training step has one; without it the policy is 'all'.
    swap: Swap | None = dataclasses.field(default=None, metadata={"static": True})
    # `run.attention_kernel`, while training. Generation and exports keep the portable kernel, which runs anywhere.
    attention_kernel: str = dataclasses.field(default="portable", metadata={"static": True})

    @classmethod
    def whole_rows(cls, x: Array, seed: Array | None = None) -> "Context":
        return cls(jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2]), seed)

    @property
    def starts(self) -> Array:
        """The place in its sequence where each token's example starts."""
        return jnp.arange(self.positions.shape[1]) - self.positions

    @property
    def dropout_seed(self) -> Array | None:
        return None if self.seed is None else mix(self.seed, self.micro_batch)

    def at(self, positions: Array) -> "Context":
        return dataclasses.replace(self, positions=positions)

    def within(self, name: str) -> "Context":
        """The same context, with randomness of its own."""
        return self.salted(jnp.uint32(name_hash(name))) if self.seed is not None else self

    def salted(self, salt: Array) -> "Context":
        return self if self.seed is None else dataclasses.replace(self, seed=mix(self.seed, salt))

    def dropout(self, x: Array, rate: float) -> Array:
        return dropout(x, rate, self.within("dropout").dropout_seed) if rate else x


class NamedLayer(tl.Layer):
    """A Trax layer made of two pure functions, `weight_specs` and `apply`. Its weights are one flat dict.

    In a plain `tl.Serial` each sequence is one example, and `mode` says whether dropout is on.
    """

    def __init__(self, mode: str = "train", parts: tuple["NamedLayer", ...] = (), name: str | None = None) -> None:
        super().__init__(name=name, sublayers_to_print=parts)
        self._mode = mode

    def weight_specs(self, width: int) -> Specs:
        return {}

    def apply(self, weights: Weights, x: Array, context: Context) -> Array:
        raise NotImplementedError

    def init_weights_and_state(self, input_signature: Any) -> None:
        # Trax flattens a dict in insertion order and JAX in sorted order, so the two must be the same.
        specs = sorted(self.weight_specs(input_signature.shape[-1]).items())
        self.weights = {name: spec.sample(jax.random.fold_in(self.rng, name_hash(name))) for name, spec in specs}

    def forward(self, x: Array) -> Array:
        seed = jax.random.bits(self.rng, dtype=jnp.uint32) if self._mode == "train" else None
        return self.apply(self.weights or {}, jnp.asarray(x), Context.whole_rows(x, seed))


def dense_specs(
    name: str,
    inputs: int,
    outputs: int | Mapping[str, int],
    std: float | None = None,
    bias: bool = True,
    axes: Axes = FROM_STREAM,
) -> Specs:
    """By default the kernel keeps its input's scale. `outputs` may name several projections, to fuse them."""
    parts = tuple(outputs.items()) if isinstance(outputs, Mapping) else (("", outputs),)
    shape = inputs, sum(width for _, width in parts)
    std = inputs**-0.5 if std is None else std
    specs = {f"{name}.kernel": Spec(shape, std, role="matrix" if min(shape) > 1 else "other", axes=axes, parts=parts)}
    return {**specs, f"{name}.bias": Spec(shape[1:], role="vector")} if bias else specs


def dense(weights: Weights, name: str, x: Array, context: Context) -> Array:
    y = project(x, weights[f"{name}.kernel"], context.dtype, weights.get(f"{name}.bias"))
    return checkpoint_name(y, MATMUL)


def norm_specs(name: str, width: int, kind: str = "layer") -> Specs:
    specs = {f"{name}.scale": Spec((width,), mean=1.0, role="vector")}
    return {**specs, f"{name}.bias": Spec((width,), role="vector")} if kind == "layer" else specs


def norm(weights: Weights, name: str, x: Array, eps: float = 1e-5) -> Array:
    """LayerNorm where the weights have a bias, RMSNorm where they do not. Always in float32."""
    return normalise(x.astype(jnp.float32), weights[f"{name}.scale"], weights.get(f"{name}.bias"), eps)
