"""Starting from the weights of a run, a bundle or a Hugging Face model."""

import contextlib
import dataclasses
import fnmatch
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from reloom.config import layering, saved, session, upgrades
from reloom.config.model import TRAINING_ONLY, ModelConfig
from reloom.config.registry import parameters
from reloom.config.statements import Binding, Config, bound
from reloom.convert.from_huggingface import Outline
from reloom.errors import UserError
from reloom.models.families import FAMILIES
from reloom.models.lora import AdaptedModel
from reloom.store.loading import build_stored_model, widened
from reloom.store.run_folder import is_free
from reloom.store.stored import StoredWeights, differences, summarise
from reloom.training.plan import Plan

logger = logging.getLogger(__name__)

_ADAPTER_RATE_OVER_WEIGHTS = 7.5
_SMALLEST_WEIGHTS = 0.01  # A model that has hardly trained may still hold zeros.


# Whether a fine-tune's model would compute, from its source's weights, what the source did.
# Shapes show most differences. These are the rest, such as the number of heads or the activation.


_IN_THE_SHAPES = {
    "axial_depths", "axial_shape", "bias", "d_ff", "d_hidden", "d_model", "max_len", "n_kv_heads", "n_layers",
    "post_norm", "qk_norm", "qkv_bias", "tied_head", "vocab_size",
}  # fmt: skip
_NOT_COMPARED = {*TRAINING_ONLY, *_IN_THE_SHAPES, "lora", "name", "separate_projections"}
Change = tuple[str, Any, Any]  # A setting's name, the source's value and the new one.


def require_same_meaning(plan: Plan, source: StoredWeights, given: Mapping[str, Any]) -> None:
    """`given` holds the weights that are taken from the source."""
    old, new = source.model_config, plan.model.config
    found = [*_in_bindings(plan, source.settings.text())] if old is None or old.needs_gin or new.needs_gin else []
    if old is not None:
        ours, theirs = dict(_settings(new, given)), dict(_settings(old, given))
        found += [(key[1], theirs[key], value) for key, value in ours.items() if theirs.get(key, value) != value]
    changes = {name: f"{name}: was {was!r}, is now {now!r}" for name, was, now in found}
    allowed = plan.settings.init_allow
    if refused := [name for name in changes if not any(fnmatch.fnmatchcase(name, pattern) for pattern in allowed)]:
        raise UserError(
            f"the weights of {plan.settings.init_from} were trained with other settings, and would compute something "
            f"else in this model:{summarise([changes[name] for name in refused])}\n"
            f'Keep the source\'s values, or allow the change with -gin "run.init_allow = {[*allowed, *refused]}".'
        )
    if changes:
        logger.info(f"Changed from the source, as run.init_allow permits: {'; '.join(changes.values())}.")


def _settings(config: ModelConfig, given: Mapping[str, Any]) -> Iterator[tuple[tuple[str, str], Any]]:
    """By place and name. A branch that inherits no matrix may be anything."""
    whole = config.to_json()
    stacks = {stack: whole.pop(stack) for stack in ("encoder", "blocks")}
    places = {"": whole}
    for stack, blocks in stacks.items():
        for index, block in enumerate(blocks):
            for name, branch in block["branches"] or ():
                places[f"{stack}.{index}.{name}."] = fields = branch.pop("options", {}) | branch
                fields["activation"] = (fields["activation"] or "relu") if "d_ff" in fields else None
    matrices = [name for name, weight in given.items() if len(weight.shape) > 1]
    for place, fields in places.items():
        if any(name.startswith(place) for name in matrices):
            yield from (((place, name), value) for name, value in fields.items() if name not in _NOT_COMPARED)


def _in_bindings(plan: Plan, source_config: str) -> Iterator[Change]:
    """For Trax's models and a user's own blocks, which only their bindings describe."""
    old, chosen = saved.parse(source_config), {session.full_key(binding) for binding in plan.config.bindings}
    for binding in saved.parse(plan.config_text).bindings:
        name, was = binding.parameter, old.find(binding.key)
        if binding.key not in plan.model_keys or is_free(binding.key) or {name, binding.selector} & _NOT_COMPARED:
            continue
        # Of a partial load, there is no telling which of a stranger's settings belong to the skipped weights.
        if plan.settings.init_skip and not (was and ("head" in name or "activation" in name)):
            continue
        if was.value != binding.value if was else binding.key in chosen:
            yield name, was and was.value, binding.value


def starting_from(config: Config, source: StoredWeights, trusted: bool) -> tuple[Config, StoredWeights]:
    """Completes the config from the source. Its adapters train on if they are the ones asked for, else they merge."""
    config = _with_source_model(config, source.settings.text(), trusted)
    if source.model_config is None:  # Format version 1. Where its code may not run, its bindings are compared instead.
        with contextlib.suppress(UserError):
            source = dataclasses.replace(source, model_config=build_stored_model(source, trusted).config)
    lora = source.model_config and source.model_config.lora
    wanted = config.values_of("lora")
    wanted.setdefault("rank", None)
    wanted.pop("dropout", None)
    if lora and dataclasses.replace(lora, **wanted) != lora:
        model = build_stored_model(source, trusted)
        assert isinstance(model, AdaptedModel)
        logger.info("Merging the source's adapters into its weights, since lora.* differs from theirs.")
        source = dataclasses.replace(source, weights=model.merged(source.weights), origin=None)
    matrices = [x for name, x in source.weights.items() if len(x.shape) > 1 and ".lora_" not in name]
    is_narrow = all(x.dtype == "bfloat16" for x in matrices)
    if _awaits_adapter_rate(config):
        config += bound({"Muon.adapter_rate": _adapter_rate(matrices)}, "the source")
    return _with_frozen_dtype(config, "bfloat16" if is_narrow else "float32"), source


