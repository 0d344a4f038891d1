"""How a token learns where it is: a learned table, axial tables, or rotated heads."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from reloom.config.options import RopeScaling
from reloom.errors import UserError
from reloom.kernels.target import as_one_unit
from reloom.layers.base import Context, NamedLayer, Weights
from reloom.layers.specs import Spec, Specs


def rotary_frequencies(half: int, base: float, scaling: RopeScaling | None, max_len: int = 0) -> Array:
    frequencies = float(base) ** (-jnp.arange(half) / half)
    if scaling is None:
        return frequencies
    if scaling.kind == "linear":
        return frequencies / scaling.factor
    if scaling.kind == "longrope":
        return frequencies / jnp.array(scaling.factors(max_len))
    if scaling.kind == "yarn":  # Peng et al., 2023.
        fast, slow = (
            half * math.log(scaling.original_max_len / (2 * math.pi * turns), base)
            for turns in (scaling.beta_fast, scaling.beta_slow)
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), 2 * half - 1)
        kept = 1 - jnp.clip((jnp.arange(half) - first) / (last - first or 1e-3), 0, 1)
    else:
        turns = scaling.original_max_len * frequencies / (2 * math.pi)
        kept = jnp.clip((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor), 0, 1)
    return frequencies * (kept + (1 - kept) / scaling.factor)


def _table(shape: tuple[int, int], std: float) -> Spec:
    return Spec(shape, std, role="embedding", axes=("position", "embed"))


def rotate(
    heads: Array, positions: Array, base: float, scaling: RopeScaling | None, size: int, max_len: int = 0
) -> Array:
    """Rotary positions (Su et al., 2021) on the first `size` of [batch, heads, time, d], pairing their two halves."""
    half = size // 2
    angles = positions[:, None, :, None] * rotary_frequencies(half, base, scaling, max_len)
    amplitude = (scaling and scaling.attention_factor) or 1.0

    def waves() -> tuple[Array, Array]:
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return (cos, sin) if amplitude == 1 else (amplitude * cos, amplitude * sin)

    # A CPU would fuse them into each use, and so compute them again for every head.
    cos, sin = waves() if heads.shape[2] == 1 else as_one_unit(waves)
    left, right = heads[..., :half], heads[..., half:size]
    still = [heads[..., size:]] if size < heads.shape[-1] else []
    return jnp.concatenate([left * cos - right * sin, left * sin + right * cos, *still], axis=-1)


class LearnedPositions(NamedLayer):
    def __init__(self, max_len: int, std: float) -> None:
        super().__init__()
        self._max_len, self._std = max_len, std

    def weight_specs(self, width: int) -> Specs:
        return {"embedding": _table((self._max_len, width), self._std)}

    def apply(self, weights: Weights, x: Array, context: Context) -> Array:
        return x + jnp.asarray(weights["embedding"])[context.positions]


class AxialPositions(NamedLayer):
    """Reads a position as a place in a grid, with a small table for each axis."""

    def __init__(self, max_len: int, std: float, shape: Sequence[int] | None, depths: Sequence[int] | None) -> None:
        super().__init__()
        side = math.isqrt(max_len - 1) + 1
        self._shape = tuple(shape or (-(-max_len // side), side))
        self._depths, self._std = depths, std
        if min(self._shape) < 1 or math.prod(self._shape) < max_len:
            raise UserError(
                f"axial_shape = {self._shape} holds {math.prod(self._shape)} positions, but sequences have {max_len}. "
                "Enlarge it, set it to None to have it chosen, or lower -max_length."
            )

    def weight_specs(self, width: int) -> Specs:
        outer = [width // (2 * len(self._shape))] * (len(self._shape) - 1)
        depths = tuple(self._depths or (*outer, width - sum(outer)))
        if len(depths) != len(self._shape) or sum(depths) != width or min(depths) < 1:
            raise UserError(
                f"axial_depths = {depths} must give each of the {len(self._shape)} axes a share of d_model = {width}, "
                "and add up to it. Change it, or set it to None to have it chosen."
            )
        sizes = enumerate(zip(self._shape, depths, strict=True))
        return {f"{axis}.embedding": _table(size, self._std) for axis, size in sizes}

    def apply(self, weights: Weights, x: Array, context: Context) -> Array:
        places = enumerate(jnp.unravel_index(context.positions, self._shape))
        return x + jnp.concatenate([jnp.asarray(weights[f"{axis}.embedding"])[place] for axis, place in places], -1)
