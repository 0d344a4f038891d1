"""`reloom sweep`."""

import argparse
import contextlib
import sys
from typing import TYPE_CHECKING

from reloom.api.flags import SWEEPING, TRAINING
from reloom.cli.flags import add_flags, add_json_flag, flag, print_json
from reloom.cli.report import print_report
from reloom.cli.terminal import forgiving, say
from reloom.cli.train import terminal_callbacks

if TYPE_CHECKING:
    from reloom.api.sweeping import Sweep


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flag(parser, "dir", "the folder of the runs; the same command resumes them (default: sweep)", default="sweep")
    add_flags(parser, (*SWEEPING, *TRAINING))
    add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    from reloom.api.sweeping import run_sweep
    from reloom.parallel import hosts

    result = run_sweep(args.dir, vars(args), terminal_callbacks)
    if hosts.is_chief():
        with contextlib.redirect_stdout(forgiving(sys.stdout)):
            _print_ending(result, args)
    if result.stopped:
        return 128 + result.stopped.stop_signal
    return max((error.exit_status for error in result.failures.values()), default=0)


def _print_ending(result: "Sweep", args: argparse.Namespace) -> None:
    failures = {name: str(error) for name, error in result.failures.items()}
    if result.stopped:
        say(f"Saved step {result.stopped.step} in {result.stopped.dir}. The same command resumes the sweep.")
    elif result.report:
        print_report(result.reported, result.report, args.json, failures=failures)
    elif args.json:
        print_json({"runs": [{"name": name, **run.metrics} for name, run in result.runs.items()], "failures": failures})
    else:
        for name, run in result.runs.items():
            print(f"{name}: {run.metrics['parameters']:,} parameters, {run.metrics['step_bytes'] / 1e9:,.2f} GB a step")
    if failures:
        names = " ".join(failures)
        say(f"Error: these runs failed, for the reasons above: {names}. Fix those and run the command again.")
