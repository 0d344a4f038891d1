"""A model's loss, without dropout and with every token alike: on a dataset's sequences, or on one text."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from reloom.data.cache import TokenCache
from reloom.data.mixture import Data, MixedCache, Mixture, Stream, sources_of
from reloom.data.notes import progress
from reloom.data.sequences import Batch, Sequences
from reloom.data.tokenizer import Tokenizer
from reloom.errors import UserError
from reloom.generation.generator import Messages, checked_prompt, checked_text, warn_of_cut
from reloom.generation.programs import Programs
from reloom.generation.prompts import Window
from reloom.kernels.long_sequences import compiler_options
from reloom.kernels.target import traced_for, unrounded_matmuls
from reloom.layers.base import Context, Weights
from reloom.models.language_model import MOST_UNROLLED_ON_CPU, LanguageModel, Sums
from reloom.parallel import sharding
from reloom.parallel.sharding import batch_shards
from reloom.store.loading import LoadedModel

_FIRST_RANGE = 8  # Positions.
_NEGLIGIBLE = 1e-30
_FEWEST_PARTS, _STANDARD_ERRORS = 4, 2
_EXCERPT_FLOPS = 6e11  # A few seconds of a laptop.


def sequences_for(
    model: LanguageModel,
    data: Data,
    tokenizer: Tokenizer,
    length: int,
    scoring: bool,
    teacher: LanguageModel | None = None,
) -> Stream:
    """Rows in the form that `model` needs, and its `teacher` too."""
    other = teacher or model
    packed, as_pairs = model.packs and other.packs, model.has_encoder or other.has_encoder

    def of(cache: TokenCache) -> Sequences:
        return Sequences(cache, tokenizer, length, packed=packed, text_as_pairs=as_pairs, scoring=scoring)

    return Mixture(data, of) if isinstance(data, MixedCache) else of(data)


@dataclasses.dataclass(frozen=True)
class Score:
    total_loss: float
    correct: int
    tokens: int
    bytes: int
    total_kl: float = 0.0  # From a teacher.
    by_position: dict[range, "Score"] = dataclasses.field(default_factory=dict, kw_only=True)
    # For each batch, what it adds to `loss`, and its share of the tokens.
    parts: list[tuple[float, float]] = dataclasses.field(default_factory=list, kw_only=True, compare=False)
    excerpt: "Score | None" = dataclasses.field(default=None, kw_only=True, compare=False)  # See `score_excerpt`.

    def ties(self, lower: Sequence[Sequence[float]]) -> bool:
        """Whether chance could explain its excess over the `parts` of a lower score of the same batches."""
        if len(lower) != len(self.parts) or len(lower) < _FEWEST_PARTS:
            return False
        (own, shares), other = np.transpose(self.parts), np.transpose(lower)[0]
        excess = np.sum(own - other)
        error = np.std(own - other - excess * shares, ddof=1) * math.sqrt(len(own))
        return bool(excess <= _STANDARD_ERRORS * error)

    @property
    def loss(self) -> float:
        return self.total_loss / max(1, self.tokens)

    @property
    def kl(self) -> float:
        return self.total_kl / max(1, self.tokens)

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))

    @property
    def accuracy(self) -> float:
        return self.correct / max(1, self.tokens)

    @property
    def bits_per_byte(self) -> float:
        return self.total_loss / math.log(2) / max(1, self.bytes)


def _totals(scores: Collection[Score]) -> list[Any]:
    names = "total_loss", "correct", "tokens", "bytes", "total_kl"
    return [sum(getattr(score, name) for score in scores) for name in names]


@dataclasses.dataclass(frozen=True)
class MixedScore(Score):
    """The counts are totals. The figures are means over the sources, by their shares."""

    sources: dict[str, Score] = dataclasses.field(kw_only=True)
    shares: Sequence[float] = dataclasses.field(kw_only=True)

    @classmethod
    def of(cls, sources: dict[str, Score], shares: Sequence[float]) -> "MixedScore":
        scores = list(sources.values())
        pooled = {span: Score(*_totals([s.by_position[span] for s in scores])) for span in scores[0].by_position}
        parts = [(k * x, k * n) for score, k in zip(scores, shares, strict=True) for x, n in score.parts]
        excerpts = {name: score.excerpt for name, score in sources.items() if score.excerpt}
        excerpt = cls.of(excerpts, shares) if excerpts else None
        return cls(*_totals(scores), sources=sources, shares=shares, by_position=pooled, parts=parts, excerpt=excerpt)

    @property
    def loss(self) -> float:
        return self._mean("loss")

    @property
    def kl(self) -> float:
        return self._mean("kl")

    @property
    def accuracy(self) -> float:
        return self._mean("accuracy")

    @property
    def bits_per_byte(self) -> float:
        return self._mean("bits_per_byte")

    def _mean(self, figure: str) -> float:
        scores = self.sources.values()
        return sum(share * getattr(score, figure) for score, share in zip(scores, self.shares, strict=True))


def losses_by_source(score: Score, prefix: str) -> dict[str, float]:
    return {f"{prefix}/{name}": s.loss for name, s in score.sources.items()} if isinstance(score, MixedScore) else {}


def position_ranges(length: int) -> list[range]:
    """Each is as long as all those before it."""
    doubling = (_FIRST_RANGE * 2**power for power in itertools.count())
    edges = [0, *itertools.takewhile(lambda edge: edge < length, doubling), length]
    return [range(start, end) for start, end in itertools.pairwise(edges)]


class Evaluator:
    """Scores any weights of one model on the same sequences, with one compiled program."""

    def __init__(
        self,
        model: LanguageModel,
        sequences: Stream,
        mesh: Mesh,
        batch_size: int,
        most: int | None = None,
        dtype: DTypeLike = jnp.float32,
        by_position: bool = False,
        attention_kernel: str = "portable",
        taught: Callable[[LanguageModel, Weights, Batch, Context], tuple[jax.Array, Sums]] | None = None,
    ) -> None:
        """Of each source it scores `most` sequences at most, evenly spread, and the same ones each time.

        `taught` takes the place of the model's own loss, and also gives the `kl` from a teacher.
        """
        self._taught = taught
        self._model, self._sequences, self._mesh, self._most, self._dtype = model, sequences, mesh, most, dtype
        self._shards = shards = batch_shards(mesh)
        counts = [len(self._indices(source)) for source in sources_of(sequences).values()]
        self._batch_size = -(-min(batch_size, max(counts)) // shards) * shards
        self._ranges = position_ranges(sequences.length) if by_position else [range(sequences.length)]
        self._attention_kernel = attention_kernel
        self._compiled: Any = None
        self._count, self.batches = sum(counts), sum(math.ceil(count / self._batch_size) for count in counts)
        self._stride = math.ceil(2 * model.n_parameters() * self._count * sequences.length / _EXCERPT_FLOPS)

    def compile(self, weights: Weights) -> None:
        """`score` calls it too. Calling it first keeps compiling out of a timing."""
        if self._compiled is None:
            function, options = traced_for(self._mesh, self._sums), compiler_options(self._sequences.length)
            sums = jax.jit(function, out_shardings=sharding.replicated(self._mesh), compiler_options=options)
            sample = self._batch(next(iter(sources_of(self._sequences).values())), np.arange(0))
            with unrounded_matmuls(self._dtype):
                self._compiled = sums.lower(weights, *sample).compile()

    def temporary_bytes(self) -> int:
        """What one device needs for a batch, once compiled."""
        analysis = self._compiled.memory_analysis()
        return analysis.temp_size_in_bytes if analysis else 0

    def score(self, weights: Weights, activity: str | None = None) -> Score:
        """With an `activity`, it shows its progress under that name."""
        self.compile(weights)
        with progress(activity, self._count, "sequences") as advance:
            return self._of_sources(weights, advance, is_whole=True)

    def score_excerpt(self, weights: Weights) -> Score:
        """Of as many batches as are quick to score: enough to show a large change. A whole score has its `excerpt`."""
        return self._of_sources(weights, lambda _: None, is_whole=False)

    def _of_sources(self, weights: Weights, advance: Callable[[int], None], is_whole: bool) -> Score:
        self.compile(weights)
        scores = {name: self._score(weights, x, advance, is_whole) for name, x in sources_of(self._sequences).items()}
        if isinstance(self._sequences, Mixture):
            return MixedScore.of(scores, list(map(float, self._sequences.shares)))
        return next(iter(scores.values()))

    def _sums(self, weights: Weights, batch: Batch, n_bytes: jax.Array) -> tuple[jax.Array, ...]:
        """The fields of a `Score`, each with a value for each range."""
        is_whole = len(self._ranges) == 1
        context = Context(
            batch.positions,
            dtype=self._dtype,
            shards=self._shards,
            scored_only=is_whole,  # Otherwise it would run the head once for each mask.
            looped=is_whole and len(self._model.config.blocks) > MOST_UNROLLED_ON_CPU,
            attention_kernel=self._attention_kernel,
        )

        def under(mask: jax.Array) -> Sums:
            if self._taught:
                return self._taught(self._model, weights, batch._replace(mask=mask), context)[1]
            return self._model.loss(weights, batch.inputs, batch.targets, mask, context)[1]

        inside = jnp.stack([_within(batch, span) for span in self._ranges])
        if is_whole:
            totals = jax.tree.map(jnp.atleast_1d, under(batch.mask))
        else:
            # Only the last sums depend on the mask, so `vmap` runs the model and its head once. An encoder, though,
            # takes the tokens of weight 0 for its context, so those of other ranges must keep a trace of theirs.
            totals = jax.vmap(under)(batch.mask * jnp.where(inside, 1, _NEGLIGIBLE))
        tokens, kl = jnp.sum(inside & (batch.mask > 0), (1, 2)), totals.get("kl", jnp.zeros(len(self._ranges)))
        return totals["loss"], totals["correct"], tokens, n_bytes.sum(0), kl

    def _indices(self, sequences: Sequences) -> np.ndarray:
        count = min(len(sequences), self._most or len(sequences))
        return np.arange(count) * len(sequences) // count

    def _score(self, weights: Weights, sequences: Sequences, advance: Callable[[int], None], is_whole: bool) -> Score:
        indices, results = self._indices(sequences), list[Any]()
        batches = np.split(indices, range(self._batch_size, len(indices), self._batch_size))
        excerpt = slice(None, None, max(1, min(self._stride, len(batches) // _FEWEST_PARTS)))
        for batch in batches if is_whole else batches[excerpt]:
            results.append(self._compiled(weights, *self._batch(sequences, batch)))
            jax.block_until_ready(results[-2:-1])  # One batch ahead keeps an accelerator busy.
            advance(len(batch))
        sums = np.array(jax.device_get(results), np.float64)
        return self._total(sums, self._total(sums[excerpt]) if is_whole else None)

    def _total(self, sums: np.ndarray, excerpt: Score | None = None) -> Score:
        """Of `sums` [batch, field, range]."""
        scores = [
            Score(loss, int(correct), int(tokens), int(n_bytes), kl)
            for loss, correct, tokens, n_bytes, kl in sums.sum(0).T.tolist()
        ]
        parts = [(float(loss), float(share)) for loss, _, share, *_ in sums.sum(2) / max(1, sums[:, 2].sum())]
        by_position = dict(zip(self._ranges, scores, strict=True))
        return Score(*_totals(scores), by_position=by_position, parts=parts, excerpt=excerpt)

    def _batch(self, sequences: Sequences, indices: np.ndarray) -> tuple[Batch, jax.Array]:
        padded = [*indices, *[len(sequences)] * (self._batch_size - len(indices))]

        def read(first: int, count: int) -> tuple[Batch, np.ndarray]:
            batch, n_bytes = sequences.ordered(padded[first : first + count]), np.zeros((count, len(self._ranges)))
            parts = (batch._replace(mask=batch.mask * _within(batch, span)) for span in self._ranges)
            n_bytes[0] = list(map(sequences.scored_bytes, parts))
            return batch, n_bytes.astype(np.int32)

        return sharding.shard_batch(read, self._batch_size, self._mesh)


def _within(batch: Batch, span: range) -> Any:
    return (span.start <= batch.positions) & (batch.positions < span.stop)


@dataclasses.dataclass(frozen=True)
class TextScore:
    loss: float  # Nats a token.
    perplexity: float
    bits_per_byte: float
    tokens: int


def score_text(loaded: LoadedModel, prompt: str | Messages, response: str | None = None) -> TextScore:
    """Of `response` after `prompt`, or of one text alone, through the window that generation slides."""
    context, text = ("", prompt) if response is None else (prompt, response)
    text, context, template = checked_text(text), checked_prompt(context), loaded.template
    if not (ids := loaded.tokenizer.encode(text)):
        raise UserError("There is nothing to score. Give a text that is not empty.")
    is_answer = template.kind == "pairs" or (template.has_roles and not isinstance(context, str))
    targets = [*ids, template.end_ids[0]] if is_answer else ids
    window, programs = Window(loaded, context), Programs(loaded)
    if window.was_cut:
        warn_of_cut(loaded.model, "the prompt", len(window))
    total, done = 0.0, 0
    while part := targets[done : done + window.room]:
        for token in part:
            window.append(token)
        total += float(programs.losses(window.tokens, window.prompt_length)[-len(part) :].sum())
        done += len(part)
        window.slide()
    loss = total / done
    return TextScore(loss, math.exp(loss) if loss < 700 else math.inf, total / math.log(2) / len(text.encode()), done)
