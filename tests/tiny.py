"""Models small enough to compile in a moment."""

import functools

SIZES = """
data.max_length = 48
sizes.d_model = 16
sizes.n_layers = 2
"""
HEADS = "sizes.n_heads = 2\nsizes.d_ff = 32\n"
WINDOWS = "LocalBlock.window = 5\nLSHBlock.window = 4\nLSHBlock.n_buckets = 4\n"
NEXT_VALUES = (
    "FastReformer.attention = ['lsh', 'local']\nFastReformer.positions = 'none'\n"
    "LSHBlock.next_values = True\nLSHBlock.key_tokens = [2, 4]\nLSHBlock.exact_buckets = 64\n"
)
LATE_VALUES = (
    "FastReformer.attention = ['lsh', 'local']\nFastReformer.positions = 'none'\n"
    "LSHBlock.late_values = [3, 1]\nLSHBlock.key_tokens = [1, 2]\nLSHBlock.exact_buckets = 16\n"
)
MODELS = {
    "reformer": f"run.model = @FastReformer\n{HEADS}{WINDOWS}",
    "next_values": f"run.model = @FastReformer\n{HEADS}{WINDOWS}{NEXT_VALUES}",
    "recall": f"run.model = @FastReformer\n{HEADS}{WINDOWS}{LATE_VALUES}",
    "relm": "run.model = @ReLM\nLo.d_hidden = 8\n",
    "gpt2": f"run.model = @GPT2\n{HEADS}",
    "hybrid": f"run.model = @Decoder\nDecoder.blocks = [@ReLMBlock, @LocalBlock]\nLocalBlock.window = 5\n{HEADS}",
    "delta": f"run.model = @Decoder\nDecoder.blocks = [@DeltaBlock]\nDecoder.positions = 'none'\n{HEADS}",
    "encoder_decoder": f"run.model = @EncoderDecoder\nEncoderDecoder.n_encoder_layers = 1\n{HEADS}",
    "trax_transformer": f"run.model = @trax.models.TransformerLM\nsizes.dropout = 0.0\n{HEADS}",
}
FAMILIES = {
    "llama": f"run.model = @Llama\n{HEADS}Llama.n_kv_heads = 1\n",
    "gemma3": f"run.model = @Gemma3\n{HEADS}sizes.n_heads = 4\nsizes.d_head = 6\nGemma3.n_kv_heads = 2\n"
    "Gemma3.window = 5\nGemma3.sliding_layers = [0]\nGemma3.sliding_rope_base = 50\n",
    "lfm2": f"run.model = @LFM2\n{HEADS}LFM2.conv_layers = [0]\n",
}
CLASSIFIERS = {"ngrams": "run.model = @NGrams\nNGrams.n_buckets = 64\n"}
OURS = [name for name in MODELS if not name.startswith(("trax", "next_values"))]


def tiny_config(name, extra=""):
    return SIZES + (MODELS | FAMILIES | CLASSIFIERS)[name] + extra


def resolve_model_config(gin_text, vocab_size):
    """The model of some gin text, and its settings with every default spelt out."""
    from reloom.config import statements
    from reloom.models.resolving import model_from

    config = statements.expand_macros(statements.parse(gin_text.rstrip() + "\n", "the config"))
    return model_from(config.where(lambda b: b.selector != "run" or b.parameter == "model"), vocab_size)


@functools.cache
def tiny_model(name, vocab_size=50, extra=""):
    return resolve_model_config(tiny_config(name, extra), vocab_size)[0]


def lively_weights(model, seed=0):
    """Weights that are nowhere zero or tiny, so that every path of the model shows in its logits. No compiling."""
    import numpy as np

    random = np.random.default_rng(seed)
    return {
        name: (name.endswith("scale") + 0.3 * random.standard_normal(weight.shape)).astype(np.float32)
        for name, weight in model.weight_shapes().items()
    }


def plan_of(given, vocab_size=None, mesh=None, devices=None, **options):
    """The plan of a new run from scratch. `given` is what `load_config` returns."""
    from reloom.config.layering import draft
    from reloom.training.plan import make_plan, mesh_for
    from reloom.training.resolving import spell_out

    spec = spell_out(draft(given).spec, vocab_size, devices, mesh).spec
    return make_plan(spec, mesh=mesh or mesh_for(spec.mesh, devices), **options)
