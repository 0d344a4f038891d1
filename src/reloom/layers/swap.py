"""The policy 'disk': a branch's input waits in a file from the forward pass until the backward pass."""

import contextlib
import functools
import logging
import math
import shlex
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax import Array
from jax.experimental import io_callback
from jax.sharding import Mesh, PartitionSpec

from reloom.errors import UserError
from reloom.kernels.target import as_one_unit
from reloom.parallel.sharding import batch_shard_index

logger = logging.getLogger(__name__)

PIECE_BYTES = 2**20  # A callback copies what it is given and what it returns.
# JAX copies a callback's operand of 100 KiB or more on the pool of threads that runs the step. With no more cores than
# devices, none of those is free, and the step would wait for good.
OPERAND_BYTES = 96 * 2**10
_TICKET = jax.ShapeDtypeStruct((), jnp.int32)


class Swap:
    """Each device keeps its own part of the batch in a file of its own. `step_bytes` is what this host's will hold."""

    def __init__(self, folder: Path, mesh: Mesh, step_bytes: int) -> None:
        self.folder, self.step_bytes, self._mesh = folder, step_bytes, mesh
        self._files: dict[int, SwapFile] = {}
        self._failure: OSError | None = None
        self._has_warned = False

    def require_room(self) -> None:
        try:
            SwapFile(self.folder).close()
            free = shutil.disk_usage(self.folder).free
        except OSError as error:
            raise self._refusal(error.strerror) from None
        if free < self.step_bytes:
            raise self._refusal(f"its disk has only {free / 1e9:,.2f} GB free")
        if not self._has_warned and _is_in_memory(self.folder):
            self._has_warned = True
            logger.warning(
                f"{self.folder} is held in memory, so swapping saves none. Set run.swap_dir to one on a disk."
            )

    @contextlib.contextmanager
    def one_step(self) -> Iterator[None]:
        """The step must end within it. If its files failed, its gradients were not finite, so it changed nothing."""
        self._failure = None
        try:
            yield
        finally:
            while self._files:
                with contextlib.suppress(OSError):  # It tries again to write what a full disk refused.
                    self._files.popitem()[1].close()
        if self._failure:
            raise self._refusal(self._failure.strerror)

    def recomputed(self, function: Callable[..., Array]) -> Callable[..., Array]:
        """`jax.checkpoint` for `function(*weights, x, context)`, with `x` on disk."""

        def run(others: Any, x: Array) -> Array:
            return function(*others[:-1], x, others[-1])

        def swapped(*arguments: Any) -> Array:
            *weights, x, context = arguments
            shape = jax.ShapeDtypeStruct(x.shape, x.dtype)

            def forward(others: Any, x: Array) -> tuple[Array, Any]:
                y, tickets = as_one_unit(lambda: (run(others, x), self._store(x)), on_accelerators=True)
                return y, (others, tickets)

            def backward(saved: Any, cotangent: Array) -> Any:
                # Nothing else would keep XLA from reading every input back at once.
                tickets, cotangent = jax.lax.optimization_barrier((saved[1], cotangent))

                def pull_back() -> Any:
                    grads = jax.vjp(run, saved[0], self._load(tickets, shape))[1](cotangent)
                    return jax.tree.map(lambda grad: None if grad.dtype == jax.dtypes.float0 else grad, grads)

                return as_one_unit(pull_back, on_accelerators=True)

            differentiable = jax.custom_vjp(run)
            differentiable.defvjp(forward, backward)
            return differentiable((*weights, context), x)

        return swapped

    def _store(self, x: Array) -> Array:
        def on_device(device: Array, x: Array) -> Array:
            rows = x.reshape(-1, x.shape[-1])
            size, starts = _pieces(x.shape, x.dtype)

            def write(start: Array) -> Array:
                piece = jax.lax.dynamic_slice_in_dim(rows, start, size).ravel()
                operands = jnp.array_split(piece, -(-piece.nbytes // OPERAND_BYTES))
                return io_callback(self._write, _TICKET, device, operands)

            return jax.lax.map(write, starts)

        return self._on_each_device(on_device, x, None, "tensor")

    def _load(self, tickets: Array, stored: jax.ShapeDtypeStruct) -> Array:
        shape = stored.shape
        size, starts = _pieces(shape, stored.dtype)
        piece = jax.ShapeDtypeStruct((size, shape[-1]), stored.dtype)
        callback = functools.partial(self._read, piece, len(starts))  # The next branch's input is read meanwhile.

        def on_device(device: Array, tickets: Array) -> Array:
            def read(rows: Array, place: tuple[Array, Array]) -> tuple[Array, None]:
                ticket, start = place
                values = io_callback(callback, piece, device, ticket)
                return jax.lax.dynamic_update_slice(rows, values, (start, 0)), None

            empty = jnp.zeros((math.prod(shape[:-1]), shape[-1]), stored.dtype)
            return jax.lax.scan(read, empty, (tickets, jnp.asarray(starts)), reverse=True)[0].reshape(shape)

        return self._on_each_device(on_device, tickets, "tensor", None)

    def _on_each_device(
        self, function: Callable[[Array, Array], Array], x: Array, split_in: str | None, split_out: str | None
    ) -> Array:
        """`function(device, x)`. The step has split the batch already, but a callback needs `tensor` split too."""
        shard, count = batch_shard_index(), self._mesh.shape["tensor"]
        first = jnp.int32(0) if shard is None else shard * count
        if count == 1:
            return function(first, x)
        return jax.shard_map(
            lambda device, x: function(device[0], x),
            mesh=self._mesh if shard is None else None,
            in_specs=(PartitionSpec("tensor"), PartitionSpec(split_in)),
            out_specs=PartitionSpec(split_out),
            axis_names=set(self._mesh.axis_names) if shard is None else {"tensor"},
            check_vma=False,
        )(first + jnp.arange(count), x)

    # Neither callback raises: the step would lose the weights that it was donated, and leave other devices waiting.
    def _write(self, device: Array, operands: list[Array]) -> np.int32:
        try:
            if not self._failure:
                if int(device) not in self._files:
                    self._files[int(device)] = SwapFile(self.folder)
                return np.int32(self._files[int(device)].write(np.concatenate(operands)))
        except OSError as error:
            self._failure = error
        return np.int32(-1)

    def _read(self, piece: jax.ShapeDtypeStruct, ahead: int, device: Array, ticket: Array) -> np.ndarray:
        try:
            if not self._failure:
                data = self._files[int(device)].read(int(ticket), ahead)
                return np.frombuffer(data, piece.dtype).reshape(piece.shape)
        except OSError as error:
            self._failure = error
        return np.full(piece.shape, np.nan, piece.dtype)

    def _refusal(self, cause: str | None) -> UserError:
        return UserError(
            f"cannot swap activations to {shlex.quote(str(self.folder))}: {cause}. A step needs "
            f"{self.step_bytes / 1e9:,.2f} GB there. Free some space, or name another folder with "
            "-gin \"run.swap_dir = 'FOLDER'\", or use the policy 'all' in place of 'disk'."
        )


def _pieces(shape: tuple[int, ...], dtype: Any) -> tuple[int, np.ndarray]:
    """The tokens in a piece, and where each piece starts. The last may overlap the one before it."""
    length, count = math.prod(shape[:-1]), -(-math.prod(shape) * np.dtype(dtype).itemsize // PIECE_BYTES)
    size = -(-length // count)
    return size, np.minimum(np.arange(count) * size, length - size)


def _is_in_memory(folder: Path) -> bool:
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    place = folder.resolve()
    return next((mounts[path] for path in (place, *place.parents) if path in mounts), None) in ("tmpfs", "ramfs")


class SwapFile:
    """Each array is written once and read once, mostly the newest first."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._file = tempfile.TemporaryFile(dir=folder, prefix="reloom-swap-")  # noqa: SIM115
        self._file_lock = threading.Lock()
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="reloom-swap")
        self._spans: dict[int, tuple[int, int]] = {}  # The offset and size of each array not yet asked for.
        self._ahead: dict[int, Future[bytes]] = {}
        self._tickets = self._end = 0

    def write(self, array: np.ndarray) -> int:
        """Returns the ticket to read it with."""
        with self._file_lock:
            self._file.seek(self._end)
            self._file.write(np.ascontiguousarray(array).data)
            self._file.flush()
            ticket = self._tickets
            self._spans[ticket] = self._end, array.nbytes
            self._tickets, self._end = ticket + 1, self._end + array.nbytes
        return ticket

    def read(self, ticket: int, ahead: int) -> bytes:
        """Also starts to read the `ahead` arrays that were written before it."""
        for wanted in range(ticket, ticket - ahead - 1, -1):
            if span := self._spans.pop(wanted, None):
                self._ahead[wanted] = self._reader.submit(self._read_span, *span)
        data = self._ahead.pop(ticket).result()
        if not self._spans and not self._ahead:  # The next micro-batch takes the same space.
            self._end = 0
        return data

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)
        self._file.close()

    def _read_span(self, offset: int, size: int) -> bytes:
        with self._file_lock:
            self._file.seek(offset)
            return self._file.read(size)
