"""The compiled programs of generation, the few shapes they come in, and a thread that compiles them ahead."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reloom.generation.sampling import Adjustments, Ranking, SamplingParams, allowed_only, choose, is_among, rank, stack
from reloom.generation.settings import Sampling
from reloom.kernels.target import unrounded_matmuls
from reloom.layers.base import Weights
from reloom.layers.block import Cache
from reloom.layers.rounding import bytes_of
from reloom.layers.weights import Kernel, Transposed
from reloom.models.language_model import LanguageModel
from reloom.store.loading import LoadedModel

Params = tuple[SamplingParams, Adjustments]
MOST_TOKENS_PER_CALL = 32
LONGEST_READ_AT_ONCE = 2048
_PIECE = 64  # Tokens that `extend` reads. Fewer spend their time fetching weights; more keep other jobs waiting.
_SHORT_PROMPT, _SMALLEST_CAPACITY = 32, 128
_FEW_ROWS, _MOST_TRANSPOSED_BYTES = range(4, 17), 2**27


class Programs:
    """Compiled code belongs to the model and takes the weights as an argument, so every `Programs` of one shares it."""

    def __init__(self, loaded: LoadedModel, piece: int = _PIECE) -> None:
        self._model = loaded.model
        self._pad, self._ends = loaded.tokenizer.special.pad, loaded.template.end_ids
        self._banned = np.zeros(loaded.model.vocab_size, bool)
        self._banned[list(loaded.tokenizer.control_ids)] = True
        self._banned[list(self._ends)] = False
        self.set_weights(loaded.weights)
        self.piece = min(piece, loaded.model.max_len)
        # Whether a token costs more in a larger cache. If so, a prompt's cache grows as it fills.
        self.scans_cache = _scans_cache(loaded.model)
        idle, size = Sampling(temperature=0), loaded.model.vocab_size
        self.idle_params = SamplingParams.of(idle, 0, 0, np.zeros(size, bool)), Adjustments.of(idle, [], size)

    def set_weights(self, weights: Weights) -> None:
        self._weights = weights
        self._mesh = getattr(getattr(jax.tree.leaves(weights)[0], "sharding", None), "mesh", None)
        self._for_few_rows: Weights | None = None

    def capacity_for(self, length: int) -> int:
        return min(max(_SMALLEST_CAPACITY, 1 << (length - 1).bit_length()), self._model.max_len)

    def capacities_to(self, length: int) -> list[int]:
        return sorted({self.capacity_for(length >> halvings) for halvings in range(length.bit_length())})

    def pad(self, tokens: Sequence[int]) -> np.ndarray:
        """One sequence of a length that many prompts share."""
        is_short = self._model.has_cache and len(tokens) <= _SHORT_PROMPT < self._model.max_len
        row = np.full((1, _SHORT_PROMPT if is_short else self.capacity_for(len(tokens))), self._pad, np.int32)
        row[0, : len(tokens)] = tokens
        return row

    def prefill(self, tokens: Sequence[int], prompt_length: int) -> tuple[Array, Cache]:
        """The logits [1, vocabulary] that follow `tokens`, and their cache if the model has one."""
        lengths = np.array([[len(tokens)], [prompt_length]], np.int32)
        return _prefill(self._model, self._mesh, self._weights, self.pad(tokens), *lengths)

    def extend(self, cache: Cache, tokens: Sequence[int], start: int, every: bool) -> tuple[np.ndarray, Cache]:
        """Reads up to `piece` tokens after the first `start` of `cache`, which it uses up."""
        logits, cache = _extend(*self._extend_arguments(cache, tokens, start, every))
        return np.asarray(logits)[0, : len(tokens)], cache

    def read(self, cache: Cache, tokens: Sequence[int], start: int) -> Cache:
        """`extend` without logits, which spares the last layer most of its work."""
        return _extend(*self._extend_arguments(cache, tokens, start, None))[1]

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        """Those that follow each token."""
        row = np.pad(np.array(tokens, np.int32), (0, self.capacity_for(len(tokens)) - len(tokens)))
        return np.asarray(_logits(self._model, self._weights, row[None]))[0, : len(tokens)]

    def choose(self, logits: np.ndarray, params: Params) -> tuple[list[int], Ranking | None]:
        """One token after `logits` [vocabulary], and its ranking if that is asked for."""
        sampling, adjustments = stack([params])
        tokens = _choose(logits[None], sampling, self._banned, self._ends, adjustments).tolist()
        if not params[1].wants_logprobs:
            return tokens, None
        return tokens, self.rank(np.where(adjustments.bias == -np.inf, -np.inf, logits), tokens)

    def rank(self, logits: np.ndarray, tokens: Sequence[int]) -> Ranking:
        """Each token under its row of `logits`. They go singly or in whole pieces, so that two programs serve."""
        size, parts = 1 if len(tokens) == 1 else self.piece, []
        for start in range(0, len(tokens), size):
            rows = np.minimum(np.arange(start, start + size), len(tokens) - 1)
            parts.append(_rank(logits[rows], np.array(tokens, np.int32)[rows]))
        return jax.tree.map(lambda *each: np.concatenate(each)[: len(tokens)], *parts)

    def decode(
        self,
        cache: Cache,
        tokens: np.ndarray,
        positions: np.ndarray,
        live: np.ndarray,
        params: Params,
        count: int,
    ) -> tuple[np.ndarray, Ranking, Cache]:
        """Up to `count` more tokens a row, fewer if a `live` row ends, ranked if any row asks. It uses `cache` up."""
        arguments = self._weights_for(len(tokens)), cache, tokens, positions, live, params, self._banned
        written, done, cache = _jit_decode()(self._model, self._mesh, self._ends, *arguments, np.int32(count))
        ranking = Ranking(*(np.asarray(x)[:, : int(done)] for x in written))
        return ranking.ids[..., 0], ranking, cache

    def compile_reading(self, capacity: int, scores: bool) -> None:
        """For a server's prompts of about this length. It allocates no cache, and may run on any thread."""
        model, tokens, lengths = self._model, np.zeros((1, capacity), np.int32), np.zeros(1, np.int32)
        if model.extendable_span():
            _extend.lower(*self._extend_arguments(self._cache_layout(1, capacity), [], 0, scores)).compile()
        elif scores:
            _logits.lower(model, self._weights, tokens).compile()
        else:
            _prefill.lower(model, self._mesh, self._weights, tokens, lengths, lengths).compile()

    def compile_decoding(self, capacity: int, rows: int) -> None:
        zeros, params = np.zeros(rows, np.int32), stack([self.idle_params] * rows)
        cache = self._cache_layout(rows, capacity)
        arguments = (self._weights_for(rows), cache, zeros, zeros, zeros > 0, params, self._banned)
        _jit_decode().lower(self._model, self._mesh, self._ends, *arguments, np.int32(0)).compile()

    def losses(self, tokens: Sequence[int], prompt_length: int) -> np.ndarray:
        """The loss, in nats, of each token but the first."""
        if len(tokens) > LONGEST_READ_AT_ONCE and self._model.extendable_span():
            return np.concatenate(list(self._losses_in_pieces(tokens)))
        lengths = np.array([prompt_length], np.int32)
        losses = _losses(self._model, self._weights, self.pad(tokens[:-1]), self.pad(tokens[1:]), lengths)
        return np.asarray(losses)[0, : len(tokens) - 1]

    def _losses_in_pieces(self, tokens: Sequence[int]) -> Iterator[np.ndarray]:
        cache = self.empty_cache(1, self.capacity_for(len(tokens) - 1))
        for start in range(0, len(tokens) - 1, self.piece):
            span = tokens[start : start + self.piece + 1]
            logits, cache = self.extend(cache, span[:-1], start, every=True)
            yield np.asarray(_token_losses(logits, np.array(span[1:], np.int32)))

    def empty_cache(self, rows: int, capacity: int) -> Cache:
        layout = self._cache_layout(rows, capacity)
        return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype, device=leaf.sharding), layout)

    def grows_with(self, capacity: int) -> Cache:
        """For each array of a cache, whether it has a slot for every position."""
        shapes = (_cache_shapes(self._model, size) for size in (capacity, capacity + 1))
        return jax.tree.map(lambda one, other: one.shape != other.shape, *shapes)

    def copy_row(self, target: Cache, row: int, source: Cache, source_row: int) -> Cache:
        """Uses `target` up. Between capacities, a cache is cut or padded with zeros at its end."""
        return jax.tree.map(lambda new, old: _copy_row(self._mesh, new, row, old, source_row), target, source)

    def one_row(self, cache: Cache, row: int, capacity: int) -> Cache:
        return self.copy_row(self.empty_cache(1, capacity), 0, cache, row)

    def _weights_for(self, rows: int) -> Weights:
        if rows not in _FEW_ROWS or self._mesh or jax.default_backend() != "cpu":
            return self._weights
        self._for_few_rows = weights = self._for_few_rows or _with_transposes(self._model, self._weights)
        return weights

    def _cache_layout(self, rows: int, capacity: int) -> Cache:
        def widened(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            shape = (rows, *leaf.shape[1:])
            return jax.ShapeDtypeStruct(shape, leaf.dtype, sharding=_cache_sharding(self._mesh, shape))

        return jax.tree.map(widened, _cache_shapes(self._model, capacity))

    def _extend_arguments(self, cache: Cache, tokens: Sequence[int], start: int, every: bool | None) -> tuple[Any, ...]:
        padded = np.array([[*tokens, *[self._pad] * (self.piece - len(tokens))]], np.int32)
        span = np.array([[start], [len(tokens)]], np.int32)
        return self._model, self._mesh, every, self._weights, cache, padded, span


class Compiler:
    """Compiles the programs for longer sequences in the background, while shorter ones go on."""

    def __init__(self, programs: Programs, row_counts: Sequence[int], warmed: int) -> None:
        """The usual programs for up to `warmed` tokens are compiled already."""
        self._programs, self._row_counts, self._warmed = programs, row_counts, programs.capacity_for(warmed)
        self._pool = ThreadPoolExecutor(1, "compiler")
        self._started: dict[tuple[Any, ...], Future[None]] = {}

    def is_ready(self, length: int, scores: bool = False, decodes: bool = True) -> bool:
        """Starts compiling what a sequence of this length lacks."""
        programs = self._programs
        capacities = programs.capacities_to(programs.capacity_for(length))
        capacities = capacities if programs.scans_cache else capacities[-1:]
        futures = [self._start(programs.compile_reading, size, True) for size in capacities if scores]
        futures += [self._start(programs.compile_reading, size, False) for size in capacities if size > self._warmed]
        if decodes and capacities[-1] > self._warmed:
            futures += [self._start(programs.compile_decoding, capacities[-1], rows) for rows in self._row_counts]
        return all(future.done() and future.result() is None for future in futures)

    def wait(self, seconds: float) -> None:
        wait([future for future in self._started.values() if not future.done()], seconds, FIRST_COMPLETED)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _start(self, compile_one: Callable[..., None], *shape: int) -> Future[None]:
        if (compile_one, *shape) not in self._started:
            self._started[compile_one, *shape] = self._pool.submit(compile_one, *shape)
        return self._started[compile_one, *shape]


def _with_transposes(model: LanguageModel, weights: Weights) -> Mapping[str, Any]:
    """Unless the model is too large to hold its kernels twice, or they have a form of their own."""
    kernels = {name: weights[name] for name, spec in model.specs().items() if spec.role == "matrix" and spec.parts}
    if bytes_of(kernels) > _MOST_TRANSPOSED_BYTES or any(isinstance(x, Kernel) for x in kernels.values()):
        return weights
    return dict(weights) | {name: Transposed(jnp.asarray(x).T) for name, x in kernels.items()}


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
def _scans_cache(model: LanguageModel) -> bool:
    return model.flops_per_token(2 * LONGEST_READ_AT_ONCE) > model.flops_per_token(LONGEST_READ_AT_ONCE)


@functools.lru_cache(maxsize=64)
def _cache_shapes(model: LanguageModel, capacity: int) -> Cache:
    tokens, lengths = jax.ShapeDtypeStruct((1, 2), jnp.int32), jax.ShapeDtypeStruct((1,), jnp.int32)
    return jax.eval_shape(lambda *given: model.prefill(*given, capacity)[1], model.weight_shapes(), tokens, lengths)  # type: ignore[call-arg]


_choose, _rank = jax.jit(choose, static_argnames="ends"), jax.jit(rank)


@functools.partial(jax.jit, static_argnames=("model", "mesh"))
@unrounded_matmuls()
def _prefill(
    model: LanguageModel, mesh: Mesh | None, weights: Weights, tokens: Array, lengths: Array, prompt_lengths: Array
) -> tuple[Array, Cache]:
    if not model.has_cache:
        return model.logits(weights, tokens, prompt_lengths)[:, lengths[0] - 1], None
    capacity = min(max(tokens.shape[1], _SMALLEST_CAPACITY), model.max_len)
    return _placed(mesh, model.prefill(weights, tokens, lengths, capacity))


@functools.partial(jax.jit, static_argnames=("model", "mesh", "every"), donate_argnames="cache")
@unrounded_matmuls()
def _extend(
    model: LanguageModel,
    mesh: Mesh | None,
    every: bool | None,
    weights: Weights,
    cache: Cache,
    tokens: Array,
    span: Array,
) -> tuple[Array | None, Cache]:
    logits, cache = model.extend(weights, cache, tokens, span[0], span[1], bool(every))
    return None if every is None else logits, _placed(mesh, cache)


@functools.partial(jax.jit, static_argnames="model")
@unrounded_matmuls()
def _logits(model: LanguageModel, weights: Weights, tokens: Array) -> Array:
    return model.logits(weights, tokens)


@functools.cache
def _jit_decode() -> Any:
    # On a CPU, XLA writes its own matrix-vector loops, and by default leaves half of AVX-512 unused in them.
    options = {"xla_cpu_prefer_vector_width": 512} if jax.default_backend() == "cpu" else None
    return jax.jit(
        _decode, static_argnames=("model", "mesh", "ends"), donate_argnames="cache", compiler_options=options
    )


@unrounded_matmuls()
def _decode(
    model: LanguageModel,
    mesh: Mesh | None,
    ends: tuple[int, ...],
    weights: Weights,
    cache: Cache,
    tokens: Array,
    positions: Array,
    live: Array,
    params: Params,
    banned: Array,
    count: Array,
) -> tuple[Ranking, Array, Cache]:
    shapes = jax.eval_shape(rank, params[1].bias, tokens)

    def ranked(logits: Array, tokens: Array) -> Ranking:
        return rank(allowed_only(logits, params[1].bias), tokens)

    def unranked(logits: Array, tokens: Array) -> Ranking:
        return Ranking(jnp.broadcast_to(tokens[:, None], shapes.ids.shape), jnp.zeros(shapes.logprobs.shape))

    def goes_on(state: Any) -> Array:
        done, tokens = state[:2]
        return (done < count) & ((done == 0) | ~jnp.any(live & is_among(tokens, ends)))

    def one_more(state: Any) -> Any:
        done, tokens, written, (params, adjustments), cache = state
        logits, cache = model.decode(weights, cache, tokens, positions + done)
        tokens = choose(logits, params, banned, ends, adjustments)
        ranking = jax.lax.cond(adjustments.wants_logprobs.any(), ranked, unranked, logits, tokens)
        written = jax.tree.map(
            lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, done, 1), written, ranking
        )
        return done + 1, tokens, written, (params.after(tokens), adjustments.after(tokens)), _placed(mesh, cache)

    blank = jax.tree.map(lambda x: jnp.zeros((len(tokens), MOST_TOKENS_PER_CALL, x.shape[1]), x.dtype), shapes)
    done, _, written, _, cache = jax.lax.while_loop(goes_on, one_more, (jnp.int32(0), tokens, blank, params, cache))
    return written, done, _placed(mesh, cache)


@functools.partial(jax.jit, static_argnames="model")
@unrounded_matmuls()
def _losses(model: LanguageModel, weights: Weights, tokens: Array, targets: Array, prompt_lengths: Array) -> Array:
    return _token_losses(model.logits(weights, tokens, prompt_lengths), targets)


@jax.jit
def _token_losses(logits: Array, targets: Array) -> Array:
    return jax.nn.logsumexp(logits, -1) - jnp.take_along_axis(logits, targets[..., None], -1)[..., 0]


@functools.partial(jax.jit, static_argnames="mesh", donate_argnames="target")
def _copy_row(mesh: Mesh | None, target: Array, row: Array, source: Array, source_row: Array) -> Array:
    entry = jax.lax.dynamic_index_in_dim(source, source_row, keepdims=False)
    margins = [(0, new - old, 0) for new, old in zip(target.shape[1:], entry.shape, strict=True)]
    entry = jax.lax.pad(entry, jnp.zeros((), entry.dtype), margins)
    return _placed(mesh, jax.lax.dynamic_update_index_in_dim(target, entry, row, axis=0))
