"""The compiled programs of generation, and the few shapes they come in."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reloom.generation.sampling import SamplingParams, choose, is_among
from reloom.layers.base import Weights
from reloom.layers.block import Cache
from reloom.models.language_model import LanguageModel
from reloom.store.loading import LoadedModel

MOST_TOKENS_A_CALL = 32
_SHORT_PROMPT, _SMALLEST_CAPACITY = 32, 128


class Programs:
    """Compiled code belongs to the model, so every `Programs` of one model shares it."""

    def __init__(self, loaded: LoadedModel) -> None:
        self._model, self._weights = loaded.model, loaded.weights
        self._pad, self._ends = loaded.tokenizer.special.pad, loaded.template.end_ids
        self._banned = np.zeros(loaded.model.vocab_size, bool)
        self._banned[list(loaded.tokenizer.control_ids)] = True
        self._banned[list(self._ends)] = False
        self._mesh = getattr(getattr(next(iter(loaded.weights.values())), "sharding", None), "mesh", None)

    def capacity_for(self, length: int) -> int:
        return min(max(_SMALLEST_CAPACITY, 1 << (length - 1).bit_length()), self._model.max_len)

    def pad(self, tokens: Sequence[int]) -> np.ndarray:
        """One sequence of a length that many prompts share."""
        is_short = self._model.has_cache and len(tokens) <= _SHORT_PROMPT < self._model.max_len
        row = np.full((1, _SHORT_PROMPT if is_short else self.capacity_for(len(tokens))), self._pad, np.int32)
        row[0, : len(tokens)] = tokens
        return row

    def prefill(self, tokens: Sequence[int], prompt_length: int, params: SamplingParams) -> tuple[int, Cache]:
        """The token that follows `tokens`, and their cache if the model has one."""
        lengths = np.array([[len(tokens)], [prompt_length]], np.int32)
        logits, cache = _prefill(self._model, self._mesh, self._weights, self.pad(tokens), *lengths)
        return _choose(logits, SamplingParams.stack([params]), self._banned, self._ends).item(), cache

    def decode(
        self,
        cache: Cache,
        tokens: np.ndarray,
        positions: np.ndarray,
        live: np.ndarray,
        params: SamplingParams,
        count: int,
    ) -> tuple[np.ndarray, Cache]:
        """Up to `count` more tokens a row; fewer if a `live` row ends. It uses `cache` up and returns the next."""
        arguments = (self._weights, cache, tokens, positions, live, params, self._banned, np.int32(count))
        written, done, cache = _jit_decode()(self._model, self._mesh, self._ends, *arguments)
        return np.asarray(written)[:, : int(done)], cache

    def losses(self, tokens: Sequence[int], prompt_length: int) -> np.ndarray:
        """The loss, in nats, of each token but the first."""
        lengths = np.array([prompt_length], np.int32)
        losses = _losses(self._model, self._weights, self.pad(tokens[:-1]), self.pad(tokens[1:]), lengths)
        return np.asarray(losses)[0, : len(tokens) - 1]

    def empty_cache(self, rows: int, capacity: int) -> Cache:
        def zeros(leaf: jax.ShapeDtypeStruct) -> Array:
            shape = (rows, *leaf.shape[1:])
            return jnp.zeros(shape, leaf.dtype, device=_cache_sharding(self._mesh, shape))

        return jax.tree.map(zeros, _cache_shapes(self._model, capacity))

    def copy_row(self, target: Cache, row: int, source: Cache, source_row: int) -> Cache:
        """Uses `target` up. Between capacities, a cache is cut or padded with zeros at its end."""
        return jax.tree.map(lambda new, old: _copy_row(self._mesh, new, row, old, source_row), target, source)


def _cache_sharding(mesh: Mesh | None, shape: tuple[int, ...]) -> NamedSharding | None:
    """Attention's caches are split by head. One fixed layout also means that no program compiles twice."""
    if mesh is None:
        return None
    by_head = len(shape) == 4 and shape[1] % mesh.shape["tensor"] == 0
    return NamedSharding(mesh, PartitionSpec(None, "tensor") if by_head else PartitionSpec())


