"""Matrices that do not train, held in fewer bits: 'bfloat16', 'int8' or 'int4'. Each is a table [out, in].

int8 has a scale for each output. Its inputs are mixed first, 64 at a time, by a Hadamard matrix, which spreads the few
huge values that a trained model's activations have (Ashkboos et al., 2024). They can then be rounded to int8 too.
int4 has a scale for each input, and one for each 32 weights of an output. It is widened to be multiplied.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from reloom.checks import QUANTIZED_TYPES
from reloom.kernels.dense import dot
from reloom.kernels.target import platform
from reloom.layers.specs import Spec, Specs, shapes_of
from reloom.layers.weights import Kernel, plus_bias
from reloom.parallel.sharding import partition

_MIXED, _GROUP = 64, 32
_NIBBLES = np.arange(0, 32, 4, dtype=np.uint32)[:, None]  # Where each of a word's eight weights starts.
_MOST_WIDENED = 2**23  # Weights at a time.
_TINY = 1e-30


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rounded(Kernel):
    values: Array
    scales: Any  # [out, groups]. In int4, a group is the inputs whose places are equal modulo the number of groups.
    input_scales: Any  # [1, in]
    operands: Any = dataclasses.field(metadata={"static": True})  # Their type, wherever it is widened.
    is_table: bool = dataclasses.field(metadata={"static": True})  # Whether its plain form is [out, in].

    @property
    def inputs(self) -> int:
        return (self.values if self.input_scales is None else self.input_scales).shape[1]

    @property
    def T(self) -> "Rounded":
        return dataclasses.replace(self, is_table=not self.is_table)

    def matmul(self, x: Array, dtype: DTypeLike, bias: Array | None) -> Array:
        return plus_bias(self._times(x), bias)

    @jax.jit  # Traced once for all the layers.
    def _times(self, x: Array) -> Array:
        rows = self._unmixed(x.reshape(-1, x.shape[-1]).astype(jnp.float32))
        return _product(rows, self).reshape(*x.shape[:-1], -1)

    def __getitem__(self, index: Any) -> Array:
        if not self.is_table or isinstance(index, tuple | slice):
            return self.__jax_array__()[index]
        rows = jax.tree.map(lambda x: x[jnp.ravel(index)], (self.values, self.scales))
        return self._unmixed(_widened(*rows)).reshape(*jnp.shape(index), -1)

    def __jax_array__(self) -> Array:
        table = self._unmixed(_widened(self.values, self.scales))
        return table if self.is_table else table.T

    def _unmixed(self, rows: Array) -> Array:
        """Undoes what was done to the table's inputs before rounding. Done to a matmul's inputs, it has that effect."""
        if self.values.dtype == jnp.int8:
            return _mixed(rows)
        return rows if self.input_scales is None else rows * self.input_scales


def _mixed(rows: Array) -> Array:
    """It is its own inverse."""
    places = np.arange(size := math.gcd(rows.shape[1], _MIXED))
    hadamard = (-1.0) ** np.bitwise_count(places[:, None] & places) / size**0.5
    return jnp.matmul(rows.reshape(-1, size), np.float32(hadamard), precision="highest").reshape(rows.shape)


def _to_int8(rows: Array) -> tuple[Array, Array]:
    scales = jnp.abs(rows).max(1, keepdims=True) / 127 + _TINY
    return jnp.round(rows / scales).astype(jnp.int8), scales


def _to_int4(rows: Array) -> tuple[Array, Array]:
    """Each group's largest weight becomes -8, whatever its sign, so that all 16 levels are used."""
    groups = rows.reshape(len(rows), math.gcd(rows.shape[1], _GROUP), -1)
    highest, lowest = groups.max(1, keepdims=True), groups.min(1, keepdims=True)
    scales = (jnp.where(highest > -lowest, highest, lowest) / -8).astype(jnp.bfloat16)
    levels = jnp.clip(jnp.round(groups / jnp.where(scales == 0, 1, scales)) + 8, 0, 15).astype(jnp.uint32)
    return (levels.reshape(len(rows), len(_NIBBLES), -1) << _NIBBLES).sum(1), scales[:, 0]


def _widened(values: Array, scales: Array | None) -> Array:
    if scales is None:
        return values.astype(jnp.float32)
    if values.dtype == jnp.uint32:
        values = ((values[:, None] >> _NIBBLES) & 15).astype(jnp.int32) - 8
    groups = values.astype(jnp.float32).reshape(len(values), -1, scales.shape[1])
    return (groups * scales[:, None]).reshape(len(values), -1)


