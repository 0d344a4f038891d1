"""Naive twins of the kernels: whole matrices, Python loops and plain autodiff."""

import jax
import jax.numpy as jnp
import numpy as np


def packed_positions(*rows):
    return np.array([np.concatenate([np.arange(length) for length in row]) for row in rows], np.int32)


def norm(x, scale, bias, eps):
    if bias is None:
        return x / jnp.sqrt(jnp.mean(x**2, -1, keepdims=True) + eps) * scale
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + eps) * scale + bias


def counted_attention(q, k, v, counts):
    """counts[..., i, j] is how many times query i counts key j."""
    logits = jnp.einsum("...qd,...kd->...qk", q, k)
    weights = jax.nn.softmax(jnp.where(counts > 0, logits + np.log(np.maximum(counts, 1)), -jnp.inf))
    return weights @ v


def causal_counts(positions, window=None):
    distance = np.arange(positions.shape[1])[:, None] - np.arange(positions.shape[1])
    return ((distance >= 0) & (distance <= positions[:, :, None]) & (distance < (window or np.inf)))[:, None]


def buckets(qk, rotations):
    result = 0
    for rotation in rotations:
        turned = np.einsum("bhtd,drn->bhrtn", qk, rotation)
        result = result * 2 * rotation.shape[-1] + np.concatenate([turned, -turned], -1).argmax(-1)
    return result


def lsh_counts(bucket, positions, window):
    rows, heads, rounds, length = bucket.shape
    counts = np.zeros((rows, heads, length, length), int)
    for b, h, t in np.ndindex(rows, heads, length):
        for r in range(rounds):
            earlier = [j for j in range(t - positions[b, t], t) if bucket[b, h, r, j] == bucket[b, h, r, t]]
            counts[b, h, t, earlier[-window:]] += 1
        if not counts[b, h, t].any():
            counts[b, h, t, t] = 1
    return counts


def lsh_attention(qk, v, counts):
    keys = qk / jnp.linalg.norm(qk, axis=-1, keepdims=True)
    return counted_attention(qk / np.sqrt(qk.shape[-1]), keys, v, counts)


def next_value_attention(qk, v, counts, scale, sink):
    """Key j carries the value of token j + 1. One more key, with the logit `sink`, carries nothing."""
    counts = np.tril(counts, -1)[..., :-1]
    keys = qk / jnp.linalg.norm(qk, axis=-1, keepdims=True)
    weights = counts * jnp.exp(scale * jnp.einsum("...qd,...kd->...qk", qk, keys[:, :, :-1]))
    return weights @ v[:, :, 1:] / (weights.sum(-1) + jnp.exp(sink))[..., None]


def late_attention(values, tokens, positions, lengths, delays, is_kept, buckets, window):
    """values [batch, heads, time, d + 1] end with the gates. `buckets` are of the phrase that ends at each place."""
    rows, heads, length, _ = values.shape
    read = np.zeros((rows, heads, length, window, length), np.float32)  # Which entry each query reads, at each rank.

    def entries(b, h, t, last):
        """The places up to `last` that the query reads, and whether each has its phrase."""
        start = t - positions[b, t]
        phrases = {j: list(tokens[b, max(start, j + 1 - lengths[h]) : j + 1]) for j in range(start, t + 1)}
        places = [j for j in range(start, t - delays[h] + 1) if is_kept[b, h, j + delays[h]]]
        if last is not None:
            places = [*(j for j in places if j < last), last]
        return [(j, phrases[j] == phrases[t]) for j in reversed(places) if buckets[b, h, j] == buckets[b, h, t]][
            :window
        ]

    for b, h, t in np.ndindex(rows, heads, length):
        longer = [g for g in range(heads) if delays[g] == delays[h] == 1 and lengths[g] > lengths[h]]
        matches = [(lengths[g], g, j) for g in longer for j, is_match in entries(b, g, t, None) if is_match]
        for rank, (j, is_match) in enumerate(entries(b, h, t, max(matches)[2] if matches else None)):
            read[b, h, t, rank, j + delays[h]] = is_match
    out, left = 0, 1
    for rank in range(window):
        entry = read[:, :, :, rank] @ values
        out, left = out + left * entry[..., -1:] * entry[..., :-1], left * (1 - entry[..., -1:])
    return out


def gated_average(gate, signal, positions):
    def step(state, now):
        a, s, position = now
        state = jnp.where(position[:, None] == 0, s, a[:, None] * s + (1 - a[:, None]) * state)
        return state, state

    return jax.lax.scan(step, signal[:, 0], (gate.T, signal.swapaxes(0, 1), positions.T))[1].swapaxes(0, 1)


def cross_entropy(logits, targets, mask, vocab_size, smoothing):
    wanted = jax.nn.one_hot(targets, vocab_size) * (1 - smoothing) + smoothing / vocab_size
    return -jnp.sum(wanted * jax.nn.log_softmax(logits[..., :vocab_size]) * mask[..., None])


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def assert_trees_close(actual, expected, tolerance=1e-4):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, got), wanted in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=False, err_msg=str(path))


def assert_same_value_and_gradient(fast, naive, *arguments):
    def probed(function, *arguments):
        value, pull_back = jax.vjp(function, *arguments)
        return value, pull_back(jnp.asarray(normal(*value.shape, seed=9)))

    assert_trees_close(*(jax.jit(probed, static_argnums=0)(function, *arguments) for function in (fast, naive)))
