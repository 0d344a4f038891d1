"""Starting from the weights of a run, a bundle or a Hugging Face model."""

import contextlib
import dataclasses
import fnmatch
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from reloom.config import layering, session, statements, trust
from reloom.config.model import TRAINING_ONLY, ModelConfig
from reloom.config.registry import parameters
from reloom.config.spec import RunSpec, is_training_only
from reloom.config.statements import Change, Config, bound, diff
from reloom.data.pretrained import with_trained_end
from reloom.data.templates import Template
from reloom.errors import UserError
from reloom.formats.importing import Outline
from reloom.formats.tensors import EMBEDDING, HEAD
from reloom.models.families import FAMILIES
from reloom.models.lora import AdaptedModel
from reloom.resources import PRESETS
from reloom.store.loading import build_stored_model, widened
from reloom.store.stored import StoredWeights, differences, summarise
from reloom.training.plan import Plan

logger = logging.getLogger(__name__)

_PRESETS = ("lora", "facts", "finetune")
_SOURCE = "the source's settings"
_ADAPTER_RATE_OVER_WEIGHTS = 7.5
_SMALLEST_WEIGHTS = 0.01  # A model that has hardly trained may still hold zeros.
_IN_THE_SHAPES = {
    "axial_depths", "axial_shape", "bias", "d_ff", "d_hidden", "d_model", "max_len", "n_kv_heads", "n_layers",
    "post_norm", "qk_norm", "qkv_bias", "tied_head", "vocab_size",
}  # fmt: skip
_NOT_COMPARED = {*TRAINING_ONLY, *_IN_THE_SHAPES, "lora", "name", "separate_projections", "joint_projections"}


def starting_from(
    spec: RunSpec, source: StoredWeights, has_file: bool = False, trusted: bool = False, is_run: bool = False
) -> tuple[RunSpec, StoredWeights]:
    """Completes the settings from the source. Its adapters train on if they are the ones asked for, else they merge."""
    config = _with_preset(spec.settings, source.settings, has_file)
    if source.settings.by_key().get("lora.rank"):  # Its adapters stay where they are, unless the user moves them.
        config = config.where(lambda binding: binding.key != "lora.layers" or binding.origin != "preset")
    if not config.find("run.model"):
        config = _with_model(config, source.settings if trusted else trust.confined(source.settings, is_run))
    if source.model_config is None:  # Where its code may not run, its bindings are compared instead.
        with contextlib.suppress(UserError):
            source = dataclasses.replace(source, model_config=build_stored_model(source, trusted, is_run).config)
    lora, wanted = source.model_config and source.model_config.lora, config.values_of("lora")
    wanted.setdefault("rank", None)
    wanted.pop("dropout", None)
    if lora and dataclasses.replace(lora, **wanted) != lora:
        model = build_stored_model(source, trusted, is_run)
        assert isinstance(model, AdaptedModel)
        logger.info("Merging the source's adapters into its weights, since lora.* differs from theirs.")
        source = dataclasses.replace(source, weights=model.merged(source.weights), origin=None)
    matrices = [x for name, x in source.weights.items() if len(x.shape) > 1 and ".lora_" not in name]
    uses_muon = str(config.by_key().get("run.optimizer")) == "@Muon"
    if uses_muon and wanted["rank"] and not config.find("Muon.adapter_rate"):
        config += bound({"Muon.adapter_rate": _adapter_rate(matrices)}, _SOURCE, "source")
    return _completed(spec, config, "bfloat16" if all(x.dtype == "bfloat16" for x in matrices) else "float32"), source


def template_to_train(source: StoredWeights) -> Template:
    weights = source.weights
    if HEAD not in weights and EMBEDDING not in weights:
        return source.template
    return with_trained_end(
        source.template, lambda: np.asarray(weights[HEAD]).T if HEAD in weights else np.asarray(weights[EMBEDDING])
    )


def shaped_like(spec: RunSpec, outline: Outline, has_file: bool) -> RunSpec:
    """Completes the settings as `starting_from` would, but for the adapters' rate, which needs the weights."""
    config = _with_preset(spec.settings, outline.settings, has_file)
    return _completed(
        spec, config if config.find("run.model") else _with_model(config, outline.settings), outline.dtype
    )


def default_max_length(source: Config) -> int:
    """That of a fine-tune of this model that is given no config."""
    return (source + _preset(Config(), source, has_file=False)).by_key()["data.max_length"]


