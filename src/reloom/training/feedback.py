"""Batches that are made with the model in training: rated answers with their reference, and rewarded samples."""

import abc
import collections
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence, Sized
from typing import Any

import jax
import numpy as np

from reloom.config.statements import Config
from reloom.data.cache import TokenCache
from reloom.data.feedback import Answers, Piece, RatedRows, Row, shuffled, spread
from reloom.data.notes import counted
from reloom.data.prepare import Prepared
from reloom.data.sequences import mix
from reloom.evaluation.preferences import AnswerScorer, preference_accuracy
from reloom.evaluation.rewards import MOST_SLOTS, Completed, Reward, complete, greedy_rewards
from reloom.generation.settings import Sampling
from reloom.kernels.target import platform
from reloom.models.lora import AdaptedModel
from reloom.parallel import hosts, sharding
from reloom.store.loading import LoadedModel
from reloom.training.objectives import DPO, GRPO, KTO, Rated, Rewarded
from reloom.training.plan import Plan

logger = logging.getLogger(__name__)

_LEAST_SPREAD = 1e-4  # Added to a group's standard deviation, as in TRL.
_MOST_IMBALANCE = 10.0
_MOST_MERGED = 2**29  # Parameters, whose copy for sampling takes 2 GB.
Read = Callable[[Sequence[int]], Answers]


class Feed(abc.ABC):
    """In place of a run's sequences and its evaluator. A batch depends only on its place and on the weights."""

    unit: str  # What `run.batch_size` counts.
    validation: Sized

    def __init__(self, plan: Plan, data: Prepared) -> None:
        assert isinstance(data.train, TokenCache) and isinstance(data.val, TokenCache)
        self._trainer, self._settings, self.cache, self._val = plan.trainer, plan.settings, data.train, data.val

    @abc.abstractmethod
    def __len__(self) -> int:
        """An epoch."""

    @abc.abstractmethod
    def describe(self) -> list[str]:
        """Lines for the start of a run."""

    @abc.abstractmethod
    def compile(self) -> None:
        """Keeps compiling out of the timing of a step."""

    @abc.abstractmethod
    def batch(self, first: int) -> Any:
        """On the devices. `first` is the position in the data."""

    @abc.abstractmethod
    def figures(self, is_untrained: bool = False) -> dict[str, float]:
        """Of the validation data."""

    def _drawn(self, first: int) -> list[int]:
        return shuffled(self._settings.seed, first, self._settings.batch_size, len(self))

    def _placed(self, batch: Any) -> Any:
        def read(first: int, count: int) -> Any:
            return jax.tree.map(lambda x: x[first : first + count], batch)

        return sharding.shard_batch(read, len(batch.answers.inputs), self._trainer.mesh)


def feed_for(plan: Plan, data: Prepared, reward: Reward | None) -> Feed | None:
    objective = plan.trainer.step.objective
    if isinstance(objective, GRPO) and reward:
        return Rollouts(plan, data, objective, reward)
    return Preferences(plan, data, objective) if isinstance(objective, DPO | KTO) else None


