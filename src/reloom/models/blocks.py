"""The blocks that a `Decoder` stacks. Each is a Trax layer from [batch, time, width] to the same shape."""

import dataclasses
from collections.abc import Sequence

from reloom.checks import require_above_zero, require_positive
from reloom.config.registry import call_with_shared, configurable
from reloom.errors import UserError
from reloom.layers import (
    Block,
    BlockOptions,
    Branch,
    FeedForward,
    FullAttention,
    GatedDelta,
    Lo,
    LocalAttention,
    LoU,
    LSHAttention,
)
from reloom.layers.late_lsh import LateLSHAttention

_LATE_BUCKETS = 2**18


@configurable
def GPT2Block(
    d_model: int = 256,
    n_heads: int = 4,
    d_head: int | None = None,
    d_ff: int | None = None,
    n_layers: int = 1,
    dropout: float = 0.0,
    mode: str = "train",
) -> Block:
    """Full causal attention and a GELU feed-forward. `n_layers` scales the initial output projections."""
    shared = (dropout, gpt2_options(), (2 * n_layers) ** -0.5, mode)
    mixer = FullAttention(n_heads, head_size(d_model, n_heads, d_head), *shared)
    return Block("GPT2Block", mode, mixer=mixer, mlp=FeedForward(d_ff or 4 * d_model, *shared))


@configurable
def FullBlock(
    d_model: int = 256,
    n_heads: int = 4,
    d_head: int | None = None,
    d_ff: int | None = None,
    dropout: float = 0.0,
    mode: str = "train",
) -> Block:
    """Reformer's block with full causal attention."""
    mixer = FullAttention(n_heads, head_size(d_model, n_heads, d_head), dropout, mode=mode)
    return Block("FullBlock", mode, mixer=mixer, mlp=FeedForward(d_ff or 4 * d_model, dropout, mode=mode))


@configurable
def LocalBlock(
    window: int = 64,
    d_model: int = 256,
    n_heads: int = 4,
    d_head: int | None = None,
    d_ff: int | None = None,
    dropout: float = 0.0,
    mode: str = "train",
) -> Block:
    """Reformer's block with attention to the latest `window` tokens."""
    mixer = LocalAttention(window, n_heads, head_size(d_model, n_heads, d_head), dropout, mode=mode)
    return Block("LocalBlock", mode, mixer=mixer, mlp=FeedForward(d_ff or 4 * d_model, dropout, mode=mode))


@configurable
def LSHBlock(
    window: int = 64,
    n_hashes: int = 2,
    n_buckets: int | Sequence[int] | None = None,
    max_len: int = 2048,
    d_model: int = 256,
    n_heads: int = 4,
    d_head: int | None = None,
    d_ff: int | None = None,
    dropout: float = 0.0,
    mode: str = "train",
    next_values: bool = False,
    key_tokens: int | Sequence[int] = 1,
    exact_buckets: int | None = None,
    scale: float | None = None,
    late_values: int | Sequence[int] | None = None,
) -> Block:
    """Reformer's block with LSH attention. By default there is a bucket for each `window` tokens of `max_len`.

    `next_values` looks up what followed a key. It has no rotary positions, which would scatter equal keys, and by
    default Trax's scale of logits. `late_values` takes its place, and that of the random rotations.
    """
    require_positive("LSHBlock", window=window)
    require_above_zero("LSHBlock.scale", scale)
    heads = n_heads, head_size(d_model, n_heads, d_head), dropout
    mixer: Branch
    if late_values is not None:
        options = dataclasses.replace(BlockOptions(), rotary=False, qk_norm=False)  # Its logits must be free to grow.
        buckets = _LATE_BUCKETS if exact_buckets is None else exact_buckets
        mixer = LateLSHAttention(window, late_values, key_tokens, buckets, *heads, options, mode=mode, scale=scale)
    else:
        mixer = LSHAttention(
            window,
            n_hashes,
            2 * -(-max_len // (2 * window)) if n_buckets is None else n_buckets,
            *heads,
            dataclasses.replace(BlockOptions(), rotary=False) if next_values else None,
            mode=mode,
            scale=scale or (1.0 if next_values else None),
            next_values=next_values,
            key_tokens=key_tokens,
            exact_buckets=exact_buckets,
        )
    return Block("LSHBlock", mode, mixer=mixer, mlp=FeedForward(d_ff or 4 * d_model, dropout, mode=mode))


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


@configurable
def ReLMBlock(dropout: float = 0.0, mode: str = "train") -> Block:
    """LoU, then Lo."""
    mixer, mlp = (call_with_shared(branch, dropout=dropout, mode=mode) for branch in (LoU, Lo))
    return Block("ReLMBlock", mode, mixer=mixer, mlp=mlp)


def head_size(d_model: int, n_heads: int, d_head: int | None) -> int:
    require_positive("sizes", d_model=d_model, n_heads=n_heads, d_head=d_head)
    if d_head is None and d_model % n_heads:
        fitting = [count for count in range(1, 33) if d_model % count == 0]
        raise UserError(
            f"sizes.n_heads = {n_heads} does not divide sizes.d_model = {d_model}. "
            f"Use one of {fitting}, or set sizes.d_head."
        )
    return d_head or d_model // n_heads


def gpt2_options() -> BlockOptions:
    chosen = BlockOptions()
    return dataclasses.replace(chosen, activation=chosen.activation or "gelu", init_std=chosen.init_std or 0.02)
