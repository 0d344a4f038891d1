"""One GGUF file, for llama.cpp, and a Modelfile, for Ollama."""

import contextlib
import dataclasses
import functools
import json
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType

from reloom.config.model import ModelConfig
from reloom.config.options import RopeScaling
from reloom.data.examples import Message
from reloom.data.templates import Template
from reloom.data.templates.base import jinja_history
from reloom.data.templates.chat import ChatTemplate
from reloom.data.templates.forms import jinja_text
from reloom.data.templates.sandbox import TemplateError, render
from reloom.deferred import Deferred
from reloom.errors import UserError
from reloom.formats import checking, folder
from reloom.formats.tensors import EMBEDDING, HEAD, Tensor, layout
from reloom.formats.vocabulary import GGUF_END_KEYS, Vocabulary, gguf_vocabulary
from reloom.generation.settings import Sampling
from reloom.layers.positions import rotary_frequencies
from reloom.layers.specs import Specs
from reloom.models.families import GGUF_ARCHITECTURES
from reloom.models.families.family import Architecture, Parameters
from reloom.models.families.matching import MisfitError, classify_for_gguf
from reloom.store.loading import LoadedModel

logger = logging.getLogger(__name__)

MODEL_FILE = "model.gguf"
# The furthest that each type may move a value, as a share of the tensor's largest.
_ROUNDING = {Type.F32: 0.0, Type.F16: 2**-10, Type.Q8_0: 1 / 127, Type.Q4_0: 1 / 7}
_SMALLEST_STEP = 2**-17  # A block's scale is a float16, which is coarse near zero.
_OLLAMA_WINDOW = 8192  # Ollama reserves its whole cache at once: gigabytes, for the longest windows.
# llama.cpp's own order has the temperature last, after top-p and min-p.
_SAMPLERS = "penalties;dry;top_n_sigma;temperature;top_k;typ_p;top_p;min_p;xtc"
_VALUE_TYPES = {bool: GGUFValueType.BOOL, int: GGUFValueType.UINT32, float: GGUFValueType.FLOAT32}

_DATE = "26 Jul 2024"  # The day on which Reloom renders every template.
# llama.cpp learns how to parse an answer by rendering an empty one. If the markers vanish with its text, it takes them
# for part of every answer, and shows the end token.
_FILLING = (
    "{% if not add_generation_prompt and messages[-1]['role'] == 'assistant' and not messages[-1]['content'] %}"
    "{% set messages = messages[:-1] + [{'role': 'assistant', 'content': '.'}] %}{% endif %}"
)
_PLACE = "Reloom0turn0here"
_GO = (
    "{{ if %(listing)s.System }}%(before_system)s{{ .System }}%(after_system)s{{ else }}%(opening)s{{ end }}"
    "{{ range $i, $turn := .Messages }}{{ $left := len (slice $.Messages $i) }}{{ if %(is_kept)s }}"
    "{{ if eq .Role `user` }}{{ .Content }}{{ if gt $left 1 }}%(after_user)s{{ else }}%(asking)s{{ end }}%(result)s"
    "{{ else if eq .Role `assistant` }}{{ .Content }}%(calls)s{{ if gt $left 1 }}%(after_answer)s{{ end }}"
    "{{ end }}{{ end }}{{ end }}"
)
_GO_LISTING = (
    ".Tools }}{{ if .System }}%s{{ .System }}%s{{ else }}%s{{ end }}"
    r'{{ range $n, $tool := .Tools }}{{ if $n }}{{ "\n" }}{{ end }}{{ json $tool }}{{ end }}%s{{ else if '
)
_GO_CALLS = (
    r'{{ if .ToolCalls }}{{ if .Content }}{{ "\n" }}{{ end }}{{ range $n, $call := .ToolCalls }}'
    '{{ if $n }}\n{{ end }}<tool_call>\n{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}\n'
    "</tool_call>{{ end }}{{ end }}"
)
_GO_RESULT = "{{ else if eq .Role `tool` }}%s{{ .Content }}%s{{ if gt $left 1 }}%s{{ else }}%s{{ end }}"


