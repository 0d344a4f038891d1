"""`reloom train`, which is also `python train.py`."""

import argparse
import sys
from typing import TYPE_CHECKING, Any

from reloom.cli.config_flags import add_data_flags, config_from
from reloom.cli.console import say
from reloom.cli.flags import add_dir_flag, add_json_flag, add_trust_flag, flag, print_json

if TYPE_CHECKING:
    from reloom.training.job import Outcome


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dir_flag(parser, "the run folder; the same command resumes it")
    add_data_flags(parser)
    number: dict[str, Any] = {"type": int, "metavar": "N"}
    flag(parser, "steps", "the total number of steps", **number)
    flag(parser, "batch_size", "rows a step, over all devices", **number)
    flag(parser, "seed", "decides the first weights, the data's order and dropout", **number)
    flag(parser, "checkpoint_every", "steps between checkpoints", **number)
    flag(parser, "eval_every", "steps between evaluations", **number)
    flag(parser, "init_from", "fine-tune this run folder or bundle", metavar="DIR")
    flag(parser, "dry_run", "print the config, sizes and memory estimate, and stop", action="store_true")
    flag(parser, "tpu", "train on TPUs: worker 0's address, or grpc://HOST:PORT", metavar="ADDRESS[:PORT]")
    flag(parser, "coordinator", "where the processes of a cluster meet", metavar="HOST:PORT")
    flag(parser, "processes", "how many processes the cluster has", **number)
    flag(parser, "process_id", "which of them this is, from 0", type=int, metavar="I")
    add_trust_flag(parser)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    config = config_from(args)

    from reloom.parallel import hosts, startup

    startup.start(args.tpu, args.coordinator, args.processes, args.process_id)
    if args.dry_run:
        from reloom.training.dry_run import dry_run

        (print_json if args.json else _print_sizes)(dry_run(config, args.trust_code))
        return 0

    from reloom.cli.progress import ProgressBar
    from reloom.cli.signals import StopOnSignal
    from reloom.training.job import train
    from reloom.training.progress import ProgressLog

    progress = ProgressBar() if sys.stderr.isatty() and hosts.is_chief() else ProgressLog()
    outcome = train(config, args.dir, args.trust_code, [progress, StopOnSignal()])
    if hosts.is_chief():
        _conclude(outcome, args)
    return 127 + outcome.stop_code if outcome.stop_code else 0


def _print_sizes(sizes: dict[str, Any]) -> None:
    print(sizes["config"])
    print(
        f"# {sizes['model']}: {sizes['parameters']:,} parameters, {sizes['flops_per_token']:,} FLOPs a token to train."
    )
    print(
        f"# A step needs about {sizes['step_bytes'] / 1e9:,.2f} GB on each of {sizes['devices']} device(s), "
        f"{sizes['state_bytes'] / 1e9:,.2f} GB of it for the weights and the optimizer."
    )


def _conclude(outcome: "Outcome", args: argparse.Namespace) -> None:
    from reloom.training.samples import sample_responses

    samples = []
    if outcome.stop_code:
        say(f"Saved step {outcome.step} in {args.dir}. The same command resumes it.")
    else:
        if outcome.stopped_early:
            say(f"Stopped early: {outcome.plan.settings.patience} evaluations in a row brought no better loss.")
        say(f"Finished at step {outcome.step}. Try the model with: reloom chat -dir {args.dir}")
        samples = sample_responses(outcome, args.dir)
    if args.json:
        model, length = outcome.plan.model, outcome.plan.max_length
        sizes = {"parameters": model.n_parameters(), "flops_per_token": model.flops_per_token(length)}
        ending = {"step": outcome.step, "best_val_loss": outcome.state.best_loss, "samples": samples}
        print_json((outcome.reports or [{}])[-1] | sizes | ending)
        return
    for sample in samples:
        print("\n" + "\n".join(f"{label.capitalize() + ':':<10}{text}" for label, text in sample.items()))
