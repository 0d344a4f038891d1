"""Greedy decoding against `transformers`, batched against alone, and time per token along a sequence.

Weights are random, and the end token is banned, so that every side writes the same number of tokens.
"""

import dataclasses
import functools
import json
import random
import statistics
import string
import sys
import time
from collections.abc import Callable
from typing import Any

from benchmarks.harness import Result, alternate, main, run_worker

PROMPT = "Once upon a time"  # A token a character.
JOBS = 8


@dataclasses.dataclass(frozen=True)
class Workload:
    width: int
    layers: int
    heads: int
    vocabulary: int
    new_tokens: int
    repeats: int
    batched: bool = True


WORKLOADS = {
    "quick": Workload(32, 1, 2, 512, 16, 1),
    "small": Workload(256, 4, 4, 8192, 128, 7),
    "124M": Workload(768, 12, 12, 50257, 64, 2, batched=False),
}
TARGETS = {"small": 4.0, "124M": 2.3}


def tokens_per_second(write: Callable[[], int], repeats: int) -> float:
    """`write` reads a prompt, writes tokens and returns their number. Its first call, which compiles, is left out."""
    rates = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        rates.append(write() / (time.perf_counter() - began))
    return statistics.median(rates[1:])


def byte_tokenizer(size: int) -> Any:
    import tokenizers

    from reloom.data.tokenizer_json import JsonTokenizer

    pieces = [*tokenizers.pre_tokenizers.ByteLevel.alphabet(), *(f"w{n}" for n in range(size - 257))]
    bytewise = tokenizers.Tokenizer(tokenizers.models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    bytewise.add_special_tokens(["<|endoftext|>"])
    return JsonTokenizer(bytewise.to_str().encode())


def random_model(model: str, size: Workload, length: int = 1024) -> Any:
    from reloom.config.statements import parse_saved
    from reloom.data.templates import plain_template
    from reloom.generation.generator import Generator
    from reloom.models.resolving import model_from
    from reloom.store.loading import LoadedModel

    tokenizer = byte_tokenizer(size.vocabulary)
    gin = f"run.model = @{model}\nsizes.d_model = {size.width}\nsizes.n_layers = {size.layers}\n"
    heads = f"sizes.n_heads = {size.heads}\n" if model == "GPT2" else ""
    given = parse_saved(f"{gin}{heads}data.max_length = {length}\n")
    built, config = model_from(given, tokenizer.vocab_size)
    return Generator(LoadedModel(built, built.initial_weights(0), plain_template("text", tokenizer), config, 0, model))


def time_reloom(size: Workload) -> dict[str, float]:
    model = random_model("GPT2", size)

    def write(jobs: int) -> int:
        lengths = dict(max_tokens=size.new_tokens, min_tokens=size.new_tokens)
        return sum(len(done.tokens) for done in model.generate([PROMPT] * jobs, temperature=0, **lengths))

    rates = {"alone": tokens_per_second(lambda: write(1), size.repeats)}
    if size.batched:
        rates["batched"] = tokens_per_second(lambda: write(JOBS), (size.repeats + 1) // 2)
    return rates


def time_transformers(size: Workload) -> dict[str, float]:
    import torch
    import transformers

    config = transformers.GPT2Config(
        vocab_size=size.vocabulary,
        n_embd=size.width,
        n_layer=size.layers,
        n_head=size.heads,
        bos_token_id=0,
        eos_token_id=0,
        pad_token_id=0,
    )
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), torch.tensor([list(PROMPT.encode())])

    def write() -> int:
        lengths = dict(max_new_tokens=size.new_tokens, min_new_tokens=size.new_tokens)
        with torch.inference_mode():
            return model.generate(prompt, do_sample=False, use_cache=True, **lengths).shape[1] - prompt.shape[1]

    return {"alone": tokens_per_second(write, size.repeats)}


def time_relm(size: Workload) -> dict[str, float]:
    """The median time a token in the first and the last eighth of a row."""
    from reloom.generation.engine import Engine
    from reloom.generation.settings import Sampling

    length = 32 * size.new_tokens
    engine, count = Engine(random_model("ReLM", size, length).loaded), length - len(PROMPT)
    eighths: list[list[float]] = [[] for _ in range(8)]
    for _ in range(4):
        job = engine.submit(PROMPT, Sampling(max_tokens=count, min_tokens=count, temperature=0))
        while not job.finish_reason:
            before, began = len(job.tokens), time.perf_counter()
            engine.step()
            eighths[8 * before // count].append((time.perf_counter() - began) / (len(job.tokens) - before))
    return {"early": statistics.median(eighths[0]), "late": statistics.median(eighths[-1])}


def time_lsh(size: Workload) -> dict[str, float]:
    """The median time a token after a short prompt and after a long one."""
    from reloom.generation.engine import Engine
    from reloom.generation.settings import Sampling

    length, count = 512 * size.new_tokens, 4 * size.new_tokens
    engine = Engine(random_model("FastReformer", dataclasses.replace(size, layers=2), length).loaded)

    def after(tokens: int) -> float:
        prompt = "".join(random.Random(0).choices(string.ascii_letters, k=tokens - count))
        job, times = engine.submit(prompt, Sampling(max_tokens=count, min_tokens=count, temperature=0)), []
        while not job.finish_reason:
            before, began = len(job.tokens), time.perf_counter()
            engine.step()
            if before:
                times.append((time.perf_counter() - began) / (len(job.tokens) - before))
        return statistics.median(times)

    return {"early": after(length // 64), "late": after(length)}


WORKERS = {"reloom": time_reloom, "transformers": time_transformers, "relm": time_relm, "lsh": time_lsh}


def measure(quick: bool) -> list[Result]:
    worker, results = functools.partial(run_worker, "benchmarks.decoding"), []
    for workload in ["quick"] if quick else TARGETS:
        sides = {name: functools.partial(worker, name, workload) for name in ("reloom", "transformers")}
        ours, peer = alternate(sides, 1 if quick else 3).values()
        label, target = f"GPT-2 {workload}", TARGETS.get(workload)
        results += [
            Result(f"{label}, Reloom", ours["alone"], "tokens/s"),
            Result(f"{label}, transformers", peer["alone"], "tokens/s"),
            Result(f"{label}, Reloom over transformers", ours["alone"] / peer["alone"], "x", at_least=target),
        ]
        if "batched" in ours:
            results.append(Result(f"{label}, {JOBS} prompts at once over one", ours["batched"] / ours["alone"], "x"))
    relm, lsh = (worker(name, "quick" if quick else "small") for name in ("relm", "lsh"))
    growth = relm["late"] / relm["early"]
    return [
        *results,
        Result("ReLM, a token at the start of a row", 1000 * relm["early"], "ms"),
        Result("ReLM, a token at its end over one at its start", growth, "x", at_most=None if quick else 1.1),
        Result("Reformer, a token after a short prompt", 1000 * lsh["early"], "ms"),
        Result("Reformer, a token after one 64 times as long", 1000 * lsh["late"], "ms"),
    ]


if __name__ == "__main__":
    if sys.argv[1:] and sys.argv[1] in WORKERS:
        from reloom.environment import prepare_process

        prepare_process()  # Later rounds then find their programs compiled.
        print(json.dumps(WORKERS[sys.argv[1]](WORKLOADS[sys.argv[2]])))
    else:
        main("decoding", measure)
