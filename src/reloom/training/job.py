"""A training run from its settings to its last checkpoint."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from reloom.config import trust
from reloom.config.layering import Given
from reloom.config.spec import PATHS, RunSpec
from reloom.data.mixture import Mixture, Stream
from reloom.data.notes import ticking
from reloom.data.prepare import Prepared
from reloom.environment import release_freed_memory
from reloom.errors import explaining_exhaustion
from reloom.evaluation.answers import Samples, calibrate
from reloom.evaluation.checkup import Checkup
from reloom.evaluation.loss import sequences_for
from reloom.evaluation.rewards import Reward
from reloom.layers.base import prefixed
from reloom.models.streaming import report_rounding
from reloom.parallel import hosts
from reloom.store.loading import LoadedModel, read_weights
from reloom.store.results import DECIDING, best_report, own_loss
from reloom.store.run_data import data_facts, prepare_run
from reloom.store.run_folder import RunFolder, RunRecord
from reloom.store.stored import Origin, StoredWeights
from reloom.training import finetuning, methods, resuming, summary
from reloom.training.callbacks import Callback, OverfittingWarning
from reloom.training.facts import Rehearse
from reloom.training.feedback import Feed, feed_for
from reloom.training.leaks import require_sound
from reloom.training.loop import Loop
from reloom.training.memory import MEMORY_REMEDY, require_room
from reloom.training.objectives import TEACHER, Distill
from reloom.training.plan import Plan, make_plan
from reloom.training.resolving import Resolved, resolve
from reloom.training.trackers import MetricsFile, TensorBoard

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Outcome:
    metrics: dict[str, Any]  # What `reloom train -json` prints.
    reports: list[dict[str, Any]]
    stop_code: int  # As in `Status`.


def train(
    given: Given,
    directory: str,
    trust_code: bool = False,
    callbacks: Sequence[Callback] = (),
    reward: Callable[..., Any] | None = None,
) -> Outcome:
    """Trains into `directory`, or resumes the run that it holds. `reward` is what `run.reward` stands for."""
    folder = RunFolder(directory)
    with folder.claim(), explaining_exhaustion(MEMORY_REMEDY):
        earlier = folder.read_record() if folder.has_checkpoints() else None
        with hosts.together():
            check = functools.partial(methods.checked_reward, folder=folder, trust_code=trust_code, function=reward)
            resolved = resolve(given, folder, trust_code, before_models=check)
        spec, saved = resolved.spec, resolved.draft.saved if earlier else None
        # Paths may differ from host to host; what they hold is compared instead.
        hosts.require_agreement({key: repr(x) for key, x in spec.settings.by_key().items() if key not in PATHS})
        with hosts.chief_first():
            data = prepare_run(resolved.draft, folder, resolved.locations, resolved.template)
            objective = functools.partial(methods.objective_for, spec, resolved.teacher, data)
            plan = make_plan(spec, data.tokenizer.vocab_size, scores_all=data.train.kind == "text", objective=objective)
            sequences, val_sequences = _streams(plan, data, resolved.reward)
        facts = data_facts(data) | ({"teacher": resolved.teacher.described()} if resolved.teacher else {})
        hosts.require_agreement(facts)
        is_read_otherwise = bool(saved and earlier and resuming.reads_otherwise(saved, spec, facts, earlier, folder))
        if saved and not is_read_otherwise:
            sources = val_sequences.sources.values() if isinstance(val_sequences, Mixture) else [val_sequences]
            resuming.require_like_scores(saved, spec, max(map(len, sources)), folder)
        judge = _judge(plan, resolved) or (earlier.judge if earlier else None)
        weights = finetuning.select_weights(plan, resolved.source) if resolved.source else None
        with hosts.together():
            leaks = require_sound(plan.model, plan.max_length, is_new=earlier is None)
        if hosts.is_chief():
            summary.warn_of_surprises(plan, resolved)
            summary.describe_run(plan, data, sequences, val_sequences)
        callbacks = [MetricsFile(folder, bool(leaks)), TensorBoard(folder), *callbacks, OverfittingWarning(folder)]
        _compile(plan, is_needed=earlier is None)  # A run that has trained may have no step left.
        loop = Loop(plan, folder, sequences, val_sequences, weights, callbacks)
        if resolved.teacher:
            plan.trainer.set_constants(prefixed(TEACHER, resolved.teacher.weights))
        if plan.settings.quantize:
            _quantize(plan, data, is_new=loop.step == 0)
        record = RunRecord(
            facts,
            data.train.kind,
            plan.model.name,
            plan.model.n_parameters(),
            data.tokenizer.fingerprint,
            origin=earlier.origin if earlier else _unchanged_origin(plan, resolved.source),
            revisions=resolved.locations.revisions,
            scored_after=loop.step if is_read_otherwise else earlier.scored_after if earlier else 0,
            precision=np.dtype(plan.trainer.step.dtype).name,
            validation_text=data.val.text_fingerprint,
            judge=judge,
        )
        reward_file = resolved.reward.file if resolved.reward else None
        del resolved, weights, objective
        samples = Samples(plan.model, data.template, data.val, plan.settings.samples, bool(plan.settings.init_from))
        computing = plan.max_length, plan.trainer.mesh, plan.trainer.step.dtype
        checkup = Checkup(plan.model, data.train, *computing) if plan.settings.init_from and samples.count else None
        try:
            if loop.is_finished:
                _leave_finished(loop, plan, folder, saved)
            else:
                _begin(loop, plan, data, folder, saved, record, is_read_otherwise, reward_file)
                if earlier and not is_read_otherwise and not isinstance(sequences, Feed) and hosts.is_chief():
                    resuming.describe_long_pairs(earlier, sequences)
                _try_base(loop, plan, samples, checkup)
                loop.train()
        finally:  # A notebook keeps the traceback of a failure, and with it whatever these frames hold.
            plan.trainer.release()
        return _conclude(loop, plan, samples, checkup, folder, data)


def _streams(plan: Plan, data: Prepared, reward: Reward | None) -> tuple[Stream | Feed, Any]:
    """What trains, and what validates."""
    if (feed := feed_for(plan, data, reward)) is not None:
        return feed, feed.validation
    objective, shape = plan.trainer.step.objective, (data.tokenizer, plan.max_length)
    teacher = objective.teacher if isinstance(objective, Distill) else None
    validation = sequences_for(plan.model, data.val, *shape, scoring=True, teacher=teacher)
    if isinstance(objective, Rehearse):
        return objective.drill, validation
    return sequences_for(plan.model, data.train, *shape, scoring=False, teacher=teacher), validation


def _judge(plan: Plan, resolved: Resolved) -> str | None:
    if resolved.source and plan.trainer.step.objective.has_reference:
        return resolved.source.fingerprint()
    return resolved.reward.fingerprint() if resolved.reward else None


def _compile(plan: Plan, is_needed: bool = True) -> None:
    """Refuses a step that cannot fit. Its collectives would not wait long for a host that is still compiling."""
    with hosts.together(), ticking("Compiling" if hosts.is_chief() else None):
        require_room(plan, is_needed)
        _ = is_needed and plan.trainer.compiled
    release_freed_memory()


def _quantize(plan: Plan, data: Prepared, is_new: bool) -> None:
    """The run has stored the original weights by now, for its exports."""
    original = plan.trainer.weights
    with ticking("Quantising"):
        plan.trainer.quantize()
    if is_new:
        report_rounding(plan.model, data.tokenizer, original, plan.trainer.weights, str(plan.settings.quantize))
    release_freed_memory()


def _leave_finished(loop: Loop, plan: Plan, folder: RunFolder, saved: RunSpec | None) -> None:
    if saved:
        resuming.require_nothing_new(saved, plan.spec, loop.step, loop.status.total_steps, folder)
    if hosts.is_chief() and not loop.is_out_of_patience:
        logger.info(f"The run has reached step {loop.step:,}, so there is nothing to train. Raise -steps to go on.")


def _begin(
    loop: Loop,
    plan: Plan,
    data: Prepared,
    folder: RunFolder,
    saved: RunSpec | None,
    record: RunRecord,
    is_read_otherwise: bool,
    reward_file: Path | None,
) -> None:
    """The saved settings change only once it is sure that steps will be taken with them."""
    _compile(plan)
    with hosts.together():
        if saved and hosts.is_chief():
            resuming.describe_changes(saved, plan.spec)
        if is_read_otherwise and hosts.is_chief():
            logger.warning(
                "this release makes other examples of the run's files than the one that began it did, or they were "
                f"edited. The run goes on with these, and chooses its best checkpoint afresh after step {loop.step:,}."
            )
        trust.remember(plan.spec.settings, reward_file)
        folder.write_run(plan.spec, record, data.template)
    if 0 < loop.step <= record.scored_after:
        loop.state.forget_scores()


def _try_base(loop: Loop, plan: Plan, samples: Samples, checkup: Checkup | None) -> None:
    if plan.settings.init_from and loop.step == 0:
        if hosts.is_chief():
            logger.info("Trying the base model, to compare with at the end.")
        with ticking("Trying the base model" if hosts.is_chief() else None):
            loop.state.base = loop.score_base() | {"answers": samples.answers(plan.trainer.weights)}
            if checkup:
                loop.state.base["general"] = checkup.general_choices(plan.trainer.weights)


def _conclude(
    loop: Loop, plan: Plan, samples: Samples, checkup: Checkup | None, folder: RunFolder, data: Prepared
) -> Outcome:
    if loop.is_out_of_patience and hosts.is_chief():
        logger.info(f"Stopped early: {plan.settings.patience} evaluations in a row brought no better loss.")
    reports, base = folder.read_reports(), loop.state.base or {}
    # A better report than the run's best loss is of a checkpoint that was lost.
    best = best_report(
        [line for line in reports if loop.state.best_loss is None or own_loss(line) >= loop.state.best_loss]
    )
    metrics: dict[str, Any] = (reports or [{}])[-1] | {
        "parameters": plan.model.n_parameters(),
        "flops_per_token": plan.model.flops_per_token(plan.max_length),
        "step": loop.step,
        "best_val_loss": loop.state.best_loss if plan.settings.objective == "sft" else None,
        **{f"best_{name}": best[name] for name in DECIDING if name in best},
        "best_step": best.get("step"),
        "samples": [],
    }
    has_labels = bool(data.template.choices) and hosts.host_count() == 1  # The engine runs on one host only.
    if (samples.count or has_labels) and not loop.stop_code:
        with ticking("Trying the model"):
            release_freed_memory()
            stored = read_weights(folder.path)
            weights = {name: plan.trainer.hold(name, stored.weights.pop(name)) for name in list(stored.weights)}
            metrics["samples"] = samples.write_best(folder.path, weights, base.get("answers", {}))
            if checkup and "general" in base:
                metrics |= checkup.drift(weights, base["general"])
            if checkup and samples.count and plan.settings.objective in ("sft", "distill"):
                metrics |= checkup.answered(weights)
        if has_labels and stored.template.choices:  # A run that an earlier release began has none.
            tuned_model = LoadedModel(plan.model.looped(), weights, stored.template, stored.settings, stored.step, "")
            metrics |= calibrate(folder.path, tuned_model, data.val, data.val.fingerprint != data.train.fingerprint)
    tuned = base["tuned"].get(str(best.get("step"))) if "tuned" in base else best
    if base and tuned and all(name in tuned for name in base["scores"] if "/" not in name):  # A source may be renamed.
        compared = {name: tuned[name] for name in base["scores"] if name in tuned}
        metrics |= {"base": base["scores"], "tuned": compared, "compared_share": tuned.get("share", 1.0)}
    return Outcome(metrics, reports, loop.stop_code)


def _unchanged_origin(plan: Plan, source: StoredWeights | None) -> Origin | None:
    """The source's origin, if nothing but adapters will differ from it."""
    trained = (name for name, spec in plan.trainer.specs.items() if spec.trainable)
    is_altered = plan.settings.init_skip or plan.settings.init_allow
    if source is None or is_altered or not all(name.endswith((".lora_a", ".lora_b")) for name in trained):
        return None
    narrow = (name for name, spec in plan.trainer.specs.items() if spec.dtype == "bfloat16")
    is_rounded = any(source.weights[name].dtype != "bfloat16" for name in narrow)
    return None if is_rounded else source.origin
