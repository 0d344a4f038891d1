"""Runs a model that may not fit in memory, reading each matrix as it is needed; and what rounding them has cost."""

import dataclasses
import hashlib
import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from reloom.compile_cache import remembered
from reloom.data.notes import ticking
from reloom.data.tokenizer import Tokenizer
from reloom.layers.base import Context, Weights
from reloom.layers.rounding import Rounded, bytes_of, with_rounding
from reloom.layers.weights import Kernel, plus_bias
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


class _Host:
    """Answers a running program's calls. An error there would lose its type, so it waits in `failure`."""

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self._weights = list(weights.values())
        self.failure: Exception | None = None

    def call(self, use: Callable[..., np.ndarray], shape: tuple[int, ...], number: Array, *arguments: Array) -> Array:
        """`use(weight, *arguments)`, in NumPy."""

        def answer(number: Array, *arguments: Array) -> np.ndarray:
            try:
                return np.asarray(use(np.asarray(self._weights[int(number)]), *map(np.asarray, arguments)), np.float32)
            except Exception as error:
                self.failure = self.failure or error
                return np.zeros(shape, np.float32)

        return jax.pure_callback(answer, jax.ShapeDtypeStruct(shape, jnp.float32), number, *arguments)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Unread(Kernel):
    number: Any  # Among the host's weights. As an array, it lets like layers run as a loop.
    host: _Host = dataclasses.field(metadata={"static": True})
    sides: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    is_turned: bool = dataclasses.field(default=False, metadata={"static": True})

    @property
    def T(self) -> "_Unread":
        return _Unread(self.number, self.host, self.sides[::-1], not self.is_turned)

    def matmul(self, x: Array, dtype: DTypeLike, bias: Array | None) -> Array:
        def multiply(kernel: np.ndarray, x: np.ndarray) -> np.ndarray:
            parts = np.array_split(kernel, -(-kernel.size // _MOST_WIDENED), axis=1)
            return np.concatenate([x @ np.asarray(part, np.float32) for part in parts], axis=-1)

        return plus_bias(self._call(multiply, (*x.shape[:-1], self.sides[1]), x), bias)

    def __getitem__(self, index: Any) -> Array:
        if not isinstance(index, Array):
            return self.__jax_array__()[index]
        return self._call(np.ndarray.__getitem__, (*index.shape, self.sides[1]), index)

    def __jax_array__(self) -> Array:
        return self._call(np.asarray, self.sides)

    def _call(self, use: Callable[..., np.ndarray], shape: tuple[int, ...], *arguments: Array) -> Array:
        turned = (lambda weight, *rest: use(weight.T, *rest)) if self.is_turned else use
        return self.host.call(turned, shape, self.number, *arguments)


def streamed_logits(model: LanguageModel, weights: Mapping[str, Any], tokens: np.ndarray) -> np.ndarray:
    """Those after each of a few tokens."""
    specs, host, held = with_rounding(model.specs(), "int8"), _Host(weights), dict(weights)
    for number, (name, x) in enumerate(weights.items()):
        if not isinstance(x, Kernel | Array):
            held[name] = _Unread(np.int32(number), host, specs[name].shape) if specs[name].rounding else np.asarray(x)

    def logits(weights: Weights, tokens: Array) -> Array:
        return model.apply(weights, tokens, dataclasses.replace(Context.whole_rows(tokens), looped=True))[0]

    result = np.asarray(jax.jit(logits)(held, tokens[None]))
    if host.failure:
        raise host.failure
    return result


def report_rounding(
    model: LanguageModel, tokenizer: Tokenizer, original: Mapping[str, Any], weights: Mapping[str, Any], kind: str
) -> float:
    """Says and returns the KL divergence of `weights` from `original`, in nats per token of a fixed English text."""
    tokens = np.array([tokenizer.special.start, *tokenizer.encode(_TEXT)][: min(_MOST_TOKENS, model.max_len)])

    def measure() -> float:
        with ticking("Measuring what the rounding cost"):
            return max(0.0, float(_divergence(*(streamed_logits(model, each, tokens) for each in (original, weights)))))

    identity = hashlib.sha256(repr((model.config, kind)).encode() + tokens.tobytes())
    for name in model.specs():  # Any change to a matrix shows in its scales.
        identity.update(np.asarray(x.scales if isinstance(x := weights[name], Rounded) else x).tobytes())
    divergence = remembered(("rounding", identity.hexdigest()), measure)
    logger.info(
        f"In {kind} the weights take {bytes_of(weights) / 1e9:,.2f} GB. Rounding them cost a KL divergence of "
        f"{divergence:.2g} nats per token from the original, on a short English text."
    )
    return divergence


@jax.jit
def _divergence(exact: Array, near: Array) -> Array:
    exact, near = jax.nn.log_softmax(exact), jax.nn.log_softmax(near)
    return jnp.sum(jnp.exp(exact) * (exact - near), -1).mean()
