"""A list of arrays of any lengths, in two files of a cache entry: the values, and where each array ends."""

import contextlib
from pathlib import Path

import numpy as np

from reloom.data.entries import Entry
from reloom.data.templates.base import Encoded

ENCODED = "<u4"  # An id, with whether it is scored in the lowest bit.


class RaggedWriter:
    def __init__(self, files: contextlib.ExitStack, path: Path, dtype: str) -> None:
        self._values, self._ends = (files.enter_context(open(f"{path}{end}", "wb")) for end in ("", ".ends"))  # noqa: SIM115
        self._dtype, self._size = dtype, 0
        self._ends.write(bytes(8))

    def add(self, values: np.ndarray) -> None:
        self._size += len(values)
        self._values.write(values.astype(self._dtype).tobytes())
        self._ends.write(self._size.to_bytes(8, "little"))


class Ragged:
    def __init__(self, entry: Entry, name: str, dtype: str) -> None:
        self.values, self._ends = entry.array(name, dtype), entry.array(f"{name}.ends", "<i8")

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.values[self._ends[index] : self._ends[index + 1]]

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        return self._ends[indices + 1] - self._ends[indices]


def pack(encoded: Encoded) -> np.ndarray:
    return encoded.ids << 1 | encoded.scored


def unpack(values: np.ndarray) -> Encoded:
    return Encoded((values >> 1).astype(np.int32), (values & 1).astype(bool))
