"""Exports one GGUF file, for llama.cpp, and a Modelfile, for Ollama."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType

from reloom.config.model import ModelConfig
from reloom.convert.tensors import EMBEDDING, HEAD
from reloom.convert.traits import NoFamilyError, classify
from reloom.data.template import Template
from reloom.errors import UserError
from reloom.export import checking, folder
from reloom.export.llama_cpp import tensors
from reloom.export.llama_cpp.architectures import ARCHITECTURES, Architecture, model_keys
from reloom.export.llama_cpp.chat_template import adds_start, chat_template
from reloom.export.llama_cpp.modelfile import modelfile
from reloom.export.llama_cpp.tensors import Tensor
from reloom.export.llama_cpp.vocabulary import NoVocabularyError, Vocabulary, vocabulary_of
from reloom.generation.settings import Sampling
from reloom.store.loading import LoadedModel

logger = logging.getLogger(__name__)

MODEL_FILE = "model.gguf"
_END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
# The furthest that each type may move a value, as a share of the tensor's largest.
_ROUNDING = {Type.F32: 0.0, Type.F16: 2**-10, Type.Q8_0: 1 / 127, Type.Q4_0: 1 / 7}
_SMALLEST_STEP = 2**-17  # A block's scale is a float16, which is coarse near zero.
_OLLAMA_WINDOW = 8192  # Ollama reserves its whole cache at once: gigabytes, for the longest windows.
# llama.cpp's own order has the temperature last, after top-p and min-p.
_SAMPLERS = "penalties;dry;top_n_sigma;temperature;top_k;typ_p;top_p;min_p;xtc"
_VALUE_TYPES = {bool: GGUFValueType.BOOL, int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32}


class NoGGUFError(UserError):
    def __init__(self, name: str, reason: str) -> None:
        self.reason = reason
        super().__init__(
            f"llama.cpp cannot compute this {name} exactly: it {reason}. Train with -config llama, which exports as "
            "gguf, or use -format bundle, stablehlo or savedmodel."
        )


def describe(config: ModelConfig, template: Template) -> tuple[Architecture, dict[str, Any], Vocabulary]:
    """Refuses a model that has no GGUF form. It needs no weights."""
    try:
        return *classify(config, ARCHITECTURES), vocabulary_of(template.tokenizer)
    except (NoFamilyError, NoVocabularyError) as reason:
        raise NoGGUFError(config.name, str(reason)) from None


def export(loaded: LoadedModel, out: Path, quantize: str) -> float:
    template, specs = loaded.template, loaded.model.specs()
    architecture, settings, vocabulary = describe(loaded.model.config, template)
    prompt = checking.probe(loaded).ids
    expected = checking.require_finite(checking.full_pass(loaded, prompt))
    layout = list(tensors.layout(architecture, settings, specs))
    types = _tensor_types(layout, loaded, Type[quantize.upper()])
    sampling = _sampling(template, settings["max_len"])
    if architecture.name == "qwen3" and vocabulary.keys["model"] != "gpt2":
        logger.warning("Ollama misreads a qwen3 with this tokenizer. Run it in llama.cpp, or train with -config llama.")
    keys = {
        "general.file_type": gguf.LlamaFileType[f"{'ALL' if quantize == 'f32' else 'MOSTLY'}_{quantize.upper()}"].value,
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **{f"general.sampling.{name}": sampling[name] for name in ("top_k", "top_p", "min_p")},
        "general.sampling.temp": sampling["temperature"],
        "general.sampling.penalty_repeat": sampling["repeat_penalty"],
        "general.sampling.penalty_last_n": sampling["repeat_last_n"],
        "general.sampling.sequence": _SAMPLERS,
        **model_keys(architecture, settings),
        **_tokenizer_keys(template, vocabulary),
        "tokenizer.chat_template": chat_template(template, vocabulary),
    }
    window = min(settings["max_len"], _OLLAMA_WINDOW)
    ollama = modelfile(MODEL_FILE, template, vocabulary, {"num_ctx": window, **sampling})
    with folder.replacing(out, "gguf") as draft:
        with contextlib.closing(gguf.GGUFWriter(draft / MODEL_FILE, architecture.name)) as writer:
            _add_keys(writer, keys)
            _write_tensors(writer, layout, types, tensors.constants(settings), loaded)
        folder.write_files(draft, {"Modelfile": ollama.encode()})
        folder.write_record(draft, "gguf", loaded, architecture=architecture.name, quantize=quantize)
        logits = checking.full_pass(_reloaded(draft / MODEL_FILE, layout, loaded), prompt)
        if quantize == "f32":
            return checking.require_same_logits(logits, expected)
        return float(np.abs(logits - expected).max())


def _sampling(template: Template, window: int) -> dict[str, Any]:
    """The model's defaults, under Ollama's names. Both programs have others of their own."""
    ours = Sampling.of(template.sampling)
    shares = {"temperature": ours.temperature, "top_p": ours.top_p, "repeat_penalty": ours.repetition_penalty}
    counts = {"top_k": max(ours.top_k, 0), "repeat_last_n": window}
    return {**counts, "min_p": float(ours.min_p), **{name: float(share) for name, share in shares.items()}}


def _tokenizer_keys(template: Template, vocabulary: Vocabulary) -> dict[str, Any]:
    special, ends = template.tokenizer.special, template.end_ids
    if lost := [vocabulary.tokens[end] for end in ends[len(_END_KEYS) :]]:
        logger.warning(f"a GGUF file holds {len(_END_KEYS)} end tokens, so llama.cpp may not stop at {lost}.")
    keys = {
        "tokens": vocabulary.tokens,
        "token_type": list(map(int, vocabulary.types)),
        **vocabulary.keys,
        "bos_token_id": special.start,
        "padding_token_id": special.pad,
        **dict(zip(_END_KEYS, ends, strict=False)),
        "add_bos_token": adds_start(template),
        "add_eos_token": False,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _add_keys(writer: gguf.GGUFWriter, keys: Mapping[str, Any]) -> None:
    for key, value in keys.items():
        writer.add_key_value(key, value, _VALUE_TYPES.get(type(value)) or GGUFValueType.get_type(value))


def _tensor_types(layout: Sequence[Tensor], loaded: LoadedModel, wanted: Type) -> list[Type]:
    specs, types, misfits = loaded.model.specs(), [], set()
    block = gguf.GGML_QUANT_SIZES[wanted][0]
    for tensor in layout:
        shape = tensor.shape(specs)
        if len(shape) == 1 or tensor.weight == tensors.POSITIONS:
            types.append(Type.F32)
        elif shape[1] % block:
            types.append(Type.F16)
            misfits.add(shape[1])
        else:  # Four bits cost the most in the head, which is often the embedding too.
            types.append(Type.Q8_0 if wanted == Type.Q4_0 and tensor.weight in (EMBEDDING, HEAD) else wanted)
    if misfits:
        widths = " or ".join(map(str, sorted(misfits)))
        logger.info(
            f"Matrices of {widths} inputs are stored as f16: {wanted.name.lower()} needs a multiple of {block}."
        )
    return types


def _write_tensors(
    writer: gguf.GGUFWriter,
    layout: Sequence[Tensor],
    types: Sequence[Type],
    constants: Mapping[str, np.ndarray],
    loaded: LoadedModel,
) -> None:
    """One at a time, after the table of them all."""
    specs = loaded.model.specs()
    for name, values in constants.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    for tensor, kind in zip(layout, types, strict=True):
        size = int(np.prod(gguf.quant_shape_to_byte_shape(tensor.shape(specs), kind)))
        writer.add_tensor_info(tensor.name, tensor.shape(specs), np.dtype(np.float32), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    try:
        for values in constants.values():
            writer.write_tensor_data(values)
        for tensor, kind in zip(layout, types, strict=True):
            writer.write_tensor_data(gguf.quantize(tensor.read(loaded.weights), kind))
    except OSError as error:  # NumPy reports a short write without its cause.
        raise error if error.errno else folder.disk_full(Path(str(writer.path))) from None


def _reloaded(path: Path, layout: Sequence[Tensor], loaded: LoadedModel) -> LoadedModel:
    """The model with the file's weights, each of which must be the checkpoint's to within its type's rounding."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    weights: dict[str, Any] = {name: np.zeros(spec.shape, np.float32) for name, spec in loaded.model.specs().items()}
    for tensor in layout:
        kind, expected = stored[tensor.name].tensor_type, tensor.read(loaded.weights)
        values = gguf.dequantize(stored[tensor.name].data, kind)
        if not np.abs(values - expected).max() <= _ROUNDING[kind] * np.abs(expected).max() + _SMALLEST_STEP:
            raise checking.mismatch(f"the tensor {tensor.name} differs")
        tensor.restore(weights, values)
    return dataclasses.replace(loaded, weights=weights)
