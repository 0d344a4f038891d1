"""`reloom evaluate`."""

import argparse

from reloom.cli.flags import add_input_flags, add_json_flag, add_model_flags, flag, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    flag(
        parser,
        "val",
        "what to score (default: the run's validation data)",
        nargs="+",
        action="extend",
        metavar="SOURCE",
    )
    flag(parser, "batch_size", "rows scored at once (default: about 4,096 tokens' worth)", type=int, metavar="N")
    add_input_flags(parser)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    from reloom.parallel.mesh import make_mesh
    from reloom.store.loading import load_model
    from reloom.training.scoring import score_model

    reading = {name: getattr(args, name) for name in ("format", "columns", "encoding", "skip_bad_lines")}
    loaded = load_model(args.dir, args.checkpoint, args.trust_code, make_mesh())
    figures = score_model(loaded, args.dir, args.val, reading, args.batch_size)
    if args.json:
        print_json(figures)
        return
    for name, value in figures.items():
        print(f"{name:<14}{value:,.4f}" if isinstance(value, float) else f"{name:<14}{value:,}")