def export(loaded: LoadedModel, out: Path, quantize: str) -> float:
    template = loaded.template
    architecture, parameters, vocabulary = describe(loaded.model.config, template)
    prompt = checking.probe(loaded).ids
    expected = checking.require_finite(checking.full_pass(loaded, prompt))
    tensors = list(_tensors(architecture, parameters, loaded.model.specs()))
    types = _tensor_types(tensors, Type[quantize.upper()])
    sampling = _sampling(template, parameters["max_len"])
    if parameters["max_len"] < loaded.model.config.max_len:
        logger.info(
            f"llama.cpp has no sliding window for this model, so its context is {parameters['max_len']:,} tokens."
        )
    keys = {
        "general.file_type": gguf.LlamaFileType[f"{'ALL' if quantize == 'f32' else 'MOSTLY'}_{quantize.upper()}"].value,
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **{f"general.sampling.{name}": sampling[name] for name in ("top_k", "top_p", "min_p")},
        "general.sampling.temp": sampling["temperature"],
        "general.sampling.penalty_repeat": sampling["repeat_penalty"],
        "general.sampling.penalty_last_n": sampling["repeat_last_n"],
        "general.sampling.sequence": _SAMPLERS,
        **({"general.name": vocabulary.model_name} if vocabulary.model_name else {}),
        **_model_keys(architecture, parameters),
        **_tokenizer_keys(template, vocabulary),
        "tokenizer.chat_template": _chat_template(template, vocabulary),
    }
    window = min(parameters["max_len"], _OLLAMA_WINDOW)
    ollama = {"Modelfile": modelfile(template, vocabulary, {"num_ctx": window, **sampling}).encode()}
    if (known := architecture.ollama_tokenizers) and vocabulary.keys.get("pre", "llama") not in known:
        logger.info(
            f"There is no Modelfile: Ollama would misread this tokenizer in a {architecture.name}. Use llama.cpp."
        )
        ollama = {}
    with folder.replacing(out, "gguf") as draft:
        with contextlib.closing(gguf.GGUFWriter(draft / MODEL_FILE, architecture.name)) as writer:
            _add_keys(writer, keys)
            _write_tensors(writer, tensors, types, _constants(parameters), loaded)
        folder.write_files(draft, ollama)
        folder.write_record(draft, "gguf", loaded, architecture=architecture.name, quantize=quantize)
        logits = checking.full_pass(_reloaded(draft / MODEL_FILE, tensors, loaded), prompt)
        if quantize == "f32":
            return checking.require_same_logits(logits, expected)
        return float(np.abs(logits - expected).max())


def describe(config: ModelConfig, template: Template) -> tuple[Architecture, Parameters, Vocabulary]:
    """Refuses a model that has no GGUF form. It needs no weights."""
    try:
        return *classify_for_gguf(config, GGUF_ARCHITECTURES), gguf_vocabulary(template)
    except MisfitError as reason:
        raise UserError(
            f"llama.cpp cannot compute this {config.name} exactly: it {reason}. Train with -config llama, which "
            "exports as gguf, or use -format bundle, stablehlo or savedmodel."
        ) from None


def _model_keys(architecture: Architecture, parameters: Parameters) -> dict[str, Any]:
    """Several of these keys would default silently."""
    epsilon = "layer_norm_rms_epsilon" if architecture.traits["block.norm"] == "rms" else "layer_norm_epsilon"
    keys = {
        "context_length": parameters["max_len"],
        "embedding_length": parameters["d_model"],
        "block_count": parameters["n_layers"],
        "feed_forward_length": parameters["d_ff"],
        "attention.head_count": parameters["n_heads"],
        "attention.head_count_kv": parameters["n_kv_heads"],
        "attention.key_length": parameters["d_head"],
        "attention.value_length": parameters["d_head"],
        f"attention.{epsilon}": float(parameters["norm_eps"]),
    }
    if architecture.traits["block.rotary"]:
        keys |= _rope_keys(parameters)
    if parameters["sliding_layers"]:
        keys |= {
            "attention.sliding_window": parameters["window"],
            "attention.sliding_window_pattern": parameters["sliding_period"],
            "rope.freq_base_swa": float(parameters["sliding_rope_base"]),
        }
    return {f"{architecture.name}.{key}": value for key, value in {**keys, **architecture.keys(parameters)}.items()}


def _rope_keys(parameters: Parameters) -> dict[str, Any]:
    keys = {"dimension_count": _rotated(parameters), "freq_base": float(parameters["rope_base"])}
    scaling = parameters["rope_scaling"] or {"kind": None}
    if scaling["kind"] in ("linear", "yarn"):
        keys |= {"scaling.type": scaling["kind"], "scaling.factor": float(scaling["factor"])}
    if scaling["kind"] in ("yarn", "longrope"):
        keys["scaling.original_context_length"] = int(scaling["original_max_len"])
    if scaling["kind"]:  # llama.cpp multiplies this by YaRN's usual factor.
        usual = 1 + 0.1 * math.log(max(scaling["factor"], 1)) * (scaling["kind"] == "yarn")
        keys["scaling.attn_factor"] = scaling["attention_factor"] / usual
    return {f"rope.{key}": value for key, value in keys.items()}


def _rotated(parameters: Parameters) -> int:
    return int(parameters["d_head"] * parameters["rotary_share"])


