"""A checkpoint's arrays and manifest, as Orbax writes and reads them, with checksums that no sharding changes.

Orbax notices neither a flipped bit nor a wrong type, which is what the manifest is for. An array's checksum is the sum,
modulo 2**64, of each element's bits times an odd number made from the element's position. Shards can therefore be
summed apart, and a change to any one element always changes the total.
"""

import contextlib
import dataclasses
import json
import re
import sys
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from reloom.atomic import flush, flush_tree
from reloom.compat.orbax_tracebacks import silence_abandoned_tasks
from reloom.errors import ReloomError, RunError
from reloom.parallel import hosts
from reloom.store import files, steps
from reloom.store.steps import MANIFEST_FILE, MANIFEST_ITEM, DamagedError, Manifest

_ARRAYS_ITEM = "arrays"
_MODULUS = 2**64
# TensorStore begins a message with a status. Any but these is about the machine or the network, and a sound
# checkpoint must not be set aside for it.
_STATUS = re.compile(r"([A-Z_]+): ")
_DAMAGE_STATUSES = ("DATA_LOSS", "FAILED_PRECONDITION", "INVALID_ARGUMENT", "NOT_FOUND", "OUT_OF_RANGE")
_READ_BYTES = 2**27  # Orbax holds what it reads twice, so it is given a part of the arrays at a time.
_REMOTE_READ_BYTES = 2**32  # Object storage is slow to answer.
_TIMEOUT_SECONDS = 24 * 3600  # Slow storage is no failure, and a lost host ends the run sooner by other means.


class Save:
    """All hosts make it. From then on the arrays may be donated, and `wait` tells how it ended.

    Each save has its own manager, which therefore sees the folder as it is after a failure or a fall-back.
    """

    def __init__(
        self,
        root: epath.Path,
        manifest: Manifest,
        arrays: Mapping[str, Any],
        may_commit: Callable[[], None],
        after_commit: Callable[[], None],
    ) -> None:
        self._root, self._step, self._may_commit, self._after_commit = root, manifest.step, may_commit, after_commit
        self._failure: BaseException | None = None
        try:
            name = hosts.from_chief(self._make_way)
            self._meeting, self._starter = hosts.Meeting(name), threading.current_thread()
            manager = self._manager(name)
            items = {
                _ARRAYS_ITEM: ocp.args.PyTreeSave({name: array for name, array in arrays.items() if array.size}),
                MANIFEST_ITEM: _ManifestSave(manifest, arrays),
            }
            manager.save(self._step, args=ocp.args.Composite(**items), force=True)
        except Exception as error:
            self._sweep()
            raise self._explained(error) from error
        self._finisher = threading.Thread(target=self._finish, args=[manager], name="reloom-save")
        self._finisher.start()

    def wait(self) -> None:
        self._finisher.join()
        if self._failure:
            raise self._explained(self._failure) from self._failure

    def _make_way(self) -> str:
        """Returns a name for this save."""
        self._may_commit()
        self._root.mkdir(parents=True, exist_ok=True)
        steps.sweep(self._root)
        return uuid.uuid4().hex

    def _manager(self, name: str) -> ocp.CheckpointManager:
        options = ocp.CheckpointManagerOptions(
            create=False,
            lightweight_initialize=True,
            save_root_metadata=False,
            async_options=ocp.AsyncOptions(
                _TIMEOUT_SECONDS,
                barrier_sync_fn=self._meet,
                post_finalization_callback=self._before_commit,
                create_directories_asynchronously=False,
            ),
            # Naming the hosts makes Orbax meet through the coordinator, and not by collectives among a step's own.
            multiprocessing_options=ocp.options.MultiprocessingOptions(
                active_processes=set(range(hosts.host_count())), barrier_sync_key_prefix=name
            ),
        )
        handlers = {_ARRAYS_ITEM: arrays_handler(), MANIFEST_ITEM: _ManifestHandler()}
        return ocp.CheckpointManager(files.plain_alias(self._root), options=options, item_handlers=handlers)

    def _meet(self, *, key: str, timeout_ms: int) -> None:
        """In place of Orbax's barrier, at which the others would wait on for a host whose writing has failed.

        That host skips to the barrier in Orbax's `finally`, where its error is still in flight.
        """
        error = None if threading.current_thread() is self._starter else sys.exception()
        self._meeting.attend(str(self._explained(error)) if error else None)

    def _before_commit(self) -> None:
        if self._failure:  # The manager can give up while its writer is still at work.
            raise self._failure
        self._may_commit()
        if not files.is_remote(self._root):
            for draft in Path(self._root).glob(f"{self._step}{steps.DRAFT_SUFFIX}*"):
                flush_tree(draft)

    def _finish(self, manager: ocp.CheckpointManager) -> None:
        try:
            manager.close()
            if not files.is_remote(self._root):
                flush(Path(self._root))  # The new checkpoint must outlast a power cut before an old one's files go.
            if hosts.is_chief():
                self._after_commit()
        except BaseException as error:
            self._failure = error
        self._sweep()

    def _sweep(self) -> None:
        if hosts.is_chief():
            with contextlib.suppress(OSError, RunError):  # The next save tries again.
                self._may_commit()  # Otherwise what is unfinished belongs to the run that took over.
                steps.sweep(self._root)

    def _explained(self, error: BaseException) -> BaseException:
        if isinstance(error, ReloomError | jax.errors.JaxRuntimeError):  # Such as a lost host, which others explain.
            return error
        cause = _first_cause(error)  # TensorStore reports a full disk as a ValueError.
        is_full = any(words in cause for words in ("No space left", "quota exceeded", "File too large"))
        return RunError(
            f"could not save step {self._step} in {self._root}: {'the disk is full' if is_full else cause}. "
            f"Earlier checkpoints are intact. {'Free some space' if is_full else 'Fix that'} "
            "and run the same command again."
        )


