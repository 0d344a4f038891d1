"""A training run from its config to its last checkpoint."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from reloom.config import upgrades
from reloom.config.settings import data_options, tokenizer_options
from reloom.config.statements import Config
from reloom.data.mixture import sources_of
from reloom.data.prepare import Prepared, prepare
from reloom.data.sources import Pins
from reloom.data.template import Template
from reloom.errors import UserError
from reloom.evaluation.loss import sequences_for
from reloom.formats.importing import read_source
from reloom.parallel import hosts
from reloom.store import files
from reloom.store.bundle import is_bundle
from reloom.store.run_folder import INDEX_FILE, RunFolder, RunRecord
from reloom.store.stored import Origin, StoredWeights
from reloom.training import finetuning, resuming, samples, summary
from reloom.training.callbacks import Callback, OverfittingWarning, best_report
from reloom.training.loop import Loop
from reloom.training.plan import Plan, make_plan
from reloom.training.trackers import MetricsFile, TensorBoard
from reloom.training.trainer import explaining_exhaustion

logger = logging.getLogger(__name__)

# Paths may differ from host to host; what they hold is compared instead.
_PATHS = ("data.train", "data.val", "tokenizer.model", "run.init_from")


@dataclasses.dataclass(frozen=True)
class Outcome:
    metrics: dict[str, Any]  # What `reloom train -json` prints.
    reports: list[dict[str, Any]]
    stop_code: int  # As in `Status`.


def source_name(config: Config) -> str | None:
    origin = config.values_of("run").get("init_from")
    if origin is None:
        return None
    if not isinstance(origin, str):
        raise UserError(f"run.init_from = {origin!r} is not a path or a Hub id. Put the name in quotes.")
    if tokenizer_options(config).model:
        raise UserError("-init_from brings its own tokenizer, which its weights need. Leave out -tokenizer.")
    return origin


def resolve_source(config: Config, trust_code: bool) -> tuple[Config, StoredWeights | None]:
    """Reads what `run.init_from` names, and completes the config from it."""
    if (origin := source_name(config)) is None:
        return config, None
    source = read_source(origin)
    place = files.locate(origin)
    is_own_run = (place / INDEX_FILE).exists() and not is_bundle(place)
    return finetuning.starting_from(config, source, trust_code or is_own_run)


def train(config: Config, directory: str, trust_code: bool = False, callbacks: Sequence[Callback] = ()) -> Outcome:
    """Trains into `directory`, or resumes the run that it holds."""
    folder = RunFolder(directory)
    with folder.claim(), explaining_exhaustion():
        record = folder.read_record() if folder.has_checkpoints() else None
        pins = folder.pins()
        with hosts.together():
            plan, source, template = _first_plan(config, folder, record, trust_code)
        hosts.require_agreement({key: value for key, value in plan.bindings.items() if key not in _PATHS})
        with hosts.chief_first():
            data = _prepare_data(plan, folder, template, pins, is_new=record is None)
            if data.tokenizer.vocab_size != plan.model.vocab_size or data.train.kind == "text":
                plan = make_plan(plan.config, data.tokenizer.vocab_size, scores_all=data.train.kind == "text")
            sequences = sequences_for(plan.model, data.train, data.tokenizer, plan.max_length, scoring=False)
            val_sequences = sequences_for(plan.model, data.val, data.tokenizer, plan.max_length, scoring=True)
        hosts.require_agreement(resuming.data_facts(data))
        if record:
            resuming.require_same_data(data, plan, record, folder)
            resuming.require_like_scores(plan, max(map(len, sources_of(val_sequences).values())), folder)
        given = finetuning.select_weights(plan, source) if source else None
        leaks = []
        if hosts.is_chief():
            leaks = summary.warn_of_surprises(plan)
            summary.describe_run(plan, data, sequences, val_sequences)
        callbacks = [MetricsFile(folder, bool(leaks)), TensorBoard(folder), *callbacks, OverfittingWarning(folder)]
        loop = Loop(plan, folder, sequences, val_sequences, given, callbacks)
        record = dataclasses.replace(_record_of(plan, data, record, source), **dataclasses.asdict(pins))
        del source, given
        try:
            _train(loop, plan, data, folder, record)
        finally:  # A notebook keeps the traceback of a failure, and with it whatever these frames hold.
            plan.trainer.release()
        outcome = _conclude(loop, plan, data, folder)
        for leak in leaks:  # By now the first warning has scrolled away.
            logger.warning(leak)
        return outcome


def _train(loop: Loop, plan: Plan, data: Prepared, folder: RunFolder, record: RunRecord) -> None:
    """The saved config changes only once it is sure that steps will be taken with it."""
    if loop.is_finished:
        if hosts.is_chief() and not loop.is_out_of_patience:
            logger.info(f"The run has reached step {loop.step:,}, so there is nothing to train. Raise -steps to go on.")
        return
    loop.compile()  # It refuses a step that cannot fit.
    with hosts.together():
        if loop.step and hosts.is_chief():
            resuming.describe_changes(plan, folder)
        folder.write_record(record, plan.config_text, data.template, plan.model.config)
    if plan.settings.init_from and loop.step == 0:
        if hosts.is_chief():
            logger.info("Trying the base model, to compare with at the end.")
        loop.state.base = {"scores": loop.score(), "answers": samples.base_answers(plan, data)}
    loop.train()


def _conclude(loop: Loop, plan: Plan, data: Prepared, folder: RunFolder) -> Outcome:
    if loop.is_out_of_patience and hosts.is_chief():
        logger.info(f"Stopped early: {plan.settings.patience} evaluations in a row brought no better loss.")
    reports, base = folder.metrics.read(), loop.state.base or {}
    # A better report than the run's best loss is of a checkpoint that was lost.
    best = best_report([line for line in reports if line.get("val_loss", 0) >= (loop.state.best_loss or 0)]) or {}
    metrics = (reports or [{}])[-1] | {
        "parameters": plan.model.n_parameters(),
        "flops_per_token": plan.model.flops_per_token(plan.max_length),
        "step": loop.step,
        "best_val_loss": loop.state.best_loss,
        "best_step": best.get("step"),
        "samples": [] if loop.stop_code else samples.final_samples(plan, data, folder, base.get("answers", {})),
    }
    if base and all(name in best for name in base["scores"] if "/" not in name):  # A source may have been renamed.
        metrics |= {"base": base["scores"], "tuned": {name: best[name] for name in base["scores"] if name in best}}
    return Outcome(metrics, reports, loop.stop_code)


def _prepare_data(plan: Plan, folder: RunFolder, template: Template | None, pins: Pins, is_new: bool) -> Prepared:
    options = tokenizer_options(plan.config)
    tokenizer = template.tokenizer if template and not options.model else None  # A named one is read again, to compare.
    shares_tokenizer = folder.is_remote and is_new  # There, each host has a cache of its own.
    if shares_tokenizer and not hosts.is_chief():
        tokenizer = folder.read_tokenizer()
    by_group = folder.holds_out_groups()
    data = prepare(data_options(plan.config), options, folder.cache_dir, tokenizer, template, by_group, pins)
    if shares_tokenizer:
        folder.write_tokenizer(data.tokenizer)
    return data


def _unchanged_origin(plan: Plan, source: StoredWeights | None) -> Origin | None:
    """The source's origin, if nothing but adapters will differ from it."""
    trained = (name for name, spec in plan.trainer.specs.items() if spec.trainable)
    is_altered = plan.settings.init_skip or plan.settings.init_allow
    if source is None or is_altered or not all(name.endswith((".lora_a", ".lora_b")) for name in trained):
        return None
    narrow = (name for name, spec in plan.trainer.specs.items() if spec.dtype == "bfloat16")
    is_rounded = any(source.weights[name].dtype != "bfloat16" for name in narrow)
    return None if is_rounded else source.origin