class Preferences(Feed):
    """The reference scores a row when it is first needed, so a short run does not wait for a long file."""

    unit = "row"

    def __init__(self, plan: Plan, data: Prepared, objective: DPO | KTO) -> None:
        super().__init__(plan, data)
        step, self._objective, layout = plan.trainer.step, objective, objective.layout
        self._rows = RatedRows(self.cache, layout)
        self.validation: RatedRows = RatedRows(self._val, layout)
        self._scorer = AnswerScorer(step.model, layout, plan.trainer.mesh, step.dtype, step.attention_kernel)
        self._known = collections.defaultdict[Read, dict[int, np.ndarray]](dict)

    def __len__(self) -> int:
        return len(self._rows)

    def describe(self) -> list[str]:
        rows, bad, count = self._rows, self.cache.n_bad, len(self.cache)
        what = f"{count - bad:,} good and {counted(bad, 'bad answer')}"
        what = counted(count, "pair") + " of answers" if isinstance(self._objective, DPO) else what
        packing = f"in {counted(len(rows), 'row')} of {rows.layout.width:,} tokens ({rows.fill:.0%} full)"
        return [f"{what}, {packing}; {len(self._val):,} to validate", *rows.notes]

    def compile(self) -> None:
        self._reference(self.validation.ordered, [0])

    def batch(self, first: int) -> Rated:
        rows, indices = self._rows, self._drawn(first)
        answers, labels = rows.ordered(indices), rows.labels(indices)
        if isinstance(self._objective, DPO):
            is_chosen = (answers.mask > 0) & (answers.slots % 2 == 0)
            shared = np.sum(labels > 0) / is_chosen.sum()
        else:
            shared = max(0.0, self._gains(rows.mismatched, indices)[labels != 0].mean())
        reference, shared = self._reference(rows.ordered, indices), np.full(len(indices), shared, np.float32)
        return self._placed(Rated(answers, self._weighted(labels), reference, shared))

    def figures(self, is_untrained: bool = False) -> dict[str, float]:
        """KTO's loss has a reference point of 0 here, which spares two more passes."""
        indices = spread(len(self.validation), self._settings.eval_rows)
        labels, is_paired = self.validation.labels(indices), isinstance(self._objective, DPO)
        gains = 0 * labels if is_untrained else self._gains(self.validation.ordered, indices)
        losses = np.asarray(self._objective.losses(gains, self._weighted(labels), np.zeros(len(indices), np.float32)))
        return {
            "val_loss": float(losses.sum() / np.sum(labels > 0 if is_paired else labels != 0)),
            "val_preference_accuracy": preference_accuracy(gains, labels, is_paired),
        }

    def _weighted(self, labels: np.ndarray) -> np.ndarray:
        """For KTO, the rarer kind of answer weighs more, so that both count alike."""
        bad, good = self.cache.n_bad, len(self.cache) - self.cache.n_bad
        if not (bad and good):
            return labels
        weights = np.clip([bad / good, good / bad], 1, _MOST_IMBALANCE).astype(np.float32)
        return labels * np.where(labels > 0, *weights)

    def _gains(self, read: Read, indices: Sequence[int]) -> np.ndarray:
        return self._scorer(self._trainer.loss_weights, read, indices) - self._reference(read, indices)

    def _reference(self, read: Read, indices: Sequence[int]) -> np.ndarray:
        known = self._known[read]
        if new := sorted(set(indices) - known.keys()):
            known.update(zip(new, self._scorer(self._trainer.reference_weights, read, new), strict=True))
        return np.stack([known[index] for index in indices])