def shaped_like(config: Config, outline: Outline) -> Config:
    """Completes the config as `starting_from` would, but for the adapters' rate, which needs the weights."""
    return _with_frozen_dtype(_with_source_model(config, outline.settings.text(), trusted=False), outline.dtype)


def _with_source_model(config: Config, config_text: str, trusted: bool) -> Config:
    return with_model_of(upgrades.as_trained(config, config_text), config_text, trusted)


def resuming_from(config: Config, config_text: str) -> Config:
    """Completes the config as `starting_from` did, from what the run saved."""
    first, config = saved.parse(config_text), with_model_of(config, config_text, trusted=True)
    if _awaits_adapter_rate(config):
        config += first.where(lambda binding: binding.key == "Muon.adapter_rate")
    return _with_frozen_dtype(config, first.values_of("run").get("frozen_dtype", "auto"))


def _awaits_adapter_rate(config: Config) -> bool:
    uses_muon = getattr(config.values_of("run").get("optimizer"), "name", None) == "Muon"
    return uses_muon and bool(config.values_of("lora").get("rank")) and not config.find("Muon.adapter_rate")


def _adapter_rate(matrices: Sequence[Any]) -> float:
    """In proportion to a typical matrix's entries, which differ tenfold from one published model to another."""
    sizes = [np.asarray(x[:64], np.float32).std() for x in matrices[:: len(matrices) // 16 | 1]]
    return float(f"{_ADAPTER_RATE_OVER_WEIGHTS * max(np.median(sizes), _SMALLEST_WEIGHTS):.2g}")


def _with_frozen_dtype(config: Config, dtype: str) -> Config:
    is_chosen = config.values_of("run").get("frozen_dtype", "auto") != "auto"
    return config if is_chosen or dtype == "auto" else config + bound({"run.frozen_dtype": dtype}, "the source")


def with_model_of(config: Config, config_text: str, trusted: bool) -> Config:
    """A config that names no model takes the saved one, under its own bindings."""
    inherited = saved.model_bindings(config_text)
    if config.awaits_preset:
        config = layering.with_preset(config, *_default_preset(config, inherited))
    if config.find("run.model"):
        return config
    confined = inherited if trusted else saved.confined(inherited)
    with session.in_force(Config(confined.imports)):

        def is_optimizer_or_schedule(binding: Binding) -> bool:
            module = session.registered(binding.selector, binding.where).wrapped.__module__
            return module.startswith(("reloom.optimizers", "trax.optimizers", "trax.supervised"))

        inherited = confined.where(lambda binding: not is_optimizer_or_schedule(binding))
        model = inherited.values_of("run")["model"].name
        factory = session.registered(model.rpartition("/")[2], "the saved config.gin").wrapped
    if not inherited.find(f"{model}.max_len") and "max_len" in parameters(factory):
        # The position tables keep their size, however short the new sequences are.
        inherited += bound({f"{model}.max_len": inherited.values_of("data")["max_length"]}, "the saved config.gin")
    return inherited + config


def default_max_length(config_text: str) -> int:
    """That of a fine-tune of this model that is given no config."""
    source = saved.model_bindings(config_text)
    return (source + layering.fitted_preset(*_default_preset(Config(), source))).values_of("data")["max_length"]


def _default_preset(config: Config, source: Config) -> tuple[str, int]:
    """Its name, and the source's positions."""
    family = source.values_of("run")["model"].name.rpartition(".")[2]
    wants_adapters = family in FAMILIES and config.values_of("lora").get("rank", True)
    longest = source.values_of(family).get("max_len", source.values_of("data")["max_length"])
    return "lora" if wants_adapters else "finetune", longest


def select_weights(plan: Plan, stored: StoredWeights) -> dict[str, Any]:
    """Every weight must match by name and shape, except new adapters and those that `run.init_skip` names."""
    model, source, patterns, origin = plan.model, stored.weights, plan.settings.init_skip, plan.settings.init_from
    specs = model.specs()
    skipped = sorted(name for name in {*source, *specs} if any(fnmatch.fnmatchcase(name, p) for p in patterns))
    fresh = {name for name, spec in specs.items() if spec.role == "adapter" and name not in source}
    given = {name: weight for name, weight in source.items() if name not in skipped}
    wanted = {name: x for name, x in model.weight_shapes().items() if name not in skipped and name not in fresh}
    if problems := differences(widened(given), widened(wanted)):
        raise UserError(
            f"the weights of {origin} do not fit this model:{summarise(problems)}\n"
            "Leave out -config and any -gin that changes the model, or let those weights start afresh with "
            f'-gin "run.init_skip = {[*patterns, *_patterns_for(given, wanted)]}".'
        )
    require_same_meaning(plan, stored, given)
    logger.info(f"Starting from {len(given)} weights of {origin}." + f" Skipped: {', '.join(skipped)}." * bool(skipped))
    return given


def _patterns_for(given: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """What does not fit: whole layers that only one side has, and otherwise that weight in every layer."""
    have, want = widened(given), widened(wanted)
    patterns = set()
    for name in (name for name in {*have, *want} if have.get(name) != want.get(name)):
        layer = re.match(r"[\w.]*?\.\d+\.", name)
        if layer and not all(any(other.startswith(layer[0]) for other in side) for side in (have, want)):
            patterns.add(f"{layer[0]}*")
        else:
            patterns.add(re.sub(r"\.\d+\.", ".*.", name, count=1))
    return sorted(patterns)
