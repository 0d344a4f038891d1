"""Exports a GPT-2-shaped model as a folder that `transformers` loads. It needs no PyTorch to do so."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from reloom.config.saved import model_bindings
from reloom.convert.gpt2_layout import BODY_PREFIX, EMBEDDING, HEAD, HUB_HEAD, hub_names
from reloom.convert.hub_files import WEIGHTS_FILE
from reloom.data.tokenizer import BYTE_LEVEL_FILE
from reloom.errors import UserError
from reloom.export import checking, folder
from reloom.export.hub_tokenizer import require_same_ids, tokenizer_files
from reloom.layers import FeedForward, FullAttention
from reloom.models.language_model import LanguageModel
from reloom.models.stacked import StackedModel
from reloom.store.files import to_json
from reloom.store.loading import LoadedModel
from reloom.store.staging import staged

_ROLES = {"bos": "start", "eos": "end", "pad": "pad"}
_BRANCHES = {"mixer": FullAttention, "mlp": FeedForward}
_GPT2_OPTIONS = {"norm": "layer", "rotary": False, "qk_norm": False, "bias": True}


def export(loaded: LoadedModel, out: Path) -> float:
    if reason := obstacle(loaded.model):
        raise UserError(
            f"the huggingface format holds GPT-2's architecture only, and this {loaded.model.name} {reason}. "
            "Use -format bundle, stablehlo or savedmodel."
        )
    tokenizer = loaded.tokenizer
    ids = {f"{name}_token_id": getattr(tokenizer.special, role) for name, role in _ROLES.items()}
    config = _config(loaded) | ids
    generation = ids | ({"suppress_tokens": list(tokenizer.control_ids)} if tokenizer.control_ids else {})
    contents = {
        **tokenizer_files(tokenizer, loaded.kind, loaded.model.max_len),
        "config.json": to_json(config),
        "generation_config.json": to_json(generation),
        WEIGHTS_FILE: safetensors.numpy.save(_tensors(loaded, config["n_layer"]), metadata={"format": "pt"}),
    }
    with staged(out) as draft:
        folder.write_files(draft, contents)
        folder.write_record(draft, "huggingface", loaded)
        require_same_ids((draft / BYTE_LEVEL_FILE).read_bytes(), tokenizer, loaded.kind)
        prompt = checking.framed_probe(loaded)
        return checking.require_same_logits(_logits_of(draft, prompt), checking.full_pass(loaded, prompt))


def obstacle(model: LanguageModel) -> str | None:
    """Why `GPT2LMHeadModel` cannot compute what this model does, if it cannot."""
    if not isinstance(model, StackedModel):
        return "is built of Trax's own layers"
    if model.has_encoder:
        return "has an encoder"
    if model.stack.reversible:
        return "is reversible"
    for block in model.stack.blocks:
        if {name: type(branch) for name, branch in block.branches.items()} != _BRANCHES:
            return f"has a {block.name}, which is not full attention followed by a feed-forward layer"
        attention, feed_forward = block.branches.values()
        assert isinstance(attention, FullAttention) and isinstance(feed_forward, FeedForward)
        for name, usual in _GPT2_OPTIONS.items():
            if getattr(attention.options, name) != usual:
                return f"has block.{name} = {getattr(attention.options, name)!r}"
        if feed_forward.activation != "gelu":
            return f"has block.activation = {feed_forward.activation!r}"
    shapes = {name: weight.shape for name, weight in model.weight_shapes().items()}
    if "positions.embedding" not in shapes:
        return "has no table of learned positions"
    if any(shape[0] != shape[1] for name, shape in shapes.items() if name.endswith("mixer.out.kernel")):
        return "has heads whose sizes do not add up to sizes.d_model"
    n_heads = {getattr(block.branches["mixer"], "n_heads", None) for block in model.stack.blocks}
    if len(n_heads) > 1 or len({shape for name, shape in shapes.items() if name.endswith("up.kernel")}) > 1:
        return "has blocks of different sizes"
    return None


def _config(loaded: LoadedModel) -> dict[str, Any]:
    model: Any = loaded.model
    width, hidden = loaded.weights["blocks.0.mlp.up.kernel"].shape
    bindings = model_bindings(loaded.config_text)
    dropout = bindings.values_of("sizes").get("dropout") or bindings.values_of(model.name).get("dropout")
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "dtype": "float32",
        "vocab_size": model.vocab_size,
        "n_positions": model.max_len,
        "n_embd": width,
        "n_inner": hidden,
        "n_layer": len(model.stack.blocks),
        "n_head": model.stack.branches["blocks.0.mixer"].n_heads,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "tie_word_embeddings": HEAD not in loaded.weights,
        **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), float(dropout or 0)),
    }


def _tensors(loaded: LoadedModel, n_layers: int) -> dict[str, np.ndarray]:
    weights = {name: np.asarray(weight) for name, weight in loaded.weights.items()}
    weights[EMBEDDING] = weights[EMBEDDING][: loaded.model.vocab_size]
    tensors = {BODY_PREFIX + theirs: weights[ours] for ours, theirs in hub_names(n_layers).items()}
    if HEAD in weights:
        tensors[HUB_HEAD] = weights[HEAD].T[: loaded.model.vocab_size]
    return {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}


def _logits_of(export: Path, tokens: list[int]) -> np.ndarray:
    """GPT-2 in plain NumPy, from the written files alone, so that it shares no mistake with the exporter."""
    config = json.loads((export / "config.json").read_bytes())
    tensors = safetensors.numpy.load_file(export / WEIGHTS_FILE)

    def dense(name: str, x: np.ndarray) -> np.ndarray:
        return x @ tensors[f"transformer.{name}.weight"] + tensors[f"transformer.{name}.bias"]

    def norm(name: str, x: np.ndarray) -> np.ndarray:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + config["layer_norm_epsilon"])
        return x * tensors[f"transformer.{name}.weight"] + tensors[f"transformer.{name}.bias"]

    length, embedding = len(tokens), tensors["transformer.wte.weight"]
    x = embedding[tokens] + tensors["transformer.wpe.weight"][:length]
    for block in (f"h.{index}" for index in range(config["n_layer"])):
        heads = dense(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)).reshape(length, 3, config["n_head"], -1)
        q, k, v = heads.transpose(1, 2, 0, 3)
        scores = np.where(np.tri(length, dtype=bool), q @ k.swapaxes(1, 2) * q.shape[-1] ** -0.5, -np.inf)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = shares / shares.sum(-1, keepdims=True) @ v
        x = x + dense(f"{block}.attn.c_proj", mixed.swapaxes(0, 1).reshape(length, -1))
        h = dense(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))
        x = x + dense(f"{block}.mlp.c_proj", h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3))))
    return norm("ln_f", x) @ (embedding if config["tie_word_embeddings"] else tensors["lm_head.weight"]).T
