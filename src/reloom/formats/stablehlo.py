"""Prefill and decode as StableHLO for CPU, CUDA and TPU, with the weights and a runner beside them.

A SavedModel holds the same programs, and the same record of how to prompt them.
"""

import contextlib
import dataclasses
import itertools
import runpy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax import Array

from reloom import resources
from reloom.data.examples import Message
from reloom.data.templates import Template
from reloom.data.templates.chat import ChatTemplate
from reloom.data.tokenizer import JSON_FILE, MODEL_FILE, SPACE_MARK
from reloom.data.tokenizer_json import JsonTokenizer
from reloom.formats import checking, folder
from reloom.formats.checking import prompt_template
from reloom.formats.vocabulary import standalone_tokenizer
from reloom.generation.prompts import WindowRules
from reloom.layers.base import Weights
from reloom.layers.block import Cache
from reloom.models.language_model import LanguageModel
from reloom.store.bundle import WEIGHTS_FILE
from reloom.store.loading import LoadedModel

RUNNER = resources.ROOT / "export" / "generate.py"
PLATFORMS = ("cpu", "cuda", "tpu")
_NARROWEST = 64
_PLACE, _BLANKS = "Reloom0prompt0here", "\t \t"


def export(loaded: LoadedModel, out: Path) -> float:
    with without_source_paths():
        programs = _lower(loaded.model)
    contents = {
        **{f"{name}.mlirbc": program.mlir_module_serialized for name, program in programs.items()},
        **standalone_tokenizer(loaded.tokenizer),
        WEIGHTS_FILE: safetensors.numpy.save({name: np.asarray(w, order="C") for name, w in loaded.weights.items()}),
        RUNNER.name: RUNNER.read_bytes(),
    }
    with folder.replacing(out, "stablehlo") as draft:
        folder.write_files(draft, contents)
        folder.write_record(
            draft,
            "stablehlo",
            loaded,
            **prompting_record(loaded),
            weights=list(loaded.model.weight_shapes()),
            prefill_widths=widths(loaded.model),
            outputs=[{"shape": output.shape, "dtype": output.dtype.name} for output in programs["decode"].out_avals],
            platforms=PLATFORMS,
            calling_convention_version=programs["decode"].calling_convention_version,
            jax_version=jax.__version__,
        )
        return _check(draft, loaded)


def _lower(model: LanguageModel) -> dict[str, jax.export.Exported]:
    """Every program takes the weights first, and returns the logits and then the cache's arrays."""
    shapes = model.weight_shapes()
    count, one = len(shapes), jax.ShapeDtypeStruct((1,), jnp.int32)
    prompts = {width: jax.ShapeDtypeStruct((1, width), jnp.int32) for width in widths(model)}
    cache = jax.eval_shape(lambda *given: prefill(model, *given)[1], shapes, prompts[min(prompts)], one)
    leaves, structure = jax.tree.flatten(cache)

    def read(weights: dict[str, Array], tokens: Array, lengths: Array) -> Any:
        return prefill(model, weights, tokens, lengths)

    def write(weights: dict[str, Array], tokens: Array, positions: Array, *cache: Array) -> Any:
        return decode(model, weights, jax.tree.unflatten(structure, cache), tokens, positions)

    def lower(step: Callable[..., Any], *inputs: jax.ShapeDtypeStruct) -> jax.export.Exported:
        def flat(*arguments: Array) -> list[Array]:
            return jax.tree.leaves(step(dict(zip(shapes, arguments, strict=False)), *arguments[count:]))

        return jax.export.export(jax.jit(flat, keep_unused=True), platforms=PLATFORMS)(*shapes.values(), *inputs)

    prefills = {f"prefill-{width}": lower(read, prompt, one) for width, prompt in prompts.items()}
    return prefills | {"decode": lower(write, one, one, *leaves)}


@contextlib.contextmanager
def without_source_paths() -> Iterator[None]:
    """JAX marks each operation with the Python files that led to it, by their paths on this machine."""
    limit = jax.config.values["jax_traceback_in_locations_limit"]
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        yield
    finally:
        jax.config.update("jax_traceback_in_locations_limit", limit)


