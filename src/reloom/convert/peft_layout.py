"""What PEFT calls an adapter's files and tensors, and which modules its config chooses."""

import re
from typing import NamedTuple

from reloom.convert import tensors
from reloom.convert.families import Family
from reloom.models.language_model import LanguageModel

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
BASE_FOLDER = "base"  # Where Reloom's export puts a base that is published nowhere.


class Site(NamedTuple):
    """Where one of their linear modules lies among our adapters."""

    layer: str  # The name before `.lora_a` and `.lora_b`.
    columns: slice  # Of `lora_b`: several modules share an adapter that spans a fused kernel.
    inputs: int
    outputs: int


def sites(family: Family, model: LanguageModel) -> dict[str, Site]:
    """By the name of their module."""
    found, specs = {}, model.specs()
    for kernel, spec in specs.items():
        if spec.role == "matrix":
            layer, (inputs, outputs) = kernel.removesuffix(".kernel"), spec.shape
            for module in tensors.modules(family, specs, layer):
                size = inputs, len(range(outputs)[module.columns])
                if module.part and model.config.separate_projections:
                    found[module.name] = Site(f"{layer}.{module.part}", slice(None), *size)
                else:
                    found[module.name] = Site(layer, module.columns, *size)
    return found


def tensor_names(module: str) -> tuple[str, str]:
    """A is [rank, in] and B is [out, rank], in GPT-2 too."""
    return f"base_model.model.{module}.lora_A.weight", f"base_model.model.{module}.lora_B.weight"


def is_chosen(module: str, choice: str | list[str]) -> bool:
    """One string is a regular expression; a list holds the endings of names."""
    if isinstance(choice, str):
        return choice == "all-linear" or re.fullmatch(choice, module) is not None
    return any(module == ending or module.endswith(f".{ending}") for ending in choice)
