"""From a block's config to the block, and back."""

from typing import Any

from reloom.config.model import BlockConfig, BranchConfig
from reloom.layers.attention import CrossAttention, EncoderAttention, FullAttention, LocalAttention
from reloom.layers.block import Block, Branch
from reloom.layers.convolution import GatedConvolution
from reloom.layers.delta import GatedDelta, GroupedDelta
from reloom.layers.feed_forward import FeedForward
from reloom.layers.late_lsh import LateLSHAttention
from reloom.layers.lsh_attention import LSHAttention
from reloom.layers.ngrams import NGramPool
from reloom.layers.relm import Lo, LoU, SwiGLU

_BRANCHES: dict[str, Any] = {
    "full": FullAttention,
    "local": LocalAttention,
    "lsh": LSHAttention,
    "late_lsh": LateLSHAttention,
    "encoder": EncoderAttention,
    "cross": CrossAttention,
    "feed_forward": FeedForward,
    "lou": LoU,
    "lo": Lo,
    "delta": GatedDelta,
    "grouped_delta": GroupedDelta,
    "convolution": GatedConvolution,
    "ngrams": NGramPool,
}


def describe_block(block: Block) -> BlockConfig:
    """A block that holds any class but Reloom's own, a subclass included, is described by its name alone."""
    branches: dict[str, Any] = block.branches
    if type(block) is not Block or any(type(branch) not in _BRANCHES.values() for branch in branches.values()):
        return BlockConfig(block.name)
    return BlockConfig(block.name, tuple((name, branch.config()) for name, branch in branches.items()))


def build_block(config: BlockConfig, mode: str) -> Block:
    assert config.branches is not None
    return Block(config.name, mode, **{name: _build_branch(branch, mode) for name, branch in config.branches})


def _build_branch(config: BranchConfig, mode: str) -> Branch:
    arguments = {name: value for name, value in vars(config).items() if name != "type" and value is not None}
    if config.type == "lou":
        arguments["swiglu"] = SwiGLU(arguments.pop("d_hidden", None))
    return _BRANCHES[config.type](**arguments, mode=mode)
