"""`Decoder`, from any list of blocks, and the named models that are short functions over it."""

from collections.abc import Callable, Sequence
from typing import Any

from reloom.checks import require_choice, require_positive, require_share
from reloom.compat import tl
from reloom.errors import UserError
from reloom.layers import Block, BlockOptions, Branch, NamedLayer
from reloom.layers.positions import AxialPositions, LearnedPositions
from reloom.layers.stack import Stack
from reloom.layers.stock import StockBranch
from reloom.models.blocks import FullBlock, GPT2Block, LocalBlock, LSHBlock, ReLMBlock
from reloom.models.stacked import StackedModel
from reloom.registry import call_with_shared, configurable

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
    blocks: Sequence[BlockFactory],
    positions: NamedLayer | None,
    sizes: dict[str, Any],
    *,
    vocab_size: int,
    mode: str,
    reversible: bool = False,
    tied_head: bool = True,
    embedding_std: float = 0.02,
    norm_kind: str = "layer",
    listed_in: str = "blocks",
) -> StackedModel:
    require_share("sizes.dropout", sizes["dropout"])
    require_positive("sizes", **{key: value for key, value in sizes.items() if key != "dropout"})
    if not isinstance(blocks, list | tuple) or not 0 < len(blocks) <= sizes["n_layers"]:
        raise UserError(
            f"{name}.{listed_in} is repeated over the layers, so it must be a list that is not empty and is no longer "
            f"than sizes.n_layers = {sizes['n_layers']}. Change one of the two."
        )
    built = [_build_block(blocks[index % len(blocks)], mode, **sizes) for index in range(sizes["n_layers"])]
    return StackedModel(
        Stack("blocks", built, reversible),
        positions,
        vocab_size=vocab_size,
        max_len=sizes["max_len"],
        d_model=sizes["d_model"],
        dropout=sizes["dropout"],
        tied_head=tied_head,
        embedding_std=embedding_std,
        norm_kind=norm_kind,
        mode=mode,
        name=name,
    )


def learned_unless_rotary(max_len: int) -> NamedLayer | None:
    return None if BlockOptions().rotary else LearnedPositions(max_len, 0.02)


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
    tables = {
        "learned": LearnedPositions(max_len, embedding_std),
        "axial": AxialPositions(max_len, embedding_std, None, None),
    }
    return _stacked(
        "Decoder",
        [ReLMBlock, FullBlock] if blocks is None else blocks,
        tables.get(positions),
        dict(
            max_len=max_len,
            d_model=d_model,
            n_layers=n_layers,
            n_heads=n_heads,
            d_head=d_head,
            d_ff=d_ff,
            dropout=dropout,
        ),
        vocab_size=vocab_size,
        mode=mode,
        reversible=reversible,
        tied_head=tied_head,
        embedding_std=embedding_std,
        norm_kind=BlockOptions().norm,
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
) -> StackedModel:
    """Reversible blocks whose attention types repeat `attention`, over axial positions."""
    blocks: dict[str, BlockFactory] = {"local": LocalBlock, "lsh": LSHBlock, "full": FullBlock}
    kinds = [attention] if isinstance(attention, str) else attention
    for kind in kinds:
        require_choice("FastReformer.attention", kind, blocks)
    return _stacked(
        "FastReformer",
        [blocks[kind] for kind in kinds],
        AxialPositions(max_len, embedding_std, axial_shape, axial_depths),
        dict(
            max_len=max_len,
            d_model=d_model,
            n_layers=n_layers,
            n_heads=n_heads,
            d_head=d_head,
            d_ff=d_ff,
            dropout=dropout,
        ),
        vocab_size=vocab_size,
        mode=mode,
        listed_in="attention",
        reversible=True,
        tied_head=False,
        embedding_std=embedding_std,
        norm_kind=BlockOptions().norm,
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
    sizes = dict(max_len=max_len, d_model=d_model, n_layers=n_layers, dropout=dropout)
    return _stacked("ReLM", [ReLMBlock], LearnedPositions(max_len, 0.02), sizes, vocab_size=vocab_size, mode=mode)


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
    return _stacked(
        "GPT2",
        [GPT2Block],
        learned_unless_rotary(max_len),
        dict(
            max_len=max_len,
            d_model=d_model,
            n_layers=n_layers,
            n_heads=n_heads,
            d_head=d_head,
            d_ff=d_ff,
            dropout=dropout,
        ),
        vocab_size=vocab_size,
        mode=mode,
        tied_head=tied_head,
        norm_kind=BlockOptions().norm,
    )
