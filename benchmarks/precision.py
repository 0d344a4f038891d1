"""`-precision` and `-quantize`: what they cost in loss, int8 decoding beside llama.cpp, and large fine-tunes' memory.

`--parts` chooses what runs. The large models have random weights.
"""

import argparse
import functools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import harness, runs
from benchmarks.decoding import byte_tokenizer
from benchmarks.harness import Result
from benchmarks.quantization import llama
from benchmarks.scaling import LLAMA_8B
from benchmarks.workers.lora_task import BATCH, LENGTH, MODEL, QUESTION

LLAMA_1B = LLAMA_8B | {
    "num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True,
}  # fmt: skip
ADJUSTED = {"presence_penalty": 0.5, "min_p": 0.05, "logit_bias": {42: -5}, "logprobs": 5}
CLIENTS = 8


def time_decoding(bundle: str, quantize: str, new_tokens: str) -> dict[str, float]:
    """As in `llama-bench`, reading the prompt does not count."""
    import reloom

    model = reloom.load(bundle, quantize=None if quantize == "none" else quantize)

    def rate(prompts: int, **sampling: Any) -> float:
        def seconds(count: int) -> float:
            began = time.perf_counter()
            model.generate([QUESTION] * prompts, max_tokens=count, min_tokens=count, seed=0, **sampling)
            return time.perf_counter() - began

        seconds(2)
        rounds = range(3 if prompts == 1 else 1)
        return statistics.median(
            prompts * int(new_tokens) / (seconds(2 + int(new_tokens)) - seconds(2)) for _ in rounds
        )

    if quantize != "int8":
        return {"alone": rate(1, temperature=0)}
    return {"alone": rate(1, temperature=0), "adjusted": rate(1, **ADJUSTED), "together": rate(CLIENTS, temperature=0)}


def _decoding(scratch: Path, quick: bool) -> list[Result]:
    bundle, count = scratch / "bundle", 4 if quick else 64
    runs.reloom("import", "-from", MODEL, "-dir", bundle)
    runs.reloom("export", "-dir", bundle, "-format", "gguf", "-quantize", "q8_0", "-out", scratch / "gguf")

    def peer() -> dict[str, float]:
        done = llama("bench", scratch / "gguf" / "model.gguf", "-p", 0, "-n", count, "-r", 3, "-o", "json")
        return {"alone": json.loads(done.stdout)[0]["avg_ts"]}

    worker = functools.partial(harness.run_worker, "benchmarks.precision", "time_decoding", bundle)
    sides = {kind: functools.partial(worker, kind, count) for kind in ("none", "int8", "int4")}
    rates = harness.alternate({**sides, "llama.cpp, q8_0": peer}, 1 if quick else 3)
    int8 = rates["int8"]
    return [
        *(Result(f"One prompt, quantised as {name}", rate["alone"], "tokens/s") for name, rate in rates.items()),
        Result("int8 over llama.cpp", int8["alone"] / rates["llama.cpp, q8_0"]["alone"], "x", at_least=1),
        Result("int8 with penalties and log probabilities, over greedy", int8["adjusted"] / int8["alone"], "x"),
        Result(f"int8, {CLIENTS} prompts at once over one", int8["together"] / int8["alone"], "x", at_least=3),
    ]


def _scoring(scratch: Path, quick: bool) -> list[Result]:
    runs.reloom("import", "-from", MODEL, "-dir", scratch / "bundle")
    data = "-val", harness.corpora() / "chat" / "val.jsonl", "-limit", 1 if quick else 8, "-max_length", LENGTH
    evaluate = functools.partial(runs.reloom, "evaluate", "-dir", scratch / "bundle", *data, "-batch_size", 1)
    exact = evaluate("-precision", "float32")["loss"]
    results = [Result("Loss in float32", exact, "nats/token")]
    for flag, kind in (("-precision", "bfloat16"), ("-quantize", "int8"), ("-quantize", "int4")):
        figures, most = evaluate(flag, kind), None if kind == "int4" else 0.02
        results.append(Result(f"{kind}: added loss", figures["loss"] - exact, "nats/token", at_most=most))
        if "kl_divergence" in figures:
            results.append(Result(f"{kind}: KL divergence", figures["kl_divergence"], "nats/token"))
    return results


