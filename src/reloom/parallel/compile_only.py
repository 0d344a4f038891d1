"""Devices of a TPU slice that is not there. The TPU's compiler can compile for them, and nothing can run on them."""

import contextlib
import dataclasses
import importlib.util
import math
import os
from collections.abc import Iterator, Mapping, Sequence

import jax
from jax.experimental import topologies
from jax.experimental.compilation_cache import compilation_cache

from reloom.errors import RunError, UserError
from reloom.parallel.topology import Topology

# As it loads, libtpu asks the cloud's metadata server about this machine, unless these answer for it. They describe
# a lone VM, and have no bearing on the slice that is compiled for. JAX turns the telemetry on where it finds chips.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": None,
}
_has_left_accelerators = False


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    devices: Sequence[jax.Device]
    memory_bytes: int  # Of each.


@contextlib.contextmanager
def compiling_for(topology: Topology) -> Iterator[Target]:
    """Enter it before anything uses a JAX device."""
    if not _has_compiler():
        raise UserError(
            "-topology needs the TPU's compiler, libtpu, which runs on x86-64 Linux. "
            f"Install it with: pip install 'jax[tpu]=={jax.__version__}'"
        )
    _keep_to_the_cpu()
    with _environment(_OFFLINE), _without_compilation_cache():
        yield Target(topology.name, _devices(topology), topology.chip.memory_bytes)


def require_own_devices() -> None:
    """JAX chooses its devices once, so a run after `compiling_for` would take the CPU without a word."""
    if _has_left_accelerators:
        raise UserError("this process has compiled for -topology, and so has only the CPU. Train in a new process.")


def _has_compiler() -> bool:
    return importlib.util.find_spec("libtpu") is not None


def _keep_to_the_cpu() -> None:
    """Starting this machine's own TPU would wait for the other workers of its slice."""
    global _has_left_accelerators
    _has_left_accelerators |= jax.config.values["jax_platforms"] != "cpu"
    jax.config.update("jax_platforms", "cpu")


def _devices(topology: Topology) -> list[jax.Device]:
    try:
        return topologies.get_topology_desc(
            f"{topology.chip.compiler_name}:{'x'.join(map(str, topology.shape))}",
            "tpu",
            chip_config_name="megacore" if topology.chip.cores > 1 else "default",
            chips_per_host_bounds=(2, 2, 1) if math.prod(topology.shape) > 1 else (1, 1, 1),
            wrap=topology.wrap,
            num_slices=topology.slices,
        ).devices
    except RuntimeError as error:
        raise RunError(
            f"libtpu cannot describe {topology.name}. Check that no other process is using it. It says: {error}"
        ) from None


@contextlib.contextmanager
def _environment(values: Mapping[str, str | None]) -> Iterator[None]:
    def apply(values: Mapping[str, str | None]) -> None:
        for name, value in values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value

    before = {name: os.environ.get(name) for name in values}
    apply(values)
    try:
        yield
    finally:
        apply(before)


@contextlib.contextmanager
def _without_compilation_cache() -> Iterator[None]:
    """Reading a program from the cache loads it onto its devices. Here that fails, and the entry would seem damaged."""

    def switch(is_enabled: bool) -> None:
        jax.config.update("jax_enable_compilation_cache", is_enabled)
        compilation_cache.reset_cache()  # JAX reads the setting only once.

    before = jax.config.values["jax_enable_compilation_cache"]
    switch(False)
    try:
        yield
    finally:
        switch(before)
