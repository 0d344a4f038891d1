"""TPU slices by the names under which they are rented, such as v5e-8."""

import dataclasses
import math
import re

from reloom.errors import UserError

_GIB = 2**30
_CUBE = 4  # Larger slices of v4 and v5p are made of cubes of 4 x 4 x 4 chips.
_MOST_SLICES = 256
_FLAT = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_BELOW_A_CUBE = ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4))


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