def widths(model: LanguageModel) -> list[int]:
    """Compiled shapes are fixed, so a prompt is padded to the first of these that holds it."""
    narrower = (_NARROWEST * 4**power for power in range(model.max_len.bit_length()))
    return [*(width for width in narrower if model.has_cache and width < model.max_len), model.max_len]


def prefill(model: LanguageModel, weights: Weights, tokens: Array, lengths: Array) -> tuple[Array, Cache]:
    """For one sequence. A model without a cache keeps its tokens, and reads them all again."""
    if model.has_cache:
        return model.prefill(weights, tokens, lengths, model.max_len)
    return model.logits(weights, tokens)[:, lengths[0] - 1], tokens


def decode(
    model: LanguageModel, weights: Weights, cache: Cache, tokens: Array, positions: Array
) -> tuple[Array, Cache]:
    if model.has_cache:
        return model.decode(weights, cache, tokens, positions)
    return prefill(model, weights, jnp.asarray(cache).at[:, positions[0]].set(tokens), positions + 1)


def framing(loaded: LoadedModel) -> list[list[int]]:
    """The ids before and after a prompt. Those in `WindowRules` are shorter if a system turn crowds the window."""
    return list(prompt_template(loaded).frame("x")[::2])


def prompting_record(loaded: LoadedModel) -> dict[str, Any]:
    """How text reaches the model, as plain data, for programs that cannot import Reloom."""
    tokenizer = loaded.tokenizer
    text = {
        "file": MODEL_FILE if MODEL_FILE in tokenizer.files() else JSON_FILE,
        "symbols": dict(tokenizer.symbols),
        "adds_space": tokenizer.adds_space,
        "json_byte_fallback": isinstance(tokenizer, JsonTokenizer) and not tokenizer.byte_level,
        "literal_mark_ids": [] if tokenizer.changes else tokenizer.encode(SPACE_MARK),
        **_wording(prompt_template(loaded)),
    }
    return {"window": dataclasses.asdict(WindowRules.of(loaded)), "framing": framing(loaded), "text": text}


def _wording(template: Template) -> dict[str, Any]:
    """What the template does to a prompt's text, found by giving it one."""
    if template.kind == "text":
        return {}
    if isinstance(template, ChatTemplate):
        padded = _BLANKS + _PLACE + _BLANKS
        text = template.rendered_prompt([Message("user", padded)])
        before, _, after = text.partition(padded if padded in text else _PLACE)
        return {"before": before, "after": after, "trims": padded not in text, "escapes": template.tokenizer.escapes()}
    before = "" if template.has_roles else template.prompt_text([Message("user", _PLACE)]).removesuffix(_PLACE)
    blank = template.frame(_BLANKS)
    return {"before": before, "blank": blank if blank == template.frame("") else None}


def _check(export: Path, loaded: LoadedModel) -> float:
    """Runs the export with the runner that its users get."""
    runner = runpy.run_path(str(RUNNER))
    model = runner["Model"](export)
    text = "Hello, wide  world ▁ 안녕\n"
    context, own_framing = runner["Text"](export, model.record).frame(text)
    prefix, suffix = own_framing or model.record["framing"]
    if prefix + context + suffix != prompt_template(loaded).frame(text).ids:
        raise checking.mismatch(f"its tokenizer reads {text!r} differently")
    frame, count = checking.probe(loaded), checking.new_tokens(loaded)
    prompt = frame.ids
    tokens = list(itertools.islice(model.generate(frame.context, framing=[frame.prefix, frame.suffix]), count))
    checking.require_greedy(loaded, prompt, tokens, stopped=len(tokens) < count)
    first, cache = model.prefill(prompt)
    second, _ = model.decode(cache, prompt[-1], len(prompt))
    expected = [checking.full_pass(loaded, prompt, written)[-1] for written in ([], prompt[-1:])]
    return checking.require_same_logits(np.stack([first, second]), np.stack(expected))
