"""Refuses a model that cannot learn the task: one that reads later tokens or a neighbouring example, or sees no order.

To try a user's own block, it changes part of the input and sees which outputs move. Gradients would miss an argmax or
a `stop_gradient`.
"""

import itertools
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from reloom.config.model import AttentionConfig, ModelConfig
from reloom.errors import UserError
from reloom.layers.base import Context
from reloom.layers.block import Branch
from reloom.layers.specs import Spec
from reloom.layers.stock import StockBranch
from reloom.models.language_model import LanguageModel
from reloom.models.lora import AdaptedModel
from reloom.models.stacked import StackedModel

logger = logging.getLogger(__name__)

_LONGEST_PROBE = 512
_TOLERANCE = 1e-3  # Of the outputs' size. An FFT or a running sum spreads rounding errors over a whole sequence.
_NOISE = 0.3


class _Reads(NamedTuple):
    future: bool = False
    neighbour: bool = False


def require_sound(model: LanguageModel, length: int, is_new: bool = True) -> list[str]:
    """A run that an earlier release began may go on. Returns its leaks, for which its scores are marked."""
    leaks = find_leaks(model, length)
    faults = leaks + [
        f"this {model.name} has no position table and no rotary positions, so its attention cannot see the order of "
        "tokens. Add -gin 'block.rotary = True'."
    ] * _lacks_positions(model.config)
    if faults and is_new:
        raise UserError("\n".join(faults))
    for fault in faults:
        logger.warning(fault)
    return leaks


def _lacks_positions(config: ModelConfig) -> bool:
    """A recurrence gives an order too, and so does LSH with next or late values."""
    if config.needs_gin or config.positions != "none":
        return False
    mixers = [branch for block in config.blocks for _, branch in block.branches or () if branch.type != "feed_forward"]
    return all(
        isinstance(x, AttentionConfig) and not (x.options.rotary or x.next_values or x.late_values) for x in mixers
    )


def find_leaks(model: LanguageModel, length: int) -> list[str]:
    """A message for each fault, with its remedy. Reloom's own branches are not run."""
    model = model.base if isinstance(model, AdaptedModel) else model
    if not isinstance(model, StackedModel):
        return []
    prober, places = _Prober(model, length), dict[tuple[str, str], list[str]]()
    for index, block in enumerate(model.stack.blocks):
        for key, branch in block.branches.items():
            if isinstance(branch, StockBranch) or not type(branch).__module__.startswith("reloom."):
                for fault in _faults(branch, prober.reads(branch)):
                    places.setdefault((_name(branch), fault), []).append(f"blocks.{index}.{key}")
    return [
        f"{name} ({where[0]}{f' and {len(where) - 1} more' * (len(where) > 1)}) {fault}"
        for (name, fault), where in places.items()
    ]


def _name(branch: Branch) -> str:
    return "your Trax layer" if isinstance(branch, StockBranch) else f"your block {type(branch).__name__}"


def _faults(branch: Branch, reads: _Reads) -> list[str]:
    remedy = (
        "Use causal layers, such as tl.CausalConv and tl.CausalAttention. Trax's LSH attention is not one."
        if isinstance(branch, StockBranch)
        else "Make each output depend on its own and earlier positions only: check masks, padding, means over time, "
        "and jnp.roll, which wraps round."
    )
    future = (
        "reads the future: changing later tokens changes its earlier outputs. The model can see what it is to "
        f"predict, so its losses will flatter it, and it will generate badly. {remedy}"
    )
    neighbour = (
        "reads the neighbouring example in a packed sequence. Restart it where context.positions is 0, or set "
        "packs = False on its class, which gives each example a sequence of its own."
    )
    return list(itertools.compress([future, neighbour], reads))


class _Prober:
    def __init__(self, model: StackedModel, length: int) -> None:
        self._width, self._packs, self._is_reversible = model.config.d_model, model.packs, model.stack.reversible
        self._length = length
        self._known: dict[str, _Reads] = {}  # By program, since most layers repeat an earlier one.
        self._unchecked: set[str] = set()

    def reads(self, branch: Branch) -> _Reads:
        """A block may work at the run's length alone, or only inside a real step, which is no reason to refuse it."""
        lengths = [self._length] if isinstance(branch, StockBranch) else [_LONGEST_PROBE, self._length]
        for length in sorted({min(length, self._length) for length in lengths}):
            try:
                return self._reads_at(branch, length)
            except Exception as error:
                reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        if (name := _name(branch)) not in self._unchecked:
            self._unchecked.add(name)
            logger.warning(f"{name} is not checked for reading the future, since it fails on its own with {reason}")
        return _Reads()

    def _reads_at(self, branch: Branch, length: int) -> _Reads:
        def outputs(weights: Any, x: jax.Array, positions: jax.Array) -> list[jax.Array]:
            """As in evaluation, and as in training, with the same dropout each time."""
            training = Context(positions, jnp.uint32(0))
            trained = (
                branch.routed_update(weights, x, training)[0]
                if self._is_reversible
                else branch.update(weights, x, training)
            )
            return [branch.update(weights, x, Context(positions)), trained]

        random = np.random.default_rng(0)
        weights = {name: _lively(spec, random) for name, spec in branch.weight_specs(self._width).items()}
        x, other = random.standard_normal((2, 1, length, self._width), np.float32)
        other += random.standard_normal(self._width, np.float32)  # A mean over time must move too.
        places = np.arange(length, dtype=np.int32)[None]
        with jax.default_matmul_precision("highest"):
            lowered = jax.jit(outputs).lower(weights, x, places)
        if (program := lowered.as_text()) in self._known:
            return self._known[program]
        run: Callable[..., Any] = lowered.compile()

        def moves(changed: np.ndarray, positions: np.ndarray) -> bool:
            before, after = (run(weights, y, positions) for y in (x, np.where(changed[..., None], other, x)))
            return any(_differ(np.asarray(a), np.asarray(b), ~changed) for a, b in zip(before, after, strict=True))

        # Odd places lie inside a block's chunks.
        cuts = {cut for cut in (1, 3, length // 3 | 1, length // 2 | 1, length - 1) if cut < length}
        self._known[program] = _Reads(
            any(moves(places >= cut, places) for cut in cuts),
            self._packs and any(moves(places < cut, np.where(places < cut, places, places - cut)) for cut in cuts),
        )
        return self._known[program]


def _lively(spec: Spec, random: np.random.Generator) -> Any:
    """A weight as training might leave it. One that starts at zero would hide everything before it."""
    if not spec.trainable:
        return spec.sample(jax.random.PRNGKey(0)).astype(spec.dtype)
    # A constant other than zero may be a decay, which must stay near where it is.
    least = _NOISE / 20 if spec.mean else min(_NOISE, math.prod(spec.shape[:-1]) ** -0.5)
    return np.asarray(spec.mean + max(spec.std, least) * random.standard_normal(spec.shape), np.float32)


def _differ(before: np.ndarray, after: np.ndarray, watched: np.ndarray) -> bool:
    is_finite = np.isfinite(before) & np.isfinite(after)
    before, after = (np.where(is_finite, y, 0).astype(np.float64) for y in (before, after))
    return bool(np.abs(after - before)[watched].max() > _TOLERANCE * np.sqrt(np.mean(before**2)))
