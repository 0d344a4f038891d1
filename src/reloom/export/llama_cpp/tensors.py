"""Between our weights and a GGUF file's tensors."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from reloom.config.options import RopeScaling
from reloom.convert.tensors import EMBEDDING, HEAD
from reloom.export.llama_cpp.architectures import Architecture
from reloom.layers.positions import rotary_frequencies
from reloom.layers.specs import Specs

POSITIONS = "positions.embedding"
_LAYERS = {"tokens": "token_embd", "positions": "position_embd", "final_norm": "output_norm", "head": "output"}
_BLOCK_LAYERS = {
    "mixer.norm": "attn_norm",
    "mixer.qkv": "attn_qkv",
    "mixer.q_norm": "attn_q_norm",
    "mixer.k_norm": "attn_k_norm",
    "mixer.out": "attn_output",
    "mixer.post_norm": "post_attention_norm",
    "mlp.norm": "ffn_norm",
    "mlp.up": "ffn_up",
    "mlp.down": "ffn_down",
    "mlp.post_norm": "post_ffw_norm",
}
_PARTS = {"q": "attn_q", "k": "attn_k", "v": "attn_v", "up": "ffn_up", "gate": "ffn_gate"}
_GEMMA3_27B_LAYERS = 62  # llama.cpp knows that model by its depth, and scales its queries by the width for each head.


@dataclasses.dataclass(frozen=True)
class Tensor:
    """`rows` of one of our weights, times `factor`. A kernel is transposed first, to [out, in]."""

    name: str
    weight: str
    rows: np.ndarray
    factor: float = 1.0

    def read(self, weights: Mapping[str, Any]) -> np.ndarray:
        return self._view(np.asarray(weights[self.weight]))[self.rows].astype(np.float32) * np.float32(self.factor)

    def restore(self, weights: Mapping[str, np.ndarray], values: np.ndarray) -> None:
        self._view(weights[self.weight])[self.rows] = values / np.float32(self.factor)

    def shape(self, specs: Specs) -> tuple[int, ...]:
        return len(self.rows), *self._view(np.broadcast_to(0, specs[self.weight].shape)).shape[1:]

    def _view(self, weight: np.ndarray) -> np.ndarray:
        return weight.T if self.weight.endswith(".kernel") else weight


def layout(architecture: Architecture, settings: Mapping[str, Any], specs: Specs) -> Iterator[Tensor]:
    scaled = "attn_q_norm" if architecture.traits["block.qk_norm"] else "attn_q"
    factor = (_assumed_query_scalar(architecture, settings) / settings["query_scalar"]) ** 0.5
    for weight in specs:
        layer, _, kind = weight.rpartition(".")
        for module, rows in _modules(architecture, specs, layer, weight):
            role = module.rpartition(".")[2]
            if weight in (EMBEDDING, HEAD):  # Ours are padded, and llama.cpp wants a row for each token.
                rows = rows[: settings["vocab_size"]]
            elif architecture.interleaves and role in ("attn_q", "attn_k"):
                rows = rows.reshape(-1, 2, settings["d_head"] // 2).swapaxes(1, 2).ravel()
            yield Tensor(f"{module}.{'bias' if kind == 'bias' else 'weight'}", weight, rows, factor ** (role == scaled))
    if HEAD not in specs and not architecture.ties_head:
        yield Tensor("output.weight", EMBEDDING, np.arange(settings["vocab_size"]))


def constants(settings: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Llama 3's scaling is stored as what each frequency is divided by."""
    if not (scaling := settings["rope_scaling"]) or scaling["kind"] != "llama3":
        return {}
    plain, scaled = (
        rotary_frequencies(settings["d_head"] // 2, settings["rope_base"], way)
        for way in (None, RopeScaling(**scaling))
    )
    return {"rope_freqs.weight": np.asarray(plain / scaled, np.float32)}


def _modules(architecture: Architecture, specs: Specs, layer: str, weight: str) -> Iterator[tuple[str, np.ndarray]]:
    rows = np.arange(specs[weight].shape[-1 if weight.endswith(".kernel") else 0])
    if layer in _LAYERS:
        yield _LAYERS[layer], rows
        return
    _, number, within = layer.split(".", 2)
    parts = specs[f"{layer}.kernel"].parts if f"{layer}.kernel" in specs else ()
    if len(parts) < 2 or (within == "mixer.qkv" and architecture.fuses_qkv):
        yield f"blk.{number}.{_BLOCK_LAYERS[within]}", rows
        return
    for part, width in parts:
        yield f"blk.{number}.{_PARTS[part]}", rows[:width]
        rows = rows[width:]


def _assumed_query_scalar(architecture: Architecture, settings: Mapping[str, Any]) -> int:
    if architecture.name == "gemma3" and settings["n_layers"] == _GEMMA3_27B_LAYERS:
        return settings["d_model"] // settings["n_heads"]
    return settings["d_head"]