def _with_preset(config: Config, source: Config, has_file: bool) -> Config:
    """What the user leaves out comes from a fine-tuning preset: the defaults' rate would wreck a trained model."""
    if config.find("lora.rank") and not config.by_key()["lora.rank"]:  # So would that of preset lora.
        config = config.where(lambda binding: binding.via not in ("lora", "facts"))
    if set(layering.presets_of(config)) & set(_PRESETS):
        return config
    preset = _preset(config, source, has_file)
    rest = "for what the config leaves out" if has_file else "unless you give another -config"
    if preset.by_key().keys() - config.by_key().keys():
        logger.info(f"Using the preset {layering.presets_of(preset)[0]}, {rest}.")
    return layering.over(preset, config)


def _preset(config: Config, source: Config, has_file: bool) -> Config:
    """A gin file that sets a rate and no rank has chosen that rate for the model's own weights."""
    given, inherited = config.by_key(), source.by_key()
    family = inherited["run.model"].name.rpartition(".")[2]
    wants_adapters = family in FAMILIES and given.get("lora.rank", not (has_file and "run.learning_rate" in given))
    preset = statements.read(PRESETS / ("lora.gin" if wants_adapters else "finetune.gin"))
    longest = inherited.get(f"{family}.max_len", inherited["data.max_length"])
    return preset.where(lambda binding: binding.key != "data.max_length" or binding.value <= longest)


def _with_model(config: Config, source: Config) -> Config:
    """The source's model, under the config's own bindings."""
    inherited = source.by_key()
    model = inherited["run.model"].name
    with session.in_force(Config(source.imports)):
        factory = session.registered(model.rpartition("/")[2], _SOURCE).wrapped
    if f"{model}.max_len" not in inherited and "max_len" in parameters(factory):
        # The position tables keep their size, however short the new sequences are.
        source += bound({f"{model}.max_len": inherited["data.max_length"]}, _SOURCE)
    bindings = (dataclasses.replace(b, where=_SOURCE, origin="source", via=None) for b in source.bindings)
    return layering.over(Config(source.imports, tuple(bindings)), config)


def _completed(spec: RunSpec, config: Config, frozen_dtype: str) -> RunSpec:
    if config.by_key().get("run.frozen_dtype", "auto") == "auto":
        config += bound({"run.frozen_dtype": frozen_dtype}, _SOURCE, "source")
    presets = tuple(sorted({*(spec.presets or ()), *layering.presets_of(config)}))
    return dataclasses.replace(spec, settings=config, presets=presets)


def _adapter_rate(matrices: Sequence[Any]) -> float:
    """In proportion to a typical matrix's entries, which differ tenfold from one published model to another."""
    sizes = [np.asarray(x[:64], np.float32).std() for x in matrices[:: len(matrices) // 16 | 1]]
    return float(f"{_ADAPTER_RATE_OVER_WEIGHTS * max(np.median(sizes), _SMALLEST_WEIGHTS):.2g}")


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
    _require_same_meaning(plan, stored, given)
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


def _require_same_meaning(plan: Plan, source: StoredWeights, given: Mapping[str, Any]) -> None:
    """Shapes show most ways in which the model would compute something else from the `given` weights. These do not."""
    old, new = source.model_config, plan.model.config
    changes = _in_bindings(plan.spec, source.settings) if old is None or old.needs_gin or new.needs_gin else {}
    if old is not None:
        found = diff(dict(_settings(old, given)), dict(_settings(new, given)))
        changes |= {path.rpartition(".")[2]: change for path, change in found.items()}
    lines, allowed = {name: f"{name}: {change}" for name, change in changes.items()}, plan.settings.init_allow
    if refused := [name for name in changes if not any(fnmatch.fnmatchcase(name, pattern) for pattern in allowed)]:
        raise UserError(
            f"the weights of {plan.settings.init_from} were trained with other settings, and would compute something "
            f"else in this model:{summarise([lines[name] for name in refused])}\n"
            f'Keep the source\'s values, or allow the change with -gin "run.init_allow = {[*allowed, *refused]}".'
        )
    if changes:
        logger.info(f"Changed from the source, as run.init_allow permits: {'; '.join(lines.values())}.")


def _settings(config: ModelConfig, given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """By path. A branch that inherits no matrix may be anything."""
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
            yield from ((place + name, value) for name, value in fields.items() if name not in _NOT_COMPARED)


def _in_bindings(spec: RunSpec, source: Config) -> dict[str, Change]:
    """For Trax's models and a user's own blocks, which only their bindings describe."""
    new = spec.settings.model_part().without("run").without("data")
    new = new.where(lambda b: not (is_training_only(b.key) or {b.parameter, b.selector} & _NOT_COMPARED))
    chosen = {binding.key: None for binding in new.bindings if binding.origin in ("user", "preset")}
    if spec.run.init_skip:  # There is no telling which of a stranger's settings belong to the skipped weights.
        new, chosen = new.where(lambda b: "head" in b.parameter or "activation" in b.parameter), {}
    return {key.rpartition(".")[2]: change for key, change in diff(chosen | source.by_key(), new.by_key()).items()}
