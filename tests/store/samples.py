"""Small things to store, and ways to damage them."""

import contextlib
import functools
import resource
import threading
from pathlib import Path
from unittest import mock

import jax
import numpy as np

from reloom.config.spec import RunSpec
from reloom.config.statements import parse_saved
from reloom.data.options import TokenizerOptions
from reloom.data.templates import plain_template
from reloom.data.tokenizer import train_tokenizer
from reloom.store import arrays as checksums
from reloom.store.run_folder import RunFolder, RunRecord
from reloom.store.stored import StoredWeights

CONFIG, OTHER_CONFIG = parse_saved("run.model = @GPT2\n"), parse_saved("run.steps = 9\n")


@functools.cache
def tokenizer(vocab_size=290):
    texts = [f"the weaver number {n} wove {n * 7} quick brown threads" for n in range(60)]
    return train_tokenizer(texts, TokenizerOptions(vocab_size=vocab_size))


def template(kind="pairs", vocab_size=290):
    return plain_template(kind, tokenizer(vocab_size))


def stored(weights, step=0, kind="pairs", settings=CONFIG, **rest):
    return StoredWeights(weights, template(kind), settings, step, **rest)


def record():
    return RunRecord({"data": "abc"}, "pairs", "GPT2", 123, tokenizer().fingerprint)


def recorded_folder(path, settings=CONFIG):
    folder = RunFolder(str(path))
    folder.write_run(RunSpec(settings, Path.cwd()), record(), template())
    return folder


def state(seed):
    random = np.random.default_rng(seed)
    return jax.device_put(
        {
            "weights.embedding": random.normal(size=(128, 64)).astype(np.float32),
            "weights.blocks.0.norm.scale": random.normal(size=8).astype(jax.numpy.bfloat16),
            "optimizer.0.mu['embedding']": random.normal(size=(8, 4)).astype(np.float32),
            "optimizer.count": np.int32(seed),
        }
    )


def save(checkpoints, step, arrays, progress=None, score=None):
    checkpoints.save(step, arrays, progress or {}, score)
    checkpoints.wait()


@contextlib.contextmanager
def holding_saves():
    """A save that starts in this block cannot end before the block does."""
    released, sum_of = threading.Event(), checksums.sum_of
    with mock.patch.object(checksums, "sum_of", lambda shards: released.wait(600) and sum_of(shards)):
        try:
            yield
        finally:
            released.set()


def targets(arrays):
    return {name: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for name, x in arrays.items()}


def assert_identical(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name in expected:
        have, want = np.asarray(actual[name]), np.asarray(expected[name])
        assert (have.dtype, have.shape) == (want.dtype, want.shape), name
        assert have.tobytes() == want.tobytes(), name


def largest_file(folder):
    return max((path for path in Path(folder).rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


@contextlib.contextmanager
def files_limited_to(size):
    """Makes the kernel refuse real writes, as a full disk does, and needs no privileges."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
