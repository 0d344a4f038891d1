"""What a model says about each of its weights. Optimizers, sharding, adapters and freezing read nothing else."""

import dataclasses
import fnmatch
import zlib
from collections.abc import Iterable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from reloom.errors import UserError

# 'matrix' is a block's dense kernel, 'trax_matrix' the kernel of one of Trax's own `Dense` layers, and 'vector' a
# norm's scale or a bias.
Role = Literal["embedding", "head", "matrix", "trax_matrix", "adapter", "vector", "other"]
Axes = tuple[str | None, ...]
FROM_STREAM: Axes = ("embed", "hidden")
INTO_STREAM: Axes = ("hidden", "embed")


@dataclasses.dataclass(frozen=True)
class Spec:
    """A weight's shape, the normal distribution it starts from, and its part in training."""

    shape: tuple[int, ...]
    std: float = 0.0
    mean: float = 0.0
    _: dataclasses.KW_ONLY
    role: Role | None = None
    axes: Axes | None = None  # Logical names, which parallel/sharding.py maps to the mesh.
    dtype: str = "float32"
    trainable: bool = True
    # For a kernel that `dense` reads: the name and width of each projection that it holds side by side.
    parts: tuple[tuple[str, int], ...] = ()
    rounding: str | None = None  # How it is held in memory, if not as it is stored. See layers/rounding.py.

    def sample(self, key: Array) -> Array:
        if self.std == 0:
            return jnp.full(self.shape, self.mean, jnp.float32)
        return self.mean + self.std * jax.random.normal(key, self.shape, jnp.float32)

    def completed(self, name: str) -> "Spec":
        """A block may give only a shape. Its weight's role and axes then follow from the name."""
        axes = self.axes
        if axes is None:
            last = INTO_STREAM if name.endswith((".out.kernel", ".down.kernel", "embedding")) else FROM_STREAM
            axes = (*[None] * (len(self.shape) - 2), *last) if len(self.shape) > 1 else (None,) * len(self.shape)
        if len(axes) != len(self.shape):
            raise UserError(f"the weight {name} has the shape {self.shape} but the axes {axes}. Give one for each.")
        if self.trainable and self.dtype != "float32":
            raise UserError(f"the weight {name} is {self.dtype}, but only float32 trains. Set trainable=False.")
        return dataclasses.replace(self, role=self.role or role_by_name(name, self.shape), axes=axes)


Specs = dict[str, Spec]


def role_by_name(name: str, shape: tuple[int, ...]) -> Role:
    if len(shape) < 2:
        return "vector"
    if name == "head.kernel":
        return "head"
    return "matrix" if name.endswith(".kernel") and len(shape) == 2 and min(shape) > 1 else "other"


def name_hash(name: str) -> int:
    return zlib.crc32(name.encode())


def shapes_of(specs: Specs) -> dict[str, jax.ShapeDtypeStruct]:
    return {name: jax.ShapeDtypeStruct(spec.shape, jnp.dtype(spec.dtype)) for name, spec in specs.items()}


def matching(names: Iterable[str], patterns: Sequence[str], setting: str) -> set[str]:
    """The names that some pattern matches. A pattern that matches none is a mistake."""
    names, found = list(names), set()
    for pattern in patterns:
        if not (matches := [name for name in names if fnmatch.fnmatchcase(name, pattern)]):
            shown = [name for name in names if ".0." in name or not name.startswith(("blocks.", "encoder."))]
            raise UserError(f"{setting}: {pattern!r} matches nothing. Names look like {', '.join(shown[:16])}.")
        found.update(matches)
    return found


def frozen(specs: Specs, patterns: Sequence[str], dtype: str) -> Specs:
    """Freezes what `patterns` match. Frozen matrices are held in `dtype`; vectors are small, and stay as they are."""
    chosen, result = matching(specs, patterns, "run.freeze"), {}
    for name, spec in specs.items():
        if name in chosen or not spec.trainable:
            narrows = len(spec.shape) > 1 and spec.dtype == "float32" and spec.role != "adapter"
            spec = dataclasses.replace(spec, trainable=False, dtype=dtype if narrows else spec.dtype)
        result[name] = spec
    if not any(spec.trainable for spec in result.values()):
        raise UserError("every weight is frozen, so nothing would train. Narrow the patterns of run.freeze.")
    return result
