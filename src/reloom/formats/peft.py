"""A LoRA adapter as a folder that `peft` loads. It is imported together with its base.

An imported adapter may also change that base: DoRA's magnitudes and `modules_to_save` go into the base's weights.
"""

import dataclasses
import functools
import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from reloom.config.options import LoRAConfig
from reloom.config.statements import bound
from reloom.deferred import Deferred
from reloom.errors import UserError
from reloom.formats import checking, folder, huggingface
from reloom.formats.hub import HubFiles, is_hub_id
from reloom.formats.tensors import FileTensor, layout, list_tensors, shape_differences
from reloom.formats.vocabulary import hub_tokenizer
from reloom.models.building import build_model
from reloom.models.families import HUB_FAMILIES
from reloom.models.families.family import ConfigKeys, Family
from reloom.models.language_model import LanguageModel
from reloom.models.lora import AdaptedModel
from reloom.models.resolving import model_from
from reloom.store.files import sha256, to_json
from reloom.store.loading import LoadedModel
from reloom.store.stored import Origin, StoredWeights, summarise

logger = logging.getLogger(__name__)

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
BASE_FOLDER = "base"  # Where Reloom's export puts a base that is published nowhere.
_PREFIX = "base_model.model."
_VARIANTS = """
    use_qalora use_bdlora lora_bias trainable_token_indices target_parameters
    layer_replication alora_invocation_tokens arrow_config kasa_config velora_config monteclora_config
    megatron_config loftq_config corda_config astra_config lora_ga_config
""".split()  # noqa: SIM905
# PiSSA, OLoRA and the like take their start out of the base's weights, so their adapters need an altered base.
_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# `fan_in_fan_out` is among these because PEFT corrects it from the module's class.
_INERT = """
    base_model_name_or_path revision peft_version auto_mapping inference_mode fan_in_fan_out megatron_core
    qalora_group_size eva_config runtime_config modules_to_tie
""".split()  # noqa: SIM905


class Site(NamedTuple):
    """Where one of their linear modules lies among our adapters."""

    layer: str  # The name before `.lora_a` and `.lora_b`.
    columns: slice | np.ndarray  # Of `lora_b`: several modules share an adapter that spans a fused kernel.
    inputs: int
    outputs: int
    kernel: str
    kernel_columns: slice | np.ndarray


def read(hub: HubFiles, base: str | None = None) -> StoredWeights:
    """`base` stands in for the model that the adapter's config names."""
    keys, tensors = _lora_keys(hub), _tensors(hub)
    replaced = {
        name: x for theirs, x in tensors.items() if ".lora_" not in (name := huggingface.text_name(theirs) or "")
    }
    ties = keys.get("ensure_weight_tying", False, bool)
    read_model = functools.partial(huggingface.read, adapter=hub, replaced=replaced, ties=ties)
    stored = read_model(HubFiles(base) if base else _find_base(hub, keys))
    assert stored.model_config is not None
    (family,) = (family for family in HUB_FAMILIES if family.name == stored.model_config.name)
    # The modules' names depend on the class, and the release of `transformers`, in which it was trained.
    body = next((found[1] for name in tensors if (found := re.match(r"(.*)\.layers\.\d+\.", name))), None)
    sites = _sites(family, build_model(stored.model_config), body)
    lora, adapters = _read_adapter(hub, sites)
    bindings = bound({f"lora.{name}": value for name, value in dataclasses.asdict(lora).items()}, keys.where)
    model, settings = model_from(stored.settings + bindings, stored.tokenizer.vocab_size)
    stored = dataclasses.replace(
        stored, weights=stored.weights | adapters, settings=settings, model_config=model.config
    )
    magnitudes = [(site, tensors[name]) for m, site in sites.items() if (name := _tensor_names(m)[2]) in tensors]
    return _with_magnitudes(stored, lora.scale, magnitudes) if magnitudes else stored


