"""Imports a PEFT LoRA adapter, together with its base."""

import dataclasses
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from reloom.config.options import LoRAConfig
from reloom.config.statements import bound
from reloom.convert import peft_layout
from reloom.convert.config_keys import ConfigKeys
from reloom.convert.families import FAMILIES
from reloom.convert.from_huggingface import read_huggingface
from reloom.convert.hub_files import HubFiles, is_hub_id
from reloom.convert.lazy import list_tensors
from reloom.convert.peft_layout import BASE_FOLDER, CONFIG_FILE, WEIGHTS_FILE, Site
from reloom.convert.tensors import shape_differences
from reloom.convert.traits import classify
from reloom.errors import UserError
from reloom.models import build_model
from reloom.models.resolving import model_from
from reloom.store.stored import StoredWeights, summarise

_VARIANTS = """
    use_dora use_qalora use_bdlora lora_bias modules_to_save trainable_token_indices target_parameters
    layer_replication alora_invocation_tokens arrow_config kasa_config velora_config monteclora_config
    megatron_config loftq_config corda_config astra_config lora_ga_config
""".split()  # noqa: SIM905
# PiSSA, OLoRA and the like take their start out of the base's weights, so their adapters need an altered base.
_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# `fan_in_fan_out` is among these because PEFT corrects it from the module's class.
_INERT = """
    base_model_name_or_path revision peft_version auto_mapping inference_mode fan_in_fan_out megatron_core
    qalora_group_size eva_config runtime_config ensure_weight_tying
""".split()  # noqa: SIM905


def read_peft(hub: HubFiles, base: str | None = None) -> StoredWeights:
    """`base` stands in for the model that the adapter's config names."""
    keys = _plain_lora(hub)
    stored = read_huggingface(HubFiles(base) if base else _base_of(hub, keys), adapter=hub)
    assert stored.model_config is not None
    sites = peft_layout.sites(classify(stored.model_config, FAMILIES)[0], build_model(stored.model_config))
    lora, adapters = read_adapter(hub, sites)
    bindings = bound({f"lora.{name}": value for name, value in dataclasses.asdict(lora).items()}, hub.source)
    model, settings = model_from(stored.settings + bindings, stored.tokenizer.vocab_size)
    weights = {**stored.weights, **adapters}
    return dataclasses.replace(stored, weights=weights, settings=settings, model_config=model.config)


def read_adapter(hub: HubFiles, sites: Mapping[str, Site]) -> tuple[LoRAConfig, dict[str, np.ndarray]]:
    """Reloom has one rank and one scale, so a module's own rank is padded with zeros, and its own scale goes into B."""
    keys = _plain_lora(hub)
    try:
        chosen = _chosen(keys, sites)
        ranks, alphas = (
            _by_module(keys, "r", "rank_pattern", chosen),
            _by_module(keys, "lora_alpha", "alpha_pattern", chosen),
        )
    except re.error as error:
        raise UserError(f"{keys.where} is damaged: {error.pattern!r} is no regular expression. Restore it.") from None
    power = 0.5 if keys.get("use_rslora", False, bool) else 1
    scales = {module: alphas[module] / ranks[module] ** power for module in chosen}
    dropout = keys.get("lora_dropout", 0.0, float)
    keys.require_all_read(_INERT)
    factors = _read_factors(hub, {module: sites[module] for module in chosen}, ranks)
    rank = max(ranks.values())
    layers = _patterns({sites[module].layer for module in chosen}, {site.layer for site in sites.values()})
    lora = LoRAConfig(rank, float(scales[max(ranks, key=ranks.__getitem__)] * rank), dropout, layers)
    weights: dict[str, np.ndarray] = {}
    for module, (a, b) in factors.items():
        layer, unused = sites[module].layer, ((0, rank - ranks[module]), (0, 0))
        b = np.pad(b.T * np.float32(scales[module] / lora.scale), unused)
        earlier = weights.get(f"{layer}.lora_b", b[:, :0])
        weights |= {f"{layer}.lora_a": np.pad(a, unused).T, f"{layer}.lora_b": np.concatenate([earlier, b], axis=1)}
    return lora, weights


