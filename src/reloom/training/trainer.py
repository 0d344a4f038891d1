"""Holds the weights and the optimizer's state on the mesh, runs the compiled step on them, and sizes that step."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from reloom.deferred import Deferred
from reloom.kernels.long_sequences import compiler_options
from reloom.kernels.target import traced_for
from reloom.layers.base import prefixed, scope
from reloom.layers.rounding import held_shapes, hold
from reloom.layers.specs import Specs
from reloom.parallel import sharding
from reloom.store.steps import REFERENCE
from reloom.training.stacking import groups_to_stack, stack, unstack
from reloom.training.step import State, Step


class Trainer:
    """`specs` says which weights train, if not the model's own."""

    def __init__(self, step: Step, mesh: Mesh, batch_size: int, length: int, specs: Specs | None = None) -> None:
        self.specs = specs = specs or step.model.specs()
        self._groups = groups_to_stack(step.model, specs, mesh)
        stacked, self.mesh = frozenset(self._groups), mesh
        self._batch_size, self._length = batch_size, length
        self._per_device = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self.placed = sharding.weight_shardings(specs, mesh)
        held = held_shapes(specs, step.dtype)
        weights = {name: jax.tree.map(functools.partial(_on, self.placed[name]), x) for name, x in held.items()}
        trained = {name: x for name, x in weights.items() if specs[name].trainable}
        self._frozen_shapes: dict[str, Any] = {name: x for name, x in weights.items() if name not in trained}
        trained = stack(trained, self._groups)
        placed = {name: x.sharding for name, x in trained.items()} | {n: self.placed[n] for n in self._frozen_shapes}
        self._constant_shapes = _shapes_on(step.objective.constants(), mesh)
        placed |= {name: x.sharding for name, x in self._constant_shapes.items()}
        informed = step.optimizer.for_weights(specs, stacked)
        self.step = dataclasses.replace(step, optimizer=informed, stacked=stacked, shardings=placed)
        everywhere, optimizer = sharding.replicated(mesh), {}
        for name, x in jax.eval_shape(self.step.optimizer.init_all, trained).items():
            weight = trained[name.partition(".")[2]]
            optimizer[name] = _on(weight.sharding if x.shape == weight.shape else everywhere, x)
        self._optimizer_groups = {
            name: [name.removesuffix(first) + member for member in self._groups[first]]
            for name in optimizer
            if (first := name.partition(".")[2]) in self._groups
        }
        self.shapes = State(trained, optimizer, jax.ShapeDtypeStruct((), jnp.int32, sharding=everywhere))
        self._shardings = jax.tree.map(lambda x: x.sharding, self.shapes)
        self.release()
        self._signals = functools.cache(self._spread_signal)

    def release(self) -> None:
        """Lets go of every array."""
        self.state, self._frozen, self._constants = self.shapes, self._frozen_shapes, self._constant_shapes
        self._reference = self.shapes.weights if self.step.objective.has_reference else {}  # Of those that train.

    def initialise(self, seed: int, given: Mapping[str, Any] | None = None) -> None:
        """Starts from `given` weights, and from random ones for any that it lacks. A host reads its own shards only."""
        given = given or {}
        lacking = {name: placed for name, placed in self.placed.items() if name not in given}
        drawn = self.step.model.initial_weights(seed, lacking) if lacking else {}
        weights: dict[str, Any] = {name: drawn.pop(name).astype(self.specs[name].dtype) for name in lacking}
        for name, values in {**given, **weights}.items():
            if self.specs[name].rounding:
                weights[name] = Deferred.of(values, self.specs[name].dtype)
            elif name in given:
                read = functools.partial(_part, values, jnp.dtype(self.specs[name].dtype))
                weights[name] = jax.make_array_from_callback(values.shape, self.placed[name], read)
        self._frozen = {name: weights.pop(name) for name in self._frozen_shapes}
        weights = stack(weights, self._groups)
        rest = jax.jit(lambda w: (self.step.optimizer.init_all(w), jnp.int32(0)), out_shardings=self._shardings[1:])
        self.state = State(weights, *rest(weights))
        self._reference = {name: jnp.copy(weights[name]) for name in self._reference}

    def set_constants(self, given: Mapping[str, Any]) -> None:
        """Those that the objective asks for."""
        self._constants = {
            name: jax.make_array_from_callback(x.shape, x.sharding, functools.partial(_part, given[name], x.dtype))
            for name, x in self._constant_shapes.items()
        }

    @property
    def weights(self) -> dict[str, Any]:
        """Every weight, by its own name."""
        return unstack(dict(self.state.weights), self._groups) | self._frozen

    @property
    def loss_weights(self) -> dict[str, Any]:
        """The same for the model's `loss`, without a copy."""
        return self.step.for_model(self.state.weights, self._frozen | self._constants)

    @property
    def reference_weights(self) -> dict[str, Any]:
        """The same, as they were before the first step. Frozen ones are shared, so LoRA copies only its adapters."""
        return self.step.for_model(self._reference, self._frozen)

    def named_arrays(self) -> dict[str, Any]:
        """The state as a checkpoint holds it."""
        return self._named(dict(self.state.weights), dict(self.state.optimizer), self.state.updates)

    @contextlib.contextmanager
    def lending_arrays(self) -> Iterator[dict[str, Any]]:
        """`named_arrays`, in place of the state and not beside it: devices may have no room for both."""
        (weights, optimizer, count), self.state = self.state, self.shapes
        arrays = self._named(weights, optimizer, count)
        try:
            yield arrays
        finally:
            self.restore(arrays)

    def _named(self, weights: dict[str, Any], optimizer: dict[str, Any], count: Any) -> dict[str, Any]:
        arrays = prefixed("weights", unstack(weights, self._groups))
        arrays |= prefixed("optimizer", {**unstack(optimizer, self._optimizer_groups), "count": count})
        weights.clear()
        optimizer.clear()
        return arrays

    def frozen_arrays(self) -> dict[str, Any]:
        """The weights that never change, which a run stores once. Those that await `quantize` are deferred."""
        return self._frozen | prefixed(REFERENCE, self._reference and unstack(dict(self._reference), self._groups))

    def quantize(self) -> None:
        self._frozen = {name: self.hold(name, x) if isinstance(x, Deferred) else x for name, x in self._frozen.items()}

    def hold(self, name: str, values: Any) -> Any:
        """A stored weight, as the step takes it."""
        return hold(values, self.specs[name], self.step.dtype, self.placed[name])

    def restore(self, arrays: dict[str, jax.Array], frozen: Mapping[str, jax.Array] | None = None) -> None:
        """Empties `arrays`, so that each is freed as it is stacked."""
        weights, optimizer = scope(arrays, "weights"), scope(arrays, "optimizer")
        arrays.clear()
        count = optimizer.pop("count")
        self.state = State(stack(weights, self._groups), stack(optimizer, self._optimizer_groups), count)
        if frozen:
            self._frozen = {name: frozen[name] for name in self._frozen_shapes}
            self._reference = self._reference and stack(scope(frozen, REFERENCE), self._groups)

    def jitted(self) -> Any:
        step = traced_for(self.mesh, self.step)
        return jax.jit(step, out_shardings=(self._shardings, sharding.replicated(self.mesh)), donate_argnums=0)

    def abstract_arguments(self) -> tuple[Any, ...]:
        def array(shape: tuple[int, ...], dtype: Any, placed: NamedSharding) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, dtype, sharding=placed)

        sequences, everywhere = sharding.batch_sharding(self.mesh), sharding.replicated(self.mesh)
        shapes = self.step.objective.batch_shapes(self._batch_size, self._length)
        batch = jax.tree.map(functools.partial(_on, sequences), shapes)
        scalars = array((2,), jnp.uint32, everywhere), array((), jnp.float32, everywhere)
        signals = array((self.mesh.size,), jnp.int32, self._per_device)
        return self.shapes, batch, *scalars, signals, self._frozen_shapes | self._constant_shapes

    @functools.cached_property
    def compiled(self) -> Any:
        options = compiler_options(self._length, self.mesh)
        return self.jitted().lower(*self.abstract_arguments()).compile(options)

    def state_bytes(self) -> int:
        """What one device holds of the weights and the optimizer's state."""
        leaves = jax.tree.leaves((self.shapes, self._frozen_shapes, self._constant_shapes, self._reference))
        return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)

    def temporary_bytes(self) -> int:
        """The compiler's estimate of what one device needs during a step, besides the state."""
        analysis = self.compiled.memory_analysis()
        return analysis.temp_size_in_bytes if analysis else 0

    def one_step(self, batch: Any, key: np.ndarray, learning_rate: float, signal: int = 0) -> dict[str, jax.Array]:
        """Starts a step and returns at once, unless it swaps to disk. Reading its statistics waits for it."""
        inputs = batch, key, np.float32(learning_rate), self._signals(signal), self._frozen | self._constants
        if not self.step.swap:
            self.state, statistics = self.compiled(self.state, *inputs)
            return statistics
        with self.step.swap.one_step():
            self.state, statistics = jax.block_until_ready(self.compiled(self.state, *inputs))
        return statistics

    def _spread_signal(self, signal: int) -> jax.Array:
        return jax.make_array_from_callback((self.mesh.size,), self._per_device, lambda _: np.full(1, signal, np.int32))


def step_bytes(trainer: Trainer) -> int:
    """What one device holds during a step. The new state takes the old one's place, and a TPU pads its arrays."""
    analysis = trainer.compiled.memory_analysis()
    arguments, code = (analysis.argument_size_in_bytes, analysis.generated_code_size_in_bytes) if analysis else (0, 0)
    return max(trainer.state_bytes(), arguments) + trainer.temporary_bytes() + code


def _part(values: Any, dtype: Any, index: Any) -> np.ndarray:
    return np.asarray(values[index], dtype)


def _shapes_on(specs: Specs, mesh: Mesh) -> dict[str, Any]:
    placed = sharding.weight_shardings(specs, mesh)
    return {name: _on(placed[name], x) for name, x in held_shapes(specs).items()}


def _on(placed: NamedSharding, x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=placed)
