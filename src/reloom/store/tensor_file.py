"""A safetensors file as a stream, one tensor at a time, hashed as it passes.

The `safetensors` library needs every tensor in memory before it writes, and a local path to read without a second copy.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from typing import IO, Any

import ml_dtypes
import numpy as np

_DTYPES = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BOOL": np.dtype(np.bool_),
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"{sign}{bits}": np.dtype(f"<{sign.lower()}{bits // 8}") for sign in "IU" for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_ALIGNMENT = 64  # A CPU device uses memory aligned like this as it is, instead of copying it.


def write_tensors(file: IO[bytes], tensors: Mapping[str, Any]) -> tuple[int, str]:
    """Returns the size and the SHA-256 of what it wrote. A tensor needs only `shape`, `dtype` and `np.asarray`."""
    header: dict[str, dict[str, Any]] = {}
    end = 0
    for name in sorted(tensors, key=lambda name: (-np.dtype(tensors[name].dtype).itemsize, name)):  # So all align.
        shape, dtype = [int(size) for size in tensors[name].shape], np.dtype(tensors[name].dtype)
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(8, "little") + text
    digest = hashlib.sha256(head)
    file.write(head)
    for name, entry in header.items():
        values = np.asarray(tensors[name], _DTYPES[entry["dtype"]], order="C")
        content = values.reshape(entry["shape"]).reshape(-1).view(np.uint8).data
        digest.update(content)
        file.write(content)
    return len(head) + end, digest.hexdigest()


def read_tensors(file: IO[bytes], size: int) -> tuple[dict[str, np.ndarray], str]:
    """The tensors in a file of `size` bytes, and its SHA-256. Raises `ValueError` if it is no such file."""
    length = file.read(8)
    if (remaining := size - 8 - int.from_bytes(length, "little")) < 0:
        raise ValueError("its header is longer than the file")
    text = file.read(size - 8 - remaining)
    digest, tensors = hashlib.sha256(length + text), {}
    for name, shape, dtype in _layout(text, remaining):
        count = math.prod(shape) * dtype.itemsize
        memory = np.empty(count + _ALIGNMENT, np.uint8)
        memory = memory[-memory.ctypes.data % _ALIGNMENT :][:count]
        file.readinto(memory.data)  # type: ignore[attr-defined]
        digest.update(memory.data)
        tensors[name] = memory.view(dtype).reshape(shape)
    return tensors, digest.hexdigest()


def _layout(header: bytes, size: int) -> list[tuple[str, list[int], np.dtype]]:
    """In the order of the file, whose `size` bytes of data they must fill exactly."""
    layout, end = [], 0
    try:
        entries = {name: entry for name, entry in json.loads(header).items() if name != "__metadata__"}
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            shape, dtype = list(entry["shape"]), _DTYPES[entry["dtype"]]
            if not all(type(length) is int and length >= 0 for length in shape):
                raise ValueError(f"{name} has no valid shape")
            start, end = end, end + math.prod(shape) * dtype.itemsize
            if entry["data_offsets"] != [start, end]:
                raise ValueError(f"{name} is out of place")
            layout.append((name, shape, dtype))
    except (AttributeError, KeyError, TypeError, RecursionError):
        raise ValueError("its header is malformed") from None
    if end != size:
        raise ValueError(f"it has {size:,} bytes of data instead of {end:,}")
    return layout
