"""What a run says about itself before its first step."""

import logging
import math
from collections.abc import Iterable

import numpy as np

from reloom.data.cache import TokenCache
from reloom.data.mixture import Mixture, Stream, sources_of
from reloom.data.notes import counted
from reloom.data.prepare import Prepared
from reloom.data.sequences import Sequences
from reloom.data.templates.base import Encoded
from reloom.models.families import FAMILIES
from reloom.models.lora import AdaptedModel
from reloom.models.stock import StockModel
from reloom.parallel.sharding import batch_shards
from reloom.training.feedback import Feed
from reloom.training.plan import Plan
from reloom.training.resolving import Resolved
from reloom.training.timing import in_words

logger = logging.getLogger(__name__)

_LONGEST_SPAN, _MOST_SPANS = 600, 8  # Of the example that is shown.
_SAMPLED_SEQUENCES = 64
_ADAPTERS_RATE = 0.001


def warn_of_surprises(plan: Plan, resolved: Resolved) -> None:
    for binding in resolved.ignored:
        logger.warning(f"{binding.where}: {binding.key} is ignored: this run ({plan.model.name}) does not read it.")
    if size := resolved.rounded_from:
        logger.info(
            f"The preset's batch of {size} is rounded up to {plan.settings.batch_size}, to divide among "
            f"{batch_shards(plan.trainer.mesh)} device(s) and {plan.settings.accumulate} micro-batch(es)."
        )
    rate, base = plan.settings.learning_rate, plan.model.base if isinstance(plan.model, AdaptedModel) else plan.model
    if plan.settings.init_from and base is plan.model and base.name in FAMILIES and rate >= _ADAPTERS_RATE:
        logger.warning(
            f"a learning rate of {rate:g} suits adapters, and can wreck a pretrained model whose own weights train. "
            "Add -gin 'run.learning_rate = 0.0001'."
        )
    if isinstance(base, StockModel) and base.has_lsh:
        logger.warning(
            "Trax's own LSH attention is not causal: later tokens change earlier logits, so its scores can "
            "flatter it. @FastReformer's LSH is strictly causal."
        )


def describe_devices(plan: Plan) -> str:
    mesh = plan.trainer.mesh
    axes = ", ".join(f"{axis} {size}" for axis, size in mesh.shape.items() if size > 1)
    count = len({device.process_index for device in mesh.devices.flat})
    hosts, dtype = f" on {count} hosts" * (count > 1), np.dtype(plan.trainer.step.dtype).name
    return f"{mesh.size} x {mesh.devices.flat[0].device_kind}{hosts}{f' ({axes})' * bool(axes)}, {dtype}"


def describe_run(plan: Plan, data: Prepared, sequences: Stream | Feed, val_sequences: Stream) -> None:
    logger.info(f"Devices: {describe_devices(plan)}")
    if isinstance(sequences, Feed):
        for index, line in enumerate(sequences.describe()):
            logger.info(f"{'' if index else 'Data:':<9}{line}")
        logger.info(f"Example: {_rated_example(sequences.cache)}")
    else:
        _describe_data(plan, data, sequences, val_sequences)
    _describe_model(plan, len(sequences), sequences.unit if isinstance(sequences, Feed) else "sequence")


def _describe_data(plan: Plan, data: Prepared, sequences: Stream, val_sequences: Stream) -> None:
    settings = plan.settings
    kind = "conversations" if data.train.n_answers > len(data.train) else data.train.kind
    sources = sources_of(sequences).values()
    count = sum(map(len, sources))
    logger.info(
        f"Data:    {counted(len(data.train), 'example')} ({kind}), {data.train.n_tokens:,} tokens of a "
        f"vocabulary of {data.tokenizer.vocab_size:,}, in {counted(count, 'sequence')} of {plan.max_length:,} "
        f"({sequences.fill:.0%} full); {len(data.val):,} to validate"
    )
    for note in sequences.notes:
        logger.info(f"         {note}")
    for name, source in sources_of(val_sequences).items():
        if len(source) > settings.eval_rows:
            share = f"{settings.eval_rows:,} of its {len(source):,} sequences"
            logger.info(f"         {f'{name}: ' * bool(name)}Validation scores {share} (run.eval_rows).")
    steps = plan.total_steps(len(sequences))
    if isinstance(sequences, Mixture):
        _describe_mixture(sequences, None if settings.minutes else steps * settings.batch_size)
    logger.info(f"Example: {_framed_example(data, next(iter(sources)))}")


