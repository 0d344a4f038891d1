"""The runs of a sweep: each combination of the values of `-vary`, with a folder name that says which it is."""

import collections
import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from reloom.api.flags import TRAINING, config_from
from reloom.checks import require_whole
from reloom.config import statements
from reloom.data.entries import digest
from reloom.errors import UserError

_CONFIG, _SEED = "config", "run.seed"
_LENGTHS = ("run.minutes", "run.epochs", "run.steps")  # Each overrides those after it.
_EXAMPLE = "-vary 'sizes.n_layers = [2, 4]'"
_MOST_RUNS = 10_000
_LONGEST_VALUE, _LONGEST_NAME = 40, 200
_PLAIN = re.compile(r"[\w.+-]+", re.ASCII)

Axes = dict[str, list[Any]]


@dataclasses.dataclass(frozen=True)
class Point:
    name: str
    bindings: dict[str, Any]  # What varies, without `config`.
    flags: dict[str, Any]  # All of `reloom train`'s.


def grid_of(flags: Mapping[str, Any]) -> list[Point]:
    """Every combination comes once before any comes with its next seed, so a sweep cut short still compares them."""
    axes = _axes(flags.get("vary") or (), flags.get("seeds"))
    _require_no_overriding(axes, flags)
    if (count := math.prod(map(len, axes.values()))) > _MOST_RUNS:
        raise UserError(f"the sweep would have {count:,} runs. Give fewer values, for {_MOST_RUNS:,} runs at most.")
    keys = sorted(axes, key=lambda key: key != _SEED)
    combinations = itertools.product(*(axes[key] for key in keys))
    points = [_point(dict(zip(keys, values, strict=True)), flags) for values in combinations]
    if twice := [name for name, n in collections.Counter(p.name.lower() for p in points).items() if n > 1]:
        raise UserError(f"two runs would share the folder {twice[0]}. Give each value of -vary once.")
    return points


def _axes(texts: Sequence[str], seeds: int | None) -> Axes:
    axes: Axes = {}
    if seeds is not None:
        require_whole("-seeds", seeds, least=1)
        axes[_SEED] = list(range(min(seeds, _MOST_RUNS + 1)))
    for text in texts:
        key, values = _axis(text)
        if key in axes:
            raise UserError(f"{key} is varied twice. Give all its values in one list, and leave out the other.")
        axes[key] = values
    if not axes:
        raise UserError(f"there is nothing to vary. Add, for example, {_EXAMPLE} or -seeds 3.")
    return axes


def _axis(text: str) -> tuple[str, list[Any]]:
    bindings = statements.parse(text, f"-vary {text!r}", may_include=False).bindings
    if len(bindings) != 1 or not isinstance(values := bindings[0].value, list | tuple) or not values:
        raise UserError(f"-vary {text!r} is not one name and a list of its values. Write it as {_EXAMPLE}.")
    key = bindings[0].key.removesuffix(".")  # A macro has no parameter.
    if key == _CONFIG and not all(isinstance(value, str) for value in values):
        raise UserError("""-vary config takes presets or files, in quotes: -vary "config = ['gpt2', 'relm']".""")
    return key, list(values)


def _require_no_overriding(axes: Axes, flags: Mapping[str, Any]) -> None:
    for flag in TRAINING:
        beaten = _LENGTHS if flag.binding in _LENGTHS else (flag.binding or flag.name,)
        if flags.get(flag.name) is not None and (key := next((key for key in axes if key in beaten), None)):
            raise UserError(f"-{flag.name} would override the values of {key} in every run. Leave it out.")


def _point(values: dict[str, Any], flags: Mapping[str, Any]) -> Point:
    bindings = {key: value for key, value in values.items() if key != _CONFIG}
    lengths = [index for index, key in enumerate(_LENGTHS) if key in bindings]
    unset = dict.fromkeys(_LENGTHS[: min(lengths, default=0)])
    gin = [*(flags.get("gin") or ()), *(f"{key} = {value!r}" for key, value in (unset | bindings).items())]
    own = {**flags, "gin": gin, "config": values.get(_CONFIG, flags.get("config"))}
    # The seed is always in the name, so that adding seeds later keeps the runs already made.
    seed = values[_SEED] if _SEED in values else config_from(own).values_of("run").get("seed", 0)
    return Point(_name({key: values[key] for key in sorted(values) if key != _SEED} | {_SEED: seed}), bindings, own)


def _name(values: dict[str, Any]) -> str:
    short = [key.rpartition(".")[2].replace("/", "-") for key in values]
    parts = [
        f"{label if short.count(label) == 1 or key == _SEED else key.replace('/', '-')}={_slug(value)}"
        for label, (key, value) in zip(short, values.items(), strict=True)
    ]
    name = ",".join(parts[:-1])
    name = name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 9]}-{digest(name)[:8]}"
    return ",".join(filter(None, [name, parts[-1]]))


def _slug(value: Any) -> str:
    """Safe in any folder's name. Where that loses something, a hash keeps values apart."""
    items = value if isinstance(value, list | tuple) and value else [value]
    text = "+".join(item if isinstance(item, str) else repr(item).removeprefix("@") for item in items)
    if _PLAIN.fullmatch(text) and len(text) <= _LONGEST_VALUE:
        return text
    return f"{'_'.join(_PLAIN.findall(text))[-_LONGEST_VALUE:]}-{digest(repr(value))[:6]}"
