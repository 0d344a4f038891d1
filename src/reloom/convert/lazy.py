"""Tensors that stay in their safetensors files until a part of one is asked for."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from reloom.errors import UserError

_FLOATS: dict[str, Any] = {"BF16": ml_dtypes.bfloat16, "F16": np.float32, "F32": np.float32, "F64": np.float32}


@dataclasses.dataclass(frozen=True)
class FileTensor:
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
