"""`reloom.sweep`: a run for each combination of some settings, and then their report."""

import collections
import contextlib
import dataclasses
import gc
import itertools
import logging
import math
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reloom.api.flags import SWEEPING, TRAINING, checked, config_from, plain, python_errors
from reloom.api.training import Run, checked_callbacks, devices_for, run_flags
from reloom.atomic import staged
from reloom.checks import require_whole
from reloom.config import session, statements
from reloom.config.layering import draft
from reloom.config.spec import LENGTHS
from reloom.data.download import is_url, public_name, redacted
from reloom.data.entries import digest
from reloom.environment import release_freed_memory
from reloom.errors import ReloomError, UserError
from reloom.parallel import hosts
from reloom.report import runs as report_runs
from reloom.report.writing import require_usable, write_report
from reloom.store import files
from reloom.store.bundle import is_bundle
from reloom.store.run_folder import INDEX_FILE, RunFolder
from reloom.training.callbacks import Callback, ProgressLog

if TYPE_CHECKING:
    import jax

logger = logging.getLogger(__name__)

_CONFIG, _SEED = "config", "run.seed"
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
    bindings = statements.parse(text, f"-vary {redacted(text)!r}", may_include=False).bindings
    if len(bindings) != 1 or not isinstance(values := bindings[0].value, list | tuple) or not values:
        raise UserError(f"-vary {redacted(text)!r} is not one name and a list of its values. Write it as {_EXAMPLE}.")
    key = bindings[0].key.removesuffix(".")  # A macro has no parameter.
    if key == _CONFIG and not all(isinstance(value, str) for value in values):
        raise UserError("""-vary config takes presets or files, in quotes: -vary "config = ['gpt2', 'relm']".""")
    return key, list(values)


def _require_no_overriding(axes: Axes, flags: Mapping[str, Any]) -> None:
    for flag in TRAINING:
        beaten = LENGTHS if flag.binding in LENGTHS else (flag.binding or flag.name,)
        if flags.get(flag.name) is not None and (key := next((key for key in axes if key in beaten), None)):
            raise UserError(f"-{flag.name} would override the values of {key} in every run. Leave it out.")


def _point(values: dict[str, Any], flags: Mapping[str, Any]) -> Point:
    bindings = {key: value for key, value in values.items() if key != _CONFIG}
    lengths = [index for index, key in enumerate(LENGTHS) if key in bindings]
    unset = dict.fromkeys(LENGTHS[: min(lengths, default=0)])
    gin = [*(flags.get("gin") or ()), *(f"{key} = {value!r}" for key, value in (unset | bindings).items())]
    own = {**flags, "gin": gin, "config": values.get(_CONFIG, flags.get("config"))}
    # The seed is always in the name, so that adding seeds later keeps the runs already made.
    seed = values[_SEED] if _SEED in values else draft(config_from(own)).spec.settings.by_key().get(_SEED, 0)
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
    if any(isinstance(item, str) and is_url(item) and public_name(item) != item for item in items):
        raise UserError("-vary would put a URL's password or query in a folder's name. Download the files first.")
    text = "+".join(item if isinstance(item, str) else repr(item).removeprefix("@") for item in items)
    if _PLAIN.fullmatch(text) and len(text) <= _LONGEST_VALUE:
        return text
    return f"{'_'.join(_PLAIN.findall(text))[-_LONGEST_VALUE:]}-{digest(repr(value))[:6]}"


def check_points(points: Sequence[Point], devices: Sequence["jax.Device"] | None = None) -> None:
    """Checks every run before the first begins, so that a slip does not cost a night."""
    from reloom.training.resolving import spell_out  # A faulty grid should not wait for Trax to load.

    idle, configs = set(points[0].bindings), set()
    for point in points:
        try:
            spec = draft(config_from(point.flags)).spec
            configs.add(spec.settings.text())
            if spec.source:  # Which settings a fine-tune reads is not known until its source is read.
                with session.in_force(spec.settings):  # It checks the names.
                    idle = set()
            else:
                idle &= {binding.key for binding in spell_out(spec, devices=devices).ignored}
        except UserError as error:
            raise UserError(f"in the run {point.name}: {_as_given(str(error), point)}") from None
    if idle:
        raise UserError(f"no run of the sweep reads {min(idle)}. Vary a setting that `reloom train -dry_run` lists.")
    if len(configs) < len(points) and (macros := [key for key in points[0].bindings if "." not in key]):
        raise UserError(
            f"varying {' and '.join(macros)} gives runs that are the same. "
            "Name a setting in two parts, as in run.steps, or a macro that the config uses."
        )


