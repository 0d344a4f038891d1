"""What must stay the same for a run to go on, and the refusal when it has not."""

import dataclasses
import logging
import shlex
from collections.abc import Collection, Mapping
from typing import Any

from reloom.config.layering import LOCAL_CONFIG, local_edits
from reloom.config.spec import LENGTHS, PATHS, RunSpec, found_from, is_training_only, map_paths
from reloom.config.statements import Change, diff
from reloom.data.mixture import Stream, sources_of
from reloom.data.notes import counted
from reloom.errors import UserError
from reloom.evaluation.rewards import EXACT_MATCH
from reloom.parallel import hosts
from reloom.store import steps
from reloom.store.run_folder import TRAINING_DATA, VALIDATION_DATA, RunFolder, RunRecord

logger = logging.getLogger(__name__)

_FROZEN = ("run.freeze", "run.frozen_dtype", "run.quantize")
_FIXED = ("run.model", "run.optimizer", "run.seed", "data.max_length", *_FROZEN)
_TOKENIZER = ("tokenizer.vocab_size", "tokenizer.kind", "tokenizer.symbols", "tokenizer.seed")
_DATA = (TRAINING_DATA, VALIDATION_DATA)
_FIT_THE_WEIGHTS = (*_DATA, "run.objective", "run.reward", "teacher", "run.optimizer", "run.seed", *_FROZEN, "lora.")
# No result depends on these. The data's settings are judged by the examples that they give.
_INTERVALS = ("run.report_every", "run.checkpoint_every", "run.keep_checkpoints")
_HARMLESS = (*_INTERVALS, "run.samples", "run.swap_dir", "mesh.", "data.", *PATHS)
_MOST_SHOWN = 8


class OtherRunError(UserError):
    """The folder holds a run that the command does not describe."""


def require_same_source(saved: RunSpec, spec: RunSpec, folder: RunFolder) -> None:
    """A resume never reads the source again, so it could not start from another."""
    if saved.source is None and spec.source is not None:
        other = shlex.quote(f"{folder.path}-tuned")
        raise OtherRunError(
            f"{folder.path} already holds a run, so -init_from needs another -dir, such as -dir {other}"
        )
    _refuse(diff({"run.init_from": saved.source}, {"run.init_from": spec.source}), spec, folder)
    _refuse(diff(_aims(saved), _aims(spec)), spec, folder)


def _aims(spec: RunSpec) -> dict[str, Any]:
    """What a run's scores are of. A reward's file may move, or be mended."""
    reward = (spec.reward or EXACT_MATCH).rpartition(":")[2] if spec.objective == "grpo" else None
    return {"run.objective": spec.objective} | ({"run.reward": reward} if reward else {})


def require_same_model(saved: RunSpec, spec: RunSpec, model_keys: Collection[str], folder: RunFolder) -> None:
    fixed = {*_FIXED, *_TOKENIZER, *(key for key in model_keys if not is_training_only(key))}
    changes = {key: change for key, change in _changes(saved, spec).items() if key in fixed}
    _refuse({"run.model": changes["run.model"]} if "run.model" in changes else changes, spec, folder)
    if saved.model and spec.model:  # Equal bindings can still give another model, through a user's function.
        _refuse(dict(list(saved.model.differences(spec.model).items())[:_MOST_SHOWN]), spec, folder)


def reads_otherwise(
    saved: RunSpec, spec: RunSpec, facts: Mapping[str, str], record: RunRecord, folder: RunFolder
) -> bool:
    """Whether this release makes other examples of an old run's files. Other data for any other cause is refused."""
    changes = diff(record.data, facts)
    is_same_request = not diff(_data_settings(saved), _data_settings(spec))
    if changes and record.has_older_readers and is_same_request and "tokenizer" not in changes:
        return True
    _refuse(changes, spec, folder)
    return False


def describe_long_pairs(record: RunRecord, sequences: Stream) -> None:
    """The same examples then give other sequences. They are scored as before, so the best checkpoint stands."""
    if record.has_older_readers and (count := sum(part.long_pairs for part in sources_of(sequences).values())):
        logger.warning(
            f"the release that began this run cut {counted(count, 'long response')} short. This one learns each to "
            "its end, so the run goes on with other sequences, in another order."
        )


