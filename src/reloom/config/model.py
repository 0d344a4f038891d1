"""The value that describes a model. It is made from gin once, stored as JSON, and needs no gin to build."""

import dataclasses
import functools
import json
from collections.abc import Iterator
from typing import Any, Literal

from reloom.config.options import BlockOptions, LoRAConfig, Recompute, Value
from reloom.config.statements import Change, diff
from reloom.errors import UserError

# These change how a model trains, but neither what its weights mean nor what it computes when used.
TRAINING_ONLY = (
    "dropout", "chunk_tokens", "recompute", "init_std", "zero_init", "out_scale", "embedding_std",
    "token_dropout",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Variant(Value):
    """Where a published family's branches depart from the plain ones. A feed-forward reads only the first two."""

    pre_norm: bool = True
    multiplier: float = 1.0  # Of what it adds to the stream.
    joint_qk_norm: bool = False  # Whether QK-norm spans all the heads.
    gated: bool = False  # Whether each head's query comes with a gate for its output.
    rotary_share: float = 1.0  # Of each head.
    soft_cap: float | None = None  # On attention's logits.


@dataclasses.dataclass(frozen=True)
class AttentionConfig(Value):
    type: Literal["full", "local", "lsh", "late_lsh", "encoder", "cross"]
    n_heads: int
    d_head: int
    dropout: float
    options: BlockOptions
    out_scale: float
    n_kv_heads: int | None = None  # None is one for each query head.
    scale: float | None = None  # Of the logits. None is 1 / sqrt(d_head).
    qkv_bias: bool | None = None  # None is `options.bias`.
    window: int | None = None
    n_hashes: int | None = None
    n_buckets: tuple[int, ...] | None = None
    next_values: bool | None = None
    key_tokens: tuple[int, ...] | None = None
    exact_buckets: int | None = None
    late_values: tuple[int, ...] | None = None
    variant: Variant | None = None


@dataclasses.dataclass(frozen=True)
class FeedForwardConfig(Value):
    type: Literal["feed_forward"]
    d_ff: int
    dropout: float
    options: BlockOptions
    out_scale: float
    variant: Variant | None = None


@dataclasses.dataclass(frozen=True)
class LoUConfig(Value):
    type: Literal["lou"]
    gate: str
    wiring: str
    d_hidden: int | None
    dropout: float


@dataclasses.dataclass(frozen=True)
class LoConfig(Value):
    type: Literal["lo"]
    d_hidden: int
    dropout: float


@dataclasses.dataclass(frozen=True)
class DeltaConfig(Value):
    type: Literal["delta"]
    n_heads: int
    d_head: int
    conv_size: int
    half_lives: tuple[float, float]
    dropout: float
    options: BlockOptions


@dataclasses.dataclass(frozen=True)
class NGramConfig(Value):
    type: Literal["ngrams"]
    orders: tuple[int, ...]
    n_members: int
    n_buckets: int
    fold_case: bool
    token_dropout: float
    dropout: float


@dataclasses.dataclass(frozen=True)
class GroupedDeltaConfig(Value):
    type: Literal["grouped_delta"]
    n_heads: int
    d_head: int
    n_key_heads: int
    d_key: int
    conv_size: int
    dropout: float
    options: BlockOptions


@dataclasses.dataclass(frozen=True)
class ConvolutionConfig(Value):
    type: Literal["convolution"]
    conv_size: int
    dropout: float
    options: BlockOptions
    out_scale: float


BranchConfig = (
    AttentionConfig
    | FeedForwardConfig
    | LoUConfig
    | LoConfig
    | DeltaConfig
    | GroupedDeltaConfig
    | ConvolutionConfig
    | NGramConfig
)


@dataclasses.dataclass(frozen=True)
class BlockConfig(Value):
    name: str
    # By name, in the order they run. None for a user's own block, which only their code can build.
    branches: tuple[tuple[str, BranchConfig], ...] | None = None


@dataclasses.dataclass(frozen=True)
class ModelConfig(Value):
    name: str  # The gin name.
    vocab_size: int
    max_len: int
    d_model: int = 0
    blocks: tuple[BlockConfig, ...] = ()  # One for each layer. Empty for a model that is not a stack of Reloom's.
    encoder: tuple[BlockConfig, ...] = ()
    reversible: bool = False
    positions: Literal["learned", "axial", "none"] = "none"
    axial_shape: tuple[int, ...] | None = None
    axial_depths: tuple[int, ...] | None = None
    tied_head: bool = True
    embedding_std: float = 0.02
    embedding_scale: float = 1.0
    logit_divisor: float = 1.0
    logit_cap: float | None = None
    norm: Literal["layer", "rms"] = "layer"
    norm_eps: float = 1e-5
    dropout: float = 0.0
    separate_projections: bool = False  # Whether each part of a fused kernel has an adapter of its own.
    joint_projections: tuple[str, ...] = ()  # The exceptions, such as 'mlp.up'.
    recompute: Recompute | None = None
    lora: LoRAConfig | None = None

    @property
    def needs_gin(self) -> bool:
        """Whether building it runs code that only its gin file names: a user's block, or a model of Trax's."""
        return not self.blocks or any(block.branches is None for block in (*self.encoder, *self.blocks))

    def adapts_parts(self, layer: str) -> bool:
        return self.separate_projections and not layer.endswith(self.joint_projections)

    def to_json(self) -> dict[str, Any]:
        return json.loads(json.dumps(dataclasses.asdict(self)))

    @classmethod
    def from_json(cls, description: Any) -> "ModelConfig":
        import pydantic

        try:
            return _reader().validate_python(description)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            raise UserError(
                f"the model's description is damaged, or is from a newer Reloom ({'.'.join(map(str, first['loc']))}: "
                f"{first['msg']}). Restore it, or upgrade Reloom."
            ) from None

    def differences(self, other: "ModelConfig") -> dict[str, Change]:
        """The settings, by path, in which the two would compute different things from the same weights."""
        ours, theirs = (dict(_settings(config.to_json(), "model")) for config in (self, other))
        absent = dict.fromkeys([*ours, *theirs])
        return diff(absent | ours, absent | theirs)


@functools.cache
def _reader() -> Any:
    import pydantic

    return pydantic.TypeAdapter(ModelConfig)


def _settings(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict | list):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if key not in TRAINING_ONLY:
            yield from _settings(item, f"{path}.{key}")
