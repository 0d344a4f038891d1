import jax
import jax.numpy as jnp
import numpy as np
import pytest

from reloom.compat import trax
from reloom.layers import Context
from reloom.models import ReLM
from tests.reference import kernels as naive
from tests.reference import relm
from tests.tiny import OURS, lively_weights, tiny_model

TOKENS, TARGETS = np.random.default_rng(0).integers(0, 50, (2, 1, 21))


@pytest.mark.parametrize("name", [*OURS, "gemma3", "lfm2", "ngrams"])
@pytest.mark.exhaustive_but("recall", "hybrid", "encoder_decoder")
def test_the_loss_of_a_packed_row_is_that_of_its_examples_alone(name):
    model = tiny_model(name)
    weights, spans = lively_weights(model), [(0, 4, 9), (9, 14, 18)]
    mask = np.zeros((1, 21), np.float32)
    alone = 0
    for start, separator, end in spans:
        mask[0, separator:end] = 1
        logits = jax.jit(model.logits)(weights, TOKENS[:, start:end], np.array([separator - start + 1]))
        assert logits.shape == (1, 9, 50)
        alone += naive.cross_entropy(logits, TARGETS[:, start:end], mask[:, start:end], 50, 0.0)
    context = Context(naive.packed_positions([9, 9, 1, 1, 1]))
    _, sums = jax.jit(model.loss)(weights, TOKENS, TARGETS, mask, context)
    assert float(sums["loss"]) == pytest.approx(float(alone), rel=1e-5)


@pytest.mark.parametrize("name", [*OURS, "trax_transformer"])
def test_a_later_token_never_changes_an_earlier_logit(name):
    model = tiny_model(name)
    weights, logits = lively_weights(model), jax.jit(model.logits)
    edited = np.concatenate([TOKENS[:, :12], (TOKENS[:, 12:] + 1) % 50], axis=1)
    moved = np.abs(logits(weights, TOKENS, np.array([5])) - logits(weights, edited, np.array([5]))).max(-1)[0]
    assert moved[:12].max() < 1e-5 < moved[12:].min()


def test_the_encoder_reads_its_context_in_both_directions():
    model = tiny_model("encoder_decoder")
    encode = jax.jit(lambda x: model._encode(lively_weights(model), x, np.full((1, 21), 5), Context.whole_rows(x))[0])
    edited = TOKENS.copy()
    edited[0, 5] += 1
    assert np.abs(encode(TOKENS) - encode(edited))[0, 0].max() > 1e-3


def test_published_relm_equals_its_equations():
    model = tiny_model("relm", extra="LoU.gate = 'raw'\nLoU.wiring = 'published'\n")
    weights = lively_weights(model)
    expected = relm.logits(weights, TOKENS[0], n_layers=2)[:, :50]
    np.testing.assert_allclose(jax.jit(model.logits)(weights, TOKENS)[0], expected, atol=1e-4)


@pytest.mark.exhaustive
def test_default_relm_stays_finite_at_full_size():
    model = ReLM(256, max_len=4096, d_model=512, n_layers=9)
    tokens = np.random.default_rng(0).integers(0, 256, (1, 4096))

    def loss(weights):
        return model.loss(weights, tokens, tokens[:, ::-1], jnp.ones((1, 4096)), Context.whole_rows(tokens))[0]

    value_and_grad, weights = jax.jit(jax.value_and_grad(loss)), model.initial_weights(0)
    for _ in range(3):
        value, grads = value_and_grad(weights)
        assert all(np.isfinite(x).all() for x in [value, *grads.values()])
        weights = {name: weight - 1e-3 * np.sign(grads[name]) for name, weight in weights.items()}


@pytest.mark.exhaustive
def test_a_stock_model_is_fed_as_trax_feeds_it():
    model = tiny_model("trax_transformer")
    stock = trax.models.TransformerLM(50, d_model=16, d_ff=32, n_layers=2, n_heads=2, max_len=48, mode="eval")
    stock.init(trax.shapes.signature(TARGETS), rng=jax.random.PRNGKey(1))
    inputs = np.concatenate([[[7]], TARGETS[:, :-1]], axis=1)
    ours = jax.jit(model.logits)(model.initial_weights(1), inputs)
    np.testing.assert_allclose(
        ours, jax.jit(stock.pure_fn)(TARGETS, stock.weights, stock.state, stock.rng)[0], atol=1e-5
    )


@pytest.mark.parametrize("name", ["reformer", "hybrid"])
@pytest.mark.exhaustive
def test_bfloat16_products_keep_float32_weights_and_nearly_the_same_gradient(name):
    model = tiny_model(name)

    def gradient(weights, dtype):
        context = Context(np.arange(21)[None], np.uint32(1), dtype=dtype)
        return jax.grad(lambda w: model.loss(w, TOKENS, TARGETS, np.ones((1, 21), np.float32), context)[0])(weights)

    wide, narrow = (jax.jit(gradient, static_argnums=1)(lively_weights(model), t) for t in (jnp.float32, jnp.bfloat16))
    assert {str(grad.dtype) for grad in narrow.values()} == {"float32"}
    wide, narrow = (np.concatenate([np.ravel(grad) for grad in grads.values()]) for grads in (wide, narrow))
    assert 0 < np.linalg.norm(wide - narrow) < 0.1 * np.linalg.norm(wide)


def test_gpt2_starts_as_published():
    specs = tiny_model("gpt2").weight_specs(16)
    assert specs["tokens.embedding"].shape == (128, 16)
    assert specs["blocks.1.mixer.qkv.kernel"].std == specs["positions.embedding"].std == 0.02
    assert specs["blocks.1.mixer.out.kernel"].std == specs["blocks.1.mlp.down.kernel"].std == 0.01
    zeroed = tiny_model("gpt2", extra="block.zero_init = True").weight_specs(16)
    assert zeroed["blocks.0.mlp.down.kernel"].std == 0
