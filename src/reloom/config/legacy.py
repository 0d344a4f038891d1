"""Reads gin files from older Trax projects as they are."""

import dataclasses

from reloom.config.statements import Binding, Config, Reference, bound
from reloom.console import warn

_MOVED_MODULES = {"trax.supervised.inputs": "trax.data.inputs", "trax.inputs": "trax.data.inputs"}
_RENAMED_SELECTORS = {"MultifactorSchedule": "multifactor"}
_RENAMED_PARAMETERS = {"axial_pos_shape": "pos_axial_shape", "d_axial_pos_embs": "pos_d_axial_embs"}
_TRAIN = {
    "model": ("model",),
    "optimizer": ("optimizer",),
    "lr_schedule_fn": ("schedule",),
    "steps": ("steps",),
    "eval_frequency": ("eval_every", "checkpoint_every"),
    "random_seed": ("seed",),
}
_STOCK_MODELS = ("ReformerLM", "TransformerLM")


def _last_name(selector: str) -> str:
    return selector.rpartition(".")[2]


def _translate(binding: Binding) -> list[Binding]:
    name, parameter = _last_name(binding.selector), binding.parameter

    def moved(selector: str, parameter: str) -> Binding:
        return dataclasses.replace(binding, selector=selector, parameter=parameter)

    if name == "train" and parameter in _TRAIN:
        return [] if binding.value is None else [moved("run", new) for new in _TRAIN[parameter]]
    if parameter in _RENAMED_PARAMETERS:
        warn(f"{binding.where}: Trax now calls {parameter} {_RENAMED_PARAMETERS[parameter]}; using that.")
        return [moved(binding.selector, _RENAMED_PARAMETERS[parameter])]
    # These sizes are set once, so that flags, data and model cannot disagree.
    if name in _STOCK_MODELS and parameter == "vocab_size":
        return [moved("tokenizer", "vocab_size")]
    if name in _STOCK_MODELS and parameter == "max_len":
        return [moved("data", "max_length")]
    if name in _STOCK_MODELS and parameter == "mode":  # Both modes are built, each when it is needed.
        return []
    return [moved(_RENAMED_SELECTORS.get(name, binding.selector), parameter)]


def _implied(config: Config, is_trainer_file: bool) -> Config:
    """What such a file leaves unsaid."""
    names = {_last_name(binding.selector) for binding in config.bindings}
    implied: dict[str, object] = {}
    if is_trainer_file:
        optimizer = "Adam" if "Adam" in names and "Adafactor" not in names else "Adafactor"
        implied |= {
            "run.optimizer": Reference(f"trax.optimizers.{optimizer}"),
            "run.schedule": Reference("multifactor"),
            "run.clip_norm": None,
        }
    for binding in config.bindings:
        if binding.parameter == "pos_axial_shape" and binding.value:  # Alone, Trax would silently ignore it.
            implied[f"{binding.selector}.pos_type"] = "axial"
    return bound(implied, "the defaults for Trax's own gin files")


def modernise(config: Config) -> Config:
    imports = tuple(dataclasses.replace(i, module=_MOVED_MODULES.get(i.module, i.module)) for i in config.imports)
    is_trainer_file = any(_last_name(b.selector) == "train" and b.parameter == "model" for b in config.bindings)
    translated = Config(imports, tuple(new for binding in config.bindings for new in _translate(binding)))
    return _implied(translated, is_trainer_file) + translated
