"""What an export must agree with: the checkpoint's own full pass, which uses no cache."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from reloom.errors import RunError
from reloom.generation.window import WindowRules
from reloom.models.language_model import LanguageModel
from reloom.store.loading import LoadedModel

NEW_TOKENS = 8
_PROBE = "The quick brown fox jumps"
_WIDTH = 32


def probe(loaded: LoadedModel) -> list[int]:
    """A short prompt, unframed, that leaves room in the window for `new_tokens` more."""
    return loaded.tokenizer.encode(_PROBE)[: min(_WIDTH, loaded.model.max_len) // 4]


def new_tokens(loaded: LoadedModel) -> int:
    return max(min(NEW_TOKENS, loaded.model.max_len // 4), 1)


def framed_probe(loaded: LoadedModel) -> list[int]:
    rules = WindowRules.of(loaded)
    return [*rules.prefix, *probe(loaded), *rules.suffix] or [loaded.tokenizer.special.start]


def full_pass(loaded: LoadedModel, prompt: Sequence[int], written: Sequence[int] = ()) -> np.ndarray:
    """The logits after each token."""
    model, tokens = loaded.model, [*prompt, *written]
    row = np.full((1, min(_WIDTH, model.max_len) if model.has_cache else model.max_len), loaded.tokenizer.special.pad)
    row[0, : len(tokens)] = tokens
    logits = _logits(model, loaded.weights, row.astype(np.int32), np.array([len(prompt)], np.int32))
    return np.asarray(logits[0, : len(tokens)])


def require_same_logits(exported: np.ndarray, expected: np.ndarray) -> float:
    """Returns the largest difference."""
    if not np.isfinite(expected).all():
        raise RunError("the checkpoint's own logits are NaN or infinite. Choose an earlier -checkpoint.")
    difference = float(np.abs(exported - expected).max())
    if not difference <= _tolerance(expected):
        raise mismatch(f"its logits differ by {difference:.3g}")
    return difference


def require_greedy(loaded: LoadedModel, prompt: list[int], tokens: list[int], stopped: bool) -> None:
    """Each token must be the checkpoint's likeliest, or tie with it to within rounding."""
    for index, token in enumerate([*tokens, loaded.tokenizer.special.end] if stopped else tokens):
        logits = full_pass(loaded, prompt, tokens[:index])[-1]
        allowed = logits.copy()
        allowed[list(loaded.tokenizer.control_ids)] = -np.inf
        if not allowed[token] >= allowed.max() - _tolerance(logits):
            raise mismatch(f"it wrote id {token} where the checkpoint writes {allowed.argmax()}")


def mismatch(how: str) -> RunError:
    return RunError(f"the export does not match the checkpoint: {how}. Nothing was kept; this is a fault in Reloom.")


def _tolerance(logits: np.ndarray) -> float:
    """By default, GPUs and TPUs round the operands of float32 products to 10 and 7 bits."""
    return (1e-4 if jax.default_backend() == "cpu" else 2e-2) * max(float(np.abs(logits).max()), 1.0)


@functools.partial(jax.jit, static_argnames="model")
def _logits(model: LanguageModel, weights: dict[str, jax.Array], tokens: jax.Array, lengths: jax.Array) -> jax.Array:
    return model.logits(weights, tokens, lengths)
