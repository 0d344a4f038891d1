"""`reloom.train`, and the run that it gives."""

import contextlib
import dataclasses
import functools
import logging
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reloom.api.flags import TRAINING, checked, config_from, plain, python_errors
from reloom.api.records import as_sources, each_source
from reloom.checks import require_choice
from reloom.config.spec import reward_setting
from reloom.errors import UserError
from reloom.parallel import hosts
from reloom.parallel.topology import parse_topology
from reloom.store.run_folder import RunFolder
from reloom.training.callbacks import Callback, ProgressLog, Status
from reloom.training.trackers import TRACKERS

if TYPE_CHECKING:
    from reloom.api.model import Model
    from reloom.parallel.topology import Target

logger = logging.getLogger(__name__)

_CLUSTER_FLAGS = ("tpu", "coordinator", "processes", "process_id")


@dataclasses.dataclass(frozen=True)
class Run:
    dir: str
    step: int
    metrics: dict[str, Any]  # What `reloom train -json` prints.
    history: list[dict[str, Any]] = dataclasses.field(repr=False)  # The lines of metrics.jsonl.
    finished: bool  # False if it was asked to stop, or was a dry run.
    stop_signal: int = dataclasses.field(default=0, repr=False)

    @functools.cached_property
    def model(self) -> "Model":
        """The folder's best checkpoint, read on first use."""
        from reloom.api.model import load

        return load(self.dir)


def train(dir: str | os.PathLike[str] = "train", *, callbacks: Iterable[Callback] = (), **flags: Any) -> Run:
    """Trains into `dir`, or resumes the run there. The keywords are the flags of `reloom train`."""
    with python_errors(), contextlib.ExitStack() as stack:
        folder, listeners = RunFolder(plain("dir", dir, str)), checked_callbacks(callbacks)
        drafts: list[Path] = []
        for name in ("train", "val"):
            found = []
            for data in [flags.get(name)] if flags.get("weights") is None else each_source(flags.get(name)):
                paths, draft = stack.enter_context(as_sources(name, data))
                found.append(folder.records_dir / draft.name if draft else paths)
                drafts += [draft] if draft else []
            flags[name] = found if len(found) > 1 else found[0]
        reward = {"reward": flags.pop("reward")} if callable(flags.get("reward")) else {}
        values = checked(flags, TRAINING, "train") | reward
        return run_flags(str(folder.path), values, [ProgressLog(), *listeners], _keeping_records(folder, drafts))


def run_flags(
    directory: str,
    flags: Mapping[str, Any],
    callbacks: Sequence[Callback],
    inputs: contextlib.AbstractContextManager[None] | None = None,
) -> Run:
    """What the command and the function share. `inputs` is entered once the hosts have met."""
    if reward := flags["reward"] if callable(flags.get("reward")) else None:
        flags = {**flags, "reward": reward_setting(reward)}
    config, trust_code = config_from(flags), bool(flags.get("trust_code"))
    for name in (tracked := dict.fromkeys(flags.get("track") or ())):
        require_choice("-track", name, TRACKERS)
    callbacks = [*callbacks, *(TRACKERS[name]() for name in tracked)]
    with devices_for(flags) as target:
        from reloom.training import job
        from reloom.training.dry_run import dry_run

        if flags.get("dry_run"):
            return Run(directory, 0, dry_run(config, RunFolder(directory), trust_code, target), [], finished=False)
    with inputs or contextlib.nullcontext():
        outcome = job.train(config, directory, trust_code, [_ExportFormats(), *callbacks], reward)
    stop_signal = max(0, outcome.stop_code - 1)
    return Run(directory, outcome.metrics["step"], outcome.metrics, outcome.reports, not outcome.stop_code, stop_signal)


def devices_for(flags: Mapping[str, Any]) -> "contextlib.AbstractContextManager[Target | None]":
    """Gives the slice that -topology names. Without one, it joins this process's cluster and gives None."""
    from reloom.parallel import (
        startup,
        topology,  # A faulty config should not wait for JAX to load.
    )

    if flags.get("topology") is None:
        topology.require_own_devices()
        if hosts.host_count() == 1:  # A process joins its cluster once.
            startup.start(*map(flags.get, _CLUSTER_FLAGS))
        return contextlib.nullcontext()
    if not flags.get("dry_run"):
        raise UserError("-topology only compiles. Add -dry_run, or to train, leave it out.")
    if given := [name for name in _CLUSTER_FLAGS if flags.get(name) is not None]:
        raise UserError(f"-topology compiles on this machine alone. Leave out -{' and -'.join(given)}.")
    return topology.compiling_for(parse_topology(flags["topology"]))


class _ExportFormats(Callback):
    """Says, before any time is spent, where the model will be able to go."""

    def on_start(self, status: Status) -> None:
        from reloom.formats.exporting import describe_formats

        folder = RunFolder(status.dir)
        if status.is_chief and (config := folder.read_model_config()) and (template := folder.read_template()):
            logger.info(f"Exports: {describe_formats(config, template)}")


def checked_callbacks(callbacks: Any) -> list[Callback]:
    listed = list(callbacks) if isinstance(callbacks, Iterable) else [] if callbacks is None else [callbacks]
    for callback in listed:
        if not isinstance(callback, Callback):
            raise UserError(f"callbacks takes instances of subclasses of reloom.Callback, not {callback!r}.")
    return listed


@contextlib.contextmanager
def _keeping_records(folder: RunFolder, drafts: Sequence[Path]) -> Iterator[None]:
    """Puts records in the run folder, where `evaluate` and the saved config find them. Refused ones do not stay."""
    added = []
    if drafts:
        with folder.claim(), hosts.chief_first():
            for draft in drafts:
                if not (kept := folder.records_dir / draft.name).exists():
                    kept.parent.mkdir(exist_ok=True)
                    Path(shutil.move(draft, kept.with_suffix(".unfinished"))).rename(kept)
                    added.append(kept)
    try:
        yield
    except UserError:
        spec = folder.read_spec() if added and folder.has_checkpoints() else None
        for path in added:
            if not (spec and str(path) in spec.data_names):
                path.unlink()
        raise
