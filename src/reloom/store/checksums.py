"""A checksum of an array that is the same however the array is split over devices and hosts.

It is the sum, modulo 2**64, of each element's bits times an odd number made from the element's position.
Shards can therefore be summed apart, and a change to any one element always changes the total.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

_MODULUS = 2**64


def local_shards(array: Any) -> Iterator[tuple[np.ndarray, list[int]]]:
    """This host's share of an array, and where each part starts. Over all hosts, each element comes once."""
    if not hasattr(array, "addressable_shards"):
        yield np.asarray(array), [0] * np.ndim(array)
        return
    for shard in array.addressable_shards:
        if shard.replica_id == 0:
            yield np.asarray(shard.data), [part.start or 0 for part in shard.index]


def local_sum(array: Any) -> int:
    return sum_of(local_shards(array))


def sum_of(shards: Iterable[tuple[np.ndarray, list[int]]]) -> int:
    return sum(_shard_sum(values, starts) for values, starts in shards) % _MODULUS


def combine(sums: Iterable[int]) -> str:
    return f"{sum(sums) % _MODULUS:016x}"


def _shard_sum(values: np.ndarray, starts: list[int]) -> int:
    total = values.view(f"u{values.dtype.itemsize}")
    for axis in reversed(range(values.ndim)):
        factors = _odd_factors(axis, starts[axis], values.shape[axis])
        total = np.einsum("...i,i->...", total, factors, dtype=np.uint64)
    return int(total)


def _odd_factors(axis: int, start: int, count: int) -> np.ndarray:
    """SplitMix64 of the positions along one axis."""
    mixed = (np.arange(start + 1, start + count + 1, dtype=np.uint64) + (axis << 48)) * 0x9E3779B97F4A7C15
    mixed = (mixed ^ (mixed >> 30)) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ (mixed >> 27)) * 0x94D049BB133111EB
    return (mixed ^ (mixed >> 31)) | 1
