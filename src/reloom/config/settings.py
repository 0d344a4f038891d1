"""The settings of a run that belong to no model. docs/gin.md describes each."""

import dataclasses
import difflib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import gin

from reloom.checks import (
    OBJECTIVES,
    PRECISIONS,
    QUANTIZED_TYPES,
    require_above_zero,
    require_at_most,
    require_choice,
    require_patterns,
    require_positive,
    require_share,
    require_whole,
)
from reloom.config.registry import configurable
from reloom.config.statements import Config, Reference
from reloom.data.options import DataOptions, TokenizerOptions
from reloom.errors import UserError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

T = TypeVar("T", bound="DataclassInstance")
_ANSWER_TOKENS, _LARGEST_GROUP = 64, 256
_MOST_LAYERS = 2**14  # Each is described in Python before a model's size is known.


@dataclasses.dataclass(frozen=True)
class RunConfig:
    model: Any = None  # This, `optimizer` and `schedule` are references, which gin turns into what they name.
    steps: int = 1000
    epochs: float | None = None
    batch_size: int = 16
    accumulate: int = 1
    seed: int = 0
    optimizer: Any = None
    schedule: Any = None
    learning_rate: float = 0.001
    warmup_steps: int = 100
    clip_norm: float | None = 1.0
    label_smoothing: float = 0.0
    precision: str = "auto"
    report_every: int = 50
    eval_every: int = 200
    eval_rows: int = 1024
    patience: int | None = None
    checkpoint_every: int = 200
    keep_checkpoints: int = 3
    samples: int = 4
    init_from: str | None = None
    init_skip: Sequence[str] = ()
    freeze: Sequence[str] = ()
    frozen_dtype: str = "auto"
    minutes: float | None = None
    init_allow: Sequence[str] = ()
    swap_dir: str | None = None
    attention_kernel: str = "auto"
    activation_megabytes: int = 1000
    token_noise: float = 0.0
    bpe_dropout: float = 0.0
    quantize: str | None = None
    objective: str = "sft"
    reward: str | None = None
    teacher: str | None = None
    rewording: float = 0.0
    replay: float = 0.0

    def __post_init__(self) -> None:
        for name in (
            "steps",
            "batch_size",
            "accumulate",
            "report_every",
            "eval_every",
            "eval_rows",
            "checkpoint_every",
            "keep_checkpoints",
        ):
            require_whole(f"run.{name}", getattr(self, name), least=1)
        for name in ("seed", "warmup_steps", "samples", "activation_megabytes"):
            require_whole(f"run.{name}", getattr(self, name))
        for name in ("epochs", "minutes", "learning_rate", "clip_norm"):
            require_above_zero(f"run.{name}", getattr(self, name))
        require_at_most("run.epochs", self.epochs, 2**31 - 1)
        for name, example in (("model", "GPT2"), ("optimizer", "AdamW"), ("schedule", "warmup_cosine")):
            value = getattr(self, name)
            if value is not None and not (hasattr(value, "__name__") or isinstance(value, Reference)):
                raise UserError(f"run.{name} takes a reference such as @{example}, without quotes or brackets.")
        for name in ("init_skip", "freeze"):
            object.__setattr__(self, name, require_patterns(f"run.{name}", getattr(self, name), "blocks.3.*"))
        object.__setattr__(self, "init_allow", require_patterns("run.init_allow", self.init_allow, "n_heads"))
        require_choice("run.frozen_dtype", self.frozen_dtype, ("auto", "float32", "bfloat16"))
        if self.swap_dir is not None and not (isinstance(self.swap_dir, str) and self.swap_dir.isprintable()):
            raise UserError(f"run.swap_dir = {self.swap_dir!r} is not a path. Put a folder's name in quotes.")
        if "://" in (self.swap_dir or ""):
            raise UserError(f"run.swap_dir = {self.swap_dir!r} is an address. Name a folder on a local disk.")
        require_positive("run", patience=self.patience)
        for name in ("label_smoothing", "token_noise", "bpe_dropout", "rewording", "replay"):
            require_share(f"run.{name}", getattr(self, name))
        require_choice("run.objective", self.objective, OBJECTIVES)
        require_choice("run.precision", self.precision, PRECISIONS)
        if self.quantize is not None:
            require_choice("run.quantize", self.quantize, QUANTIZED_TYPES)
        require_choice("run.attention_kernel", self.attention_kernel, ("auto", "fused", "portable"))


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Given to whichever model is chosen. None leaves a size to the model."""

    d_model: int | None = None
    n_layers: int | None = None
    n_heads: int | None = None
    d_head: int | None = None
    d_ff: int | None = None
    dropout: float | None = None

    def __post_init__(self) -> None:
        sizes = dataclasses.asdict(self)
        require_share("sizes.dropout", sizes.pop("dropout") or 0)
        require_positive("sizes", **sizes)
        require_at_most("sizes.n_layers", self.n_layers, _MOST_LAYERS)


@dataclasses.dataclass(frozen=True)
class MeshConfig:
    fsdp: int = 1
    tensor: int = 1

    def __post_init__(self) -> None:
        require_whole("mesh.fsdp", self.fsdp, least=-1)
        require_whole("mesh.tensor", self.tensor, least=1)


@dataclasses.dataclass(frozen=True)
class DPOConfig:
    beta: float = 0.1
    sft_weight: float = 1.0  # Of the chosen answers' next-token loss, without which both answers may fall.

    def __post_init__(self) -> None:
        require_above_zero("DPO.beta", self.beta)
        require_above_zero("DPO.sft_weight", self.sft_weight or None)


@dataclasses.dataclass(frozen=True)
class KTOConfig:
    beta: float = 0.1

    def __post_init__(self) -> None:
        require_above_zero("KTO.beta", self.beta)


@dataclasses.dataclass(frozen=True)
class GRPOConfig:
    group_size: int = 8
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        require_whole("GRPO.group_size", self.group_size, least=2)
        require_at_most("GRPO.group_size", self.group_size, _LARGEST_GROUP)
        require_positive("GRPO", max_tokens=self.max_tokens)

    def most_tokens(self, length: int) -> int:
        """Of an answer, in sequences of this length."""
        if self.max_tokens and self.max_tokens > length - length // 8:
            raise UserError(
                f"GRPO.max_tokens = {self.max_tokens} leaves the prompt no room in a sequence of {length} tokens. "
                f"Lower it, or give -max_length {2 * self.max_tokens}."
            )
        return self.max_tokens or min(_ANSWER_TOKENS, length // 2)


@dataclasses.dataclass(frozen=True)
class DistillConfig:
    beta: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.beta, int | float) or not 0 <= self.beta <= 1:
            raise UserError(f"Distill.beta = {self.beta!r} is impossible. Set it to a number from 0 to 1.")


configurable(Sizes, "sizes")
configured_objectives = {
    name.lower(): gin.external_configurable(kind, name, module="reloom")
    for name, kind in {"DPO": DPOConfig, "KTO": KTOConfig, "GRPO": GRPOConfig, "Distill": DistillConfig}.items()
}
configured_run = gin.external_configurable(RunConfig, "run", module="reloom")
configured_mesh = gin.external_configurable(MeshConfig, "mesh", module="reloom")
configured_data = gin.external_configurable(DataOptions, "data", module="reloom", denylist=["feedback"])
configured_tokenizer = gin.external_configurable(TokenizerOptions, "tokenizer", module="reloom")


def suggestion(name: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]}?" if close else "docs/gin.md lists the names."


def options_of(kind: type[T], selector: str, config: Config) -> T:
    """Without binding anything, so that commands that only read data need no Trax."""
    known = [f"{selector}.{field.name}" for field in dataclasses.fields(kind)]
    for binding in config.bindings:
        if binding.key.startswith(f"{selector}.{binding.parameter}") and binding.key not in known:
            raise UserError(f"{binding.where}: there is no setting {binding.key}. {suggestion(binding.key, known)}")
    return kind(**config.values_of(selector))


def data_options(config: Config) -> DataOptions:
    return options_of(DataOptions, "data", config)


def tokenizer_options(config: Config) -> TokenizerOptions:
    return options_of(TokenizerOptions, "tokenizer", config)
