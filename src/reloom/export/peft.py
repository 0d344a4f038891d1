"""Exports a model's LoRA adapter as a folder that `peft` loads."""

import dataclasses
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from reloom.config.options import LoRAConfig
from reloom.convert import peft_layout
from reloom.convert.from_peft import read_adapter
from reloom.convert.hub_files import HubFiles
from reloom.convert.peft_layout import BASE_FOLDER, CONFIG_FILE, WEIGHTS_FILE
from reloom.errors import UserError
from reloom.export import checking, folder, huggingface
from reloom.export.hub_tokenizer import tokenizer_files
from reloom.models.lora import AdaptedModel
from reloom.store.files import to_json
from reloom.store.loading import LoadedModel
from reloom.store.stored import Origin

logger = logging.getLogger(__name__)


def export(loaded: LoadedModel, out: Path) -> float:
    if loaded.adapter is None:
        raise UserError(
            f"{loaded.name} has no LoRA adapter: it was trained without one, or is a bundle in which it was merged. "
            "Export a run that was fine-tuned with -gin 'lora.rank = 16', or use another -format."
        )
    family, _ = huggingface.family_of(loaded, "peft")
    lora, adapters, sites = loaded.adapter.config, loaded.adapter.weights, peft_layout.sites(family, loaded.model)
    adapted = {module: site for module, site in sites.items() if f"{site.layer}.lora_a" in adapters}
    tensors: dict[str, np.ndarray] = {}
    for module, site in adapted.items():
        factors = adapters[f"{site.layer}.lora_a"], adapters[f"{site.layer}.lora_b"][:, site.columns]
        tensors |= dict(
            zip(peft_layout.tensor_names(module), (np.ascontiguousarray(f.T) for f in factors), strict=True)
        )
    published = _published_base(loaded)
    origin = published or Origin(str(out / BASE_FOLDER), None)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": origin.name,
        "revision": origin.revision,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": _endings(adapted, sites),
        "fan_in_fan_out": not family.transposes,
        "bias": "none",
        "inference_mode": True,
    }
    base = _with_adapter(loaded, lora, {name: -w if name.endswith("lora_b") else w for name, w in adapters.items()})
    with folder.replacing(out, "peft") as draft:
        weights = safetensors.numpy.save(tensors, metadata={"format": "pt"})
        folder.write_files(draft, {CONFIG_FILE: to_json(config), WEIGHTS_FILE: weights})
        folder.write_files(draft, tokenizer_files(loaded.template, loaded.model.max_len))
        if not published:
            logger.info(f"The adapter's base is not a Hugging Face model, so it goes in {origin.name}.")
            huggingface.write(base, draft / BASE_FOLDER)
        folder.write_record(draft, "peft", loaded)
        return checking.require_same_model(_with_adapter(base, *read_adapter(HubFiles(str(draft)), sites)), loaded)


def _published_base(loaded: LoadedModel) -> Origin | None:
    origin = loaded.origin
    return origin if origin and (origin.revision or Path(origin.name, "config.json").is_file()) else None


def _with_adapter(loaded: LoadedModel, lora: LoRAConfig, adapters: Mapping[str, Any]) -> LoadedModel:
    weights = AdaptedModel(loaded.model, lora).merged({**loaded.weights, **adapters})
    return dataclasses.replace(loaded, weights=weights, adapter=None)


def _endings(adapted: Collection[str], modules: Collection[str]) -> list[str]:
    """The shortest endings of names that choose exactly the adapted modules."""
    for words in (1, 2):
        endings = sorted({".".join(module.split(".")[-words:]) for module in adapted})
        if {module for module in modules if peft_layout.is_chosen(module, endings)} == set(adapted):
            return endings
    return sorted(adapted)