def _record_of(plan: Plan, data: Prepared, earlier: RunRecord | None, source: StoredWeights | None) -> RunRecord:
    identity, model = resuming.identity(plan) | resuming.data_facts(data), plan.model
    record = RunRecord(identity, data.train.kind, model.name, model.n_parameters(), data.tokenizer.fingerprint)
    if earlier:
        return dataclasses.replace(record, origin=earlier.origin, holds_out_groups=earlier.holds_out_groups)
    return dataclasses.replace(record, origin=_unchanged_origin(plan, source))


def _first_plan(
    config: Config, folder: RunFolder, record: RunRecord | None, trust_code: bool
) -> tuple[Plan, StoredWeights | None, Template | None]:
    """Finds every fault of the config before any data is read. The vocabulary's size may still change."""
    if record is None:
        config, source = resolve_source(config, trust_code)
        vocab_size = source.tokenizer.vocab_size if source else tokenizer_options(config).vocab_size
        return make_plan(config, vocab_size), source, source.template if source else None
    if origin := config.values_of("run").get("init_from"):  # The source has served its purpose, and may be gone.
        resuming.check_source(origin, folder)
        config = finetuning.resuming_from(config, folder.read_config())
    template = folder.read_template()
    assert template is not None
    plan = make_plan(upgrades.as_trained(config, resuming.last_config(folder)), template.tokenizer.vocab_size)
    resuming.require_same_settings(plan, record, folder)
    return plan, None, template
