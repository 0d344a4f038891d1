"""Reads the weights of a Trax `model.pkl.gz` without importing or calling anything that the file names.

NumPy's own unpickling is not used either: arrays are rebuilt from their bytes, and only with numeric types.
"""

import gzip
import pickle
import re
import zlib
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from reloom.errors import UserError

_UNREADABLE = (pickle.UnpicklingError, EOFError, zlib.error, gzip.BadGzipFile, MemoryError, OverflowError)
_MALFORMED = (ValueError, TypeError, AttributeError, LookupError)
_SHARDING_VERSION = "Oct-28-2020"  # How Trax 1.3.7 stamps a checkpoint.


class _Ignored:
    """Stands for what a checkpoint holds besides weights: its history, its input signature and lone numbers."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


class _Bfloat16:
    pass


class _Dtype:
    def __init__(self, code: Any, *flags: Any) -> None:
        self.code, self.byte_order = "u2" if code is _Bfloat16 else code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.byte_order = state[1]

    def resolve(self) -> np.dtype:
        if not re.fullmatch(r"[<>=|](?:[biuf]\d|V2)", spelling := self.byte_order + self.code):
            raise ValueError(f"it holds an array of type {self.code}")
        return np.dtype(spelling)


class _Array:
    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, is_fortran, data = state[-4:]
        self.fill(data, dtype, shape, "F" if is_fortran else "C")

    def fill(self, data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> "_Array":
        self.value = np.frombuffer(data, dtype.resolve()).reshape(shape, order=order)
        return self


def _from_buffer(*arguments: Any) -> _Array:
    return _Array().fill(*arguments)


def _from_jax(function: Any, arguments: Any, state: tuple[Any, ...], *abstract_value: Any) -> _Array:
    array = _Array()
    array.__setstate__(state)
    return array


_NUMPY_NAMES = {"multiarray._reconstruct": _Array, "multiarray.scalar": _Ignored, "numeric._frombuffer": _from_buffer}
_STAND_INS: dict[str, Any] = {
    **{f"numpy.{core}.{name}": target for core in ("core", "_core") for name, target in _NUMPY_NAMES.items()},
    **{f"{module}.bfloat16": _Bfloat16 for module in ("ml_dtypes", "jaxlib.xla_extension")},
    **{f"numpy.{name}": _Ignored for name in ("ndarray", "int32", "int64", "float32", "float64")},
    **{f"{module}.History": _Ignored for module in ("trax.history", "trax.supervised.history")},
    "numpy.dtype": _Dtype,
    "jax._src.array._reconstruct_array": _from_jax,
    "jax._src.device_array.reconstruct_device_array": _from_jax,
    "trax.shapes.ShapeDtype": _Ignored,
    "trax.supervised.trainer_lib.OptState": _Ignored,
    "collections.defaultdict": _Ignored,
    "collections.OrderedDict": _Ignored,
    "builtins.list": _Ignored,
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: Any, path: Path) -> None:
        super().__init__(file)
        self._path = path

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _STAND_INS:
            raise UserError(
                f"{self._path} asks for {module}.{name}, which is no part of a Trax checkpoint, so it was not loaded. "
                "If you trust the file, load it in Trax and save the model alone with `model.save_to_file`."
            )
        return _STAND_INS[f"{module}.{name}"]


def read_checkpoint(path: Path) -> tuple[list[np.ndarray], int]:
    """The weights as float32, in Trax's order, and the step."""
    try:
        with gzip.open(path) as file:
            content = _Unpickler(file, path).load()
            file.read()  # Gzip compares its checksum only at the end.
        if not isinstance(content, dict) or "flat_weights" not in content:
            raise ValueError("it has no flat_weights, which Trax has written since 1.3")
        flat, step = content["flat_weights"], content.get("step")
        arrays = _read_beside(path, content) if isinstance(flat, int) else _values(flat)
        return [_as_float32(array) for array in arrays], step if isinstance(step, int) else 0
    except _UNREADABLE + _MALFORMED as error:
        raise _damaged(path, error) from None


def _values(weights: Any) -> list[np.ndarray]:
    """Trax 1.3.7 writes a bfloat16 array as a pair: its bits, and the type's name."""
    return [(item[0] if isinstance(item, tuple) else item).value for item in weights if item is not None]


def _read_beside(path: Path, content: dict[str, Any]) -> list[np.ndarray]:
    """`Loop` keeps the weights in a second file. Trax itself reads a truncated one without a word."""
    places = [path.with_name(path.name.removesuffix(".pkl.gz") + ".weights.npy.gz"), path.with_name(f"{path.name}.npy")]
    source = next((place for place in places if place.is_file()), None)
    if source is None:
        if content.get("version_timestamp") == _SHARDING_VERSION or Path(f"{path}.shard0").is_file():
            return [array for number in range(content["flat_weights"]) for array in _read_shard(path, number)]
        raise _missing(path, places[0])
    arrays = []
    try:
        with gzip.open(source) as file:
            while file.peek(1):
                arrays.append(np.lib.format.read_array(file, allow_pickle=False))
    except _UNREADABLE + _MALFORMED as error:
        raise _damaged(source, error) from None
    return arrays


def _read_shard(path: Path, number: int) -> list[np.ndarray]:
    """The memory-efficient trainer of Trax 1.3.7 spreads the weights over pickles, and `flat_weights` counts them."""
    shard = Path(f"{path}.shard{number}")
    if not shard.is_file():
        raise _missing(path, shard)
    try:
        with shard.open("rb") as file:
            return _values(_Unpickler(file, shard).load())
    except _UNREADABLE + _MALFORMED as error:
        raise _damaged(shard, error) from None


def _as_float32(array: np.ndarray) -> np.ndarray:
    is_bfloat16 = array.dtype.kind in "uV" and array.dtype.itemsize == 2  # Trax saves its bits as uint16.
    return (array.view(ml_dtypes.bfloat16) if is_bfloat16 else array).astype(np.float32)


def _missing(path: Path, part: Path) -> UserError:
    return UserError(f"{path} keeps weights in {part.name}, which is missing. Copy it to the same folder.")


def _damaged(path: Path, error: BaseException) -> UserError:
    return UserError(f"{path} is damaged, or is not a Trax checkpoint ({error}). Copy it again.")
