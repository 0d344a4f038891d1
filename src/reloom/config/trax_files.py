"""Reads gin files from older Trax projects as they are."""

import dataclasses
import logging
import math

from reloom.config.statements import Binding, Config, Reference, bound, map_references
from reloom.data.options import FIXED_PIECES
from reloom.errors import UserError

logger = logging.getLogger(__name__)

_MOVED_MODULES = {
    "trax.inputs": "trax.data.inputs",
    "trax.supervised.inputs": "trax.data.inputs",
    "trax.supervised.tf_inputs": "trax.data.tf_inputs",
    "trax.learning_rate": "trax.supervised.lr_schedules",
    "trax.lr_schedules": "trax.supervised.lr_schedules",
}
_RENAMED_SELECTORS = {"MultifactorSchedule": "multifactor"}
_RENAMED_PARAMETERS = {"axial_pos_shape": "pos_axial_shape", "d_axial_pos_embs": "pos_d_axial_embs"}
_TRAIN = {
    "model": ("model",),
    "optimizer": ("optimizer",),
    "lr_schedule": ("schedule",),
    "lr_schedule_fn": ("schedule",),
    "steps": ("steps",),
    "eval_frequency": ("eval_every", "checkpoint_every"),
    "random_seed": ("seed",),
}
_STOCK_MODELS = ("ReformerLM", "TransformerLM")
_PIPELINE = ("batch_fn", "batch_fun", "batcher", "data_streams", "inputs", "shuffle_and_batch_data")
_MULTIFACTOR_WARMUP = 400  # Trax's default, which run.warmup_steps would otherwise replace.


def _last_name(selector: str) -> str:
    return selector.rpartition(".")[2]


def _is_trainer_file(config: Config) -> bool:
    return any(_last_name(b.selector) == "train" and b.parameter == "model" for b in config.bindings)


def _renamed(reference: Reference) -> Reference:
    return dataclasses.replace(reference, name=_RENAMED_SELECTORS.get(_last_name(reference.name), reference.name))


def _translate(binding: Binding, keeps_max_len: bool) -> list[Binding]:
    name, parameter = _last_name(binding.selector), binding.parameter
    value = map_references(binding.value, _renamed)

    def moved(selector: str, parameter: str) -> Binding:
        return dataclasses.replace(binding, selector=selector, parameter=parameter, value=value)

    if name == "train" and parameter in _TRAIN:
        return [] if binding.value is None else [moved("run", new) for new in _TRAIN[parameter]]
    if parameter == "axial_pos_shape" and value and isinstance(value, str):  # Such as 'fixed-base'.
        logger.warning(f"{binding.where}: Trax now takes {value!r} as pos_type, not {parameter}; using that.")
        return [moved(binding.selector, "pos_type")]
    if parameter in _RENAMED_PARAMETERS:
        logger.warning(f"{binding.where}: Trax now calls {parameter} {_RENAMED_PARAMETERS[parameter]}; using that.")
        return [moved(binding.selector, _RENAMED_PARAMETERS[parameter])]
    # These sizes are set once, so that flags, data and model cannot disagree.
    if name in _STOCK_MODELS and parameter == "vocab_size":
        return [moved("tokenizer", "vocab_size")]
    if name in _STOCK_MODELS and parameter == "max_len" and not keeps_max_len:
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
        schedule = config.values_of("run").get("schedule", implied["run.schedule"])
        if _last_name(str(schedule).removeprefix("@")) == "multifactor" and not any(
            binding.parameter == "warmup_steps" for binding in config.bindings
        ):
            implied["multifactor.warmup_steps"] = _MULTIFACTOR_WARMUP
    for binding in config.bindings:
        if binding.parameter == "pos_axial_shape" and binding.value:  # Alone, Trax would silently ignore it.
            implied[f"{binding.selector}.pos_type"] = "axial"
        if binding.parameter == "max_len" and _last_name(binding.selector) in _STOCK_MODELS:
            implied["data.max_length"] = binding.value
    return bound(implied, "the defaults for Trax's own gin files", "default")


def modernise(config: Config) -> Config:
    imports = tuple(dataclasses.replace(i, module=_MOVED_MODULES.get(i.module, i.module)) for i in config.imports)
    # A trained position table keeps its size, however short the new sequences are.
    fine_tunes = config.values_of("run").get("init_from") is not None
    translated = Config(imports, tuple(new for binding in config.bindings for new in _translate(binding, fine_tunes)))
    return _implied(translated, _is_trainer_file(config)) + translated


def _axial_shape(config: Config) -> Binding | None:
    """That of a stock model which obeys it."""
    last = {(_last_name(b.selector), b.parameter): b for b in config.bindings}
    name = _last_name(str(config.values_of("run").get("model")).removeprefix("@"))
    shape, kind = last.get((name, "pos_axial_shape")), last.get((name, "pos_type"))
    if not (shape and kind and kind.value == "axial" and isinstance(shape.value, list | tuple)):
        return None
    return shape if shape.value and all(isinstance(size, int) for size in shape.value) else None


def axial_length(config: Config) -> Config:
    """Trax's axial positions fit one length only."""
    shape = _axial_shape(config)
    if shape is None:
        return Config()
    length = dataclasses.replace(shape, scope="", selector="data", parameter="max_length", value=math.prod(shape.value))
    return Config(bindings=(length,))


def require_axial_length(config: Config, length: int) -> None:
    if (shape := _axial_shape(config)) and (needed := math.prod(shape.value)) != length:
        raise UserError(
            f"{shape.where}: Trax's axial shape {shape.value} needs sequences of exactly {needed} tokens, not "
            f"{length}. Give -max_length {needed}, or for a new model set {shape.key} to sizes "
            f"whose product is {length}."
        )


def _belongs_to_trax_trainer(binding: Binding) -> bool:
    name = _last_name(binding.selector)
    if name == "train":
        return binding.parameter not in _TRAIN
    return name in _PIPELINE or name.endswith(("_preprocess", "_inputs"))


def _with_room_for_bytes(binding: Binding) -> Binding:
    """Trax's byte-level models have 256 to 258 ids."""
    is_vocab_size = _last_name(binding.selector) in _STOCK_MODELS and binding.parameter == "vocab_size"
    if not (is_vocab_size and isinstance(binding.value, int) and binding.value < FIXED_PIECES):
        return binding
    logger.warning(
        f"{binding.where}: raised {binding.key} from {binding.value} to {FIXED_PIECES}, the smallest vocabulary."
    )
    return dataclasses.replace(binding, value=FIXED_PIECES)


def for_training(config: Config) -> Config:
    """Also drops what Trax's own trainer read, unchecked: much of it is gone from today's Trax."""
    if _is_trainer_file(config) and (dropped := config.where(_belongs_to_trax_trainer).bindings):
        logger.warning(
            f"{dropped[0].where} and on: ignored {', '.join(dict.fromkeys(b.key for b in dropped))}. "
            "Give the data with -train and the batch with -batch_size."
        )
        config = config.where(lambda binding: not _belongs_to_trax_trainer(binding))
    config = modernise(Config(config.imports, tuple(map(_with_room_for_bytes, config.bindings))))
    return axial_length(config) + config
