"""Which formats a model can take, and the hand-over to one of them."""

import dataclasses
import importlib
import logging
import os
from typing import Any

import jax

from reloom.checks import require_choice
from reloom.config.model import ModelConfig
from reloom.data.notes import ticking
from reloom.data.templates import Template
from reloom.deferred import MOST_READ_AT_ONCE, Deferred
from reloom.errors import UserError
from reloom.formats import DEFAULT_QUANTIZATION, FORMATS, QUANTIZATIONS, folder
from reloom.formats.vocabulary import gguf_vocabulary, without_paths
from reloom.layers.rounding import bytes_of, hold
from reloom.models.families import GGUF_ARCHITECTURES, HUB_FAMILIES
from reloom.models.families.matching import MisfitError, classify, classify_for_gguf
from reloom.store import files
from reloom.store.loading import LoadedModel, open_model, with_max_length
from reloom.store.stored import require_room_for_weights

logger = logging.getLogger(__name__)

DEFAULT_PARENT = "export/out"
_COMPILED = ("stablehlo", "savedmodel")  # Their programs allocate a whole window, however short the text.
_COMPILED_WINDOW = 1024


def describe_formats(config: ModelConfig, template: Template) -> str:
    """One line. It says why only of GGUF, whose reason is nearly always Hugging Face's too."""
    absent, note = set() if config.lora else {"peft"}, ""
    try:
        classify(config, HUB_FAMILIES)
    except MisfitError:
        absent |= {"huggingface", "peft"}
    try:
        classify_for_gguf(config, GGUF_ARCHITECTURES)
        gguf_vocabulary(template)
    except MisfitError as reason:
        absent.add("gguf")
        note = f". Not gguf, for llama.cpp: the model {reason}. Preset llama exports to it."
    return ", ".join(form for form in FORMATS if form not in absent) + note


def export_model(
    directory: str,
    form: str = "bundle",
    out: str | None = None,
    checkpoint: str = "best",
    trust_code: bool = False,
    quantize: str | None = None,
    max_length: int | None = None,
) -> dict[str, Any]:
    """Exports a run or a bundle. A bad `out` is refused before any weight is read."""
    source = files.locate(directory)
    place = files.locate(f"{DEFAULT_PARENT}/{source.name}-{form}" if out is None else out)
    if _absolute(place) == _absolute(source):
        raise UserError(f"-out is {place}, the folder being exported. Give it another.")
    if max_length is not None and form not in _COMPILED:
        raise UserError(f"-max_length is for the formats {' and '.join(_COMPILED)}. Choose one, or leave it out.")
    _options(form, quantize)
    _target(place, form)
    return export_loaded(load_for_export(directory, checkpoint, trust_code, form), place, form, quantize, max_length)


def load_for_export(directory: str, checkpoint: str | int, trust_code: bool, form: str) -> LoadedModel:
    """In float32. A large model is never held whole, unless it is to be compiled."""
    loaded = open_model(directory, checkpoint, trust_code)
    specs = loaded.model.specs()
    size = bytes_of(loaded.model.weight_shapes())
    if form in _COMPILED or size <= MOST_READ_AT_ONCE:
        if jax.default_backend() == "cpu":
            require_room_for_weights(size)
        weights = {name: hold(loaded.weights[name], spec, "float32") for name, spec in specs.items()}
    else:
        weights = {name: Deferred.of(loaded.weights[name], spec.dtype) for name, spec in specs.items()}
    return dataclasses.replace(loaded, weights=weights)


def export_loaded(
    loaded: LoadedModel,
    out: str | os.PathLike[str],
    form: str = "bundle",
    quantize: str | None = None,
    max_length: int | None = None,
) -> dict[str, Any]:
    options, target = _options(form, quantize), _target(out, form)
    window = ""
    if form in _COMPILED:
        longest = max(loaded.settings.by_key()["data.max_length"], _COMPILED_WINDOW)
        loaded = with_max_length(loaded, min(loaded.model.max_len, longest) if max_length is None else max_length)
        window = f", with a window of {loaded.model.max_len:,} tokens (-max_length)"
    logger.info(f"Exporting step {loaded.step} of {loaded.name} ({loaded.model.name}) as {form}{window}.")
    with ticking("Exporting"):
        exporter = importlib.import_module(f"reloom.formats.{form}")  # On demand: some need TensorFlow or gguf.
        public = dataclasses.replace(loaded, template=without_paths(loaded.template))
        difference = exporter.export(public, target, **options)
    return {"format": form, "out": str(target), "step": loaded.step, "largest_logit_difference": difference, **options}


def _options(form: str, quantize: str | None) -> dict[str, str]:
    if form == "gguf":
        quantize = DEFAULT_QUANTIZATION if quantize is None else quantize
        require_choice("quantize", quantize, QUANTIZATIONS)
        return {"quantize": quantize}
    if quantize is not None:
        raise UserError("-quantize is for the format gguf. Choose that format, or leave it out.")
    return {}


def _target(out: str | os.PathLike[str], form: str) -> Any:
    require_choice("format", form, FORMATS)
    if form == "bundle" and files.is_remote(files.locate(out)):
        return files.locate(out)
    target = folder.local_folder(out)
    if form == "savedmodel":
        return folder.next_version(target)
    folder.require_replaceable(target, form)
    return target


def _absolute(path: Any) -> str:
    return str(path if files.is_remote(path) else path.resolve())
