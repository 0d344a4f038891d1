"""A model as values: what a bundle holds, and what a run folder or an importer gives."""

import dataclasses
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from reloom.config.model import ModelConfig
from reloom.config.statements import Config
from reloom.data.templates import Template
from reloom.data.tokenizer import Tokenizer
from reloom.environment import memory_bytes, require_memory

CONFIG_FILE = "config.gin"
MODEL_FILE = "model.json"
TEMPLATE_FILE = "template.json"
_WEIGHTS_SHARE = 0.8  # Of the memory. Programs, caches and the system need the rest.


@dataclasses.dataclass(frozen=True)
class Origin:
    """The Hugging Face model whose weights these are, adapters aside."""

    name: str  # A Hub id, or a folder.
    revision: str | None = None
    body: str | None = None  # The module that holds its text model, if `transformers` loads it with a vision model.

    def public(self) -> "Origin":
        """Without this machine's path."""
        return Origin(Path(self.name).name, body=self.body) if Path(self.name).is_absolute() else self


@dataclasses.dataclass(frozen=True)
class StoredWeights:
    weights: dict[str, Any]  # Each has `shape` and `dtype`, and can be sliced or given to `np.asarray`.
    template: Template
    settings: Config  # Those of the model alone.
    step: int = 0
    model_config: ModelConfig | None = None  # None if only `settings` describe it.
    origin: Origin | None = None
    precision: str = "float32"  # What it was trained or published in. 'auto' computes in nothing narrower.

    @property
    def tokenizer(self) -> Tokenizer:
        return self.template.tokenizer

    @property
    def kind(self) -> str:
        return self.template.kind

    def fingerprint(self) -> str:
        """Of each weight's first row, which spares reading them all."""
        checksum = 0
        for _, weight in sorted(self.weights.items()):
            checksum = zlib.crc32(np.asarray(weight[:1] if weight.shape else weight, np.float32).tobytes(), checksum)
        return f"{checksum:08x}"


def require_room_for_weights(size: int, quantized: Mapping[str, int] | None = None) -> None:
    """`quantized` has the size with each `-quantize`."""
    room = _WEIGHTS_SHARE * memory_bytes()
    fitting = (f"With -quantize {kind} it needs {x / 1e9:,.1f}." for kind, x in (quantized or {}).items() if x <= room)
    remedy = "Use a smaller model, or on a larger machine export this one with -format gguf, for llama.cpp."
    require_memory(size, "this model", next(fitting, remedy))


def model_config_from(description: Any) -> ModelConfig | None:
    return None if description is None else ModelConfig.from_json(description)


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> list[str]:
    """One line for each difference in names, shapes and types."""

    def describe(array: Any) -> str:
        return f"{np.dtype(array.dtype).name}{list(array.shape)}" if array is not None else "absent"

    pairs = {name: (describe(stored.get(name)), describe(wanted.get(name))) for name in sorted({*stored, *wanted})}
    return [f"{name}: stored {have}, expected {want}" for name, (have, want) in pairs.items() if have != want]


def summarise(problems: list[str], limit: int = 8) -> str:
    rest = [f"and {len(problems) - limit} more"] if len(problems) > limit else []
    return "".join(f"\n  {line}" for line in [*problems[:limit], *rest])
