"""Tiny models of each family."""

from reloom.data.template import plain_template
from reloom.models.resolving import resolve_model_config
from reloom.store.bundle import write_bundle
from reloom.store.stored import StoredWeights
from tests.export.samples import tokenizer
from tests.tiny import lively_weights

_SIZES = "data.max_length = 96\nsizes.d_model = 24\nsizes.n_layers = 2\nsizes.n_heads = 4\nsizes.d_ff = 20\n"
FAMILIES = {
    "llama": "run.model = @Llama\nLlama.n_kv_heads = 1\nLlama.rope_scaling = {'kind': 'llama3', 'factor': 2, "
    "'original_max_len': 16}\nLlama.tied_head = False",
    "qwen2": "run.model = @Qwen2\nQwen2.n_kv_heads = 2\nQwen2.rope_base = 70",
    "qwen3": "run.model = @Qwen3\nsizes.d_head = 10\nQwen3.sliding_layers = [1]\nQwen3.window = 4",
    "gemma3": "run.model = @Gemma3\nGemma3.sliding_layers = [0]\nGemma3.window = 3\nGemma3.sliding_rope_base = 20\n"
    "Gemma3.query_scalar = 11\nGemma3.rope_scaling = {'kind': 'linear', 'factor': 2}",
    "gpt2 as llama": "run.model = @GPT2\nblock.norm = 'rms'\nblock.rotary = True\nblock.activation = 'swiglu'",
}


def family_bundle(folder, family, extra="", template=None):
    template = template or plain_template("pairs", tokenizer())
    model, config_text = resolve_model_config(f"{_SIZES}{FAMILIES[family]}\n{extra}", template.tokenizer.vocab_size)
    write_bundle(folder, StoredWeights(lively_weights(model), template, config_text, 7, model.config))
    return folder
