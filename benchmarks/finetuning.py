"""LoRA on SmolLM2-135M-Instruct beside `transformers` with `peft`: rank 16.

Reloom's side is its real commands. `--parts` and `--sides` choose what runs; the whole takes about 40 minutes.
For speed, both sides adapt the same `--blocks`. Otherwise each has its default: the upper half, and all for the peer.
"""

import argparse
import functools
import json
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import harness, runs
from benchmarks.harness import Result
from benchmarks.workers.lora_task import BATCH, CHAT_SYSTEM, INTENT_SYSTEM, LENGTH, MODEL, RANK

Figures = dict[str, float]


class Figure(NamedTuple):
    """`at_least` and `at_most` are targets for Reloom's value over the peer's."""

    label: str
    unit: str = ""
    at_least: float | None = None
    at_most: float | None = None


FIGURES = {
    "tokens_per_second": Figure("training speed", "tokens/s", at_least=1.3),
    "peak_megabytes": Figure("peak memory", "MB", at_most=0.7),
    "steps": Figure("steps"),
    "bits_per_byte": Figure("answers", "bits/byte", at_most=1.0),
    "bytes": Figure("bytes scored"),
    "exact_match": Figure("exact match", at_least=1.0),
    "decoded_per_second": Figure("speed", "tokens/s", at_least=2.5),
    "first_token_seconds": Figure("first token, compiling included", "s"),
}


def _train(args: argparse.Namespace, folder: Path, *flags: object) -> dict[str, Any]:
    bindings = [part for binding in (f"lora.rank = {RANK}", "run.samples = 0", *args.gin) for part in ("-gin", binding)]
    return runs.reloom("train", "-init_from", args.model, "-dir", folder, *flags, *bindings)


def _chat_flags(scratch: Path) -> list[object]:
    """Training validates on a few of its own conversations, so that the real validation file chooses nothing."""
    train, val = harness.corpora() / "chat" / "train.jsonl", scratch / "few.jsonl"
    val.write_text("".join(train.read_text().splitlines(keepends=True)[:2]))
    return ["-train", train, "-val", val, "-system", CHAT_SYSTEM]


def _speed(args: argparse.Namespace, scratch: Path) -> Figures:
    sizes = ["-batch_size", BATCH, "-max_length", LENGTH, "-steps", args.steps + 1, "-gin", "run.report_every = 1"]
    layers = ["-gin", "lora.layers = ['*']"] * (args.blocks == "all")
    result = _train(args, scratch / "run", *_chat_flags(scratch), *sizes, *layers)
    speeds = [line["tokens_per_second"] for line in runs.metrics(scratch / "run") if "train_loss" in line]
    return {"tokens_per_second": statistics.median(speeds[1:]), "peak_megabytes": result["peak_megabytes"]}


def _chat(args: argparse.Namespace, scratch: Path) -> Figures:
    steps = _train(args, scratch / "run", *_chat_flags(scratch), "-minutes", args.minutes)["step"]
    scores = _evaluate(scratch / "run", "-val", args.chat_val)
    return {"steps": steps, "bits_per_byte": scores["bits_per_byte"], "bytes": scores["bytes"]}


def _banking(args: argparse.Namespace, scratch: Path) -> Figures:
    corpus, columns, val = harness.corpora() / "banking", ["-columns", "text,category"], scratch / "few.csv"
    val.write_text("".join((corpus / "train.csv").read_text().splitlines(keepends=True)[:9]))
    data = ["-train", corpus / "train.csv", "-val", val, *columns, "-system", INTENT_SYSTEM]
    steps = _train(args, scratch / "run", *data, "-minutes", args.minutes)["step"]
    limit = ["-limit", args.limit] if args.limit else []
    scores = _evaluate(scratch / "run", "-val", corpus / "test.csv", *columns, "-answers", *limit)
    return {"steps": steps, "exact_match": scores["exact_match"]}


def _evaluate(run: Path, *flags: object) -> dict[str, Any]:
    return runs.reloom("evaluate", "-dir", run, "-checkpoint", "latest", *flags)


def _decoding(args: argparse.Namespace, scratch: Path) -> Figures:
    runs.reloom("import", "-from", args.model, "-dir", scratch / "bundle")
    cold = {"RELOOM_CACHE": str(scratch / "cache")}
    return harness.run_worker("benchmarks.workers.reloom_decoding", scratch / "bundle", args.new_tokens, env=cold)


PARTS = {"speed": _speed, "chat": _chat, "banking": _banking, "decoding": _decoding}


def _reloom(part: str, args: argparse.Namespace) -> Figures:
    with tempfile.TemporaryDirectory() as scratch:
        return PARTS[part](args, Path(scratch))


def _peft(part: str, args: argparse.Namespace) -> Figures:
    request = json.dumps(vars(args) | {"corpora": harness.corpora()}, default=str)
    return harness.run_worker("benchmarks.workers.peft_lora", part, request)


SIDES: dict[str, Callable[[str, argparse.Namespace], Figures]] = {"reloom": _reloom, "peft": _peft}


def _compare(part: str, args: argparse.Namespace) -> list[Result]:
    rounds = args.rounds if part in ("speed", "decoding") else 1
    sides = harness.alternate({side: functools.partial(SIDES[side], part, args) for side in args.sides}, rounds)
    results = []
    for key in next(iter(sides.values())):
        figure = FIGURES[key]
        name = f"{part.capitalize()}, {figure.label}"
        for side, values in sides.items():
            limit = 60.0 if (side, key) == ("reloom", "first_token_seconds") else None
            results.append(Result(f"{name}: {side}", values[key], figure.unit, at_most=limit))
        if len(sides) == 2 and (figure.at_least or figure.at_most) and sides["peft"][key]:
            ratio = sides["reloom"][key] / sides["peft"][key]
            results.append(Result(f"{name}: reloom over peft", ratio, "x", figure.at_least, figure.at_most))
    return results


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.finetuning", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--model", default=MODEL, help="a Hub id or folder, with SmolLM2's chat template")
    parser.add_argument("--blocks", choices=["upper", "all"], default="upper", help="speed: those with adapters")
    parser.add_argument("--steps", type=int, default=8, help="speed: the steps timed, after the first")
    parser.add_argument("--minutes", type=float, default=5, help="chat and banking: how long each side trains")
    parser.add_argument("--limit", type=int, help="banking: score only this many test examples, evenly spread")
    parser.add_argument("--new_tokens", type=int, default=64, help="decoding: the tokens written each time")
    parser.add_argument("--rounds", type=int, default=1, help="speed and decoding: rounds to take the median of")
    parser.add_argument("--gin", action="append", default=[], metavar="BINDING", help="added to Reloom's training")
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that the benchmark runs")
    if parser.parse_args().quick:
        parser.set_defaults(steps=1, minutes=0.05, limit=4, new_tokens=4)
    return parser.parse_args()


def main() -> None:
    args = _arguments()
    try:
        conversations = (harness.corpora() / "chat" / "val.jsonl").read_text().splitlines(keepends=True)
    except harness.MissingCorporaError as error:
        print(f"Skipped: {error}.")
        return
    with tempfile.TemporaryDirectory() as scratch:
        args.chat_val = Path(scratch) / "val.jsonl"
        args.chat_val.write_text("".join(conversations[:2] if args.quick else conversations))
        for part in args.parts:
            harness.publish(f"finetuning.{part}{'.quick' * args.quick}", _compare(part, args))


if __name__ == "__main__":
    main()