def require_like_scores(saved: RunSpec, spec: RunSpec, sequences: int, folder: RunFolder) -> None:
    """The best checkpoint is chosen by comparing scores, so all must be of the same sequences."""
    old, new = saved.settings.by_key().get("run.eval_rows", spec.run.eval_rows), spec.run.eval_rows
    if min(old, sequences) == min(new, sequences):
        return
    scores = hosts.from_chief(lambda: list(steps.scores(folder.checkpoints_dir, folder.scored_after()).values()))
    if spec.run.init_from or any(score is not None for score in scores):
        raise UserError(
            f"{folder.path} was scored on other sequences (run.eval_rows: was {old}, is now {new}), so new scores "
            f"could not be compared with its best. Resume with -gin 'run.eval_rows = {old}'; "
            "`reloom evaluate` scores all of them."
        )


def require_nothing_new(saved: RunSpec, spec: RunSpec, step: int, total: int, folder: RunFolder) -> None:
    """For a run with no steps left, whose result must not pass for that of other settings."""
    asked = {binding.key for binding in spec.settings.bindings if binding.origin in ("user", "preset")}
    changes = {
        key: change
        for key, change in _changes(saved, spec).items()
        if key in asked and key not in LENGTHS and not key.startswith(_HARMLESS)
    }
    lines = [f"  {key}: {change}" for key, change in changes.items()]
    if total < step and saved.length != spec.length:
        lines.append(f"  the length: was {saved.length}, is now {spec.length}")
    remedy = "To train on with them, raise -steps."
    if not lines and spec.local_config is not None and (edits := local_edits(saved)):
        lines = [f"  {key} in {LOCAL_CONFIG}: was {was}, is now {now}" for key, (was, now) in edits.items()]
        remedy = f"To train on with them, add -config {LOCAL_CONFIG} and raise -steps."
    if lines:
        heading = f"{folder.path} has finished at step {step:,}, so these settings would apply to nothing:"
        raise UserError("\n".join([heading, *lines, f"To train afresh with them, choose another -dir. {remedy}"]))


def describe_changes(saved: RunSpec, spec: RunSpec) -> None:
    changes = {key: change for key, change in _changes(saved, spec).items() if key not in LENGTHS}
    said = [f"{key} from {was!r} to {now!r}" for key, (was, now) in changes.items()]
    (old_key, _, old), (new_key, _, new) = saved.length.partition(" = "), spec.length.partition(" = ")
    if old and saved.length != spec.length:
        same_key = f"{old_key} from {old} to {new}"
        said.insert(0, same_key if old_key == new_key else f"the length from {saved.length} to {spec.length}")
    if said:
        logger.info(f"This command changes {', '.join(said)}.")
    if spec.local_config is not None and (edits := local_edits(saved)):
        logger.info(
            f"The run keeps its saved settings. To apply what has changed in {LOCAL_CONFIG} since it began "
            f"({', '.join(edits)}), add -config {LOCAL_CONFIG}."
        )


def _data_settings(spec: RunSpec) -> dict[str, Any]:
    found = spec.with_settings(map_paths(spec.settings, lambda name: found_from(spec.directory, name)))
    return dataclasses.asdict(found.data)


def _changes(saved: RunSpec, spec: RunSpec) -> dict[str, Change]:
    """A setting that a later release added has a default that keeps the old behaviour, so only the user's counts."""
    added = dict.fromkeys(binding.key for binding in spec.settings.bindings if binding.origin == "user")
    is_whole = saved.settings.find("run.steps") is not None
    return diff((added if is_whole else {}) | saved.settings.by_key(), spec.settings.by_key())


def _refuse(changes: Mapping[str, Change], spec: RunSpec, folder: RunFolder) -> None:
    if not changes:
        return
    run = shlex.quote(str(folder.path))
    is_data = bool(changes.keys() & {*_DATA, "tokenizer"})
    lines = [
        f"  {key}: was {change.was}, is now {change.now}" if is_data else f"  {key}: {change}"
        for key, change in changes.items()
    ]
    resume = f"To resume it with its own settings{', and its files as they were' * is_data}: reloom train -dir {run}"
    other = "To train this other model, choose another -dir."
    if all(key.startswith(_FIT_THE_WEIGHTS) for key in changes):
        without = ", and leave out -tokenizer" * bool(spec.tokenizer.model)
        other = f"To start a new run from its weights, choose another -dir, add -init_from {run}{without}"
    raise OtherRunError("\n".join([f"{folder.path} holds a run that differs from this one:", *lines, resume, other]))
