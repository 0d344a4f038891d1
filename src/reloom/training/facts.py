"""The defaults for a short FAQ, and the objective that teaches it while the model keeps what it knew."""

import dataclasses
import itertools
import logging
import os
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array

from reloom.config import statements
from reloom.config.spec import LENGTHS, RunSpec
from reloom.config.statements import Config, bound
from reloom.data.corpus import Corpus
from reloom.data.examples import Conversation, Example
from reloom.data.facts import MOST_FACTS, Drill, as_exchanges, is_faq, length_for
from reloom.data.mixture import Data, MixedCache
from reloom.data.notes import Notes, counted
from reloom.data.sequences import Batch
from reloom.data.sources import Locations, find_sources
from reloom.data.templates import Template
from reloom.data.templates.sandbox import TemplateError
from reloom.errors import UserError
from reloom.evaluation.preferences import layout_for
from reloom.kernels.chunks import rounded_up
from reloom.kernels.readout import divergence, next_token_loss
from reloom.layers.base import Context, Weights
from reloom.models.language_model import MOST_UNROLLED_ON_CPU, LanguageModel, Sums
from reloom.models.lora import AdaptedModel
from reloom.parallel import hosts
from reloom.resources import PRESETS
from reloom.training.objectives import Counts, NextToken

logger = logging.getLogger(__name__)

_PRESET = "facts"
_LARGEST_FILE = 4 << 20
_SPARE_TOKENS = 16  # For a longer wording, and for a template that training has yet to settle.


def for_faq(spec: RunSpec, spelt: RunSpec, chosen: Config, template: Template | None) -> RunSpec | None:
    """A new run's settings, if its data is an FAQ. `spelt` is `spec` in full. The command gave `chosen`."""
    holdout = spec.settings.find("data.holdout")
    is_decided = any(binding.via in ("lora", "finetune") for binding in chosen.bindings)
    if spelt.run.objective != "sft" or is_decided or (holdout and holdout.origin == "user" and holdout.value):
        return None
    examples = _first_examples(spelt, spelt.data.train)
    if not is_faq(exchanges := as_exchanges(examples)):
        return None
    if spelt.data.val:  # Other wordings of the same facts leave it an FAQ.
        known = {answer for _, answer in exchanges}
        found = [answer in known for _, answer in as_exchanges(_first_examples(spelt, spelt.data.val))]
        if 2 * sum(found) <= len(found):
            return None
    opening = f"The data is an FAQ of {counted(len(exchanges), 'row')}, so all of them are taught"
    if template and (settings := _preset_for(spec, spelt, examples, template)):
        _say(f"{opening} by heart, with the preset {_PRESET}. For an ordinary fine-tune, add -config lora.")
        presets = tuple(sorted({*(spec.presets or ()), _PRESET}))
        return dataclasses.replace(spec, settings=spec.settings + settings, presets=presets)
    if spelt.data.val:
        return None
    _say(f"{opening}." + " A new model will know them only as they are worded: see docs/facts.md." * (not spec.source))
    return spec.with_settings(spec.settings + bound({"data.holdout": 0}, "an FAQ's defaults", "default"))


def _say(message: str) -> None:
    if hosts.is_chief():
        logger.info(message)


def _first_examples(spec: RunSpec, sources: str | Sequence[str] | None) -> list[Example]:
    """Of small local files only, since nothing is fetched yet. Preparing the data will report any fault."""
    names = [sources] if isinstance(sources, str) else list(sources or ())
    paths = [spec.directory / os.path.expanduser(name) for name in names]
    is_small = all(os.path.isfile(path) and path.stat().st_size <= _LARGEST_FILE for path in paths)
    if spec.data.weights or not names or not is_small:
        return []
    try:
        files = [
            source for name in dict.fromkeys(names) for source in find_sources(name, "train", Locations(spec.directory))
        ]
        return list(itertools.islice(Corpus(files, spec.data).read(Notes()), MOST_FACTS + 1))
    except UserError:
        return []


