"""`NGrams`, a classifier in the form of a language model. It learns labels in seconds, and cannot write text."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from reloom.config.model import BlockConfig, ModelConfig, NGramConfig
from reloom.config.registry import configurable
from reloom.kernels.cross_entropy import cross_entropy
from reloom.layers.base import Context, Weights
from reloom.layers.building import build_block
from reloom.layers.ngrams import NGramPool
from reloom.layers.specs import Specs
from reloom.layers.stack import Stack, Streams
from reloom.layers.weights import project
from reloom.models.language_model import Sums
from reloom.models.stacked import StackedModel


class NGramModel(StackedModel):
    """Its logits are the mean of its members'. Each has its own loss: on a joint one they overfit together."""

    def __init__(self, config: ModelConfig, mode: str) -> None:
        super().__init__(config, Stack("blocks", [build_block(block, mode) for block in config.blocks]), mode)
        self._n_members = pool_of(config).n_members  # type: ignore[union-attr]

    def weight_specs(self, width: int) -> Specs:
        return {name: spec for name, spec in super().weight_specs(width).items() if not name.startswith("final_norm.")}

    def _padded_logits(self, head: Weights, streams: Streams, dtype: DTypeLike) -> Array:
        return project(streams[0] / self._n_members, head["kernel"], dtype)

    def _chunk_loss(
        self, head: Weights, streams: Streams, labels: tuple[Array, Array], context: Context, smoothing: float
    ) -> tuple[Array, Sums]:
        if context.seed is None:
            return super()._chunk_loss(head, streams, labels, context, smoothing)
        count, kernel = self._n_members, jnp.asarray(head["kernel"])
        features = streams[0].reshape(-1, count, len(kernel) // count)
        logits = jnp.einsum("tmw,mwv->mtv", features, kernel.reshape(count, -1, kernel.shape[1]))
        targets, mask = jax.tree.map(lambda x: jnp.tile(x.ravel(), (count, 1)), labels)
        return cross_entropy(logits, targets, mask / count, self.vocab_size, smoothing)


def pool_of(config: ModelConfig) -> NGramConfig | None:
    branches = (branch for block in config.blocks for _, branch in block.branches or ())
    return next((branch for branch in branches if isinstance(branch, NGramConfig)), None)


@configurable
def NGrams(
    vocab_size: int,
    orders: Sequence[int] = (2, 3, 4, 5, 7),
    n_members: int = 4,
    n_buckets: int = 16384,
    fold_case: bool = True,
    token_dropout: float = 0.2,
    max_len: int = 2048,
    d_model: int = 256,
    dropout: float = 0.1,
    mode: str = "train",
) -> StackedModel:
    """`orders` are the n-grams' lengths in tokens. `fold_case` reads the bytes A to Z as a to z."""
    pool = NGramPool(orders, n_members, n_buckets, fold_case, token_dropout, dropout).config()
    blocks = (BlockConfig("PoolingBlock", (("mixer", pool),)),)
    return NGramModel(ModelConfig("NGrams", vocab_size, max_len, d_model, blocks, tied_head=False), mode)
