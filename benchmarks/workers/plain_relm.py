"""ReLM's equations in plain JAX, with a sequential scan and a one-hot loss. Arguments: vocabulary, rows, length, steps.

The gate is squashed, as in Reloom's default: the raw one overflows, and that would change the timing.
"""

import functools
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from benchmarks.workers.timing import LAYERS, WIDTH, report_steps

random = np.random.default_rng(0)


def new_dense(inputs: int, outputs: int) -> tuple[Any, Any]:
    return np.float32(random.normal(0, inputs**-0.5, (inputs, outputs))), jnp.zeros(outputs)


def new_norm() -> tuple[Array, Array]:
    return jnp.ones(WIDTH), jnp.zeros(WIDTH)


def new_block() -> dict[str, Any]:
    square = {name: new_dense(WIDTH, WIDTH) for name in ("q", "k", "v", "out")}
    norms = {name: new_norm() for name in ("before", "mixed", "after")}
    others = {
        "gate": new_dense(WIDTH, 1),
        "glu": new_dense(WIDTH, 2 * WIDTH),
        "up": new_dense(WIDTH, 64),
        "down": new_dense(64, WIDTH),
    }
    return square | norms | others


def dense(w: Any, x: Array) -> Array:
    return x @ w[0] + w[1]


def layer_norm(w: Any, x: Array) -> Array:
    return (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-5) * w[0] + w[1]


def block(w: Any, x: Array) -> Array:
    n = layer_norm(w["before"], x)
    s = ((jnp.tanh(dense(w["q"], n)) + 1) / 2 * (jnp.tanh(dense(w["k"], n)) + 1) / 2).swapaxes(0, 1)
    a = jax.nn.sigmoid(dense(w["gate"], n)).swapaxes(0, 1)
    _, h = jax.lax.scan(lambda h, now: (now[0] * now[1] + (1 - now[0]) * h,) * 2, s[0], (a, s))
    value, gate = jnp.split(dense(w["glu"], layer_norm(w["mixed"], dense(w["v"], n) * h.swapaxes(0, 1) + x)), 2, -1)
    x = dense(w["out"], value * jax.nn.silu(gate))
    return x + layer_norm(w["after"], dense(w["down"], jax.nn.silu(dense(w["up"], x))))


def loss(w: Any, tokens: Array) -> Array:
    x = w["tokens"][tokens] + w["positions"]
    for weights in w["blocks"]:
        x = block(weights, x)
    logits = layer_norm(w["norm"], x) @ w["tokens"].T
    return -jnp.sum(jax.nn.one_hot(jnp.roll(tokens, -1, 1), logits.shape[-1]) * jax.nn.log_softmax(logits), -1).mean()


if __name__ == "__main__":
    vocabulary, rows, length, steps = map(int, sys.argv[1:])
    tables = {
        name: np.float32(random.normal(0, 0.02, (size, WIDTH)))
        for name, size in (("tokens", vocabulary), ("positions", length))
    }
    weights = {**tables, "blocks": [new_block() for _ in range(LAYERS)], "norm": new_norm()}
    optimizer, tokens = optax.adamw(1e-3, b2=0.95, weight_decay=0.1), random.integers(0, vocabulary, (rows, length))

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: Any, tokens: Array) -> Any:
        updates, slots = optimizer.update(jax.grad(loss)(state[0], tokens), state[1], state[0])
        return optax.apply_updates(state[0], updates), slots

    states = [(weights, optimizer.init(weights))]
    report_steps(lambda: states.append(jax.block_until_ready(update(states.pop(), tokens))), rows * length, steps)