def _preset_for(spec: RunSpec, spelt: RunSpec, examples: Sequence[Example], template: Template) -> Config | None:
    """What the preset adds to preset `lora`, where the user has not chosen. None if this run cannot use it."""
    assert spelt.model
    if not spelt.model.lora or spelt.model.encoder or spelt.model.needs_gin:
        return None
    given = {binding.key for binding in spec.settings.bindings if binding.origin == "user"}
    if any(spelt.settings.by_key().get(key) for key in given.intersection(LENGTHS)):
        given.update(LENGTHS)
    ordinary = statements.read(PRESETS / "lora.gin").by_key()
    preset = statements.read(PRESETS / f"{_PRESET}.gin")
    own = preset.where(lambda b: b.key not in given and ordinary.get(b.key) != b.value)
    template = template.with_system(spelt.data.system)
    try:
        longest = max(len(template.encode(x.messages).ids) for x in examples if isinstance(x, Conversation))
    except TemplateError:
        return None
    needed = length_for(longest + _SPARE_TOKENS, own.by_key().get("run.replay", spelt.run.replay))
    if needed <= spelt.data.max_length:
        return own
    if "data.max_length" in given or needed > spelt.model.max_len:
        return None
    length = min(rounded_up(needed, 128), spelt.model.max_len)
    return own + bound({"data.max_length": length}, "the longest answer", "default")


def objective_for(spec: RunSpec, data: Data, model: LanguageModel) -> "Rehearse":
    run, length = spec.run, spec.data.max_length
    if isinstance(data, MixedCache) or data.n_documents or not data.n_answers:
        raise UserError(
            "run.rewording and run.replay (preset facts) need questions and answers, with no plain text and no "
            "-weights. Use -config lora."
        )
    if not model.packs or model.has_encoder or (run.replay and not isinstance(model, AdaptedModel)):
        raise UserError(
            "run.rewording needs a decoder that packs its examples, and run.replay needs LoRA too. Set them to 0."
        )
    can_share = layout_for(model, length, answers=2).branches > 1
    return Rehearse(run.label_smoothing, drill=Drill(data, length, run.rewording, run.replay, can_share))


@dataclasses.dataclass(frozen=True)
class Rehearse(NextToken):
    """`NextToken` on the facts. On the general questions, the divergence from the model without its adapters."""

    drill: Drill = dataclasses.field(kw_only=True)

    def counts(self, batch: Batch) -> Counts:
        return Counts(jnp.sum(batch.mask[:, self.drill.replayed :]), jnp.sum(batch.lengths))

    def loss(
        self, model: LanguageModel, weights: Weights, part: Batch, context_at: Callable[[Array], Context], scored: Array
    ) -> tuple[Array, Sums]:
        shared, replayed, mask = self.drill.shared, self.drill.replayed, part.mask / scored

        def context_to(end: int) -> Context:
            positions = part.positions[:, :end]
            branches = jax.nn.one_hot(jnp.cumsum(positions == shared, axis=1) - 1, self.drill.slots + 1)
            return dataclasses.replace(context_at(positions), branches=branches if shared else None)

        context = context_to(mask.shape[1])
        student = model.readout(weights, part.inputs, mask, context)
        facts = student.at(slice(replayed, None)), part.targets[:, replayed:], mask[:, replayed:]
        total, sums = next_token_loss(*facts, context.shards, self.label_smoothing)
        if replayed > shared:
            assert isinstance(model, AdaptedModel)
            is_deep, general = len(model.config.blocks) > MOST_UNROLLED_ON_CPU, slice(shared, replayed)
            fixed = dataclasses.replace(context_to(replayed), seed=None, looped=is_deep)
            frozen = {name: weights[name] for name in model.base.specs()}
            teacher = model.base.readout(frozen, part.inputs[:, :replayed], mask[:, :replayed], fixed)
            labels = part.targets[:, general], mask[:, general]
            total += divergence(student.at(general), teacher.at(general), *labels, context.shards)[0]
        return total, {"loss": sums["loss"] * scored}
