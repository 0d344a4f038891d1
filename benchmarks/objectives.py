"""DPO and GRPO with LoRA on SmolLM2-135M-Instruct beside TRL, in examples per second.

Both sides have adapters of rank 16 on the upper half of the blocks, compute in float32, and leave their first step out
of the timing. TRL has gradient checkpointing off, which makes it faster. `dpo` is one epoch, so both sides score the
reference once, over the short pairs of docs/examples/write_feedback.py. TRL takes 4 pairs a step, and Reloom a row of
about 8. `grpo` takes 4 of that script's sums a step, with 8 answers of up to 16 tokens to each, and counts the answers.
"""

import argparse
import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import harness
from benchmarks.harness import Result

PARTS = ("dpo", "grpo")
SIDES = ("reloom", "trl")


def _records(part: str, folder: Path, args: argparse.Namespace) -> list[dict]:
    subprocess.run([sys.executable, harness.ROOT / "docs/examples/write_feedback.py"], cwd=folder, check=True)
    lines = (folder / ("prefs.jsonl" if part == "dpo" else "sums.jsonl")).read_text().splitlines()[: args.pairs]
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}  # So that TRL uses the chat template.
    return [
        {key: [{"role": roles[key], "content": x}] if key in roles else x for key, x in json.loads(line).items()}
        for line in lines
    ]


def _compare(part: str, args: argparse.Namespace) -> list[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data.json")
        data.write_text(json.dumps(_records(part, Path(scratch), args)))
        worker = functools.partial(harness.run_worker, "benchmarks.workers.feedback")
        runs = {side: functools.partial(worker, side, part, data, args.steps) for side in args.sides}
        sides = harness.alternate(runs, args.rounds)
    results = [Result(f"{part}: {side}", x["per_second"], "examples/s") for side, x in sides.items()]
    results += [Result(f"{part}, peak memory: {side}", x["peak_megabytes"], "MB") for side, x in sides.items()]
    if len(sides) == 2:
        ratio = sides["reloom"]["per_second"] / sides["trl"]["per_second"]
        results.append(Result(f"{part}: reloom over trl", ratio, "x", at_least=1.5))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.objectives", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--pairs", type=int, default=32, help="dpo: those in the epoch")
    parser.add_argument("--steps", type=int, default=3, help="grpo: the steps timed, after the first")
    parser.add_argument("--rounds", type=int, default=1, help="rounds to take the median of")
    parser.add_argument("--quick", action="store_true", help="small sizes, to check that the benchmark runs")
    if parser.parse_args().quick:
        parser.set_defaults(pairs=24, steps=1)
    args = parser.parse_args()
    for part in args.parts:
        harness.publish(f"objectives.{part}{'.quick' * args.quick}", _compare(part, args))


if __name__ == "__main__":
    main()
