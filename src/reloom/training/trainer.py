"""Holds the weights and the optimizer's slots on the mesh, and runs the compiled step on them."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reloom.data.rows import Batch
from reloom.kernels.long_rows import compiler_options
from reloom.layers.base import prefixed, scope
from reloom.parallel import sharding
from reloom.training.step import State, Step


class Trainer:
    def __init__(self, step: Step, mesh: Mesh, batch_size: int, length: int) -> None:
        self.step, self.mesh = step, mesh
        self._batch_shape = (batch_size, length)
        self._per_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        weights = step.model.weight_shapes()
        slots = jax.eval_shape(step.optimizer.init_all, weights)
        self._shardings = State(
            sharding.weight_shardings(weights, mesh), sharding.weight_shardings(slots, mesh), sharding.replicated(mesh)
        )
        self.shapes = jax.tree.map(
            lambda x, placed: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed),
            State(weights, slots, jax.ShapeDtypeStruct((), jnp.int32)),
            self._shardings,
        )
        self.state = self.shapes
        self._signals = functools.cache(self._spread_signal)

    def initialise(self, seed: int, given: Mapping[str, np.ndarray] | None = None) -> None:
        """Starts from `given` weights, and from random ones for any that it lacks."""
        given, placed = given or {}, self._shardings.weights
        weights = self.step.model.initial_weights(seed, placed) if given.keys() != placed.keys() else {}
        for name, values in given.items():
            weights[name] = jax.make_array_from_callback(values.shape, placed[name], values.__getitem__)
        rest = jax.jit(lambda w: (self.step.optimizer.init_all(w), jnp.int32(0)), out_shardings=self._shardings[1:])
        self.state = State(weights, *rest(weights))

    def named_arrays(self) -> dict[str, Any]:
        """The state as a checkpoint holds it."""
        weights, slots, count = self.state
        return prefixed("weights", weights) | prefixed("optimizer", {**slots, "count": count})

    def restore(self, arrays: Mapping[str, jax.Array]) -> None:
        slots = scope(arrays, "optimizer")
        count = slots.pop("count")
        self.state = State(scope(arrays, "weights"), slots, count)

    def jitted(self) -> Any:
        return jax.jit(self.step, out_shardings=(self._shardings, sharding.replicated(self.mesh)), donate_argnums=0)

    def abstract_arguments(self) -> tuple[Any, ...]:
        def array(shape: tuple[int, ...], dtype: Any, placed: NamedSharding) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=placed)

        rows, everywhere = sharding.batch_sharding(self.mesh), sharding.replicated(self.mesh)
        ids, mask = (array(self._batch_shape, dtype, rows) for dtype in (jnp.int32, jnp.float32))
        batch = Batch(ids, ids, ids, mask, array(self._batch_shape[:1], jnp.int32, rows))
        scalars = array((2,), jnp.uint32, everywhere), array((), jnp.float32, everywhere)
        return self.shapes, batch, *scalars, array((self.mesh.size,), jnp.int32, self._per_device)

    @functools.cached_property
    def compiled(self) -> Any:
        return self.jitted().lower(*self.abstract_arguments()).compile(compiler_options(self._batch_shape[1]))

    def state_bytes(self) -> int:
        """What one device holds of the weights and the slots."""
        leaves = jax.tree.leaves(self.shapes)
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)

    def temporary_bytes(self) -> int:
        """The compiler's estimate of what one device needs during a step, besides the state."""
        analysis = self.compiled.memory_analysis()
        return analysis.temp_size_in_bytes if analysis else 0

    def one_step(self, batch: Batch, key: np.ndarray, learning_rate: float, signal: int = 0) -> dict[str, jax.Array]:
        """Starts a step and returns at once. Reading its statistics waits for it."""
        self.state, statistics = self.compiled(self.state, batch, key, np.float32(learning_rate), self._signals(signal))
        return statistics

    def _spread_signal(self, signal: int) -> jax.Array:
        return jax.make_array_from_callback((self.mesh.size,), self._per_device, lambda _: np.full(1, signal, np.int32))