class _ManifestHandler(ocp.AsyncCheckpointHandler):
    """Each host sums its own shards in the background. The chief adds the sums up once all hosts have written."""

    async def async_save(self, directory: epath.Path, args: "_ManifestSave") -> list[Future]:
        entries = {name: {"shape": list(x.shape), "dtype": x.dtype.name} for name, x in args.arrays.items()}
        self._manifest = dataclasses.replace(args.manifest, arrays=entries)
        # Taken now, since the next step donates the arrays.
        shards = {name: list(local_shards(array)) for name, array in args.arrays.items()}

        def write_sums() -> None:
            sums = {name: sum_of(shards.pop(name)) for name in entries}
            (directory / f"host_{hosts.host_index()}.json").write_text(json.dumps(sums))

        background = ThreadPoolExecutor(1)
        written = background.submit(write_sums)
        background.shutdown(wait=False)
        return [written]

    def finalize(self, directory: epath.Path) -> None:
        parts = [directory / f"host_{host}.json" for host in range(hosts.host_count())]
        sums = [json.loads(part.read_text()) for part in parts]
        for name, entry in self._manifest.arrays.items():
            entry["checksum"] = combine(host[name] for host in sums)
        (directory / MANIFEST_FILE).write_bytes(self._manifest.encode())
        for part in parts:
            part.unlink()

    def save(self, directory: epath.Path, args: "_ManifestSave") -> None:
        raise TypeError("a manifest is saved only in the background.")

    def restore(self, directory: epath.Path, args: Any = None) -> Manifest:
        return Manifest.read(directory)


@ocp.args.register_with_handler(_ManifestHandler, for_save=True, for_restore=True)
@dataclasses.dataclass
class _ManifestSave(ocp.args.CheckpointArgs):
    manifest: Manifest
    arrays: Mapping[str, Any]


def arrays_handler() -> ocp.PyTreeCheckpointHandler:
    silence_abandoned_tasks()
    return ocp.PyTreeCheckpointHandler(use_compression=False)  # Weights hardly compress.


def read_arrays(checkpoint: epath.Path, targets: Mapping[str, jax.ShapeDtypeStruct]) -> dict[str, Any]:
    """Reads each array straight onto its target's sharding, or into NumPy where it has none. Checks no checksum.

    It uses Orbax's handler, which unlike its manager waits for no other host: damage may stop one host alone.
    """
    arrays = {name: _empty(target) for name, target in targets.items() if not target.size}
    stored = {name: target for name, target in targets.items() if target.size}
    for part in in_parts(stored, _REMOTE_READ_BYTES if files.is_remote(checkpoint) else _READ_BYTES):
        wanted = {name: _restore_args(target) for name, target in part.items()}
        try:
            args = ocp.args.PyTreeRestore(part, wanted, partial_restore=True)
            folder = files.plain_alias(checkpoint.parent) / checkpoint.name / _ARRAYS_ITEM
            restored = arrays_handler().restore(folder, args=args)
        except (jax.errors.JaxRuntimeError, MemoryError, PermissionError):
            raise
        except Exception as error:  # Orbax raises plain `Exception` too.
            cause = _first_cause(error)
            if _is_failing_storage(error):
                raise RunError(f"could not read {checkpoint}: {cause}. Fix that and run the command again.") from None
            raise DamagedError(f"its arrays cannot be read: {cause}") from error
        for name, target in part.items():
            array = restored.pop(name)
            if not isinstance(array, jax.Array | np.ndarray | np.generic) or array.dtype != target.dtype:
                raise DamagedError(f"{name} is missing from its arrays")
            arrays[name] = _donatable(array) if target.sharding and isinstance(array, jax.Array) else np.asarray(array)
    return {name: arrays[name] for name in targets}


def in_parts(targets: Mapping[str, Any], size: int) -> list[dict[str, Any]]:
    parts: dict[int, dict[str, Any]] = {}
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


def _is_failing_storage(error: BaseException) -> bool:
    """Damage shows as a file that is missing or makes no sense. Storage clients raise their own kinds."""
    if (status := _STATUS.match(_first_cause(error))) and status[1] not in _DAMAGE_STATUSES:
        return True
    return not isinstance(
        _innermost(error), FileNotFoundError | NotADirectoryError | ValueError | LookupError | TypeError
    )


def _first_cause(error: BaseException) -> str:
    """The innermost message, without the source locations and specifications that TensorStore appends."""
    return str(_innermost(error)).split(" [source locations")[0].split(" [tensorstore_spec")[0].split("\n")[0]


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.__cause__) if error.__cause__ else error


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


def combine(sums: Iterable[int]) -> str:
    return f"{sum(sums) % _MODULUS:016x}"


def sum_of(shards: Iterable[tuple[np.ndarray, list[int]]]) -> int:
    return sum(_shard_sum(values, starts) for values, starts in shards) % _MODULUS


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
