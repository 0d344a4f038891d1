"""Naive twins of the gated delta rule and the short convolution: one token at a time."""

import jax
import jax.numpy as jnp


def delta_rule(q, k, v, log_decay, strength, state, positions):
    """The outputs, and the state after every token: [batch, heads, time, ...]."""

    def step(state, token):
        q, k, v, log_decay, strength, position = token
        erase = jnp.eye(len(k)) - strength * jnp.outer(k, k)
        state = jnp.exp(log_decay) * erase @ jnp.where(position == 0, 0, state) + strength * jnp.outer(k, v)
        return state, (state.T @ q, state)

    def head(state, *tokens):
        return jax.lax.scan(step, state, tokens)[1]

    return jax.vmap(jax.vmap(head, (0, 0, 0, 0, 0, 0, None)))(state, q, k, v, log_decay, strength, positions)


def short_convolution(x, filters, positions):
    def token(row, t):
        return sum(filters[-1 - back] * x[row, t - back] for back in range(min(len(filters), positions[row, t] + 1)))

    return jnp.array([[token(row, t) for t in range(x.shape[1])] for row in range(x.shape[0])])
