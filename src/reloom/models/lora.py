"""LoRA for any model: it is frozen, and chosen dense layers gain `lora_a` [in, rank] and `lora_b` [rank, out]."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from reloom.config.model import ModelConfig
from reloom.config.options import LoRAConfig
from reloom.deferred import Deferred
from reloom.errors import UserError
from reloom.kernels.readout import Readout
from reloom.layers.base import Context, Weights, scope
from reloom.layers.block import Cache
from reloom.layers.scanning import Stacked
from reloom.layers.specs import Spec, Specs, matching, name_hash
from reloom.layers.weights import Adapted, Adapter
from reloom.models.language_model import LanguageModel, Sums
from reloom.parallel.gathering import whole

_FEWEST_UPPER = 12


class Target(NamedTuple):
    """The columns of a kernel that one adapter changes."""

    kernel: str
    start: int
    stop: int


class AdaptedModel(LanguageModel):
    """`merged` gives weights with which `base` computes the same, and sooner."""

    def __init__(self, base: LanguageModel, lora: LoRAConfig) -> None:
        super().__init__(base.vocab_size, base.max_len, "eval", (base,), base.name)
        self._base, self._lora, self._base_specs = base, lora, base.specs()
        layers = _dense_layers(self._base_specs, base.config)
        if not layers:
            raise UserError(f"{base.name} has no dense layer for an adapter. Set lora.rank = None.")
        chosen = matching(layers, _patterns(lora, base), "lora.layers")
        self._targets = {name: target for name, target in layers.items() if name in chosen}
        self._groups = self.stackable()

    @property
    def base(self) -> LanguageModel:
        return self._base

    @property
    def lora(self) -> LoRAConfig:
        return self._lora

    @property
    def config(self) -> ModelConfig:
        return dataclasses.replace(self._base.config, lora=self._lora)

    @property
    def packs(self) -> bool:  # type: ignore[override]
        return self._base.packs

    @property
    def has_encoder(self) -> bool:  # type: ignore[override]
        return self._base.has_encoder

    @property
    def has_cache(self) -> bool:  # type: ignore[override]
        return self._base.has_cache

    def stackable(self) -> dict[str, list[str]]:
        specs, branches = self.adapter_specs(), self._base.repeated_branches()
        adapted = [[list(scope(specs, name)) for name in turn] for turn in zip(*branches, strict=True)]
        # A reversed pass has one loop only.
        first = 0 if self.config.reversible else next((i for i, turn in enumerate(adapted) if any(turn)), 0)
        if not adapted or any(turn != adapted[first] for turn in adapted[first:]):
            return {}
        return {
            f"{turns[first]}.{key}": [f"{name}.{key}" for name in turns[first:]]
            for turns, keys in zip(branches, adapted[first], strict=True)
            for key in keys
        }

    def adapter_specs(self) -> Specs:
        specs, rank = {}, self._lora.rank or 0
        for name, (kernel, start, stop) in self._targets.items():
            spec = self._base_specs[kernel]
            inputs, axes = spec.shape[0], spec.axes or (None, None)
            specs[f"{name}.lora_a"] = Spec((inputs, rank), (3 * inputs) ** -0.5, role="adapter", axes=(axes[0], None))
            specs[f"{name}.lora_b"] = Spec((rank, stop - start), role="adapter", axes=(None, axes[1]))
        return specs

    def weight_specs(self, width: int) -> Specs:
        frozen = {name: dataclasses.replace(spec, trainable=False) for name, spec in self._base_specs.items()}
        return frozen | self.adapter_specs()

    def flops_per_token(self, length: int) -> int:
        """A frozen kernel's gradient, a third of its cost, is never taken, nor any gradient below the adapters."""
        kernels = {name: s for name, s in self._base_specs.items() if s.role in ("matrix", "trax_matrix", "head")}
        if self.config.blocks and self.config.tied_head:
            kernels["head"] = self._base_specs["tokens.embedding"]
        places = [int(name.split(".")[1]) if name.startswith("blocks.") else 0 for name in self._targets]
        below = tuple(f"blocks.{index}." for index in range(min(places)))
        spared = sum(math.prod(s.shape) * (4 if name.startswith(below) else 2) for name, s in kernels.items())
        added = sum(math.prod(spec.shape) for spec in self.adapter_specs().values())
        return self._base.flops_per_token(length) - spared + 6 * added

    def head_flops_per_token(self) -> int:
        return self._base.head_flops_per_token() * 2 // 3

    def initial_weights(self, seed: int, shardings: Mapping[str, Any] | None = None) -> dict[str, Array]:
        wanted = dict.fromkeys(self.specs()) if shardings is None else shardings
        of_base = {name: placed for name, placed in wanted.items() if name in self._base_specs}
        adapters = super().initial_weights(
            seed, {name: placed for name, placed in wanted.items() if name not in of_base}
        )
        return (self._base.initial_weights(seed, of_base) if of_base else {}) | adapters

    def merged(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """The base's weights with the adapters added in, in NumPy. Each sum is made only when it is read."""

        def merge(kernel: str) -> np.ndarray:
            total = np.array(np.asarray(weights[kernel]), np.float32)
            for name, target in self._targets.items():
                if target.kernel == kernel:
                    a, b = (np.asarray(weights[f"{name}.lora_{factor}"]) for factor in "ab")
                    total[:, target.start : target.stop] += a @ (b * np.float32(self._lora.scale))
            return total

        return {name: weights[name] for name in self._base_specs} | {
            kernel: Deferred(self._base_specs[kernel].shape, np.dtype(np.float32), functools.partial(merge, kernel))
            for kernel, _, _ in self._targets.values()
        }

    def summed(self, weights: Weights) -> dict[str, Array]:
        """As `merged`, but at once, on the weights' own devices, and all in float32."""
        return {name: jnp.asarray(x).astype(jnp.float32) for name, x in self._attached(weights).items()}

    def _attached(self, weights: Weights, context: Context | None = None) -> Weights:
        """The base's weights, with its chosen kernels `Adapted`. Several adapters of one make a block diagonal `b`."""
        by_kernel: dict[str, list[str]] = {}
        for name, target in self._targets.items():
            if f"{name}.lora_a" in weights:  # Otherwise it is stacked under an earlier layer's name.
                by_kernel.setdefault(target.kernel, []).append(name)
        result: dict[str, Any] = {name: weights[name] for name in self._base_specs}
        for kernel, names in by_kernel.items():
            factors = [(weights[f"{name}.lora_a"], weights[f"{name}.lora_b"]) for name in names]
            first, join = f"{names[0]}.lora_a", functools.partial(self._adapter, names, context)
            if isinstance(factors[0][0], Stacked):
                salts = jnp.array(list(map(name_hash, self._groups[first])), jnp.uint32)
                adapters = jax.vmap(join)([(a.values, b.values) for a, b in factors], salts)  # type: ignore[attr-defined]
                result[kernel] = Adapted(weights[kernel], Stacked(adapters))
                continue
            adapter = join(factors, jnp.uint32(name_hash(first)))
            if self._base_specs[kernel].parts:
                result[kernel] = Adapted(weights[kernel], adapter)
            else:  # Its layer does not call `dense`, so it needs the sum.
                result[kernel] = whole(weights[kernel]) + adapter.a @ adapter.b
        return result

    def _adapter(self, names: list[str], context: Context | None, factors: list[Any], salt: Array) -> Adapter:
        padded = []
        for name, (_, b) in zip(names, factors, strict=True):
            kernel, start, stop = self._targets[name]
            padded.append(jnp.pad(b, ((0, 0), (start, self._base_specs[kernel].shape[1] - stop))))
        a, b = jnp.concatenate([a for a, _ in factors], axis=1), jnp.concatenate(padded) * self._lora.scale
        seed = context.salted(salt).dropout_seed if context and self._lora.dropout else None
        return Adapter(a, b, None if seed is None else (seed >> 8).astype(jnp.float32), self._lora.dropout)

    def apply(self, weights: Weights, x: Array, context: Context) -> Array:
        return self._base.apply(self._attached(weights, context), x, context)

    def logits(self, weights: Weights, tokens: Array, prompt_lengths: Array | None = None) -> Array:
        return self._base.logits(self._attached(weights), tokens, prompt_lengths)

    def loss(
        self, weights: Weights, tokens: Array, targets: Array, mask: Array, context: Context, smoothing: float = 0.0
    ) -> tuple[Array, Sums]:
        return self._base.loss(self._attached(weights, context), tokens, targets, mask, context, smoothing)

    def readout(self, weights: Weights, tokens: Array, mask: Array, context: Context) -> Readout:
        return self._base.readout(self._attached(weights, context), tokens, mask, context)

    def looped(self) -> "AdaptedModel":
        return AdaptedModel(self._base.looped(), self._lora)

    def prefill(self, weights: Weights, tokens: Array, lengths: Array, capacity: int) -> tuple[Array, Cache]:
        return self._base.prefill(self._attached(weights), tokens, lengths, capacity)

    def decode(self, weights: Weights, cache: Cache, tokens: Array, positions: Array) -> tuple[Array, Cache]:
        return self._base.decode(self._attached(weights), cache, tokens, positions)


def _patterns(lora: LoRAConfig, base: LanguageModel) -> list[str]:
    """With 'upper' spelt out. Below a model's first adapter there is no backward pass."""
    count = len(base.config.blocks)
    period = len({turns[0].rpartition(".")[0] for turns in base.repeated_branches()}) or 1
    first = min(count // 2, count - _FEWEST_UPPER) // period * period  # Layers run as a loop only in whole turns.
    upper = ["*"] if first <= 0 or base.config.encoder else [f"blocks.{i}.*" for i in range(first, count)]
    return [spelt for pattern in lora.layers for spelt in (upper if pattern == "upper" else [pattern])]


def _dense_layers(specs: Specs, model: ModelConfig) -> dict[str, Target]:
    layers = {}
    for kernel, spec in specs.items():
        if spec.role in ("matrix", "trax_matrix"):
            name, start = kernel.removesuffix(".kernel"), 0
            for part, width in (
                spec.parts if model.adapts_parts(name) and len(spec.parts) > 1 else [("", spec.shape[1])]
            ):
                layers[f"{name}.{part}" if part else name] = Target(kernel, start, start + width)
                start += width
    return layers
