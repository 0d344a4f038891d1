"""Preparing data: how time and memory grow with the corpus, the encoder's rate, and the cost of rows."""

import contextlib
import itertools
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from benchmarks import harness
from benchmarks.harness import Result
from reloom.data.options import DataOptions, TokenizerOptions
from reloom.data.prepare import encode_sources, prepare
from reloom.data.sequences import Sequences
from reloom.data.sources import find_tokenizer
from reloom.data.tokenizer import usable_cores

LENGTH, BATCH = 512, 16


def measure(quick: bool) -> list[Result]:
    small, large = (5, 15) if quick else (50, 500)
    dialogue = harness.corpora() / "dialogue" / "train.tsv"
    with tempfile.TemporaryDirectory() as scratch:
        files = {megabytes: Path(scratch, f"{megabytes}.tsv") for megabytes in (small, large)}
        for megabytes, path in files.items():
            write_corpus(dialogue, path, megabytes)
        tables = {megabytes: Path(scratch, f"{megabytes}.parquet") for megabytes in (small, large)}
        for megabytes, path in tables.items():
            write_conversations(harness.corpora() / "chat" / "train.jsonl", path, megabytes)
        model = Path(scratch, "bpe.model")
        results = measure_rows(dialogue, model)

        def worker(task: str, corpus: Path) -> Callable[[], dict[str, float]]:
            return lambda: harness.run_worker("benchmarks.prepare", "--worker", task, corpus, model)

        runs = harness.alternate(
            {"small": worker("prepare", files[small]), "large": worker("prepare", files[large])}, rounds=1
        )
        talks = {megabytes: worker("prepare", path)() for megabytes, path in tables.items()}
        rates = harness.alternate(
            {side: worker(side, files[small]) for side in ("reloom", "peer")}, rounds=1 if quick else 3
        )
    growth, share = runs["large"]["seconds"] / runs["small"]["seconds"], rates["reloom"]["rate"] / rates["peer"]["rate"]
    return [
        Result(f"prepare {small} MB", runs["small"]["seconds"], "s"),
        Result(f"prepare {large} MB", runs["large"]["seconds"], "s"),
        Result("growth in time", growth, "x", at_most=1.1 * large / small),
        Result(f"peak memory, {small} MB, mapped files aside", runs["small"]["memory"], "MB"),
        Result(f"peak memory, {large} MB, mapped files aside", runs["large"]["memory"], "MB", at_most=1500),
        Result(f"first planning of rows, {large} MB", runs["large"]["plan_seconds"], "s"),
        Result(f"first batch from a warm cache, {large} MB", runs["large"]["warm_seconds"], "s"),
        *(Result(f"prepare {size} MB of Parquet conversations", run["seconds"], "s") for size, run in talks.items()),
        Result(
            "growth in time, Parquet",
            talks[large]["seconds"] / talks[small]["seconds"],
            "x",
            at_most=1.1 * large / small,
        ),
        Result(f"peak memory, {small} MB of Parquet, mapped files aside", talks[small]["memory"], "MB"),
        Result(f"peak memory, {large} MB of Parquet, mapped files aside", talks[large]["memory"], "MB", at_most=500),
        Result("the same with mapped files and libraries", talks[large]["resident"], "MB", at_most=500),
        Result(f"first planning of rows, {large} MB of Parquet", talks[large]["plan_seconds"], "s"),
        Result("from file to token cache", rates["reloom"]["rate"], "MB/s"),
        Result("SentencePiece's batch encoding", rates["peer"]["rate"], "MB/s"),
        Result("share of SentencePiece's rate", share, "x", at_least=0.8),
        *results,
    ]


def write_corpus(source: Path, path: Path, megabytes: int) -> None:
    """Repeats the dialogue pairs, numbering each line so that no two are the same."""
    lines, number = source.read_bytes().splitlines(keepends=True), 0
    with path.open("wb") as file:
        while file.tell() < megabytes * 1e6:
            file.write(b"%d. %s" % (number, lines[number % len(lines)]))
            number += 1


