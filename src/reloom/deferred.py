"""A weight that is read or computed each time that it is used, so that a large model is never held whole."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

MOST_READ_AT_ONCE = 2**30  # Bytes of stored weights. A larger model's are deferred.


@dataclasses.dataclass(frozen=True, eq=False)
class Deferred:
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], Any]

    @classmethod
    def of(cls, weight: Any, dtype: Any) -> "Deferred":
        return cls(weight.shape, np.dtype(dtype), lambda: weight)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(np.asarray(self.read(), self.dtype), dtype, copy=copy or None)

    def __getitem__(self, index: Any) -> np.ndarray:
        return np.asarray(self)[index]
