"""Trax layers with named weights, thin over `reloom.kernels`."""

from reloom.config.options import BlockOptions
from reloom.layers.attention import FullAttention, LocalAttention
from reloom.layers.base import Context, NamedLayer, dense, dense_specs, norm, norm_specs
from reloom.layers.block import Block, Branch, TokenwiseBranch
from reloom.layers.delta import GatedDelta
from reloom.layers.feed_forward import FeedForward
from reloom.layers.lsh_attention import LSHAttention
from reloom.layers.relm import Lo, LoU, SwiGLU
from reloom.layers.specs import Spec

__all__ = [
    "Block",
    "BlockOptions",
    "Branch",
    "Context",
    "FeedForward",
    "FullAttention",
    "GatedDelta",
    "LSHAttention",
    "Lo",
    "LoU",
    "LocalAttention",
    "NamedLayer",
    "Spec",
    "SwiGLU",
    "TokenwiseBranch",
    "dense",
    "dense_specs",
    "norm",
    "norm_specs",
]