def _learning(scratch: Path, quick: bool) -> list[Result]:
    """Validation losses after the same steps."""
    chat, quiet = harness.corpora() / "chat", ("-gin", "run.samples = 0")
    small = "-config", "llama", *runs.dialogue(), "-steps", 2 if quick else 100, "-gin", "run.eval_rows = 128", *quiet
    data = "-train", chat / "train.jsonl", "-val", chat / "val.jsonl", "-gin", "run.eval_rows = 4", *quiet
    lora = "-init_from", MODEL, *data, "-max_length", 256, "-steps", 1 if quick else 6
    cases = {
        **{
            f"From scratch, {kind}, seed {seed}": (*small, "-precision", kind, "-seed", seed)
            for kind in ("float32", "bfloat16")
            for seed in (0, 1)
        },
        **{f"LoRA, {kind}": (*lora, "-precision", kind) for kind in ("float32", "bfloat16")},
        "LoRA, int8": (*lora, "-quantize", "int8"),
    }
    return [
        Result(name, runs.reloom("train", "-dir", scratch / name, *flags, cache=scratch)["val_loss"], "nats/token")
        for name, flags in cases.items()
    ]


def write_random(folder: str) -> dict[str, int]:
    """A bundle in bfloat16, of the shape that the folder's config.json gives."""
    from reloom.data.templates import plain_template
    from reloom.deferred import Deferred
    from reloom.formats.importing import read_outline
    from reloom.models.resolving import model_from
    from reloom.store.bundle import write_bundle
    from reloom.store.stored import StoredWeights

    outline = read_outline(folder)
    assert outline
    model, settings = model_from(outline.settings, outline.vocab_size)
    values = (0.02 * np.random.default_rng(0).standard_normal(1_000_003)).astype("bfloat16")
    weights = {
        name: Deferred(x.shape, values.dtype, functools.partial(np.resize, values, x.shape))
        if len(x.shape) > 1
        else np.ones(x.shape, np.float32)
        for name, x in model.weight_shapes().items()
    }
    template = plain_template("text", byte_tokenizer(outline.vocab_size))
    write_bundle(Path(folder, "bundle"), StoredWeights(weights, template, settings, 0, model.config))
    return {"parameters": model.n_parameters()}


def size_step(folder: str, quantize: str, *bindings: str) -> dict[str, Any]:
    """What `-dry_run` gives, from config.json alone."""
    import jax

    from reloom.config.layering import load_config
    from reloom.parallel.topology import Target
    from reloom.training.dry_run import dry_run

    flags = {"run.init_from": folder, "run.quantize": quantize, "run.batch_size": BATCH, "data.max_length": LENGTH}
    return dry_run(load_config(None, bindings, flags), target=Target("this CPU", jax.devices(), sys.maxsize))


def _memory(scratch: Path, quick: bool) -> list[Result]:
    results = []
    for name, config, kind, most in (("8B", LLAMA_8B, "int4", 10), ("1.2B", LLAMA_1B, "int8", 4)):
        (scratch / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 4} if quick else config))
        planned = harness.run_worker("benchmarks.precision", "size_step", scratch, kind)["step_bytes"]
        results.append(Result(f"{name} in {kind}: planned by the compiler", planned / 1e9, "GB", at_most=most))
    harness.run_worker("benchmarks.precision", "write_random", scratch)
    (text := scratch / "text.txt").write_text(QUESTION * 64)
    (val := scratch / "val.txt").write_text(QUESTION[::-1])
    data = "-train", text, "-val", val, "-batch_size", BATCH, "-max_length", 32 if quick else LENGTH, "-steps", 1
    source = "-init_from", scratch / "bundle", "-quantize", "int8", "-gin", "run.samples = 0"
    peak = runs.reloom("train", "-dir", scratch / "run", *source, *data)["peak_megabytes"]
    return [*results, Result("1.2B in int8: the command's peak", peak / 1e3, "GB", at_most=4)]


PARTS = {"decoding": _decoding, "scoring": _scoring, "learning": _learning, "memory": _memory}
WORKERS: dict[str, Any] = {work.__name__: work for work in (time_decoding, write_random, size_step)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.precision", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that the benchmark runs")
    args = parser.parse_args()
    for part in args.parts:
        try:
            with tempfile.TemporaryDirectory() as scratch:
                harness.publish(f"precision.{part}{'.quick' * args.quick}", PARTS[part](Path(scratch), args.quick))
        except harness.MissingCorporaError as error:
            print(f"Skipped {part}: {error}.")


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in WORKERS:
        from reloom.environment import prepare_process

        prepare_process()
        print(json.dumps(WORKERS[sys.argv[1]](*sys.argv[2:])))
    else:
        main()
