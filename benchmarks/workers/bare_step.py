"""Reloom's training step on random tokens, with no data or checkpoints. Arguments: steps, a config, gin bindings.

With -1 steps it only compiles, and reports the compiler's estimate of the step's memory.
"""

import json
import sys

from benchmarks.workers.timing import report_steps
from reloom.environment import prepare_process, release_freed_memory, restart_with_huge_pages

if __name__ == "__main__":
    restart_with_huge_pages()
    prepare_process()
    import jax
    import numpy as np

    from reloom.config.layering import load_config
    from reloom.data.sequences import Batch
    from reloom.parallel.sharding import shard_batch
    from reloom.training.plan import make_plan
    from reloom.training.resolving import resolve

    steps, config = int(sys.argv[1]), load_config(sys.argv[2], sys.argv[3:])
    plan = make_plan(resolve(config).spec, scores_all=True)
    trainer, length, rows = plan.trainer, plan.max_length, plan.settings.batch_size
    sizes = {"temporary_bytes": trainer.temporary_bytes(), "weight_bytes": 4 * plan.model.n_parameters()}
    if steps < 0:
        print(json.dumps(sizes))
        sys.exit()

    def read(first: int, count: int) -> Batch:
        inputs, targets = np.random.default_rng(first).integers(0, plan.model.vocab_size, (2, count, length), np.int32)
        positions = np.tile(np.arange(length, dtype=np.int32), (count, 1))
        return Batch(inputs, targets, positions, np.ones((count, length), np.float32), np.full(count, length, np.int32))

    def step() -> None:
        figures = jax.device_get(trainer.one_step(batch, np.zeros(2, np.uint32), 1e-3))
        assert figures["is_finite"]

    trainer.initialise(0)
    batch = shard_batch(read, rows, trainer.mesh)
    release_freed_memory()  # As `train` does.
    report_steps(step, rows * length, steps, **sizes)
