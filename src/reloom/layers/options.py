"""Choices that gin makes once for every block of a model."""

import dataclasses

from reloom.checks import require_above_zero, require_choice, require_positive
from reloom.registry import configurable

ACTIVATIONS = ("relu", "gelu", "squared_relu", "swiglu")


@dataclasses.dataclass(frozen=True)
class BlockOptions:
    """Options of every attention block: `block.*` in gin."""

    norm: str = "layer"
    activation: str | None = None  # None is the model's own: ReLU for Reformer, GELU for GPT-2.
    rotary: bool = False
    qk_norm: bool = False
    zero_init: bool = False
    bias: bool = True
    init_std: float | None = None  # None is the model's own.
    chunk_tokens: int = 4096

    def __post_init__(self) -> None:
        require_choice("block.norm", self.norm, ("layer", "rms"))
        require_choice("block.activation", self.activation, (None, *ACTIVATIONS))
        require_above_zero("block.init_std", self.init_std)
        require_positive("block", chunk_tokens=self.chunk_tokens)

    def out_std(self, inputs: int, scale: float) -> float:
        """How a projection back into the residual stream starts."""
        return 0.0 if self.zero_init else scale * (self.init_std or inputs**-0.5)


configurable(BlockOptions, "block")
