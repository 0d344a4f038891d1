"""Exports prefill and decode as StableHLO for CPU, CUDA and TPU, with the weights and the runner beside them."""

import itertools
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from jax import Array

from reloom import resources
from reloom.export import checking, folder, steps
from reloom.export.prompting import prompt_template, prompting_record, standalone_tokenizer
from reloom.models.language_model import LanguageModel
from reloom.store.bundle import WEIGHTS_FILE
from reloom.store.loading import LoadedModel

RUNNER = resources.ROOT / "export" / "generate.py"


def export(loaded: LoadedModel, out: Path) -> float:
    programs = _lower(loaded.model)
    decode = programs["decode"]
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
            prefill_widths=steps.widths(loaded.model),
            outputs=[{"shape": output.shape, "dtype": output.dtype.name} for output in decode.out_avals],
            platforms=decode.platforms,
            calling_convention_version=decode.calling_convention_version,
            jax_version=jax.__version__,
        )
        return _check(draft, loaded)


def _lower(model: LanguageModel) -> dict[str, jax.export.Exported]:
    """Every program takes the weights first, and returns the logits and then the cache's arrays."""
    shapes = model.weight_shapes()
    count, one = len(shapes), jax.ShapeDtypeStruct((1,), jnp.int32)
    prompts = {width: jax.ShapeDtypeStruct((1, width), jnp.int32) for width in steps.widths(model)}
    cache = jax.eval_shape(lambda *given: steps.prefill(model, *given)[1], shapes, prompts[min(prompts)], one)
    leaves, structure = jax.tree.flatten(cache)

    def prefill(weights: dict[str, Array], tokens: Array, lengths: Array) -> Any:
        return steps.prefill(model, weights, tokens, lengths)

    def decode(weights: dict[str, Array], tokens: Array, positions: Array, *cache: Array) -> Any:
        return steps.decode(model, weights, jax.tree.unflatten(structure, cache), tokens, positions)

    def lower(step: Callable[..., Any], *inputs: jax.ShapeDtypeStruct) -> jax.export.Exported:
        def flat(*arguments: Array) -> list[Array]:
            return jax.tree.leaves(step(dict(zip(shapes, arguments, strict=False)), *arguments[count:]))

        return jax.export.export(jax.jit(flat, keep_unused=True), platforms=steps.PLATFORMS)(*shapes.values(), *inputs)

    prefills = {f"prefill-{width}": lower(prefill, prompt, one) for width, prompt in prompts.items()}
    return prefills | {"decode": lower(decode, one, one, *leaves)}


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
