"""Between our weights and another program's tensors, one at a time in either direction."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np
import safetensors

from reloom.errors import UserError
from reloom.layers.specs import Specs
from reloom.models.families.family import WeightNames
from reloom.store.stored import differences

EMBEDDING, HEAD = "tokens.embedding", "head.kernel"
_FLOATS: dict[str, Any] = {"BF16": ml_dtypes.bfloat16, "F16": np.float32, "F32": np.float32, "F64": np.float32}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """One of their tensors: `rows` of one of our weights or of its transpose, times `factor`, less `offset`."""

    name: str
    shape: tuple[int, ...]
    weight: str
    part: str  # Of a fused kernel. Empty for a whole weight.
    rows: slice | np.ndarray
    transposed: bool
    offset: float = 0.0
    factor: float = 1.0

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    def read(self, weights: Mapping[str, Any]) -> np.ndarray:
        values = np.array(self._view(np.asarray(weights[self.weight]))[self.rows], np.float32, order="C")
        values *= np.float32(self.factor)
        values -= np.float32(self.offset)
        return values

    def restore(self, weights: Mapping[str, np.ndarray], values: np.ndarray) -> None:
        self._view(weights[self.weight])[self.rows] = (values + np.float32(self.offset)) / np.float32(self.factor)

    def _view(self, weight: np.ndarray) -> np.ndarray:
        return weight.T if self.transposed else weight


def layout(names: WeightNames, specs: Specs, vocab_size: int) -> Iterator[Tensor]:
    """Our embedding and head are padded. Theirs have `vocab_size` rows."""
    for weight, spec in specs.items():
        layer, _, kind = weight.rpartition(".")
        transposed = weight == HEAD or (names.transposes and kind == "kernel")
        offset = names.norm_offset if kind == "scale" else 0.0
        height, *rest = spec.shape[::-1] if transposed else spec.shape
        start = 0
        for module, part, rows in _modules(names, specs, layer, vocab_size if weight in (EMBEDDING, HEAD) else height):
            name = f"{module}.{'bias' if kind == 'bias' else 'weight'}"
            yield Tensor(name, (rows, *rest), weight, part, slice(start, start + rows), transposed, offset)
            start += rows


def _modules(names: WeightNames, specs: Specs, layer: str, height: int) -> list[tuple[str, str, int]]:
    """Their modules for one of our layers, each with its part and its number of rows."""
    if layer in names.layers:
        return [(names.layers[layer], "", height)]
    _, number, within = layer.split(".", 2)
    block, theirs = names.block.format(number), names.block_layers[within]
    if isinstance(theirs, str):
        return [(f"{block}.{theirs}", "", height)]
    return [(f"{block}.{theirs[part]}", part, rows) for part, rows in specs[f"{layer}.kernel"].parts]


@dataclasses.dataclass(frozen=True)
class FileTensor:
    """A tensor that stays in its safetensors file until a part of it is asked for."""

    path: Path
    name: str
    shape: tuple[int, ...]
    stored_type: str

    @property
    def dtype(self) -> np.dtype:
        if self.stored_type not in _FLOATS:
            raise UserError(
                f"the tensor {self.name} in {self.path} is of type {self.stored_type}, and Reloom reads only "
                f"{', '.join(_FLOATS)}. Use the model that it was quantized from."
            )
        return np.dtype(_FLOATS[self.stored_type])

    def read(self, *index: slice) -> np.ndarray:
        # The file is mapped for this read alone, so that its pages do not pile up in the process's memory.
        with safetensors.safe_open(self.path, "numpy") as file:
            part = file.get_slice(self.name)[index] if index else file.get_tensor(self.name)
        return part.astype(self.dtype, copy=False)


def list_tensors(path: Path) -> dict[str, FileTensor]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            views = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {name: FileTensor(path, name, tuple(v.get_shape()), v.get_dtype()) for name, v in views.items()}
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from None


def shape_differences(tensors: Mapping[str, FileTensor], wanted: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Any floating-point type will do."""
    types = {name: tensor.dtype for name, tensor in tensors.items()}
    expected = {name: jax.ShapeDtypeStruct(shape, types.get(name, np.float32)) for name, shape in wanted.items()}
    return differences(tensors, expected)


@dataclasses.dataclass(frozen=True)
class LazyWeight:
    """`parts` side by side along the last axis, cut or padded with zeros to `shape`, plus `offset`."""

    parts: Sequence[FileTensor]
    shape: tuple[int, ...]
    transposed: bool = False
    offset: float = 0.0

    @property
    def dtype(self) -> np.dtype:
        """Vectors are small, and are always held in float32."""
        is_narrow = len(self.shape) > 1 and all(part.dtype == ml_dtypes.bfloat16 for part in self.parts)
        return np.dtype(ml_dtypes.bfloat16 if is_narrow else np.float32)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[()], dtype)

    def __getitem__(self, index: Any) -> np.ndarray:
        slices = index if isinstance(index, tuple) else (index,)
        if not all(isinstance(part, slice) and part.step in (None, 1) for part in slices):
            return self[()][index]
        slices += (slice(None),) * (len(self.shape) - len(slices))
        wanted = [range(size)[part] for part, size in zip(slices, self.shape, strict=True)]
        result, column = np.zeros([len(span) for span in wanted], self.dtype), 0
        for part in self.parts:
            shape = part.shape[::-1] if self.transposed else part.shape
            corner = [*[0] * (len(shape) - 1), column]
            column += shape[-1]
            overlap = [
                range(max(w.start, c), min(w.stop, c + n)) for w, c, n in zip(wanted, corner, shape, strict=True)
            ]
            if all(overlap):
                inside = _from(overlap, corner)
                values = part.read(*inside[::-1]).T if self.transposed else part.read(*inside)
                result[_from(overlap, [span.start for span in wanted])] = values
        return result + np.float32(self.offset) if self.offset else result


def _from(spans: Sequence[range], corner: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(span.start - start, span.stop - start) for span, start in zip(spans, corner, strict=True))
