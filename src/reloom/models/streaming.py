"""Runs a model that may not fit in memory, reading each matrix as it is needed; and what rounding them has cost."""

import dataclasses
import hashlib
import logging
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from reloom.compile_cache import remembered
from reloom.config.options import Recompute
from reloom.data.notes import ticking
from reloom.data.tokenizer import Tokenizer
from reloom.layers.rounding import Rounded, bytes_of, with_rounding
from reloom.layers.weights import Kernel, plus_bias
from reloom.models.building import build_model
from reloom.models.language_model import LanguageModel

logger = logging.getLogger(__name__)

_MOST_WIDENED = 2**25  # Weights at a time.
_MOST_TOKENS = 128
_TEXT = (
    "The ferry leaves the harbour at seven, and takes about forty minutes to reach the island. On the way, Maria asked "
    'her brother whether he had remembered the tickets. "Of course I have," he said, and began to search his pockets.\n'
    "Water boils at a lower temperature on a mountain, because the pressure of the air is lower there. This is why "
    "rice takes longer to cook.\nHow do I change my password? Open the settings, choose your account, and use the link "
    "that we send to you by email. If it has not come within 10 minutes, please let us know."
)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Unread(Kernel):
    weight: Any
    is_table: bool = False

    @property
    def T(self) -> "_Unread":
        return _Unread(self.weight, not self.is_table)

    def matmul(self, x: Array, dtype: DTypeLike, bias: Array | None) -> Array:
        kernel = self._read()
        parts = np.array_split(kernel, -(-kernel.size // _MOST_WIDENED), axis=1)
        multiply = jnp.matmul if isinstance(x, jax.core.Tracer) else np.matmul  # NumPy copies no transposed matrix.
        return plus_bias(jnp.concatenate([multiply(x, np.asarray(part, np.float32)) for part in parts], -1), bias)

    def __getitem__(self, index: Any) -> Array:
        return jnp.asarray(self._read()[index], jnp.float32)

    def __jax_array__(self) -> Array:
        return self[...]

    def _read(self) -> np.ndarray:
        return np.asarray(self.weight).T if self.is_table else np.asarray(self.weight)


def streamed_logits(model: LanguageModel, weights: Mapping[str, Any], tokens: np.ndarray) -> np.ndarray:
    """Those after each of a few tokens. It runs one operation at a time, since a program takes all weights at once."""
    specs = with_rounding(model.specs(), "int8")
    held: dict[str, Any] = {
        name: x if isinstance(x, Kernel) else _Unread(x) if specs[name].rounding else jnp.asarray(np.asarray(x))
        for name, x in weights.items()
    }
    if model.config.recompute and not model.config.needs_gin:  # Recomputation would trace each branch.
        model = build_model(dataclasses.replace(model.config, recompute=Recompute())).with_max_len(model.max_len)
    with jax.disable_jit():
        return np.asarray(model.logits(held, jnp.asarray(tokens)[None]))[0]


def report_rounding(
    model: LanguageModel, tokenizer: Tokenizer, original: Mapping[str, Any], weights: Mapping[str, Any], kind: str
) -> float:
    """Says and returns the KL divergence of `weights` from `original`, in nats per token of a fixed English text."""
    tokens = np.array([tokenizer.special.start, *tokenizer.encode(_TEXT)][: min(_MOST_TOKENS, model.max_len)])

    def measure() -> float:
        with ticking("Measuring what the rounding cost"):
            exact, near = (jax.nn.log_softmax(streamed_logits(model, each, tokens)) for each in (original, weights))
        return max(0.0, float(jnp.sum(jnp.exp(exact) * (exact - near), -1).mean()))

    identity = hashlib.sha256(repr((model.config, kind)).encode() + tokens.tobytes())
    for name in model.specs():  # Any change to a matrix shows in its scales.
        identity.update(np.asarray(x.scales if isinstance(x := weights[name], Rounded) else x).tobytes())
    divergence = remembered(("rounding", identity.hexdigest()), measure)
    logger.info(
        f"In {kind} the weights take {bytes_of(weights) / 1e9:,.2f} GB. Rounding them cost a KL divergence of "
        f"{divergence:.2g} nats per token from the original, on a short English text."
    )
    return divergence
