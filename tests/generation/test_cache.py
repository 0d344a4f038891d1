"""Prefill and decode give the logits of the full pass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.tiny import OURS, lively_weights, tiny_model

OPTIONS = "block.rotary = True\nblock.qk_norm = True\nblock.norm = 'rms'\nblock.activation = 'swiglu'\n"
VARIANTS = {
    "next values with block options": ("next_values", OPTIONS),
    **{name: (name, "") for name in OURS},
    "reformer with block options": ("reformer", OPTIONS + "LSHBlock.n_buckets = (2, 4)\n"),
    "encoder_decoder with block options": ("encoder_decoder", OPTIONS + "sizes.n_layers = 1\n"),
    "grouped queries, sliding and full": ("gemma3", ""),
    "published relm": ("relm", "LoU.gate = 'raw'\nLoU.wiring = 'published'\n"),
    "reversible with a tied head": ("hybrid", "Decoder.reversible = True\n"),
}
PROMPTS = np.array([2, 7, 13])  # Shorter and longer than the local window of 5, and LSH's of 4.
STEPS = 20
FEW = 5  # Different tokens, so that phrases come again.


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.exhaustive_but(
    "next values with block options", "recall", "hybrid", "delta", "grouped queries, sliding and full"
)
def test_cached_logits_equal_the_full_pass(variant):
    name, extra = VARIANTS[variant]
    model = tiny_model(name, extra=extra)
    weights = lively_weights(model)
    if variant == "published relm":  # Its state explodes unless the raw gate stays near (0, 1).
        weights |= {key: 0.2 * value for key, value in weights.items() if key.endswith("gate.kernel")}
        weights |= {key: np.full_like(value, 0.5) for key, value in weights.items() if key.endswith("gate.bias")}
    tokens = np.random.default_rng(0).integers(FEW, size=(3, PROMPTS.max() + STEPS))
    rows, places = np.arange(3), PROMPTS + np.arange(STEPS)[:, None]

    @jax.jit
    def both_ways(weights, tokens):
        def decode(cache, positions):
            return model.decode(weights, cache, tokens[rows, positions], positions)[::-1]

        padded = jnp.where(np.arange(16) < PROMPTS[:, None], tokens[:, :16], 0)
        first, cache = model.prefill(weights, padded, jnp.asarray(PROMPTS), 40)
        cached = jnp.concatenate([first[None], jax.lax.scan(decode, cache, places)[1]])
        return cached, model.logits(weights, tokens, jnp.asarray(PROMPTS))

    cached, full = map(np.asarray, both_ways(weights, tokens))
    assert np.isfinite(full).all() and full.std() > 0.1
    np.testing.assert_allclose(cached, full[rows, np.vstack([PROMPTS - 1, places])], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "name", ["gpt2", "gemma3", "lfm2", "hybrid", "delta", "reformer", "next_values", "recall", "ngrams"]
)
@pytest.mark.exhaustive_but("gemma3", "lfm2", "recall")
def test_reading_in_pieces_equals_the_full_pass(name):
    model = tiny_model(name)
    weights, tokens = lively_weights(model), np.random.default_rng(0).integers(FEW, size=(1, 48))
    lengths = np.array([2, 8, 1, 7, 8, 8, 8, 5])  # Some pieces are padded, and some are longer than a window of 5.
    starts = 1 + np.cumsum(lengths) - lengths

    @jax.jit
    def both_ways(weights, tokens):
        def extend(cache, span):
            piece = jax.lax.dynamic_slice_in_dim(jnp.pad(tokens, ((0, 0), (0, 8))), span[0], 8, axis=1)
            return model.extend(weights, cache, piece, span[:1], span[1:], every=True)[::-1]

        cache = model.prefill(weights, tokens[:, :2], jnp.array([1]), 48)[1]
        return jax.lax.scan(extend, cache, np.stack([starts, lengths], 1))[1], model.logits(weights, tokens)

    pieces, full = map(np.asarray, both_ways(weights, tokens))
    read = np.concatenate([piece[0, :length] for piece, length in zip(pieces, lengths, strict=True)])
    np.testing.assert_allclose(read, full[0, 1:], atol=1e-4, rtol=0)


def test_only_plain_attention_can_be_rewound():
    spans = {name: tiny_model(name).extendable_span() for name in [*OURS, "gemma3"]}
    assert {name: span for name, span in spans.items() if span != 1} == {"gpt2": 48, "gemma3": 5, "encoder_decoder": 0}


def test_relm_has_the_same_small_cache_at_any_position():
    model = tiny_model("relm")
    prompt = (model.weight_shapes(), np.zeros((1, 4), np.int32), np.array([4]))
    for capacity in (4, 48):
        cache = jax.eval_shape(lambda *given, capacity=capacity: model.prefill(*given, capacity)[1], *prompt)
        assert [leaf.size for leaf in jax.tree.leaves(cache)] == [16, 16]
