"""The models that gin names. Each turns its arguments into a `ModelConfig`, and builds that."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from reloom.checks import require_choice, require_positive, require_share
from reloom.compat import tl
from reloom.config.model import BlockConfig, ModelConfig
from reloom.config.options import BlockOptions, Recompute
from reloom.config.registry import call_with_shared, configurable
from reloom.config.settings import Sizes
from reloom.errors import UserError
from reloom.layers import Block, Branch, FeedForward, FullAttention
from reloom.layers.attention import CrossAttention, EncoderAttention
from reloom.layers.building import describe_block
from reloom.layers.stock import StockBranch
from reloom.models.blocks import FullBlock, GPT2Block, LocalBlock, LSHBlock, ReLMBlock, gpt2_options, head_size
from reloom.models.building import build_stacked
from reloom.models.stacked import StackedModel

BlockFactory = Callable[..., Any]


def _build_block(factory: BlockFactory, mode: str, **sizes: Any) -> Block:
    if not callable(factory) or isinstance(factory, tl.Layer):
        raise UserError(f"Decoder.blocks takes references such as @GPT2Block, without brackets; it got {factory!r}.")
    layer = call_with_shared(factory, mode=mode, **sizes)
    if isinstance(layer, Block):
        return layer
    if not isinstance(layer, Branch):
        if not isinstance(layer, tl.Layer | list):
            raise UserError(f"A block must be a Trax layer, but {factory.__name__} returned {layer!r}.")
        layer = StockBranch(lambda mode: tl.Serial(call_with_shared(factory, mode=mode, **sizes)), sizes["max_len"])
    return Block(layer.name, mode, mixer=layer)


def _stacked(
    name: str,
    vocab_size: int,
    max_len: int,
    sizes: Sizes,
    blocks: Sequence[BlockFactory],
    mode: str,
    listed_in: str = "blocks",
    **shape: Any,
) -> StackedModel:
    """`shape` holds further fields of the config."""
    require_positive("sizes", max_len=max_len)
    assert sizes.n_layers and sizes.d_model
    if not isinstance(blocks, list | tuple) or not 0 < len(blocks) <= sizes.n_layers:
        raise UserError(
            f"{name}.{listed_in} is repeated over the layers, so it must be a list that is not empty and is no longer "
            f"than sizes.n_layers = {sizes.n_layers}. Change one of the two."
        )
    shared = {"max_len": max_len, **dataclasses.asdict(sizes)}
    built = [_build_block(blocks[index % len(blocks)], mode, **shared) for index in range(sizes.n_layers)]
    config = ModelConfig(
        name,
        vocab_size,
        max_len,
        sizes.d_model,
        tuple(map(describe_block, built)),
        dropout=sizes.dropout or 0.0,
        recompute=None if shape.get("reversible") else Recompute(),
        **shape,
    )
    return build_stacked(config, mode, built)


def _final_norm() -> dict[str, Any]:
    options = BlockOptions()
    return {"norm": options.norm, "norm_eps": options.norm_eps}


def _learned_unless_rotary() -> dict[str, Any]:
    return {"positions": "none" if BlockOptions().rotary else "learned"}


@configurable
def Decoder(
    vocab_size: int,
    blocks: Sequence[BlockFactory] | None = None,
    reversible: bool = False,
    positions: str = "learned",
    tied_head: bool = True,
    embedding_std: float = 0.02,
    max_len: int = 2048,
    d_model: int = 256,
    n_layers: int = 4,
    n_heads: int = 4,
    d_head: int | None = None,
    d_ff: int | None = None,
    dropout: float = 0.0,
    mode: str = "train",
) -> StackedModel:
    """Repeats `blocks` over `n_layers`; by default LoU and full attention in turn. Each gets the sizes it takes."""
    require_choice("Decoder.positions", positions, ("learned", "axial", "none"))
    return _stacked(
        "Decoder",
        vocab_size,
        max_len,
        Sizes(d_model, n_layers, n_heads, d_head, d_ff, dropout),
        [ReLMBlock, FullBlock] if blocks is None else blocks,
        mode,
        positions=positions,
        reversible=bool(reversible),
        tied_head=bool(tied_head),
        embedding_std=embedding_std,
        **_final_norm(),
    )


@configurable
def FastReformer(
    vocab_size: int,
    attention: Sequence[str] = ("local", "lsh"),
    axial_shape: Sequence[int] | None = None,
    axial_depths: Sequence[int] | None = None,
    embedding_std: float = 0.3,
    max_len: int = 2048,
    d_model: int = 256,
    n_layers: int = 4,
    n_heads: int = 4,
    d_head: int | None = None,
    d_ff: int | None = None,
    dropout: float = 0.0,
    mode: str = "train",
    positions: str = "axial",
) -> StackedModel:
    """Reversible blocks whose attention types repeat `attention`. A shape or depths ask for axial positions too."""
    require_choice("FastReformer.positions", positions, ("axial", "none"))
    blocks: dict[str, BlockFactory] = {"local": LocalBlock, "lsh": LSHBlock, "full": FullBlock}
    kinds = [attention] if isinstance(attention, str) else attention
    for kind in kinds:
        require_choice("FastReformer.attention", kind, blocks)
    return _stacked(
        "FastReformer",
        vocab_size,
        max_len,
        Sizes(d_model, n_layers, n_heads, d_head, d_ff, dropout),
        [blocks[kind] for kind in kinds],
        mode,
        listed_in="attention",
        positions="axial" if axial_shape or axial_depths else positions,
        axial_shape=tuple(axial_shape) if axial_shape else None,
        axial_depths=tuple(axial_depths) if axial_depths else None,
        reversible=True,
        tied_head=False,
        embedding_std=embedding_std,
        **_final_norm(),
    )


@configurable
def ReLM(
    vocab_size: int,
    max_len: int = 2048,
    d_model: int = 256,
    n_layers: int = 4,
    dropout: float = 0.0,
    mode: str = "train",
) -> StackedModel:
    sizes = Sizes(d_model, n_layers, None, None, None, dropout)
    return _stacked("ReLM", vocab_size, max_len, sizes, [ReLMBlock], mode, positions="learned")


@configurable
def GPT2(
    vocab_size: int,
    tied_head: bool = True,
    max_len: int = 1024,
    d_model: int = 256,
    n_layers: int = 4,
    n_heads: int = 4,
    d_head: int | None = None,
    d_ff: int | None = None,
    dropout: float = 0.0,
    mode: str = "train",
) -> StackedModel:
    sizes = Sizes(d_model, n_layers, n_heads, d_head, d_ff, dropout)
    shape = {"tied_head": bool(tied_head), **_final_norm(), **_learned_unless_rotary()}
    return _stacked("GPT2", vocab_size, max_len, sizes, [GPT2Block], mode, **shape)


@configurable
def EncoderDecoder(
    vocab_size: int,
    n_encoder_layers: int | None = None,
    max_len: int = 1024,
    d_model: int = 256,
    n_layers: int = 4,
    n_heads: int = 4,
    d_head: int | None = None,
    d_ff: int | None = None,
    dropout: float = 0.0,
    mode: str = "train",
) -> StackedModel:
    """`n_layers` is the decoder's depth, and by default the encoder's too."""
    require_positive("EncoderDecoder", n_encoder_layers=n_encoder_layers, n_layers=n_layers)
    require_share("sizes.dropout", dropout)
    options = gpt2_options()
    shared = (dropout, options, (2 * n_layers) ** -0.5, mode)
    heads = (n_heads, head_size(d_model, n_heads, d_head))

    def block(name: str, **attention: Any) -> BlockConfig:
        branches = {key: kind(*heads, *shared) for key, kind in attention.items()}
        return describe_block(Block(name, mode, **branches, mlp=FeedForward(d_ff or 4 * d_model, *shared)))

    config = ModelConfig(
        "EncoderDecoder",
        vocab_size,
        max_len,
        d_model,
        blocks=(block("DecoderBlock", mixer=FullAttention, cross=CrossAttention),) * n_layers,
        encoder=(block("EncoderBlock", mixer=EncoderAttention),) * (n_encoder_layers or n_layers),
        dropout=dropout,
        recompute=Recompute(),
        **_final_norm(),
        **_learned_unless_rotary(),
    )
    return build_stacked(config, mode)