def _placed(mesh: Mesh | None, cache: Cache) -> Cache:
    if mesh is None:
        return cache
    return jax.tree.map(lambda leaf: jax.lax.with_sharding_constraint(leaf, _cache_sharding(mesh, leaf.shape)), cache)


@functools.lru_cache(maxsize=64)
def _cache_shapes(model: LanguageModel, capacity: int) -> Cache:
    tokens, lengths = jax.ShapeDtypeStruct((1, 2), jnp.int32), jax.ShapeDtypeStruct((1,), jnp.int32)
    return jax.eval_shape(lambda *given: model.prefill(*given, capacity)[1], model.weight_shapes(), tokens, lengths)  # type: ignore[call-arg]


_choose = jax.jit(choose, static_argnames="ends")


@functools.partial(jax.jit, static_argnames=("model", "mesh"))
def _prefill(
    model: LanguageModel, mesh: Mesh | None, weights: Weights, tokens: Array, lengths: Array, prompt_lengths: Array
) -> tuple[Array, Cache]:
    if not model.has_cache:
        return model.logits(weights, tokens, prompt_lengths)[:, lengths[0] - 1], None
    return _placed(mesh, model.prefill(weights, tokens, lengths, tokens.shape[1]))


@functools.cache
def _jit_decode() -> Any:
    # On a CPU, XLA writes its own matrix-vector loops, and by default leaves half of AVX-512 unused in them.
    options = {"xla_cpu_prefer_vector_width": 512} if jax.default_backend() == "cpu" else None
    return jax.jit(
        _decode, static_argnames=("model", "mesh", "ends"), donate_argnames="cache", compiler_options=options
    )


def _decode(
    model: LanguageModel,
    mesh: Mesh | None,
    ends: tuple[int, ...],
    weights: Weights,
    cache: Cache,
    tokens: Array,
    positions: Array,
    live: Array,
    params: SamplingParams,
    banned: Array,
    count: Array,
) -> tuple[Array, Array, Cache]:
    def goes_on(state: Any) -> Array:
        done, tokens = state[:2]
        return (done < count) & ((done == 0) | ~jnp.any(live & is_among(tokens, ends)))

    def one_more(state: Any) -> Any:
        done, tokens, written, params, cache = state
        logits, cache = model.decode(weights, cache, tokens, positions + done)
        tokens = choose(logits, params, banned, ends)
        written = jax.lax.dynamic_update_index_in_dim(written, tokens, done, axis=1)
        return done + 1, tokens, written, params.after(tokens), _placed(mesh, cache)

    blank = jnp.zeros((tokens.shape[0], MOST_TOKENS_A_CALL), jnp.int32)
    done, _, written, _, cache = jax.lax.while_loop(goes_on, one_more, (jnp.int32(0), tokens, blank, params, cache))
    return written, done, _placed(mesh, cache)


@functools.partial(jax.jit, static_argnames="model")
def _losses(model: LanguageModel, weights: Weights, tokens: Array, targets: Array, prompt_lengths: Array) -> Array:
    logits = model.logits(weights, tokens, prompt_lengths)
    return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]


@functools.partial(jax.jit, static_argnames="mesh", donate_argnames="target")
def _copy_row(mesh: Mesh | None, target: Array, row: Array, source: Array, source_row: Array) -> Array:
    entry = jax.lax.dynamic_index_in_dim(source, source_row, keepdims=False)
    margins = [(0, new - old, 0) for new, old in zip(target.shape[1:], entry.shape, strict=True)]
    entry = jax.lax.pad(entry, jnp.zeros((), entry.dtype), margins)
    return _placed(mesh, jax.lax.dynamic_update_index_in_dim(target, entry, row, axis=0))
