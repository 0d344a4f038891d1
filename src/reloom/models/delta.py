"""The block that mixes tokens by the gated delta rule."""

from collections.abc import Sequence

from reloom.config.registry import configurable
from reloom.layers import Block, FeedForward, GatedDelta
from reloom.models.blocks import head_size


@configurable
def DeltaBlock(
    conv_size: int = 4,
    half_lives: Sequence[float] = (4, 4096),
    d_model: int = 256,
    n_heads: int = 4,
    d_head: int | None = None,
    d_ff: int | None = None,
    dropout: float = 0.0,
    mode: str = "train",
) -> Block:
    """The gated delta rule and a feed-forward. The heads start with half-lives spread over `half_lives` tokens."""
    mixer = GatedDelta(n_heads, head_size(d_model, n_heads, d_head), conv_size, half_lives, dropout, mode=mode)
    return Block("DeltaBlock", mode, mixer=mixer, mlp=FeedForward(d_ff or 4 * d_model, dropout, mode=mode))
