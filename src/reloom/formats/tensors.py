"""Between our weights and another program's tensors, one at a time in either direction."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np
import safetensors

from reloom.deferred import Deferred
from reloom.errors import UserError
from reloom.layers.specs import Specs
from reloom.models.families.family import Fused, Modules, WeightNames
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
    columns: np.ndarray | None = None  # Another order for them.
    is_exponential: bool = False  # Whether ours is the log of theirs, before `factor`.

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]

    def read(self, weights: Mapping[str, Any]) -> np.ndarray:
        values = np.array(self._view(np.asarray(weights[self.weight]))[self._index], np.float32, order="C")
        if self.is_exponential:
            values = np.exp(values)
        values *= np.float32(self.factor)
        values -= np.float32(self.offset)
        return values.reshape(self.shape)

    def restore(self, weight: np.ndarray, values: np.ndarray) -> None:
        if self.offset or self.factor != 1:
            values = (values + np.float32(self.offset)) / np.float32(self.factor)
        values = values.reshape(len(values), -1) if weight.ndim > 1 else values
        self._view(weight)[self._index] = np.log(values) if self.is_exponential else values

    @property
    def _index(self) -> Any:
        return self.rows if self.columns is None else (self.rows, self.columns)

    def _view(self, weight: np.ndarray) -> np.ndarray:
        return weight.T if self.transposed else weight


def layout(names: WeightNames, specs: Specs, vocab_size: int) -> Iterator[Tensor]:
    """Our embedding and head are padded. Theirs have `vocab_size` rows."""
    for weight, spec in specs.items():
        layer, _, kind = weight.rpartition(".")
        block, modules = _modules(names, specs, weight)
        if isinstance(whole := modules.get(weight), str):
            yield Tensor(block + whole, spec.shape, weight, "", slice(None), False)
            continue
        transposed = weight == HEAD or kind == "filters" or (names.transposes and kind == "kernel")
        height, *rest = spec.shape[::-1] if transposed else spec.shape
        rest = [*names.filter_axes, *rest] if kind == "filters" else rest
        ending, offset = "bias" if kind == "bias" else "weight", names.norm_offset if kind == "scale" else 0.0
        height = vocab_size if weight in (EMBEDDING, HEAD) else height
        for module, part, rows in _pieces(modules[layer], specs.get(f"{layer}.kernel", spec).parts, height):
            count = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
            yield Tensor(f"{block}{module}.{ending}", (count, *rest), weight, part, rows, transposed, offset)


def _modules(names: WeightNames, specs: Specs, weight: str) -> tuple[str, Modules]:
    """What their names start with in the block of `weight`, and the rest of each, by our full name."""
    if not weight.startswith("blocks."):
        return "", names.layers
    number = weight.split(".")[1]
    own = names.convolving if f"blocks.{number}.mixer.conv.filters" in specs else {}
    modules = {f"blocks.{number}.{layer}": theirs for layer, theirs in {**names.block_layers, **own}.items()}
    return f"{names.block.format(number)}.", modules


def _pieces(theirs: Any, parts: Sequence[tuple[str, int]], height: int) -> list[tuple[str, str, slice | np.ndarray]]:
    """Their modules for one of our layers, each with its part and its rows."""
    if isinstance(theirs, str):
        return [(theirs, "", slice(0, height))]
    ends = itertools.accumulate(width for _, width in parts)
    spans = {part: slice(end - width, end) for (part, width), end in zip(parts, ends, strict=True)}
    if isinstance(theirs, Fused):
        return [(theirs.module, "", np.concatenate([np.r_[spans[part]] for part in theirs.parts]))]
    return [(theirs[part], part, span) for part, span in spans.items()]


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


def lazy_weight(tensors: Sequence[Tensor], stored: Mapping[str, FileTensor], shape: tuple[int, ...]) -> Any:
    """Ours, from all of their tensors that hold it. One whose rows or axes differ is read whole or not at all."""
    first = tensors[0]
    lazy = LazyWeight([stored[tensor.name] for tensor in tensors], shape, first.transposed, first.offset)
    if isinstance(first.rows, slice) and len(first.shape) == len(shape):
        return lazy

    def read() -> np.ndarray:
        weight = np.empty(shape, lazy.dtype)
        first.restore(weight, stored[first.name].read())
        return weight

    return Deferred(shape, lazy.dtype, read)


def _from(spans: Sequence[range], corner: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(span.start - start, span.stop - start) for span, start in zip(spans, corner, strict=True))
