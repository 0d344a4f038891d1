"""The Reformer paper's duplication task, `0 w 0 w`: only attention that looks content up can copy the second half."""

import jax
import numpy as np

from benchmarks import harness
from benchmarks.harness import Result
from reloom.config.statements import parse_saved
from reloom.data.sequences import Batch
from reloom.models.resolving import model_from
from reloom.optimizers import AdamW, warmup_linear
from reloom.parallel.sharding import make_mesh
from reloom.training.step import Step
from reloom.training.trainer import Trainer

LENGTH, SYMBOLS, ROWS = 128, 128, 16
MODEL = """
run.model = @Decoder
data.max_length = {length}
Decoder.blocks = [@LSHBlock]
Decoder.tied_head = False
Decoder.embedding_std = 1.0
sizes.n_layers = 1
sizes.d_model = 64
sizes.n_heads = 4
LSHBlock.window = 8
LSHBlock.n_buckets = 16
LSHBlock.n_hashes = {hashes}
"""


def _batch(random: np.random.Generator, rows: int) -> Batch:
    half = random.integers(1, SYMBOLS, (rows, LENGTH // 2), np.int32)
    half[:, 0] = 0
    tokens, positions = np.tile(half, 2), np.tile(np.arange(LENGTH, dtype=np.int32), (rows, 1))
    mask = np.float32((positions >= LENGTH // 2) & (positions < LENGTH - 1))
    return Batch(tokens, np.roll(tokens, -1, 1), positions, mask, np.full(rows, LENGTH, np.int32))


def measure(quick: bool) -> list[Result]:
    models = {n: model_from(parse_saved(MODEL.format(hashes=n, length=LENGTH)), SYMBOLS)[0] for n in (1, 2, 4, 8)}
    random, steps = np.random.default_rng(0), 20 if quick else 1000
    trainer = Trainer(Step(models[4], AdamW(weight_decay=0.0)), make_mesh(devices=jax.devices()[:1]), ROWS, LENGTH)
    trainer.initialise(0)
    rate = warmup_linear(0.01, steps, decay_share=0.3)
    for step in range(1, steps + 1):
        trainer.one_step(_batch(random, ROWS), np.array([0, step], np.uint32), rate(step))
    test, results = _batch(random, 256), []
    for hashes, model in models.items():
        predicted = jax.jit(model.logits)(trainer.state.weights, test.inputs).argmax(-1)
        accuracy = float(np.average(predicted == test.targets, weights=test.mask))
        results.append(
            Result(f"Copied with {hashes} hash(es)", 100 * accuracy, "%", at_least=99 if hashes == 4 else None)
        )
    return results


if __name__ == "__main__":
    harness.main("duplication", measure)
