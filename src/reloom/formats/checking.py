"""What an export must agree with: the checkpoint's own full pass, which uses no cache."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from reloom.data.templates import Template
from reloom.data.templates.base import Frame
from reloom.deferred import MOST_READ_AT_ONCE
from reloom.errors import RunError
from reloom.generation.prompts import WindowRules
from reloom.layers.rounding import bytes_of, hold
from reloom.models.language_model import LanguageModel
from reloom.models.streaming import streamed_logits
from reloom.store.loading import LoadedModel

_NEW_TOKENS = 8
_PROBE = "The quick brown fox jumps"
_WIDTH = 32


def prompt_template(loaded: LoadedModel) -> Template:
    """The template for a bare prompt, which an encoder reads as a question even if it learnt from text."""
    return loaded.template.with_kind("pairs") if loaded.model.has_encoder else loaded.template


def banned_ids(template: Template) -> list[int]:
    return sorted({*template.tokenizer.control_ids} - {*template.end_ids})


def probe(loaded: LoadedModel) -> Frame:
    """A short prompt that leaves room in the window for `new_tokens` more, if a long system turn lets it."""
    frame, size = prompt_template(loaded).frame(_PROBE), loaded.model.max_len
    frame = frame._replace(context=frame.context[: min(_WIDTH, size) // 4])
    if len(frame.ids) + new_tokens(loaded) <= size:
        return frame
    rules = WindowRules.of(loaded)
    return Frame(rules.prefix, frame.context[:1], rules.suffix)


def new_tokens(loaded: LoadedModel) -> int:
    return max(min(_NEW_TOKENS, loaded.model.max_len // 4), 1)


def full_pass(loaded: LoadedModel, prompt: Sequence[int], written: Sequence[int] = ()) -> np.ndarray:
    """The logits after each token."""
    model, tokens = loaded.model, [*prompt, *written]
    if bytes_of(model.weight_shapes()) > MOST_READ_AT_ONCE and not model.has_encoder:
        return streamed_logits(model, loaded.weights, np.array(tokens))
    weights = {name: hold(loaded.weights[name], spec, "float32") for name, spec in model.specs().items()}
    width = min(-(-(len(prompt) + _NEW_TOKENS) // _WIDTH) * _WIDTH, model.max_len) if model.has_cache else model.max_len
    padded = np.array([tokens + [loaded.tokenizer.special.pad] * (width - len(tokens))], np.int32)
    logits = _logits(model, weights, padded, np.array([len(prompt)], np.int32))
    return np.asarray(logits[0, : len(tokens)])


def require_same_model(exported: LoadedModel, expected: LoadedModel) -> float:
    """Returns the largest difference between their logits."""
    prompt = probe(expected).ids
    return require_same_logits(full_pass(exported, prompt), full_pass(expected, prompt))


def require_same_logits(exported: np.ndarray, expected: np.ndarray) -> float:
    """Returns the largest difference."""
    difference = float(np.abs(exported - require_finite(expected)).max())
    if not difference <= _tolerance(expected):
        raise mismatch(f"its logits differ by {difference:.3g}")
    return difference


def require_finite(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise RunError("the checkpoint's own logits are NaN or infinite. Choose an earlier -checkpoint.")
    return logits


def require_greedy(loaded: LoadedModel, prompt: list[int], tokens: list[int], stopped: bool) -> None:
    """Each token must be the checkpoint's likeliest, or tie with it to within rounding."""
    for index, choices in enumerate([*([token] for token in tokens), *[list(loaded.template.end_ids)] * stopped]):
        logits = full_pass(loaded, prompt, tokens[:index])[-1]
        allowed = logits.copy()
        allowed[banned_ids(loaded.template)] = -np.inf
        if not allowed[choices].max() >= allowed.max() - _tolerance(logits):
            raise mismatch(f"it wrote id {choices[0]} where the checkpoint writes {allowed.argmax()}")


def mismatch(how: str) -> RunError:
    return RunError(f"the export does not match the checkpoint: {how}. Nothing was kept; this is a fault in Reloom.")


def _tolerance(logits: np.ndarray) -> float:
    """By default, GPUs and TPUs round the operands of float32 matmuls to 10 and 7 bits."""
    return (1e-4 if jax.default_backend() == "cpu" else 2e-2) * max(float(np.abs(logits).max()), 1.0)


@functools.partial(jax.jit, static_argnames="model")
def _logits(model: LanguageModel, weights: dict[str, jax.Array], tokens: jax.Array, lengths: jax.Array) -> jax.Array:
    return model.logits(weights, tokens, lengths)
