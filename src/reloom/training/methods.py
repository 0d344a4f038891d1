"""What `run.objective` decides before a run starts: its defaults, the data that it takes, and its `Objective`."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from reloom.config.layering import Draft
from reloom.config.settings import DistillConfig, DPOConfig, GRPOConfig, KTOConfig, options_of
from reloom.config.spec import LENGTHS, RunSpec
from reloom.config.statements import Config, bound
from reloom.data.corpus import find_parts
from reloom.data.examples import Conversation
from reloom.data.mixture import caches_of
from reloom.data.notes import Notes
from reloom.data.prepare import Prepared
from reloom.errors import UserError
from reloom.evaluation.preferences import layout_for
from reloom.evaluation.rewards import EXACT_MATCH, Reward
from reloom.models.language_model import LanguageModel
from reloom.store.run_data import locations_for
from reloom.store.run_folder import RunFolder
from reloom.training import facts
from reloom.training.distillation import Teacher
from reloom.training.objectives import DPO, GRPO, KTO, Distill, Objective

# They replace a preset's values. A tenth is held out, since a share of examples is a noisier score than a loss.
_RATED = {"run.epochs": 2, "run.eval_every": 50, "run.eval_rows": 32, "data.holdout": 0.1}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "dpo": _RATED,
    "kto": _RATED,
    "grpo": {
        **{"run.epochs": None, "run.steps": 100, "run.batch_size": 4, "run.report_every": 5},
        **{"run.eval_every": 25, "run.eval_rows": 64, "data.holdout": 0.1},
    },
    "distill": {"run.eval_rows": 64},  # The teacher reads them again at each evaluation.
}
# Of a fine-tuning preset's rate. Pushing answers down harms a model sooner than imitating them does.
_RATE_SHARES = {"dpo": 0.5, "kto": 0.3, "grpo": 0.5}
_CHECKED_EXAMPLES = 100


def require_own_settings(spec: RunSpec) -> None:
    objective = spec.objective
    for flag, value, owner in (("reward", spec.reward, "grpo"), ("teacher", spec.teacher, "distill")):
        if value and objective != owner:
            raise UserError(f"-{flag} is for -objective {owner}. Add that, or leave out -{flag}.")
    if objective == "distill" and not spec.teacher:
        raise UserError("-objective distill needs a model to learn from. Give -teacher a run, a bundle or a Hub id.")
    if spec.teacher and spec.tokenizer.model:
        raise UserError("a student must have its teacher's tokenizer. Leave out -tokenizer.")
    if objective not in ("sft", "distill") and len(spec.data.weights or ()) > 1:
        raise UserError(f"-objective {objective} takes every example of -train alike. Leave out -weights.")


def checked_reward(
    draft: Draft, folder: RunFolder, trust_code: bool, function: Callable[..., Any] | None
) -> Reward | None:
    """Refuses data of the wrong kind from its first examples, so that nobody waits for a model to hear of it."""
    spec, reward, examples = draft.spec, None, []
    if spec.objective == "grpo":
        reward = Reward(spec.reward or EXACT_MATCH, function, trust_code or bool(draft.chosen.find("run.reward")))
    if spec.objective != "sft" and not folder.has_checkpoints():
        for part in itertools.chain(*find_parts(spec.data, locations_for(draft, folder))):
            examples += list(itertools.islice(part.corpus.read(Notes()), _CHECKED_EXAMPLES))
    if reward:
        rated = (example.feedback for example in examples if isinstance(example, Conversation))
        reward.require_answers(sum(not (feedback and feedback.label) for feedback in rated))
    return reward


def with_defaults(spec: RunSpec) -> RunSpec:
    """The objective's own, wherever the user has not chosen."""
    name, settings = spec.objective, spec.settings.last_of_each()
    kept = {binding.key for binding in settings.bindings if binding.origin == "user" or binding.via == name}
    if any(settings.by_key()[key] is not None for key in kept.intersection(LENGTHS)):
        kept.update(LENGTHS)
    values = dict(_DEFAULTS.get(name, {}))
    if spec.source and name in _RATE_SHARES and isinstance(rate := settings.by_key().get("run.learning_rate"), float):
        values["run.learning_rate"] = float(f"{rate * _RATE_SHARES[name]:.3g}")
    own = bound({key: value for key, value in values.items() if key not in kept}, f"the defaults of {name}", "default")
    return spec.with_settings(
        spec.settings + Config(bindings=tuple(dataclasses.replace(b, via=name) for b in own.bindings))
    )


def objective_for(
    spec: RunSpec, teacher: Teacher | None, data: Prepared | None, model: LanguageModel
) -> Objective | None:
    """None for plain `sft`. Without `data`, it is the one that takes the most memory."""
    length, settings = spec.data.max_length, spec.settings
    if teacher:
        return Distill(options_of(DistillConfig, "Distill", settings), teacher.for_length(length), teacher.specs())
    if spec.objective == "dpo":
        layout = layout_for(model, length, answers=2, sequences=2)
        layout = layout.holding([*caches_of(data.train), *caches_of(data.val)]) if data else layout
        return DPO(layout, options_of(DPOConfig, "DPO", settings))
    if spec.objective == "kto":
        return KTO(layout_for(model, length, answers=1), options_of(KTOConfig, "KTO", settings))
    if spec.objective == "grpo":
        grpo = options_of(GRPOConfig, "GRPO", settings)
        return GRPO(layout_for(model, length, grpo.group_size), grpo.group_size, grpo.most_tokens(length))
    if data and (spec.run.rewording or spec.run.replay):
        return facts.objective_for(spec, data.train, model)
    return None
