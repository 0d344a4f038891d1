"""TPU slices by name, such as v5e-8, and stand-ins for their devices, which can be compiled for but run nothing."""

import contextlib
import dataclasses
import importlib.util
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence

import jax
from jax.experimental import topologies
from jax.experimental.compilation_cache import compilation_cache

from reloom.errors import RunError, UserError

_GIB = 2**30
_CUBE = 4  # Larger slices of v4 and v5p are made of cubes of 4 x 4 x 4 chips.
_MOST_SLICES = 256
_FLAT = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_BELOW_A_CUBE = ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4))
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
class Chip:
    compiler_name: str
    memory_bytes: int  # What the runtime leaves to programs, as the compiler's out-of-memory errors give it.
    cores: int = 1  # A slice's name counts these. Two act as one device, which is called megacore.
    most_cubes: int = 0  # 0 where slices are flat.


_CHIPS = {
    "v4": Chip("v4", int(30.75 * _GIB), cores=2, most_cubes=64),
    "v5e": Chip("v5e", int(15.75 * _GIB)),
    "v5p": Chip("v5", int(95.74 * _GIB), cores=2, most_cubes=140),
    "v6e": Chip("v6e", int(31.24 * _GIB)),
}


@dataclasses.dataclass(frozen=True)
class Topology:
    name: str
    chip: Chip
    shape: tuple[int, ...]  # Of one slice, in chips.
    slices: int = 1

    @property
    def wrap(self) -> tuple[bool, ...]:
        """Which of three axes are rings: all where the slice is whole cubes, and otherwise those that span a pod."""
        if self.chip.most_cubes:
            return (min(self.shape) >= _CUBE,) * 3
        return (*(size == max(_FLAT[-1]) for size in self.shape), False)


@dataclasses.dataclass(frozen=True)
class Target:
    name: str
    devices: Sequence[jax.Device]
    memory_bytes: int  # Of each.


def parse_topology(name: str) -> Topology:
    """`2xv5e-256` is two slices."""
    parts = re.fullmatch(r"(?:([1-9]\d{0,5})x)?(\w+)-(\d{1,6})", name.replace("v5litepod", "v5e"), re.ASCII)
    if not parts or parts[2] not in _CHIPS:
        raise UserError(
            f"-topology {name!r} is not a slice of {', '.join(_CHIPS)}. "
            "Write it as in v5e-8 or v5p-128, or as in 2xv5e-256 for several slices."
        )
    slices, chip, size = int(parts[1] or 1), _CHIPS[parts[2]], int(parts[3])
    if slices > _MOST_SLICES:
        raise UserError(f"-topology {name} has too many slices. Give at most {_MOST_SLICES}.")
    shapes = {math.prod(shape) * chip.cores: shape for shape in _shapes(chip)}
    if size not in shapes:
        nearest = sorted(sorted(shapes, key=lambda known: abs(known - size))[:2])
        raise UserError(f"there is no slice {parts[2]}-{size}. Try {' or '.join(f'{parts[2]}-{n}' for n in nearest)}.")
    return Topology(name, chip, shapes[size], slices)


def _shapes(chip: Chip) -> tuple[tuple[int, ...], ...]:
    if not chip.most_cubes:
        return _FLAT
    return (*_BELOW_A_CUBE, *map(_most_compact, range(1, chip.most_cubes + 1)))


def _most_compact(cubes: int) -> tuple[int, ...]:
    divisors = [size for size in range(1, cubes + 1) if cubes % size == 0]
    boxes = (sorted((x, y, cubes // (x * y))) for x in divisors for y in divisors if cubes % (x * y) == 0)
    return tuple(_CUBE * size for size in min(boxes, key=lambda box: (sum(box), max(box))))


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
