"""What training, generation and export need of any model."""

import copy
import functools
import math
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from reloom.config.model import ModelConfig
from reloom.errors import UserError
from reloom.kernels.readout import Readout
from reloom.layers.base import Context, NamedLayer, Weights
from reloom.layers.block import Cache
from reloom.layers.specs import Spec, Specs, name_hash, shapes_of

Sums = dict[str, Array]
# On a CPU a loop's copies of weights and activations slow every step, which only a deep model's compiling repays.
MOST_UNROLLED_ON_CPU = 12


class LanguageModel(NamedLayer):
    """As a Trax layer it maps tokens [batch, time] to the logits of each next token. It shifts nothing."""

    has_cache = False
    has_encoder = False
    packs = False  # Whether it keeps the examples of a packed sequence apart.

    def __init__(self, vocab_size: int, max_len: int, mode: str, parts: tuple[Any, ...], name: str) -> None:
        super().__init__(mode, parts, name)
        self._vocab_size = vocab_size
        self._max_len = self._built_len = max_len

    @property
    def vocab_size(self) -> int:
        return self._vocab_size

    @property
    def max_len(self) -> int:
        return self._max_len

    @property
    def config(self) -> ModelConfig:
        return ModelConfig(self.name, self._vocab_size, self._built_len)

    def specs(self) -> Specs:
        """Every weight, in the order of the names."""
        return {name: spec.completed(name) for name, spec in sorted(self.weight_specs(self.max_len).items())}

    def weight_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        return shapes_of(self.specs())

    def repeated_branches(self) -> list[list[str]]:
        """Each branch that a loop over the layers could run, by its name in each turn."""
        return []

    def stackable(self) -> dict[str, list[str]]:
        """The weights that `loss` also takes as one `Stacked` array, by the first of them."""
        return {}

    def n_parameters(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weight_shapes().values())

    def flops_per_token(self, length: int) -> int:
        """The model's FLOPs for training on one token, forward and backward, without any recomputation."""
        return 6 * self.n_parameters()

    def head_flops_per_token(self) -> int:
        """The part of `flops_per_token` that is skipped for a token that is not scored."""
        return 0

    def initial_weights(self, seed: int, shardings: Mapping[str, Any] | None = None) -> dict[str, Array]:
        """Each weight is created where it will live, and depends on its name and the seed alone.

        With `shardings`, only the weights that it names are created.
        """
        return {
            name: _sampler(spec, shardings and shardings[name])(seed, jnp.uint32(name_hash(name)))
            for name, spec in self.specs().items()
            if shardings is None or name in shardings
        }

    def logits(self, weights: Weights, tokens: Array, prompt_lengths: Array | None = None) -> Array:
        """[batch, time, vocab_size], for right-padded examples. An encoder reads a prompt but for its last token."""
        return self.apply(weights, tokens, Context.whole_rows(tokens))

    def loss(
        self, weights: Weights, tokens: Array, targets: Array, mask: Array, context: Context, smoothing: float = 0.0
    ) -> tuple[Array, Sums]:
        """The summed objective, and the summed `loss` and `correct` count to report."""
        raise NotImplementedError

    def readout(self, weights: Weights, tokens: Array, mask: Array, context: Context) -> Readout:
        """For the other losses, of kernels/readout.py. A model whose head cannot run apart gives its logits."""
        return Readout(lambda _, logits: logits, (), self.apply(weights, tokens, context), self.vocab_size)

    def prefill(self, weights: Weights, tokens: Array, lengths: Array, capacity: int) -> tuple[Array, Cache]:
        """The logits after each right-padded prompt, and a cache with room for `capacity` tokens per sequence."""
        raise NotImplementedError

    def decode(self, weights: Weights, cache: Cache, tokens: Array, positions: Array) -> tuple[Array, Cache]:
        """The logits after one more token per sequence; `positions` is where those tokens stand."""
        raise NotImplementedError

    def extendable_span(self) -> int:
        """How many tokens its cache holds before it overwrites any, or 0 if it has no `extend`."""
        return 0

    def extend(
        self, weights: Weights, cache: Cache, tokens: Array, starts: Array, lengths: Array, every: bool
    ) -> tuple[Array, Cache]:
        """Reads `lengths` more tokens from the positions `starts` on. The logits follow the last, or `every` one."""
        raise NotImplementedError

    def looped(self) -> "LanguageModel":
        """For writing a few tokens only: a deep model's `prefill` and `decode` compile sooner, and run slower."""
        return self

    def why_not_longer(self) -> str | None:
        """What ties it to the length that it was built for, if anything does."""
        return "Trax builds its layers for one length"

    def with_max_len(self, max_len: int) -> Self:
        """The same function of the same weights, for sequences of up to `max_len`. Its `config` stays as trained."""
        if max_len > self.config.max_len and (reason := self.why_not_longer()):
            raise UserError(
                f"-max_length {max_len} is more than the {self.config.max_len} tokens that this {self.name} was built "
                f"for, and {reason}. Use at most {self.config.max_len}, or train a model with no position table, "
                "such as preset recall."
            )
        resized = copy.copy(self)
        resized._max_len = max_len
        return resized

    def check_length(self, length: int) -> None:
        if length > self.max_len:
            raise UserError(
                f"{self.name} has positions for {self.max_len} tokens, but sequences have {length}. "
                f"Lower -max_length to {self.max_len}, or for a new model raise {self.name}.max_len."
            )


@functools.lru_cache(maxsize=256)
def _sampler(spec: Spec, sharding: Any) -> Any:
    def sample(seed: Array, name: Array) -> Array:
        return spec.sample(jax.random.fold_in(jax.random.PRNGKey(seed), name)).astype(spec.dtype)

    return jax.jit(sample, out_shardings=sharding)
