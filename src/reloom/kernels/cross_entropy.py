"""Cross-entropy over a padded vocabulary, as sums."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

_NEVER = -1e30


def _ids(logits: Array) -> Array:
    return jax.lax.broadcasted_iota(jnp.int32, logits.shape, logits.ndim - 1)


def _real(logits: Array, vocab_size: int, fill: float) -> Array:
    return logits if vocab_size == logits.shape[-1] else jnp.where(_ids(logits) < vocab_size, logits, fill)


def cross_entropy(
    logits: Array, targets: Array, mask: Array, vocab_size: int, smoothing: float = 0.0
) -> tuple[Array, dict[str, Array]]:
    """The objective to minimise, and the unsmoothed `loss` and count of `correct` tokens, summed under `mask`."""
    # A CPU has a faster exp for a matmul's result if no reshape comes between them.
    return _of_rows(logits.reshape(-1, logits.shape[-1]), targets.ravel(), mask.ravel(), vocab_size, smoothing)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _of_rows(logits: Array, targets: Array, mask: Array, vocab_size: int, smoothing: float) -> tuple:
    return _forward(logits, targets, mask, vocab_size, smoothing)[0]


def _forward(logits: Array, targets: Array, mask: Array, vocab_size: int, smoothing: float) -> tuple:
    real = _real(logits, vocab_size, _NEVER)
    highest = real.max(-1)
    odds = jnp.exp(real - highest[..., None])  # Kept for the gradient: on a CPU, exp costs more than reading it again.
    total = odds.sum(-1)
    normaliser = highest + jnp.log(total)
    chosen = jnp.take_along_axis(logits, targets[..., None], -1, mode="promise_in_bounds")[..., 0]
    objective = loss = jnp.sum((normaliser - chosen) * mask)
    if smoothing:
        uniform = normaliser - _real(logits, vocab_size, 0.0).sum(-1) / vocab_size
        objective = (1 - smoothing) * loss + smoothing * jnp.sum(uniform * mask)
    correct = jnp.sum((real.argmax(-1) == targets) * mask)  # Training never reads it, so XLA drops it there.
    return (objective, {"loss": loss, "correct": correct}), (odds, total, targets, mask)


def _backward(vocab_size: int, smoothing: float, saved: tuple, cotangent: tuple) -> tuple:
    odds, total, targets, mask = saved
    wanted = (_ids(odds) == targets[..., None]) * (1.0 - smoothing) + smoothing / vocab_size
    error = _real(odds / total[..., None] - wanted, vocab_size, 0.0)
    return error * (mask * cotangent[0])[..., None], None, None


_of_rows.defvjp(_forward, _backward)
