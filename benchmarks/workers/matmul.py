"""The machine's rate on a 2048-square float32 matrix product in JAX."""

import json
import timeit

import jax
import jax.numpy as jnp

if __name__ == "__main__":
    x, product = jax.random.normal(jax.random.key(0), (2048, 2048)), jax.jit(jnp.matmul)
    seconds = sorted(timeit.repeat(lambda: product(x, x).block_until_ready(), number=1, repeat=21))[10]
    print(json.dumps({"gflops": 2 * 2048**3 / seconds / 1e9}))