def _describe_model(plan: Plan, epoch: int, unit: str) -> None:
    settings, steps = plan.settings, plan.total_steps(epoch)
    batch = counted(settings.batch_size, unit)
    if settings.minutes:
        length = f"{settings.minutes:g} min of steps of {batch} ({epoch / settings.batch_size:,.1f} per epoch)"
    else:
        length = f"{counted(steps, 'step')} of {batch} ({steps * settings.batch_size / epoch:,.2f} epochs)"
    trained = sum(math.prod(x.shape) for x in plan.trainer.shapes.weights.values())
    share = f", of which {trained:,} train" * (trained != plan.model.n_parameters())
    logger.info(f"Model:   {plan.model.name}, {plan.model.n_parameters():,} parameters{share}; {length}")


def _describe_mixture(mixture: Mixture, drawn: int | None) -> None:
    """`drawn` is how many sequences the run will take, if that is known."""
    sources = list(zip(mixture.sources.items(), map(float, mixture.shares), strict=True))
    scored = [share * source.shuffled(0, 0, _SAMPLED_SEQUENCES).mask.sum() for (_, source), share in sources]
    logger.info("Mixture: a weight is a share of the sequences; an epoch ends when one source has been seen whole")
    for ((name, source), share), tokens in zip(sources, scored, strict=True):
        times = (drawn or len(mixture)) * share / len(source)
        logger.info(
            f"         {name}: {share * 100:.3g}% (about {tokens / sum(scored):.0%} of scored tokens); each of its "
            f"{counted(len(source), 'sequence')} is seen {times:{'.3g' if times < 100 else ',.0f'}} times "
            + ("in this run" if drawn else "per epoch")
        )


def describe_time(steps: int, step_seconds: float) -> None:
    logger.info(
        f"Time:    about {in_words(steps * step_seconds)} for {counted(steps, 'step')} of {in_words(step_seconds)}, "
        "plus evaluations and saves"
    )


def _framed_example(data: Prepared, sequences: Sequences) -> str:
    """The first example of a real sequence, with its scored parts in brackets."""
    batch = sequences.ordered([0])
    restarts = np.flatnonzero(batch.positions[0] == 0)
    end = int(restarts[1]) if len(restarts) > 1 else sequences.length
    ids, scored = np.r_[batch.inputs[0, 0], batch.targets[0, :end]], np.r_[False, batch.mask[0, :end] > 0]
    return f"{_excerpt(data.template.spans(Encoded(ids, scored)))}   (the loss covers [...])"


def _rated_example(cache: TokenCache) -> str:
    prompt, *answers = (cache.template.spelt(ids) for ids in cache.feedback_ids(0))
    if (label := cache.rated(0).label) is None:
        return _excerpt([(prompt, False)])
    legend = "[chosen][rejected]" if answers[1] else "a [good] answer" if label else "a [bad] answer"
    return f"{_excerpt([(prompt, False), *((answer, True) for answer in answers if answer)])}   ({legend})"


def _excerpt(parts: Iterable[tuple[str, bool]]) -> str:
    spans, half = [], _LONGEST_SPAN // 2
    for span, is_scored in parts:  # Each keeps its ends, where a misreading shows.
        span = span if len(span) <= _LONGEST_SPAN else f"{span[:half]} ... {span[-half:]}"
        spans.append(f"[{span}]" if is_scored else span)
    excerpt = "".join(spans if len(spans) <= _MOST_SPANS else [*spans[: _MOST_SPANS - 2], " ... ", *spans[-2:]])
    return repr(excerpt)[1:-1]
