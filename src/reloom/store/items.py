"""The two items of a checkpoint, as Orbax writes and reads them: the arrays, and our manifest of them.

Orbax notices neither a flipped bit nor a wrong type, which is what the manifest is for.
"""

import dataclasses
import json
import re
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from reloom.compat.orbax_tracebacks import silence_abandoned_tasks
from reloom.errors import RunError
from reloom.parallel import hosts
from reloom.store import checksums, files
from reloom.store.manifest import MANIFEST_FILE, DamagedError, Manifest

ARRAYS_ITEM = "arrays"
# TensorStore begins a message with a status. Any but these is about the machine or the network, and a sound
# checkpoint must not be set aside for it.
_STATUS = re.compile(r"([A-Z_]+): ")
_DAMAGE_STATUSES = ("DATA_LOSS", "FAILED_PRECONDITION", "INVALID_ARGUMENT", "NOT_FOUND", "OUT_OF_RANGE")
_READ_BYTES = 2**27  # Orbax holds what it reads twice, so it is given a part of the arrays at a time.
_REMOTE_READ_BYTES = 2**32  # Object storage is slow to answer.


def arrays_handler() -> ocp.PyTreeCheckpointHandler:
    silence_abandoned_tasks()
    return ocp.PyTreeCheckpointHandler(use_compression=False)  # Weights hardly compress.


class ManifestHandler(ocp.AsyncCheckpointHandler):
    """Each host sums its own shards in the background. The chief adds the sums up once all hosts have written."""

    async def async_save(self, directory: epath.Path, args: "ManifestSave") -> list[Future]:
        entries = {name: {"shape": list(x.shape), "dtype": x.dtype.name} for name, x in args.arrays.items()}
        self._manifest = dataclasses.replace(args.manifest, arrays=entries)
        # Taken now, since the next step donates the arrays.
        shards = {name: list(checksums.local_shards(array)) for name, array in args.arrays.items()}

        def write_sums() -> None:
            sums = {name: checksums.sum_of(shards.pop(name)) for name in entries}
            (directory / f"host_{hosts.host_index()}.json").write_text(json.dumps(sums))

        background = ThreadPoolExecutor(1)
        written = background.submit(write_sums)
        background.shutdown(wait=False)
        return [written]

    def finalize(self, directory: epath.Path) -> None:
        parts = [directory / f"host_{host}.json" for host in range(hosts.host_count())]
        sums = [json.loads(part.read_text()) for part in parts]
        for name, entry in self._manifest.arrays.items():
            entry["checksum"] = checksums.combine(host[name] for host in sums)
        (directory / MANIFEST_FILE).write_bytes(self._manifest.encode())
        for part in parts:
            part.unlink()

    def save(self, directory: epath.Path, args: "ManifestSave") -> None:
        raise TypeError("a manifest is saved only in the background.")

    def restore(self, directory: epath.Path, args: Any = None) -> Manifest:
        return Manifest.read(directory)


@ocp.args.register_with_handler(ManifestHandler, for_save=True, for_restore=True)
@dataclasses.dataclass
class ManifestSave(ocp.args.CheckpointArgs):
    manifest: Manifest
    arrays: Mapping[str, Any]


def read_arrays(checkpoint: epath.Path, targets: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
    """Reads each array straight onto its target's sharding, or into NumPy where it has none. Checks no checksum.

    It uses Orbax's handler, which unlike its manager waits for no other host: damage may stop one host alone.
    """
    arrays = {name: _empty(target) for name, target in targets.items() if not target.size}
    stored = {name: target for name, target in targets.items() if target.size}
    for part in _parts(stored, _REMOTE_READ_BYTES if files.is_remote(checkpoint) else _READ_BYTES):
        wanted = {name: _restore_args(target) for name, target in part.items()}
        try:
            args = ocp.args.PyTreeRestore(part, wanted, partial_restore=True)
            restored = arrays_handler().restore(
                files.plain_alias(checkpoint.parent) / checkpoint.name / ARRAYS_ITEM, args=args
            )
        except (jax.errors.JaxRuntimeError, MemoryError, PermissionError):
            raise
        except Exception as error:  # Orbax raises plain `Exception` too.
            cause = first_cause(error)
            if _is_failing_storage(error):
                raise RunError(f"could not read {checkpoint}: {cause}. Fix that and run the command again.") from None
            raise DamagedError(f"its arrays cannot be read: {cause}") from error
        for name, target in part.items():
            array = restored.pop(name)
            if not isinstance(array, jax.Array | np.ndarray | np.generic) or array.dtype != target.dtype:
                raise DamagedError(f"{name} is missing from its arrays")
            arrays[name] = _donatable(array) if target.sharding and isinstance(array, jax.Array) else np.asarray(array)
    return {name: arrays[name] for name in targets}


def first_cause(error: BaseException) -> str:
    """The innermost message, without the source locations and specifications that TensorStore appends."""
    return str(_innermost(error)).split(" [source locations")[0].split(" [tensorstore_spec")[0].split("\n")[0]


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.__cause__) if error.__cause__ else error


def _is_failing_storage(error: BaseException) -> bool:
    """Damage shows as a file that is missing or makes no sense. Storage clients raise their own kinds."""
    if (status := _STATUS.match(first_cause(error))) and status[1] not in _DAMAGE_STATUSES:
        return True
    return not isinstance(
        _innermost(error), FileNotFoundError | NotADirectoryError | ValueError | LookupError | TypeError
    )


def _parts(targets: Mapping[str, jax.ShapeDtypeStruct], size: int) -> list[dict[str, jax.ShapeDtypeStruct]]:
    parts: dict[int, dict[str, jax.ShapeDtypeStruct]] = {}
    offset = 0
    for name, target in targets.items():
        parts.setdefault(offset // size, {})[name] = target
        offset += target.size * target.dtype.itemsize
    return list(parts.values())


def _restore_args(target: jax.ShapeDtypeStruct) -> ocp.RestoreArgs:
    if target.sharding is None:
        return ocp.RestoreArgs(restore_type=np.ndarray)
    return ocp.ArrayRestoreArgs(sharding=target.sharding, global_shape=target.shape)


def _empty(target: jax.ShapeDtypeStruct) -> Any:
    """Orbax refuses to write empty arrays."""
    values = np.zeros(target.shape, target.dtype)
    return (
        jax.make_array_from_callback(target.shape, target.sharding, values.__getitem__) if target.sharding else values
    )


def _donatable(array: jax.Array) -> jax.Array:
    """A CPU device borrows the memory that Orbax read into, which a step could not then reuse."""
    if next(iter(array.devices())).platform != "cpu":
        return array
    shards = [jax.device_put(shard.data, may_alias=False) for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards).block_until_ready()
