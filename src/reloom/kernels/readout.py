"""Losses of a model's last features, a chunk of scored tokens at a time, so that full logits never exist."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from reloom.kernels import chunks
from reloom.kernels.chunks import Tree
from reloom.kernels.cross_entropy import cross_entropy

# With no gradient to add up, or where half a chunk is wasted on unscored tokens. Smaller matmuls are slower.
SMALL_CHUNK_TOKENS = 256
Logits = Callable[[Tree, Tree], Array]


class Readout(NamedTuple):
    """A model that has run up to its head. `logits(head, features)` may have columns beyond `vocab_size`."""

    logits: Logits
    head: Tree
    features: Tree  # Arrays [batch, time, width].
    vocab_size: int

    def at(self, span: slice) -> "Readout":
        """For that stretch of time."""
        return self._replace(features=jax.tree.map(lambda x: x[:, span], self.features))


def scored_first(arrays: Tree, mask: Array, shards: int) -> Tree:
    """Makes one sequence of each device's tokens, with the scored ones at its start."""
    order = _order(mask, shards)
    return jax.tree.map(lambda x: _pick(x.reshape(shards, -1, *x.shape[2:]), order), arrays)


def has_scored(chunk: Tree) -> Array:
    """Of (features, (targets, mask, ...))."""
    return jnp.any(chunk[1][1] != 0)


def _order(mask: Array, shards: int) -> Array:
    return jnp.argsort(mask.reshape(shards, -1) == 0, axis=1, stable=True)


_pick = jax.vmap(lambda x, places: x.at[places].get(unique_indices=True, mode="promise_in_bounds"))


def _chunk_count(mask: Array) -> int:
    return chunks.chunk_count(len(mask), mask.shape[1], SMALL_CHUNK_TOKENS * len(mask))


def next_token_loss(
    readout: Readout, targets: Array, mask: Array, shards: int = 1, smoothing: float = 0.0
) -> tuple[Array, dict[str, Array]]:
    """As `cross_entropy`."""
    logits_of, vocab_size = readout.logits, readout.vocab_size

    def of_chunk(head: Tree, part: Tree, labels: tuple[Array, Array]) -> tuple[Array, Tree]:
        return cross_entropy(logits_of(head, part), *labels, vocab_size, smoothing)

    features, labels = scored_first((readout.features, (targets, mask)), mask, shards)
    return chunks.sum_chunks(of_chunk, _chunk_count(labels[1]), has_scored, readout.head, features, labels)


def likeliest(readout: Readout, mask: Array) -> Array:
    """The likeliest next token [batch, time], where `mask` is not 0."""

    def of_chunk(chunk: Tree) -> Array:
        return readout.logits(readout.head, chunk[0])[..., : readout.vocab_size].argmax(-1)

    features, scored = scored_first((readout.features, mask), mask, 1)
    tokens = chunks.map_wanted(of_chunk, _chunk_count(scored), has_scored, (features, (scored, scored)))
    return _pick(tokens, jnp.argsort(_order(mask, 1), axis=1)).reshape(mask.shape)


def log_probs(readout: Readout, targets: Array, mask: Array, shards: int = 1) -> Array:
    """That of each target [batch, time], and 0 where `mask` is."""
    features, (ids, scored) = scored_first((readout.features, (targets, mask)), mask, shards)
    values = _log_probs(readout.logits, readout.vocab_size, readout.head, features, ids, scored)
    return jnp.where(mask != 0, _pick(values, jnp.argsort(_order(mask, shards), axis=1)).reshape(mask.shape), 0)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _log_probs(logits_of: Logits, vocab_size: int, head: Tree, features: Tree, targets: Array, mask: Array) -> Array:
    def of_chunk(chunk: Tree) -> Array:
        part, (ids, _) = chunk
        logits = logits_of(head, part)
        rows = logits.reshape(ids.size, -1)[:, :vocab_size]
        return (_at(rows, ids) - jax.nn.logsumexp(rows, -1)).reshape(ids.shape)

    return chunks.map_wanted(of_chunk, _chunk_count(mask), has_scored, (features, (targets, mask)))


def _forward(logits_of: Logits, vocab_size: int, head: Tree, features: Tree, targets: Array, mask: Array) -> tuple:
    return _log_probs(logits_of, vocab_size, head, features, targets, mask), (head, features, targets)


def _backward(logits_of: Logits, vocab_size: int, saved: tuple, cotangent: Array) -> tuple:
    """A cross-entropy, with the cotangent for its weights. It makes each chunk's logits again."""

    def of_chunk(head: Tree, part: Tree, labels: tuple[Array, Array]) -> tuple[Array, Tree]:
        return cross_entropy(logits_of(head, part), *labels, vocab_size)

    def total(head: Tree, features: Tree) -> Array:
        labels = saved[2], -cotangent
        return chunks.sum_chunks(of_chunk, _chunk_count(cotangent), has_scored, head, features, labels)[0]

    return *jax.grad(total, (0, 1), allow_int=True)(*saved[:2]), None, None


_log_probs.defvjp(_forward, _backward)


def divergence(
    student: Readout, teacher: Readout, targets: Array, mask: Array, shards: int = 1, beta: float = 0.0
) -> tuple[Array, dict[str, Array]]:
    """The generalised Jensen-Shannon divergence (Agarwal et al., 2024), summed under `mask`, over the shared ids.

    With `beta` 0 it is KL(teacher || student), and with 1 the reverse. The sums to report are that first `kl`, and the
    student's own `loss` and `correct` count. The teacher gets no gradient.
    """
    student_logits, teacher_logits, size = student.logits, teacher.logits, min(student.vocab_size, teacher.vocab_size)

    def of_chunk(heads: Tree, part: Tree, labels: Tree) -> tuple[Array, dict[str, Array]]:
        ids, weights, taught = labels
        both = student_logits(heads[0], part), jax.lax.stop_gradient(teacher_logits(heads[1], taught))
        own, other = (x.reshape(ids.size, -1)[:, :size] for x in both)
        normaliser, other = jax.nn.logsumexp(own, -1), jax.nn.log_softmax(other)
        kl = jnp.sum(jnp.exp(other) * (other - own), -1) + normaliser  # Its gradient is the two odds' difference.
        value = _jensen_shannon(own - normaliser[:, None], other, beta) if beta else kl
        figures = {"kl": kl, "loss": normaliser - _at(own, ids), "correct": own.argmax(-1) == ids.ravel()}
        return jax.tree.map(lambda x: jnp.sum(x * weights.ravel()), (value, figures))

    features, labels = scored_first((student.features, (targets, mask, teacher.features)), mask, shards)
    heads = student.head, teacher.head
    return chunks.sum_chunks(of_chunk, _chunk_count(labels[1]), has_scored, heads, features, labels)


def _jensen_shannon(student: Array, teacher: Array, beta: float) -> Array:
    """Of log probabilities."""

    def kl(one: Array, other: Array) -> Array:
        return jnp.sum(jnp.exp(one) * (one - other), -1)

    if beta == 1:
        return kl(student, teacher)
    mixture = jnp.logaddexp(student + jnp.log1p(-beta), teacher + jnp.log(beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def _at(rows: Array, ids: Array) -> Array:
    return jnp.take_along_axis(rows, ids.reshape(-1, 1), -1, mode="clip")[:, 0]