class Rollouts(Feed):
    """Each step samples a group of answers to each of its prompts, and learns from those that differ in reward."""

    unit = "prompt"

    def __init__(self, plan: Plan, data: Prepared, objective: GRPO, reward: Reward) -> None:
        super().__init__(plan, data)
        reward.require_answers(sum(cache.n_rated - cache.n_answers for cache in (self.cache, self._val)))
        self._layout, self._group, self._reward = objective.layout, objective.group_size, reward
        self._most_tokens, self.validation = objective.max_tokens, self._val
        self._model, self._template = plan.model, data.template
        prompts = -(-self._settings.batch_size // hosts.host_count())
        self._slots = self._group * max(1, min(prompts, MOST_SLOTS // self._group))

    def __len__(self) -> int:
        return len(self.cache)

    def describe(self) -> list[str]:
        length, most = self._layout.length, self._most_tokens
        cut = int(np.sum(self.cache.feedback_lengths()[:, 0] > length + 1 - most))
        return [
            f"{counted(len(self), 'prompt')}; {len(self._val):,} to validate",
            f"Each gets {self._group} answers of up to {most:,} tokens (GRPO.max_tokens), for {self._reward.name}.",
            *[f"Cut the start of {counted(cut, 'prompt')} to fit -max_length {length}."] * bool(cut),
        ]

    def compile(self) -> None:
        asked = [(0, [Sampling(max_tokens=min(2, self._most_tokens), temperature=0, ignore_eos=True)])]
        complete(self._loaded(), self.cache, asked * hosts.host_count(), self._layout.length, self._slots)

    def batch(self, first: int) -> Rewarded:
        sampling = functools.partial(Sampling, max_tokens=self._most_tokens, temperature=1.0, choices=())
        asked = [
            (example, [sampling(seed=mix(self._settings.seed, number, k)) for k in range(self._group)])
            for number, example in enumerate(self._drawn(first), first)
        ]
        free = dataclasses.replace(self._loaded(), template=self._template.with_choices(()))  # As the loss has it.
        answers = complete(free, self.cache, asked, self._layout.length, self._slots)
        return self._placed(self.rewarded(answers, self._reward(self.cache, answers)))

    def rewarded(self, answers: Sequence[Completed], rewards: Sequence[float]) -> Rewarded:
        groups, sizes = np.reshape(rewards, (-1, self._group)), np.array([len(answer.ids) for answer in answers])
        has_signal = np.ptp(groups, axis=1, keepdims=True) > 0
        spreads = groups.std(1, ddof=1, keepdims=True) + _LEAST_SPREAD
        advantages = ((groups - groups.mean(1, keepdims=True)) / spreads * has_signal).ravel()
        weights = advantages / sizes.mean()  # The step divides by the answers, so every token counts alike.
        rows = self._packed(answers, weights)
        sums = {
            "loss": -np.sum(weights * sizes),
            "reward": groups.sum(),
            "no_signal": np.sum(~has_signal) * self._group,
            "truncated": sum(answer.is_truncated for answer in answers),
        }
        # Devices take the rows in turn, and each stops after `turns` of its own.
        shards = sharding.batch_shards(self._trainer.mesh)
        turns, places = -(-len(rows) // shards), np.arange(len(answers)).reshape(-1, shards).T.ravel()
        batch = self._layout.batch(
            [rows[k] if k < len(rows) else () for k in places], self._template.tokenizer.special.pad
        )
        shares = {name: np.full(len(answers), total / len(answers), np.float32) for name, total in sums.items()}
        return Rewarded(batch, np.full(len(answers), turns, np.int32), shares)

    def _packed(self, answers: Sequence[Completed], weights: np.ndarray) -> list[Row]:
        """Answers that are the same become one, and those of no weight are left out."""
        pieces, sizes = [], []
        for start in range(0, len(answers), self._group):
            prompt, totals = answers[start].prompt, collections.defaultdict[tuple[int, ...], float](float)
            for answer, weight in zip(answers[start : start + self._group], weights[start:], strict=False):
                totals[tuple(answer.ids)] += weight
            kept = [ids for ids, weight in totals.items() if np.float32(weight)]
            for span, size in self._layout.cut(len(prompt), list(map(len, kept))):
                pieces.append(Piece(prompt, kept[span], [totals[ids] for ids in kept[span]]))
                sizes.append([size])
        return [[(0, pieces[k]) for k, _ in row] for row in self._layout.pack(sizes, len(pieces))]

    def figures(self, is_untrained: bool = False) -> dict[str, float]:
        examples, limits = spread(len(self._val), self._settings.eval_rows), (self._layout.length, self._most_tokens)
        rewards = greedy_rewards(self._loaded(), self._val, examples, self._reward, *limits, self._slots)
        return {"val_reward": float(np.mean(rewards))}

    def _loaded(self) -> LoadedModel:
        model, weights = self._model, self._trainer.weights
        is_plain = platform(self._trainer.mesh) == "cpu" and not self._settings.quantize
        if isinstance(model, AdaptedModel) and is_plain and model.n_parameters() <= _MOST_MERGED:
            model, weights = model.base, model.summed(weights)  # A CPU would widen each matrix again for every token.
        if hosts.host_count() > 1:  # The engine runs on one host, so each takes a whole copy.
            everywhere = jax.device_put(weights, sharding.replicated(self._trainer.mesh))
            weights = jax.tree.map(lambda x: x.addressable_data(0), everywhere)
        return LoadedModel(model, weights, self._template, Config(), 0, "")
