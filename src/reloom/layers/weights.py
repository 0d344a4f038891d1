"""The forms in which a dense layer's kernel reaches it. Each is a pytree that knows its own matmul.

The plain form is an array [in, out], and weights are stored in no other. layers/rounding.py has the narrow forms.
"""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

from reloom.kernels.dense import matmul, matmul_with_table
from reloom.kernels.dropout import dropout

MATMUL = "matmul"  # The name under which recomputation policies find the outputs of dense layers.


class Kernel(abc.ABC):
    __array_priority__ = 100  # NumPy leaves its operators to this class, as it does to JAX's arrays.

    @abc.abstractmethod
    def matmul(self, x: Array, dtype: DTypeLike, bias: Array | None) -> Array:
        """[..., in] -> [..., out], of `dtype` operands, summed in float32."""

    @abc.abstractmethod
    def __jax_array__(self) -> Array:
        """The plain form, for a user's block that reads a kernel itself, as one that ties two layers does."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(self.__jax_array__(), name)


def _as_for_an_array(operator: str) -> property:
    return property(lambda kernel: getattr(kernel.__jax_array__(), operator))


for _name in ("getitem", "neg", "pow", "truediv", "add", "radd", "sub", "rsub", "mul", "rmul", "matmul", "rmatmul"):
    setattr(Kernel, f"__{_name}__", _as_for_an_array(f"__{_name}__"))


def project(x: Array, kernel: Array | Kernel, dtype: DTypeLike, bias: Array | None = None) -> Array:
    return kernel.matmul(x, dtype, bias) if isinstance(kernel, Kernel) else plus_bias(matmul(x, kernel, dtype), bias)


def plus_bias(y: Array, bias: Array | None) -> Array:
    return y if bias is None else y + bias


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Transposed(Kernel):
    """A CPU multiplies a few rows much faster by a kernel that is held as [out, in]."""

    table: Array

    def matmul(self, x: Array, dtype: DTypeLike, bias: Array | None) -> Array:
        return plus_bias(matmul_with_table(x, self.table, dtype), bias)

    def __jax_array__(self) -> Array:
        return self.table.T


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapter:
    """All of LoRA's factors for one kernel, side by side."""

    a: Array
    b: Array
    seed: Array | None  # For dropout. A float, since everything among the weights must be able to have a gradient.
    rate: float = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapted(Kernel):
    """Outside a loop over layers the adapter may be `Stacked`, and until it is gathered the base may be a `Shard`."""

    base: Any
    adapter: Any

    def matmul(self, x: Array, dtype: DTypeLike, bias: Array | None) -> Array:
        y, adapter = project(x, self.base, dtype, bias), self.adapter  # With the bias last, XLA keeps more in memory.
        if adapter.seed is not None:
            x = dropout(x, adapter.rate, adapter.seed.astype(jnp.uint32))
        # Recomputed for a gradient, the narrow product would be made transposed, which a CPU does slowly.
        return y + matmul(checkpoint_name(matmul(x, adapter.a, dtype), MATMUL), adapter.b, dtype)

    def __jax_array__(self) -> Array:
        return jnp.asarray(self.base) + self.adapter.a @ self.adapter.b


def has_dropout(weight: Any) -> bool:
    return isinstance(weight, Adapted) and weight.adapter.seed is not None