def write_conversations(source: Path, path: Path, megabytes: int) -> None:
    """Repeats the conversations, numbered. The file is uncompressed, so its size is about that of its text."""
    import pyarrow as pa
    from pyarrow import parquet

    talks, numbers = [json.loads(line)["messages"] for line in source.read_bytes().splitlines()], itertools.count()

    def numbered() -> pa.Table:
        rows = [[talk[0] | {"content": f"{next(numbers)}. {talk[0]['content']}"}, *talk[1:]] for talk in talks]
        return pa.table({"messages": rows})

    tables, size = [], 0
    while size < megabytes * 1e6:
        tables.append(numbered())
        size += tables[-1].nbytes
    # One row group, which is the hardest layout to read in little memory.
    whole = pa.concat_tables(tables)
    parquet.write_table(whole, path, row_group_size=len(whole), compression="none", use_dictionary=False)


def measure_rows(dialogue: Path, model: Path) -> list[Result]:
    tokenizer, train, _ = prepare(DataOptions(train=str(dialogue), holdout=0), TokenizerOptions(), model.parent)
    model.write_bytes(tokenizer.files()["bpe.model"])

    def first_batch_seconds(step: int) -> float:
        start = time.perf_counter()
        Sequences(train, tokenizer, LENGTH).shuffled(0, step * BATCH, BATCH)
        return time.perf_counter() - start

    rows = Sequences(train, tokenizer, LENGTH)
    timings = [(first_batch_seconds(1), first_batch_seconds(1_000_000)) for _ in range(50)]
    early, late = map(statistics.median, zip(*timings, strict=True))
    return [
        Result(f"real positions, dialogue at {LENGTH}", rows.fill, "share", at_least=0.95),
        Result(f"first batch of {BATCH} rows at step 1", early * 1000, "ms"),
        Result("the same at step 1,000,000, relative", late / early, "x", at_most=1.2),
    ]


@contextlib.contextmanager
def watched_memory() -> Iterator[list[float]]:
    """Samples resident memory that no file backs, in MB, of which the kernel keeps no peak."""
    process, samples, done = psutil.Process(), [], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            memory = process.memory_info()
            samples.append((memory.rss - getattr(memory, "shared", 0)) / 1e6)

    threading.Thread(target=watch).start()
    try:
        yield samples
    finally:
        done.set()


def work(task: str, corpus: Path, model: str, cache_dir: Path) -> dict[str, float]:
    if task == "prepare":
        marks, resident = [time.perf_counter()], 0.0
        with watched_memory() as memory:
            for _ in ("cold", "warm"):
                tokenizer, train, _ = prepare(DataOptions(train=str(corpus)), TokenizerOptions(), cache_dir)
                marks.append(time.perf_counter())
                resident = resident or harness.peak_megabytes()
                Sequences(train, tokenizer, LENGTH).shuffled(0, 0, BATCH)
                marks.append(time.perf_counter())
        times = {"seconds": marks[1] - marks[0], "plan_seconds": marks[2] - marks[1]}
        return {**times, "warm_seconds": marks[4] - marks[2], "memory": max(memory), "resident": resident}
    if task == "reloom":
        tokenizer = find_tokenizer(model)
        start = time.perf_counter()
        encode_sources(str(corpus), DataOptions(), tokenizer, cache_dir)
    else:
        import sentencepiece

        # The peer starts with its texts in memory, and stores nothing.
        processor = sentencepiece.SentencePieceProcessor(model_file=model)
        texts = corpus.read_text("utf-8").replace("\t", "\n").split("\n")
        start = time.perf_counter()
        for first in range(0, len(texts), 20_000):
            processor.encode(texts[first : first + 20_000], num_threads=usable_cores())
    return {"rate": corpus.stat().st_size / 1e6 / (time.perf_counter() - start)}


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["RELOOM_CACHE"] = folder
            print(json.dumps(work(sys.argv[2], Path(sys.argv[3]), sys.argv[4], Path(folder))))
    else:
        harness.main("prepare", measure)
