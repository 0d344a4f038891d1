"""Runs every benchmark, or the named ones, one after another. Results go to benchmarks/results/."""

import argparse
import subprocess
import sys

from benchmarks import harness

NAMES = (
    "steps", "decoding", "serving", "shakespeare", "long_context", "startup", "learning", "architectures",
    "duplication", "prepare", "stream", "kills", "histories", "scaling", "finetuning", "prompts", "quantization",
    "babilong", "recall", "context", "banking", "depth", "precision", "objectives", "faq", "structured", "tools",
)  # fmt: skip

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
parser.add_argument("--quick", action="store_true", help="small sizes, to check that the benchmarks run")
args = parser.parse_args()
failed = []
for name in args.names or NAMES:
    print(f"\n== {name}", flush=True)
    if subprocess.run(
        [sys.executable, "-m", f"benchmarks.{name}", *["--quick"] * args.quick], cwd=harness.ROOT
    ).returncode:
        failed.append(name)
sys.exit(f"Did not finish: {', '.join(failed)}" if failed else 0)
