"""Between steps, a deep model's weights are held with the layers stacked. Checkpoints name each layer as usual.

The layers then run as one loop, and the optimizer updates them together, so compiling does not grow with depth.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reloom.kernels.target import platform
from reloom.layers.specs import Specs
from reloom.models.language_model import MOST_UNROLLED_ON_CPU, LanguageModel

Groups = Mapping[str, Sequence[str]]  # The names that are stacked, by the first of them.


def groups_to_stack(model: LanguageModel, specs: Specs, mesh: Mesh) -> Groups:
    """None if some of them are frozen, or if the layers are better written out."""
    config = model.config
    if platform(mesh) == "cpu" and not config.lora and len(config.blocks + config.encoder) <= MOST_UNROLLED_ON_CPU:
        return {}
    groups = model.stackable()
    return groups if all(specs[name].trainable for names in groups.values() for name in names) else {}


def stack(arrays: dict[str, Any], groups: Groups) -> dict[str, Any]:
    """Takes arrays or their shapes, each with a sharding. It changes `arrays`, so as not to hold everything twice."""
    for first, names in groups.items():
        members = [arrays.pop(name) for name in names]
        one = members[0]
        placed = NamedSharding(one.sharding.mesh, PartitionSpec(None, *one.sharding.spec))
        if isinstance(one, jax.ShapeDtypeStruct):
            arrays[first] = jax.ShapeDtypeStruct((len(names), *one.shape), one.dtype, sharding=placed)
        else:
            arrays[first] = jax.jit(jnp.stack, out_shardings=placed)(members)
    return arrays


def unstack(arrays: dict[str, Any], groups: Groups) -> dict[str, Any]:
    """Undoes `stack`, and changes `arrays` likewise."""
    for first, names in groups.items():
        whole = arrays[first]
        placed = NamedSharding(whole.sharding.mesh, PartitionSpec(*whole.sharding.spec[1:]))
        for index, name in enumerate(names):
            if isinstance(whole, jax.ShapeDtypeStruct):
                arrays[name] = jax.ShapeDtypeStruct(whole.shape[1:], whole.dtype, sharding=placed)
            else:
                arrays[name] = jax.jit(_layer, out_shardings=placed)(whole, index)
    return arrays


def _layer(whole: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(whole, index, keepdims=False)
