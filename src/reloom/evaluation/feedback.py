"""The figures that `evaluate` adds for data with feedback: `preference_accuracy` and `reward`."""

import logging
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from reloom.config.settings import GRPOConfig, options_of
from reloom.config.spec import RunSpec, reward_setting
from reloom.data.cache import TokenCache
from reloom.data.feedback import RatedRows, spread
from reloom.data.notes import ticking
from reloom.evaluation.preferences import AnswerScorer, layout_for, preference_accuracy
from reloom.evaluation.rewards import EXACT_MATCH, MOST_SLOTS, Reward, greedy_rewards
from reloom.layers.rounding import hold, with_rounding
from reloom.models.lora import AdaptedModel
from reloom.parallel.sharding import weight_shardings
from reloom.store.loading import LoadedModel
from reloom.store.run_folder import RunFolder

logger = logging.getLogger(__name__)


def reward_to_score(given: str | Callable[..., Any] | None, spec: RunSpec | None, trust_code: bool) -> Reward | None:
    """The one that was given, or else that of a run which trained with one."""
    if callable(given):
        return Reward(reward_setting(given), given)
    if given or not spec or spec.objective != "grpo":
        return Reward(given) if given else None
    return Reward(spec.reward or EXACT_MATCH, is_trusted=trust_code)


def reward_figures(
    loaded: LoadedModel, cache: TokenCache, reward: Reward, spec: RunSpec | None, length: int, limit: int | None
) -> dict[str, float]:
    """Of greedy answers, as long as those in training."""
    reward.require_answers(cache.n_rated - cache.n_answers)
    most = (options_of(GRPOConfig, "GRPO", spec.settings) if spec else GRPOConfig()).most_tokens(length)
    examples = spread(len(cache), limit)
    with ticking("Answering"):
        rewards = greedy_rewards(loaded, cache, examples, reward, length, most, min(MOST_SLOTS, len(examples)))
    return {"reward": float(np.mean(rewards))}


def preference_figures(
    loaded: LoadedModel, cache: TokenCache, folder: RunFolder | None, mesh: Mesh, length: int, limit: int | None
) -> dict[str, float]:
    """Nothing, unless the model that it was tuned from is at hand."""
    from reloom.store.checkpoints import read_reference  # Orbax is slow to import.

    start, specs = read_reference(folder, loaded.step) if folder else {}, loaded.model.specs()
    if not specs.keys() <= start.keys():
        logger.info("preference_accuracy needs the untuned model, which only a run of dpo, kto or LoRA keeps.")
        return {}
    if loaded.adapter and loaded.adapter.weights.keys() <= start.keys():  # Otherwise it started with none.
        start = AdaptedModel(loaded.model, loaded.adapter.config).merged(start)
    specs, placed = with_rounding(specs, loaded.rounding), weight_shardings(specs, mesh)
    start = {name: hold(start[name], spec, loaded.precision, placed[name]) for name, spec in specs.items()}
    is_paired = bool(cache.feedback_lengths()[:, 2].any())
    layout = layout_for(loaded.model, length, 1 + is_paired, 1 + is_paired).holding([cache])
    rows, scorer = (
        RatedRows(cache, layout, limit),
        AnswerScorer(loaded.model, layout, mesh, jnp.dtype(loaded.precision)),
    )
    indices = range(len(rows))
    with ticking("Comparing the answers"):
        gains = scorer(loaded.weights, rows.ordered, indices) - scorer(start, rows.ordered, indices)
    return {"preference_accuracy": preference_accuracy(gains, rows.labels(indices), is_paired)}