def _with_magnitudes(stored: StoredWeights, scale: float, magnitudes: list[tuple[Site, FileTensor]]) -> StoredWeights:
    """DoRA (Liu et al., 2024) sets the length of each adapted output's weights. That scales the base and B alike."""
    weights, factors = dict(stored.weights), dict[str, np.ndarray]()
    for site, magnitude in magnitudes:
        kernel, a, b = (weights[name] for name in (site.kernel, f"{site.layer}.lora_a", f"{site.layer}.lora_b"))
        adapted = np.asarray(kernel)[:, site.kernel_columns].astype(np.float32)
        factor = magnitude.read().astype(np.float32) / np.linalg.norm(adapted + scale * a @ b[:, site.columns], axis=0)
        b[:, site.columns] *= factor
        whole = factors.setdefault(site.kernel, np.ones(kernel.shape[1], np.float32))
        whole[site.kernel_columns] = factor
    for name, factor in factors.items():
        scaled = functools.partial(np.multiply, weights[name], factor)
        weights[name] = Deferred(weights[name].shape, np.dtype(np.float32), scaled)
    return dataclasses.replace(stored, weights=weights, origin=None)


def _find_base(hub: HubFiles, keys: ConfigKeys) -> HubFiles:
    name, revision = keys.get("base_model_name_or_path", "", str), keys.get("revision", None, str)
    # If Reloom named the base by its folder, a model of that name on the Hub, or in any other folder, is another.
    checksum = (hub.read_json(folder.RECORD_FILE) or {}).get("base_checksum")
    places = [Path(name).expanduser()] if name else []
    if hub.folder:
        places = [hub.folder / BASE_FOLDER, *places, *[hub.folder.resolve().parent / name] * bool(checksum)]
    for place in places:
        if (place / huggingface.CONFIG_FILE).is_file() and (
            checksum is None or checksum == _checksum(huggingface.read(HubFiles(str(place)), adapter=hub).weights)
        ):
            return HubFiles(str(place))
    if checksum or not is_hub_id(name):
        raise UserError(
            f"{keys.where} has base_model_name_or_path = {name!r}, and no folder of that name here holds its base. "
            "Name the base: reloom import -from ADAPTER -base HUB_ID_OR_FOLDER"
        )
    return HubFiles(name, revision)


def _checksum(weights: Mapping[str, Any]) -> str:
    """Of a small weight that tells trained models apart, and that no adapter changes."""
    return sha256(np.asarray(weights["final_norm.scale"], np.float32).tobytes())


def _read_adapter(hub: HubFiles, sites: Mapping[str, Site]) -> tuple[LoRAConfig, dict[str, np.ndarray]]:
    """Reloom has one rank and one scale, so a module's own rank is padded with zeros, and its own scale goes into B."""
    keys = _lora_keys(hub)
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
    is_dora = keys.get("use_dora", False, bool)
    keys.require_all_read([*_INERT, "ensure_weight_tying"])
    factors = _read_factors(hub, {module: sites[module] for module in chosen}, ranks, is_dora)
    rank = max(ranks.values())
    layers = _patterns({sites[module].layer for module in chosen}, {site.layer for site in sites.values()})
    lora = LoRAConfig(rank, float(scales[max(ranks, key=ranks.__getitem__)] * rank), dropout, layers)
    weights: dict[str, np.ndarray] = {}
    for module, (a, b) in factors.items():
        site, unused = sites[module], ((0, rank - ranks[module]), (0, 0))
        width = sum(other.outputs for other in sites.values() if other.layer == site.layer)
        weights[f"{site.layer}.lora_a"] = np.pad(a, unused).T
        whole = weights.setdefault(f"{site.layer}.lora_b", np.zeros((rank, width), np.float32))
        whole[:, site.columns] = np.pad(b.T * np.float32(scales[module] / lora.scale), unused)
    return lora, weights


