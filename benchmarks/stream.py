"""What making a batch of dialogue costs, beside a step of a small model."""

import tempfile
import timeit
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Result
from reloom.data.options import DataOptions, TokenizerOptions
from reloom.data.prepare import prepare
from reloom.data.sequences import Sequences

ROWS, LENGTH = 8, 512


def measure(quick: bool) -> list[Result]:
    with tempfile.TemporaryDirectory() as cache:
        data = prepare(DataOptions(str(harness.corpora() / "dialogue" / "train.tsv")), TokenizerOptions(), Path(cache))
        rows, firsts = Sequences(data.train, data.tokenizer, LENGTH), iter(range(0, 10**6, ROWS))
        batch_seconds = timeit.timeit(lambda: rows.shuffled(0, next(firsts), ROWS), number=100) / 100
    sizes = f"data.max_length = {LENGTH}", f"run.batch_size = {ROWS}"
    step = harness.run_worker("benchmarks.workers.bare_step", 1 if quick else 10, "reformer", *sizes)
    share = batch_seconds * step["tokens_per_second"] / (ROWS * LENGTH)
    return [Result("Making a batch, over a step of preset reformer", 100 * share, "%", at_most=2)]


if __name__ == "__main__":
    harness.main("stream", measure)