def _parts(kernel: Rounded) -> tuple[Array, Array]:
    """The values and the scales, cut along the outputs into parts that are small enough to widen."""
    outputs = len(kernel.values)
    count = next(n for n in range(-(-outputs * kernel.inputs // _MOST_WIDENED), outputs + 1) if outputs % n == 0)
    return jax.tree.map(lambda x: x.reshape(count, -1, x.shape[1]), (kernel.values, kernel.scales))


def _dot_with_part(rows: Array, part: tuple[Array, Array], axis: int, dtype: DTypeLike) -> Array:
    # Unless it waits for the rows, XLA may widen every layer at the start.
    return dot(rows, _widened(part[0], part[1] + 0 * rows[0, 0]), axis, dtype)


@jax.custom_vjp
def _product(rows: Array, kernel: Rounded) -> Array:
    if kernel.scales is None:
        return dot(rows, kernel.values, 1, kernel.operands)
    if kernel.values.dtype == jnp.int8 and platform() == "cpu":
        small, scales = _to_int8(rows)
        return dot(small, kernel.values, 1, jnp.int8) * scales * kernel.scales[:, 0]
    products = jax.lax.map(lambda part: _dot_with_part(rows, part, 1, kernel.operands), _parts(kernel))
    return products.swapaxes(0, 1).reshape(len(rows), -1)


def _backward(kernel: Rounded, grad: Array) -> tuple[Array, None]:
    """Never in int8, which would round the many small gradients of a head to nothing."""
    if kernel.scales is None:
        return dot(grad, kernel.values, 0, kernel.operands), None

    def add(total: Array, item: Any) -> tuple[Array, None]:
        return total + _dot_with_part(item[0], item[1], 0, kernel.operands), None

    parts = _parts(kernel)
    grads = grad.reshape(len(grad), len(parts[0]), -1).swapaxes(0, 1)
    return jax.lax.scan(add, jnp.zeros((len(grad), kernel.inputs)), (grads, parts))[0], None


_product.defvjp(lambda rows, kernel: (_product(rows, kernel), kernel), _backward)


def with_rounding(specs: Specs, kind: str | None) -> Specs:
    """Marks the dense layers' kernels, the embedding and the head. The last two lose too much in int4."""

    def rounding(name: str, spec: Spec) -> str | None:
        is_kernel = spec.role == "matrix" and bool(spec.parts)
        if not (is_kernel or (len(spec.shape) == 2 and name in ("tokens.embedding", "head.kernel"))):
            return None
        return "int8" if kind == "int4" and (not is_kernel or spec.shape[0] % len(_NIBBLES)) else kind

    return {name: dataclasses.replace(spec, rounding=rounding(name, spec)) for name, spec in specs.items()}


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _round(weight: Array, kind: str, dtype: Any, is_table: bool) -> Rounded:
    table = (weight if is_table else weight.T).astype(jnp.float32)
    if kind == "int4":
        input_scales = jnp.sqrt(jnp.mean(table * table, 0, keepdims=True)) + _TINY
        return Rounded(*_to_int4(table / input_scales), input_scales, dtype, is_table)
    values, scales = _to_int8(_mixed(table)) if kind == "int8" else (table.astype(kind), None)
    return Rounded(values, scales, None, dtype, is_table)


def hold(weight: Any, spec: Spec, dtype: DTypeLike, placed: NamedSharding | None = None) -> Any:
    """`weight` on its devices, in the form that `spec` says. To be rounded, a large one is widened a part at a time."""
    if spec.rounding is None:
        values = weight if isinstance(weight, jax.Array) else np.asarray(weight)
        return jax.device_put(values.astype(jnp.dtype(spec.dtype), copy=False), placed)
    is_table = spec.role == "embedding"
    count = 1 if spec.rounding == "int4" else -(-math.prod(spec.shape) // (4 * _MOST_WIDENED))
    parts = [
        jax.block_until_ready(_round(part, spec.rounding, jnp.dtype(dtype), is_table))
        for part in np.array_split(np.asarray(weight), count, 0 if is_table else 1)
    ]
    whole = jax.tree.map(lambda *each: jnp.concatenate(each), *parts) if count > 1 else parts[0]
    if placed is None:
        return whole
    by_output = jax.tree.map(lambda x: partition(x.shape, ("hidden", None), placed.mesh.shape), whole)
    return jax.device_put(whole, jax.tree.map(lambda axes: NamedSharding(placed.mesh, axes), by_output))


def held_shapes(specs: Specs, dtype: DTypeLike = jnp.float32) -> dict[str, Any]:
    """`shapes_of`, with a `Rounded` of shapes for each weight that is one."""
    return {
        name: _round.eval_shape(x, kind, jnp.dtype(dtype), specs[name].role == "embedding")
        if (kind := specs[name].rounding)
        else x
        for name, x in shapes_of(specs).items()
    }


def bytes_of(weights: Mapping[str, Any]) -> int:
    """Of weights in any form, or of their shapes."""
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(weights))


def quantized_bytes(specs: Specs) -> dict[str, int]:
    """What the weights would take with each `-quantize`."""
    return {kind: bytes_of(held_shapes(with_rounding(specs, kind))) for kind in QUANTIZED_TYPES}