def _lora_keys(hub: HubFiles) -> ConfigKeys:
    keys = ConfigKeys(hub.read_json(CONFIG_FILE), f"the {CONFIG_FILE} of {hub.source}")
    allowed = {"peft_type": ("LORA",), "task_type": ("CAUSAL_LM",), "bias": ("none",), "init_lora_weights": _STARTS}
    refused = [key for key, values in allowed.items() if keys.get(key, values[0], object) not in values]
    if refused := refused + [key for key in _VARIANTS if keys.get(key, None, object)]:
        raise UserError(
            f"{keys.where} has {refused[0]} = {keys.get(refused[0], None, object)!r}, and Reloom reads only LoRA and "
            "DoRA on a causal language model. Merge it with `merge_and_unload` in peft, and import the saved result."
        )
    return keys


def _chosen(keys: ConfigKeys, modules: Collection[str]) -> list[str]:
    """The modules that PEFT would adapt."""
    targets, excluded = (keys.get(key, [], str | list) for key in ("target_modules", "exclude_modules"))
    saved = [f".{name}." for name in keys.get("modules_to_save", [], list)]
    chosen = [m for m in modules if _is_chosen(m, targets) and not _is_chosen(m, excluded)]
    chosen = [module for module in chosen if not any(name in f".{module}." for name in saved)]
    keys.get("layers_pattern", None, str | list)  # It names the list of blocks, and each family has only one.
    numbers = keys.get("layers_to_transform", [], int | list)
    if numbers != [] and isinstance(targets, list):
        wanted = {str(number) for number in (numbers if isinstance(numbers, list) else [numbers])}
        chosen = [module for module in chosen if module in targets or wanted & set(module.split("."))]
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


def _tensors(hub: HubFiles) -> dict[str, FileTensor]:
    """Those for the text model, by their names in it."""
    if (path := hub.find(WEIGHTS_FILE)) is None:
        remedy = "An adapter_model.bin is a pickle, and is not read: `save_pretrained` in peft converts it."
        raise hub.missing(WEIGHTS_FILE, remedy)
    tensors = {name.removeprefix(_PREFIX): tensor for name, tensor in list_tensors(path).items()}
    return {name: tensor for name, tensor in tensors.items() if huggingface.text_name(name)}


def _read_factors(
    hub: HubFiles, sites: Mapping[str, Site], ranks: Mapping[str, int], is_dora: bool
) -> dict[str, list[np.ndarray]]:
    stored, wanted = {name: x for name, x in _tensors(hub).items() if ".lora_" in name}, dict[str, tuple[int, ...]]()
    for module, site in sites.items():
        a, b, magnitude = _tensor_names(module)
        wanted |= {a: (ranks[module], site.inputs), b: (site.outputs, ranks[module])}
        wanted |= {magnitude: (site.outputs,)} if is_dora else {}
    if problems := shape_differences(stored, wanted):
        raise UserError(
            f"the tensors of {hub.source} are not those of LoRA on the blocks of its base:{summarise(problems)}\n"
            "Check the base. For an adapter on an embedding or the head, import the result of `merge_and_unload`."
        )
    return {m: [stored[name].read().astype(np.float32) for name in _tensor_names(m)[:2]] for m in sites}


def _patterns(chosen: set[str], layers: set[str]) -> tuple[str, ...]:
    """`lora.layers` for exactly `chosen`, with a star wherever one will do."""
    if chosen == layers:
        return ("*",)
    starred = {layer: re.sub(r"\.\d+\.", ".*.", layer) for layer in layers}
    partly_chosen = {starred[layer] for layer in layers - chosen}
    return tuple(sorted({layer if starred[layer] in partly_chosen else starred[layer] for layer in chosen}))


