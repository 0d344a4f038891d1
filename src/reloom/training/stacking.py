"""Between steps, a deep model's adapters are held with the layers stacked. Checkpoints name each layer as usual.

Hundreds of small arrays would each need kernels of their own, which take a minute to compile.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

Groups = Mapping[str, Sequence[str]]  # The names that are stacked, by the first of them.


def stack(arrays: Mapping[str, Any], groups: Groups) -> dict[str, Any]:
    """Takes arrays or their shapes, each with a sharding."""
    result = dict(arrays)
    for first, names in groups.items():
        members = [result.pop(name) for name in names]
        one = members[0]
        placed = NamedSharding(one.sharding.mesh, PartitionSpec(None, *one.sharding.spec))
        if isinstance(one, jax.ShapeDtypeStruct):
            result[first] = jax.ShapeDtypeStruct((len(names), *one.shape), one.dtype, sharding=placed)
        else:
            result[first] = jax.jit(jnp.stack, out_shardings=placed)(members)
    return result


def unstack(arrays: Mapping[str, Any], groups: Groups) -> dict[str, Any]:
    result = dict(arrays)
    for first, names in groups.items():
        whole = arrays[first]
        placed = NamedSharding(whole.sharding.mesh, PartitionSpec(*whole.sharding.spec[1:]))
        for index, name in enumerate(names):
            if isinstance(whole, jax.ShapeDtypeStruct):
                result[name] = jax.ShapeDtypeStruct(whole.shape[1:], whole.dtype, sharding=placed)
            else:
                result[name] = jax.jit(_layer, out_shardings=placed)(whole, index)
    return result


def _layer(whole: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(whole, index, keepdims=False)
