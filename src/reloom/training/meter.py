"""Measures a run between reports: the means of its steps' statistics, any divergence, and the use of the devices."""

import collections
import functools
import logging
import math
import resource
import sys
import time
import timeit
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from reloom.errors import RunError
from reloom.kernels.dense import dot
from reloom.parallel import hosts

logger = logging.getLogger(__name__)

_MOST_SKIPPED_STEPS = 10  # In a row, before a run counts as diverged.
# The makers' dense bfloat16 TFLOP/s for one JAX device, by `device_kind`.
_PEAK_TFLOPS = {
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5": 459,
    "TPU v5p": 459,
    "TPU v6 lite": 918,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H200": 989,
}


class Meter:
    """Adds up the statistics that `Step` gives, from one `restart` to the next."""

    def __init__(self, dtype: DTypeLike = jnp.float32) -> None:
        self._dtype = dtype
        self.stop_code = 0  # The largest that any host has sent through a step.
        self.skipped_in_a_row = 0
        self._unread: list[tuple[int, dict[str, jax.Array]]] = []
        self._seconds = 0.0  # Spent on steps, without what lies between `pause` and `restart`.
        self.restart()

    def restart(self) -> None:
        self.tokens = self._steps = self._finite_steps = 0
        self.scored = self._norms = 0.0
        self._sums = collections.defaultdict[str, float](float, loss=0.0)  # The objective's.
        self._opened = time.perf_counter()

    def pause(self) -> None:
        self._seconds += time.perf_counter() - self._opened

    def add(self, step: int, statistics: dict[str, jax.Array]) -> None:
        self._unread.append((step, statistics))

    def read(self, leave: int) -> Iterator[int]:
        """Waits for all but the last `leave` steps, and gives the number of each as it is counted."""
        while len(self._unread) > leave:
            step, statistics = jax.device_get(self._unread[0])
            del self._unread[0]
            signal, tokens, is_finite = map(statistics.pop, ("signal", "tokens", "is_finite"))
            self.stop_code = self.stop_code or int(signal)
            self.tokens += int(tokens)
            self._steps += 1
            if is_finite:
                self._note_finite({name: float(value) for name, value in statistics.items()})
            else:
                self._note_skipped(step)
            yield int(step)

    def means(self) -> dict[str, float]:
        """Of the objective's sums, over the steps that were finite."""
        return {f"train_{name}": total / self.scored if self.scored else math.nan for name, total in self._sums.items()}

    def averages(self) -> dict[str, float]:
        seconds = time.perf_counter() - self._opened
        return self.means() | {
            "gradient_norm": self._norms / self._finite_steps if self._finite_steps else math.nan,
            "tokens_per_second": self.tokens / seconds,
            "seconds_per_step": seconds / max(1, self._steps),
        }

    def total_seconds(self) -> float:
        return self._seconds + time.perf_counter() - self._opened

    def require_a_finite_step(self, step: int) -> None:
        if self.skipped_in_a_row and not self.scored:
            raise self._diverged(step)

    def _note_finite(self, statistics: dict[str, float]) -> None:
        self.scored += statistics.pop("scored")
        self._norms += statistics.pop("gradient_norm")
        for name, value in statistics.items():
            self._sums[name] += value
        self._finite_steps += 1
        self.skipped_in_a_row = 0

    def _note_skipped(self, step: int) -> None:
        self.skipped_in_a_row += 1
        if self.skipped_in_a_row >= _MOST_SKIPPED_STEPS:
            raise self._diverged(step)
        if hosts.is_chief():
            logger.warning(f"step {step} gave a loss or gradient that is not finite, and was skipped.")

    def _diverged(self, step: int) -> RunError:
        wider = "Add -precision float32, in case the model's values are beyond the range of float16, or lower"
        remedy = wider if self._dtype == jnp.float16 else "Lower"
        return RunError(
            f"training diverged: the last {self.skipped_in_a_row} step(s), up to step {step}, gave a loss or gradient "
            f"that is not finite. The checkpoints are intact. {remedy} run.learning_rate and train again."
        )


def peak_flops(mesh: Mesh, dtype: DTypeLike) -> float:
    """Of the whole mesh, per second: the published figure where there is one, and otherwise that of a large matmul."""
    device = mesh.local_devices[0]
    if jnp.dtype(dtype) == jnp.bfloat16 and device.device_kind in _PEAK_TFLOPS:
        return _PEAK_TFLOPS[device.device_kind] * 1e12 * mesh.size
    sharing = len(mesh.local_devices) if device.platform == "cpu" else 1  # Each CPU device runs on all of the cores.
    return _matmul_rate(device, jnp.dtype(dtype)) * mesh.size / sharing


@functools.cache
def _matmul_rate(device: jax.Device, dtype: jnp.dtype) -> float:
    side = 1024 if device.platform == "cpu" else 8192
    x, matmul = jnp.ones((side, side), dtype, device=device), jax.jit(lambda a, b: dot(a, b, 0, dtype))
    return 2 * side**3 / min(timeit.repeat(lambda: matmul(x, x).block_until_ready(), number=1, repeat=6))


def peak_memory_bytes(mesh: Mesh) -> float:
    """The most that any of this host's devices has held. For a CPU, it is the process's resident memory."""
    try:
        peaks = [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in mesh.local_devices]
    except jax.errors.JaxRuntimeError:  # Devices behind a Pathways proxy do not say.
        return math.nan
    return max(peaks) or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