def export(loaded: LoadedModel, out: Path) -> float:
    if loaded.adapter is None:
        raise UserError(
            f"{loaded.name} has no LoRA adapter: it was trained without one, or is a bundle in which it was merged. "
            "Export a run that was fine-tuned with -gin 'lora.rank = 16', or use another -format."
        )
    family, _ = huggingface.family_of(loaded, "peft")
    named = _named_base(loaded.origin)
    origin = named or Origin(BASE_FOLDER)
    lora, adapters, sites = loaded.adapter.config, loaded.adapter.weights, _sites(family, loaded.model, origin.body)
    adapted = {module: site for module, site in sites.items() if f"{site.layer}.lora_a" in adapters}
    tensors: dict[str, np.ndarray] = {}
    for module, site in adapted.items():
        factors = adapters[f"{site.layer}.lora_a"], adapters[f"{site.layer}.lora_b"][:, site.columns]
        tensors |= {
            _PREFIX + n: np.ascontiguousarray(f.T) for n, f in zip(_tensor_names(module), factors, strict=False)
        }
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": origin.name,
        "revision": origin.revision,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": sorted(adapted) if origin.body else _endings(adapted, sites),  # Vision has a q_proj too.
        "fan_in_fan_out": not family.names.transposes,
        "bias": "none",
        "inference_mode": True,
    }
    base = _with_adapter(loaded, lora, {name: -w if name.endswith("lora_b") else w for name, w in adapters.items()})
    with folder.replacing(out, "peft") as draft:
        weights = safetensors.numpy.save(tensors, metadata={"format": "pt"})
        folder.write_files(draft, {CONFIG_FILE: to_json(config), WEIGHTS_FILE: weights})
        folder.write_files(draft, hub_tokenizer(loaded.template, loaded.model.max_len))
        folder.write_files(draft, huggingface.generation_config(loaded.template))
        if not named:
            logger.info(f"The adapter's base is not a Hugging Face model, so it goes in {out / BASE_FOLDER}.")
            huggingface.write(base, draft / BASE_FOLDER)
        is_folder = named and not named.revision
        folder.write_record(draft, "peft", loaded, base_checksum=_checksum(loaded.weights) if is_folder else None)
        return checking.require_same_model(_with_adapter(base, *_read_adapter(HubFiles(str(draft)), sites)), loaded)


def _named_base(origin: Origin | None) -> Origin | None:
    """A Hub id, or a folder's name without its path. None if the export must bring its base along."""
    if origin is None or origin.revision:
        return origin
    path = Path(origin.name)
    is_gone = path.is_absolute() and not (path / huggingface.CONFIG_FILE).is_file()
    return None if is_gone else origin.public()


def _with_adapter(loaded: LoadedModel, lora: LoRAConfig, adapters: Mapping[str, Any]) -> LoadedModel:
    weights = AdaptedModel(loaded.model, lora).merged({**loaded.weights, **adapters})
    return dataclasses.replace(loaded, weights=weights, adapter=None)


def _endings(adapted: Collection[str], modules: Collection[str]) -> list[str]:
    """The shortest endings of names that choose exactly the adapted modules."""
    for words in (1, 2):
        endings = sorted({".".join(module.split(".")[-words:]) for module in adapted})
        if {module for module in modules if _is_chosen(module, endings)} == set(adapted):
            return endings
    return sorted(adapted)


def _sites(family: Family, model: LanguageModel, body: str | None) -> dict[str, Site]:
    """By the name of their module. `body` holds the layers, if not the family's usual module."""
    sites, specs = {}, model.specs()
    names = dataclasses.replace(family.names, block=body + ".layers.{}") if body else family.names
    for tensor in layout(names, specs, model.vocab_size):
        if specs[tensor.weight].role == "matrix":
            layer, (inputs, outputs) = tensor.weight.removesuffix(".kernel"), specs[tensor.weight].shape
            columns, outputs = (tensor.rows, tensor.shape[0]) if tensor.transposed else (slice(None), outputs)
            own = (f"{layer}.{tensor.part}", slice(None)) if tensor.part and model.config.adapts_parts(layer) else None
            sites[tensor.module] = Site(*own or (layer, columns), inputs, outputs, tensor.weight, columns)
    return sites


def _tensor_names(module: str) -> tuple[str, str, str]:
    """A is [rank, in] and B is [out, rank], in GPT-2 too. Only DoRA has the third."""
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight", f"{module}.lora_magnitude_vector"


def _is_chosen(module: str, choice: str | list[str]) -> bool:
    """One string is a regular expression; a list holds the endings of names."""
    if isinstance(choice, str):
        return choice == "all-linear" or re.fullmatch(choice, module) is not None
    return any(module == ending or module.endswith(f".{ending}") for ending in choice)
