"""`reloom train`, which is also `python train.py`."""

import argparse
import contextlib
import shlex
import sys
from typing import TYPE_CHECKING, Any

from reloom.api.flags import TRAINING
from reloom.cli.flags import add_dir_flag, add_flags, add_json_flag, print_json
from reloom.cli.terminal import forgiving, printable, say

if TYPE_CHECKING:
    from reloom.training.callbacks import Callback

_LEARNT = 0.9
_SCORES = (
    ("Preference accuracy", "val_preference_accuracy", ".1%"),
    ("Reward", "val_reward", ".3f"),
    ("KL from the teacher", "val_kl", ".4f"),
    ("Loss", "val_loss", ".4f"),
    ("Bits per byte", "val_bits_per_byte", ".4f"),
    ("Next-token accuracy", "val_accuracy", ".1%"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dir_flag(parser, "the run folder; with no other flag, its run resumes")
    add_flags(parser, TRAINING)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    from reloom.api.training import run_flags
    from reloom.parallel import hosts

    result = run_flags(args.dir, vars(args), terminal_callbacks())
    if args.dry_run:
        (print_json if args.json else _print_sizes)(result.metrics)
        sys.stdout.flush()
    elif hosts.is_chief():
        if result.finished:
            use = "predict FILE -out labelled.csv" if "val_macro_f1" in result.metrics else "chat"
            say(f"Finished at step {result.step}. Try the model with: reloom {use} -dir {shlex.quote(args.dir)}")
        else:
            say(f"Saved step {result.step} in {args.dir}. To resume: reloom train -dir {shlex.quote(args.dir)}")
        with contextlib.redirect_stdout(forgiving(sys.stdout)):
            (print_json if args.json else _print_ending)(result.metrics)
    return 128 + result.stop_signal if result.stop_signal else 0


def terminal_callbacks() -> "list[Callback]":
    from reloom.cli.progress import ProgressBar
    from reloom.cli.signals import StopOnSignal
    from reloom.training.callbacks import ProgressLog

    return [ProgressBar() if sys.stderr.isatty() else ProgressLog(), StopOnSignal()]


def _print_sizes(sizes: dict[str, Any]) -> None:
    print(printable(sizes["config"]))
    flops = sizes["flops_per_token"]
    print(f"# {sizes['model']}: {sizes['parameters']:,} parameters, {flops:,} FLOPs per token to train.")
    print(f"# A step is {sizes['flops_per_step']:.3g} FLOPs, on {sizes['layout']}.")
    print(
        f"# A step needs about {sizes['step_bytes'] / 1e9:,.2f} GB on each of {sizes['devices']} device(s), "
        f"{sizes['state_bytes'] / 1e9:,.2f} GB of it for the weights and the optimizer."
    )
    if moved := [f"{kind} {size / 1e6:,.1f} MB" for kind, size in sizes["collective_bytes"].items()]:
        print(f"# Each device's collectives in a step: {', '.join(moved)}.")
    if "topology" in sizes:
        print(f"# That fits {sizes['topology']}, whose chips have {sizes['chip_bytes'] / 1e9:,.2f} GB each.")


def _print_ending(metrics: dict[str, Any]) -> None:
    labels = {"model": "Tuned"} if "base" in metrics else {}
    for sample in metrics["samples"]:
        print()
        for key, text in (item for item in sample.items() if item != ("expected", "")):
            print(f"{labels.get(key, key.capitalize()) + ':':<10}" + printable(text).replace("\n", "\n" + " " * 10))
    if "val_macro_f1" in metrics:
        right = f"{metrics['val_exact_match']:.1%} of {metrics['val_answers']:,} labels are right"
        print(f"\nIn validation, {right}, and macro F1 is {metrics['val_macro_f1']:.3f}.")
    if "base" in metrics:
        part = f", on {metrics['compared_share']:.0%} of the tokens" * (metrics["compared_share"] < 1)
        print(f"\n{'Validation':<20}{'Base':>10}{'Tuned':>10}  (step {metrics['best_step']}{part})")
        for label, key, form in (score for score in _SCORES if score[1] in metrics["base"]):
            print(f"{label:<20}{metrics['base'][key]:>10{form}}{metrics['tuned'][key]:>10{form}}")
    if "train_asked" in metrics or "drift" in metrics:
        print()
    if asked := metrics.get("train_asked"):
        print(f"Learnt:   it gives {metrics['train_answered']} of {asked} training answers word for word.")
        if metrics["train_answered"] < _LEARNT * asked:
            print("          That is no fault in conversations. If they are facts to know by heart, see docs/facts.md.")
    if "drift" in metrics:
        print(f"Drift:    on general questions, {metrics['drift']:.0%} of its next tokens differ from the base's.")
