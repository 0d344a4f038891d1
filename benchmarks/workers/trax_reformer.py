"""Stock Trax's ReformerLM under its own Loop. Arguments: vocabulary, length, steps."""

import functools
import itertools
import sys

import jax
import numpy as np

from benchmarks.workers.timing import D_FF, HASHES, HEADS, LAYERS, WIDTH, WINDOW, report_steps
from reloom.compat import tl, trax

if __name__ == "__main__":
    vocabulary, length, steps = map(int, sys.argv[1:])
    chunks = {"chunk_len": WINDOW, "n_chunks_before": 1}
    model = trax.models.ReformerLM(
        vocabulary,
        d_model=WIDTH,
        d_ff=D_FF,
        d_attention_key=WIDTH // HEADS,
        d_attention_value=WIDTH // HEADS,
        n_layers=LAYERS,
        n_heads=HEADS,
        dropout=0.0,
        max_len=length,
        attention_type=[
            functools.partial(tl.SelfAttention, **chunks),
            functools.partial(tl.LSHSelfAttention, n_hashes=HASHES, n_buckets=length // WINDOW, **chunks),
        ],
        pos_type="axial",
        pos_axial_shape=(length // 64, 64),
        pos_d_axial_embs=(WIDTH // 4, WIDTH * 3 // 4),
        ff_activation=tl.Relu,
    )
    tokens = np.random.default_rng(0).integers(0, vocabulary, (1, length), np.int32)
    batches = itertools.repeat((tokens, tokens, np.ones(tokens.shape, np.float32)))
    task = trax.supervised.training.TrainTask(batches, tl.WeightedCategoryCrossEntropy(), trax.optimizers.Adam(1e-3))
    loop = trax.supervised.training.Loop(model, task, random_seed=0)
    report_steps(lambda: jax.block_until_ready(loop._run_one_step(0, False)), length, steps)
