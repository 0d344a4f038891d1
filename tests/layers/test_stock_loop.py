import itertools

import jax
import numpy as np
import pytest

from reloom.compat import tl, trax
from reloom.layers import Lo, LoU, SwiGLU
from reloom.models import FastReformer, GPT2Block, ReLMBlock

pytestmark = pytest.mark.integration

TOKENS = np.arange(32).reshape(4, 8) % 7
BATCH = TOKENS, (TOKENS + 1) % 7, np.ones((4, 8), np.float32)


def stock_loop(model, folder):
    task = trax.supervised.training.TrainTask(
        itertools.repeat(BATCH),
        tl.WeightedCategoryCrossEntropy(),
        trax.optimizers.Adam(0.02),
        n_steps_per_checkpoint=20,
    )
    return trax.supervised.training.Loop(model, task, output_dir=str(folder), random_seed=0)


def test_layers_train_and_resume_in_a_plain_serial_under_a_stock_loop(tmp_path, monkeypatch):
    monkeypatch.setattr(trax.fastmath, "local_device_count", lambda: 1)

    def model():
        blocks = LoU(), Lo(4), SwiGLU(), ReLMBlock(), GPT2Block(d_model=8, n_heads=2, dropout=0.01)
        return tl.Serial(tl.Embedding(7, 8), *blocks, tl.Dense(7))

    loop = stock_loop(model(), tmp_path)
    loop.run(40)
    resumed = stock_loop(model(), tmp_path)
    assert resumed.step == 40
    logits, _ = jax.jit(resumed.model.pure_fn)(
        TOKENS, resumed.model.weights, resumed.model.state, jax.random.PRNGKey(0)
    )
    assert (logits.argmax(-1) == BATCH[1]).mean() > 0.9


@pytest.mark.exhaustive
def test_a_whole_model_trains_under_a_stock_loop(tmp_path, monkeypatch):
    monkeypatch.setattr(trax.fastmath, "local_device_count", lambda: 1)
    model = FastReformer(7, attention=["lsh"], max_len=8, d_model=8, n_layers=1, n_heads=2)
    stock_loop(tl.Serial(model), tmp_path).run(40)
    np.testing.assert_array_equal(jax.jit(model.logits)(model.weights, TOKENS).argmax(-1), BATCH[1])
