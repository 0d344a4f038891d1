"""What a model says to a few validation examples: at the end of a run and, in a fine-tune, at its start too."""

import itertools
from collections.abc import Mapping

import jax
import numpy as np

from reloom.data.answers import Sample, sample_prompts
from reloom.data.mixture import caches_of
from reloom.data.prepare import Prepared
from reloom.environment import release_freed_memory
from reloom.generation.engine import Engine
from reloom.generation.settings import Sampling
from reloom.parallel import hosts, sharding
from reloom.store.loading import LoadedModel, read_weights
from reloom.store.results import write_samples
from reloom.store.run_folder import RunFolder
from reloom.training.plan import Plan

_GREEDY = Sampling(temperature=0, max_tokens=48)
_CANDIDATES = 6  # For each sample of a fine-tune, which shows the shortest.


def base_answers(plan: Plan, data: Prepared) -> dict[str, str]:
    """By context. It uses the trainer's own arrays, and compiles what `final_samples` will need."""
    samples = _chosen(plan, data)
    texts = _answer(plan, data, plan.trainer.weights, samples)
    release_freed_memory()
    return {sample.context: text for sample, text in zip(samples, texts, strict=True)}


def final_samples(plan: Plan, data: Prepared, folder: RunFolder, base: Mapping[str, str]) -> list[dict[str, str]]:
    """From the best checkpoint. Call it once the trainer has released its arrays."""
    if not (samples := _chosen(plan, data)):
        return []
    release_freed_memory()
    stored, placed = read_weights(folder.path).weights, sharding.weight_shardings(plan.trainer.specs, plan.trainer.mesh)
    weights = {name: jax.device_put(np.asarray(stored.pop(name)), placed[name]) for name in placed}
    rows = []
    for sample, text in zip(samples, _answer(plan, data, weights, samples), strict=True):
        before = {"base": base[sample.context]} if sample.context in base else {}
        rows.append({"context": sample.context, **before, "model": text, "expected": sample.expected})
    write_samples(folder.path, rows)
    return rows


def _chosen(plan: Plan, data: Prepared) -> list[Sample]:
    """The engine runs on one host only."""
    count = plan.settings.samples if hosts.host_count() == 1 else 0
    if not plan.settings.init_from:
        return _prompts(data, count)
    # Each longer size of prompt needs programs of its own, which for a pretrained model take long to compile.
    candidates = _prompts(data, _CANDIDATES * count)
    shortest = sorted(range(len(candidates)), key=lambda index: len(candidates[index].context))[:count]
    return [candidates[index] for index in sorted(shortest)]


def _prompts(data: Prepared, count: int) -> list[Sample]:
    """From each source of a mixture in turn."""
    turns = itertools.zip_longest(
        *(sample_prompts(cache, count) for cache in caches_of(data.val) if cache.kind == data.val.kind)
    )
    return [sample for turn in turns for sample in turn if sample][:count]


def _answer(plan: Plan, data: Prepared, weights: dict[str, jax.Array], samples: list[Sample]) -> list[str]:
    """One at a time: compiling for a batch would take longer than it saves."""
    loaded = LoadedModel(plan.model, weights, data.template, plan.config.model_part(), step=0, name="")
    engine, texts = Engine(loaded, slots=1), []
    for sample in samples:
        job = engine.submit(sample.prompt, _GREEDY)
        while engine.active:
            engine.step()
        texts.append(job.text)
    return texts
