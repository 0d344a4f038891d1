"""Reads the arrays that Orbax wrote, with TensorStore, as Orbax itself does.

Orbax's own reader takes half a second to import, holds every array twice at once, and on a CPU returns buffers
that a step cannot reuse. Together those would double the memory of a resumed run's weights and optimizer.
"""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import tensorstore as ts
from etils import epath

from reloom.store import files

_REMOTE_READERS = 16  # Object storage is slow to answer. On a disk, one array at a time takes the least memory.
_INDEX_CACHE_BYTES = 2**26


def read(folder: epath.Path, targets: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
    """Raises `ValueError`, as TensorStore does, for any file that it cannot read."""
    spec = {"driver": "ocdbt", "base": _location(folder), "cache_pool": {"total_bytes_limit": _INDEX_CACHE_BYTES}}
    database = ts.KvStore.open(spec).result()
    with ThreadPoolExecutor(_REMOTE_READERS if files.is_remote(folder) else 1) as pool:
        arrays = pool.map(lambda name: _read_array(database / f"{name}/", targets[name]), targets)
        return dict(zip(targets, arrays, strict=True))


def _location(folder: epath.Path) -> dict[str, Any]:
    if not files.is_remote(folder):
        return {"driver": "file", "path": os.fspath(folder)}
    from orbax.checkpoint._src.path import gcs_utils

    return gcs_utils.get_kvstore_for_gcs(folder)  # The driver depends on the kind of bucket.


def _read_array(place: ts.KvStore, target: jax.ShapeDtypeStruct) -> Any:
    if not target.size:  # Orbax refuses to write empty arrays.
        stored = ts.array(np.zeros(target.shape, target.dtype))
    else:
        spec = {"driver": "zarr", "recheck_cached_data": False, "recheck_cached_metadata": False}
        stored = ts.open(spec, kvstore=place, read=True, dtype=target.dtype, shape=target.shape).result()
    if target.sharding is None:
        return stored.read().result()
    shards, parts = [], {}
    for device, index in target.sharding.addressable_devices_indices_map(target.shape).items():
        if (key := str(index)) not in parts:  # Replicas share one reading.
            parts[key] = stored[index].read().result()
        shards.append(_owned_by(device, parts[key]))
    return jax.make_array_from_single_device_arrays(target.shape, target.sharding, shards).block_until_ready()


def _owned_by(device: jax.Device, values: np.ndarray) -> jax.Array:
    """A CPU device may borrow NumPy's memory, which cannot then be donated to the step."""
    shard = jax.device_put(values, device)
    is_borrowed = device.platform == "cpu" and shard.unsafe_buffer_pointer() == values.ctypes.data
    return jax.device_put(shard, may_alias=False) if is_borrowed else shard