def _as_given(message: str, point: Point) -> str:
    for key, value in point.bindings.items():
        message = message.replace(f"-gin {redacted(f'{key} = {value!r}')!r}", "-vary")
    return message


@dataclasses.dataclass
class Sweep:
    runs: dict[str, Run] = dataclasses.field(default_factory=dict)  # By folder name.
    failures: dict[str, ReloomError] = dataclasses.field(default_factory=dict)
    stopped: Run | None = None  # The run that was asked to stop. Those after it have not begun.
    report: str | None = None  # The file.
    reported: Sequence[report_runs.Run] = dataclasses.field(default=(), repr=False)


def sweep(dir: str | os.PathLike[str] = "sweep", *, callbacks: Iterable[Callback] = (), **flags: Any) -> Sweep:
    """Trains the grid into folders of `dir`, or resumes it. The keywords are the flags of `reloom sweep`."""
    with python_errors():
        listeners, values = checked_callbacks(callbacks), checked(flags, (*SWEEPING, *TRAINING), "sweep")
        return run_sweep(plain("dir", dir, str), values, lambda: [ProgressLog(), *listeners])


def run_sweep(directory: str, flags: Mapping[str, Any], callbacks: Callable[[], Sequence[Callback]]) -> Sweep:
    """What the command and the function share. A run that fails does not stop the others."""
    root, points = files.locate(directory), grid_of(flags)
    if root.exists() and (not root.is_dir() or (root / INDEX_FILE).exists() or is_bundle(root)):
        raise UserError(f"{root} is a file, a run or a bundle. Give -dir a folder that is to hold the sweep's runs.")
    require_usable(out := flags.get("out") or str(root / "report.html"))
    with devices_for(flags) as target:
        check_points(points, target.devices if target else None)
    result = Sweep()
    for number, point in enumerate(points, 1):
        _say(f"Run {number} of {len(points)}: {point.name}")
        folder = RunFolder(root / point.name)
        try:
            run = result.runs[point.name] = _train(point, folder, list(result.runs.values()), callbacks())
        except ReloomError as error:
            result.failures[point.name] = type(error)(str(error))  # A traceback would keep the run's arrays alive.
            _say(f"{point.name} failed: {error}", logging.WARNING)
            continue
        if flags.get("dry_run"):
            continue
        if not run.finished:
            result.stopped = run
            return result
    if result.runs and not flags.get("dry_run") and hosts.is_chief():
        result.reported = report_runs.read_runs([result.runs[p.name].dir for p in points if p.name in result.runs])
        result.report = write_report(result.reported, out)
    return result


def _train(point: Point, folder: RunFolder, earlier: Sequence[Run], callbacks: Sequence[Callback]) -> Run:
    gc.collect()
    release_freed_memory()
    if earlier and hosts.host_count() == 1:
        _share_cache(RunFolder(earlier[-1].dir).cache_dir, folder.cache_dir)
    return run_flags(str(folder.path), point.flags, callbacks)


def _share_cache(source: Path, target: Path) -> None:
    """Hard links, so that the data is encoded once. Entries are named by what made them, and never change."""
    if source.is_dir() and not target.exists():
        with contextlib.suppress(OSError):  # It only saves time and space.
            target.parent.mkdir(parents=True, exist_ok=True)
            with staged(target) as draft:
                locks = shutil.ignore_patterns("*.lock")
                shutil.copytree(source, draft, ignore=locks, copy_function=os.link, dirs_exist_ok=True)


def _say(message: str, level: int = logging.INFO) -> None:
    if hosts.is_chief():
        logger.log(level, message)