def _sampling(template: Template, window: int) -> dict[str, Any]:
    """The model's defaults, under Ollama's names. Both programs have others of their own."""
    ours = Sampling.of(template.sampling)
    shares = {"temperature": ours.temperature, "top_p": ours.top_p, "repeat_penalty": ours.repetition_penalty}
    counts = {"top_k": max(ours.top_k, 0), "repeat_last_n": window}
    return {**counts, "min_p": float(ours.min_p), **{name: float(share) for name, share in shares.items()}}


def _tokenizer_keys(template: Template, vocabulary: Vocabulary) -> dict[str, Any]:
    special, ends = template.tokenizer.special, template.end_ids
    keys = {
        "tokens": vocabulary.tokens,
        "token_type": list(map(int, vocabulary.types)),
        **vocabulary.keys,
        "bos_token_id": special.start,
        "padding_token_id": special.pad,
        **dict(zip(GGUF_END_KEYS, ends, strict=False)),
        "add_bos_token": _adds_start(template),
        "add_eos_token": False,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _add_keys(writer: gguf.GGUFWriter, keys: Mapping[str, Any]) -> None:
    for key, value in keys.items():
        writer.add_key_value(key, value, _VALUE_TYPES.get(type(value)) or GGUFValueType.get_type(value))


def _tensors(architecture: Architecture, parameters: Parameters, specs: Specs) -> Iterator[Tensor]:
    """llama.cpp takes no scale for attention's logits, so ours goes into the last weights that queries pass."""
    scaled = ".attn_q_norm" if architecture.traits["block.qk_norm"] else ".attn_q"
    factor = (architecture.query_scalar(parameters) / parameters["query_scalar"]) ** 0.5
    changes: Mapping[str, Any] = architecture.changes(parameters)
    for tensor in layout(architecture.names, specs, parameters["vocab_size"]):
        tensor = dataclasses.replace(tensor, **changes.get(tensor.name.split(".", 2)[-1], {}))
        if architecture.interleaves and tensor.part in ("q", "k"):
            rows = np.r_[tensor.rows].reshape(-1, 2, parameters["d_head"] // 2).swapaxes(1, 2).ravel()
            tensor = dataclasses.replace(tensor, rows=rows)
        yield dataclasses.replace(tensor, factor=factor) if tensor.module.endswith(scaled) else tensor
        if tensor.weight == EMBEDDING and HEAD not in specs and not architecture.ties_head:
            yield dataclasses.replace(tensor, name="output.weight")


def _constants(parameters: Parameters) -> dict[str, np.ndarray]:
    """Llama 3's scaling and LongRoPE are stored as what each frequency is divided by."""
    if not (scaling := parameters["rope_scaling"]) or scaling["kind"] not in ("llama3", "longrope"):
        return {}
    plain, scaled = (
        rotary_frequencies(_rotated(parameters) // 2, parameters["rope_base"], way, parameters["max_len"])
        for way in (None, RopeScaling(**scaling))
    )
    # The same for both lengths, so that llama.cpp's size of context does not change the model.
    names = ["rope_freqs"] if scaling["kind"] == "llama3" else ["rope_factors_long", "rope_factors_short"]
    return {f"{name}.weight": np.asarray(plain / scaled, np.float32) for name in names}


def _tensor_types(tensors: Sequence[Tensor], wanted: Type) -> list[Type]:
    types, misfits = [], set()
    block = gguf.GGML_QUANT_SIZES[wanted][0]
    for tensor in tensors:
        if len(tensor.shape) == 1 or tensor.weight.endswith(("positions.embedding", "conv.filters")):
            types.append(Type.F32)
        elif tensor.shape[1] % block:
            types.append(Type.F16)
            misfits.add(tensor.shape[1])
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
    tensors: Sequence[Tensor],
    types: Sequence[Type],
    constants: Mapping[str, np.ndarray],
    loaded: LoadedModel,
) -> None:
    """One at a time, after the table of them all."""
    for name, values in constants.items():
        writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
    for tensor, kind in zip(tensors, types, strict=True):
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    try:
        for values in constants.values():
            writer.write_tensor_data(values)
        for tensor, kind in zip(tensors, types, strict=True):
            writer.write_tensor_data(gguf.quantize(tensor.read(loaded.weights), kind))
    except OSError as error:  # NumPy reports a short write without its cause.
        raise error if error.errno else folder.disk_full(Path(str(writer.path))) from None


def _reloaded(path: Path, tensors: Sequence[Tensor], loaded: LoadedModel) -> LoadedModel:
    """The model with the file's weights, each of which must be the checkpoint's to within its type's rounding."""
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

    def read(name: str, shape: tuple[int, ...]) -> np.ndarray:
        weight = np.zeros(shape, np.float32)
        for tensor in (tensor for tensor in tensors if tensor.weight == name):
            kind, expected = stored[tensor.name].tensor_type, tensor.read(loaded.weights)
            values = gguf.dequantize(stored[tensor.name].data, kind)
            if not np.abs(values - expected).max() <= _ROUNDING[kind] * np.abs(expected).max() + _SMALLEST_STEP:
                raise checking.mismatch(f"the tensor {tensor.name} differs")
            tensor.restore(weight, values)
        return weight

    shapes = loaded.model.weight_shapes()
    weights = {name: Deferred(x.shape, x.dtype, functools.partial(read, name, x.shape)) for name, x in shapes.items()}
    return dataclasses.replace(loaded, weights=weights)


def _chat_template(template: Template, vocabulary: Vocabulary) -> str:
    """The Jinja with which llama.cpp frames a conversation as Reloom does."""
    source = jinja_history(template) + template.jinja(vocabulary.tokens.__getitem__)
    if isinstance(template, ChatTemplate):  # llama.cpp has values of its own for these.
        values = {name: jinja_text(text) for name, text in (template.tokens | {"date_string": _DATE}).items()}
        values |= {} if template.thinks else {"enable_thinking": "false"}
        return "".join(f"{{% set {name} = {value} %}}" for name, value in values.items() if name in source) + source
    source = _FILLING + source
    # A symbol's token is spelt as the text that it stands for, but a prompt may hold either.
    symbols = sorted(template.tokenizer.symbols.items(), key=lambda pair: -len(pair[0]))
    if replacing := "".join(f" | replace({jinja_text(s)}, {jinja_text(text)})" for s, text in symbols if s != text):
        return f"{{% set prompt %}}{source}{{% endset %}}{{{{ prompt{replacing} }}}}"
    return source


def _adds_start(template: Template) -> bool:
    """Whether llama.cpp is to put the start id before every prompt. It then takes one off what the template writes."""
    tokenizer = template.tokenizer
    return tokenizer.starts_text_prompts and template.frame([Message("user", "x")]).ids[0] == tokenizer.special.start


def modelfile(template: Template, vocabulary: Vocabulary, parameters: Mapping[str, float]) -> str:
    lines = [f"FROM ./{MODEL_FILE}", f'TEMPLATE """{_go_template(template, vocabulary)}"""']
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    # The format has no escapes. Ollama also stops at the file's end ids, so an odd spelling can be left out.
    stops = (vocabulary.tokens[end] for end in template.end_ids)
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop]
    return "\n".join(lines) + "\n"


def _go_template(template: Template, vocabulary: Vocabulary) -> str:
    """Ollama's templates are Go's, so the wording is read off conversations that the Jinja renders."""
    jinja = _chat_template(template.with_history(None), vocabulary)
    start = vocabulary.tokens[template.tokenizer.special.start] * _adds_start(template)  # Ollama adds it too.

    def between(*roles: str, tools: Sequence[str] = ()) -> list[str]:
        messages = [{"role": role, "content": _PLACE} for role in roles]
        variables = {"messages": messages, "add_generation_prompt": True, "tools": tools or None, "documents": None}
        text = render(jinja, variables)
        if text.count(_PLACE) != len(roles) + len(tools):
            raise TemplateError("it drops or repeats a turn")
        return (text.replace(f'"{_PLACE}"', _PLACE) if tools else text).removeprefix(start).split(_PLACE)

    names = ("opening", "after_user", "after_answer", "asking")
    parts = dict(zip(names, between("user", "assistant", "user"), strict=True))
    parts["before_system"], parts["after_system"], _ = between("system", "user")
    wording = {name: _go_text(text) for name, text in parts.items()} | {"listing": "", "calls": "", "result": ""}
    if template.takes_tools and "<tool_call>" in jinja:  # Qwen's form, which Ollama parses.
        with contextlib.suppress(TemplateError):
            *_, before, after = between("user", "assistant", "tool")
            result = before.removeprefix(parts["after_answer"]), after.removesuffix(parts["asking"])
            *system, closing, _ = between("system", "user", tools=[_PLACE])
            listing = *system, between("user", tools=[_PLACE])[0], closing
            wording["listing"], wording["calls"] = _GO_LISTING % tuple(map(_go_text, listing)), _GO_CALLS
            wording["result"] = _GO_RESULT % (*map(_go_text, result), wording["after_user"], wording["asking"])
    if (history := template.history) is None:
        return _GO % (wording | {"is_kept": "true"})
    # With roles, what is kept starts with a question.
    return _GO % (wording | {"is_kept": f"le $left {history + 1 - history % 2 * template.has_roles}"})


def _go_text(text: str) -> str:
    """A quoted string, so that nothing in the text can end the template or act in it."""
    quoted = json.dumps(text, ensure_ascii=False)
    quoted = re.sub(r"\\(.)", lambda escape: r"\x22" if escape[1] == '"' else escape[0], quoted)
    return f"{{{{ {quoted} }}}}" if text else ""