def _plain_lora(hub: HubFiles) -> ConfigKeys:
    keys = ConfigKeys(hub.read_json(CONFIG_FILE), f"the {CONFIG_FILE} of {hub.source}")
    allowed = {"peft_type": ("LORA",), "task_type": ("CAUSAL_LM",), "bias": ("none",), "init_lora_weights": _STARTS}
    refused = [key for key, values in allowed.items() if keys.get(key, values[0], object) not in values]
    if refused := refused + [key for key in _VARIANTS if keys.get(key, None, object)]:
        raise UserError(
            f"{keys.where} has {refused[0]} = {keys.get(refused[0], None, object)!r}, and Reloom reads only plain LoRA "
            "on a causal language model. Merge it with `merge_and_unload` in peft, save the result, and import that."
        )
    return keys


def _base_of(hub: HubFiles, keys: ConfigKeys) -> HubFiles:
    if hub.folder and (hub.folder / BASE_FOLDER / "config.json").is_file():
        return HubFiles(str(hub.folder / BASE_FOLDER))
    name = keys.get("base_model_name_or_path", "", str)
    if not name or not (Path(name).expanduser().is_dir() or is_hub_id(name)):
        raise UserError(
            f"{keys.where} has base_model_name_or_path = {name!r}, which is neither a folder here nor a Hub id. "
            "Name the base: reloom import -from ADAPTER -base HUB_ID_OR_FOLDER"
        )
    return HubFiles(name, keys.get("revision", None, str))


def _chosen(keys: ConfigKeys, modules: Collection[str]) -> list[str]:
    """The modules that PEFT would adapt."""
    targets, excluded = (keys.get(key, [], str | list) for key in ("target_modules", "exclude_modules"))
    chosen = [m for m in modules if peft_layout.is_chosen(m, targets) and not peft_layout.is_chosen(m, excluded)]
    keys.get("layers_pattern", None, str | list)  # It names the list of blocks, and each family has only one.
    numbers = keys.get("layers_to_transform", [], int | list)
    if numbers != [] and isinstance(targets, list):
        wanted = {str(number) for number in (numbers if isinstance(numbers, list) else [numbers])}
        chosen = [module for module in chosen if module in targets or module.split(".")[2] in wanted]
    if not chosen:
        raise keys.unsupported("target_modules", "Reloom adapts only the linear layers of blocks")
    return chosen


def _by_module(keys: ConfigKeys, key: str, exceptions_key: str, modules: list[str]) -> dict[str, Any]:
    kind, exceptions = int if key == "r" else float, keys.get(exceptions_key, {}, dict)
    checked, usual = ConfigKeys(exceptions, f"{exceptions_key} in {keys.where}"), keys.get(key, 8, kind)
    values = {}
    for module in modules:
        pattern = next((pattern for pattern in exceptions if re.fullmatch(rf"(.*\.)?({pattern})", module)), None)
        values[module] = usual if pattern is None else checked.get(pattern, usual, kind)
    if not all(values.values()):
        raise UserError(f"{keys.where} is damaged: {key} is 0. Restore it.")
    return values


def _read_factors(hub: HubFiles, sites: Mapping[str, Site], ranks: Mapping[str, int]) -> dict[str, list[np.ndarray]]:
    if (path := hub.find(WEIGHTS_FILE)) is None:
        remedy = "An adapter_model.bin is a pickle, and is not read: `save_pretrained` in peft converts it."
        raise hub.missing(WEIGHTS_FILE, remedy)
    stored, wanted = list_tensors(path), dict[str, tuple[int, ...]]()
    for module, site in sites.items():
        a, b = peft_layout.tensor_names(module)
        wanted |= {a: (ranks[module], site.inputs), b: (site.outputs, ranks[module])}
    if problems := shape_differences(stored, wanted):
        raise UserError(
            f"the tensors of {hub.source} are not those of LoRA on the blocks of its base:{summarise(problems)}\n"
            "Check the base. For an adapter on an embedding or the head, import the result of `merge_and_unload`."
        )
    return {m: [stored[name].read().astype(np.float32) for name in peft_layout.tensor_names(m)] for m in sites}


def _patterns(chosen: set[str], layers: set[str]) -> tuple[str, ...]:
    """`lora.layers` for exactly `chosen`, with a star wherever one will do."""
    if chosen == layers:
        return ("*",)
    starred = {layer: re.sub(r"\.\d+\.", ".*.", layer) for layer in layers}
    partly_chosen = {starred[layer] for layer in layers - chosen}
    return tuple(sorted({layer if starred[layer] in partly_chosen else starred[layer] for layer in chosen}))
