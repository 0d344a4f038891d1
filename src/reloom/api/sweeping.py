"""`reloom.sweep`: a run for each combination of some settings, and then their report."""

import contextlib
import dataclasses
import gc
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from reloom.api.flags import SWEEPING, TRAINING
from reloom.api.grid import Point, grid_of
from reloom.api.keywords import checked, plain, python_errors
from reloom.api.training import Run, checked_callbacks, devices_for, run_flags
from reloom.atomic import staged
from reloom.environment import release_freed_memory
from reloom.errors import ReloomError, UserError
from reloom.parallel import hosts
from reloom.report import runs as report_runs
from reloom.report.writing import require_usable, write_report
from reloom.store import files
from reloom.store.bundle import is_bundle
from reloom.store.index import INDEX_FILE
from reloom.store.run_folder import RunFolder
from reloom.training.callbacks import Callback
from reloom.training.progress import ProgressLog

logger = logging.getLogger(__name__)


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
        from reloom.api.preflight import check_points  # A faulty grid should not wait for Trax to load.

        planned, result = check_points(points, target.devices if target else None), Sweep()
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
        _warn_if_stale(folder, planned[point.name])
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


def _warn_if_stale(folder: RunFolder, planned: Mapping[str, str]) -> None:
    from reloom.api.preflight import changes_since

    if changes := changes_since(folder.read_config(), planned):
        _say(
            f"{folder.path.name} was trained earlier, with {'; '.join(changes)}. "
            "To train it with the new settings, delete its folder or choose another -dir.",
            logging.WARNING,
        )


def _say(message: str, level: int = logging.INFO) -> None:
    if hosts.is_chief():
        logger.log(level, message)
