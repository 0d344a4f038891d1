"""`reloom evaluate`."""

import argparse
from typing import Any

from reloom.api.flags import EVALUATION
from reloom.cli.flags import add_flags, add_json_flag, add_model_flags, add_number_flags, print_json
from reloom.cli.terminal import printable

_LABELS = {"accuracy": "next-token accuracy"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    add_flags(parser, EVALUATION)
    add_number_flags(parser)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    from reloom.evaluation.scoring import Request, score_model
    from reloom.parallel.sharding import make_mesh
    from reloom.parallel.startup import start_for_inference
    from reloom.store.loading import load_model

    given = {flag.name: value for flag in EVALUATION if (value := getattr(args, flag.name)) is not None}
    request = Request.of(args.dir, given | {"trust_code": args.trust_code})
    start_for_inference()
    numbers = args.precision, args.quantize
    loaded = load_model(args.dir, args.checkpoint, args.trust_code, make_mesh(), *numbers, decodes=False)
    figures = score_model(loaded, request)
    if args.json:
        print_json(figures)
        return
    ranges, classes, confusions = (figures.pop(name, None) for name in ("by_position", "by_class", "confusions"))
    for name, value in figures.items():
        print(f"{_LABELS.get(name, printable(name)):<20} {value:{',.4f' if isinstance(value, float) else ','}}")
    if ranges:
        _print_by_position(ranges)
    if classes:
        _print_classes(classes, confusions or [])


def _print_classes(classes: dict[str, dict[str, Any]], confusions: list[dict[str, Any]]) -> None:
    """The names come last, where their widths disturb no column."""
    print(f"\n{'precision':>9}{'recall':>8}{'f1':>8}{'support':>9}  class, the weakest first")
    for label, x in sorted(classes.items(), key=lambda item: item[1]["f1"]):
        print(f"{x['precision']:>9.3f}{x['recall']:>8.3f}{x['f1']:>8.3f}{x['support']:>9,}  {printable(label)}")
    if confusions:
        print(f"\n{'count':>9}  expected -> answer")
    for pair in confusions:
        print(f"{pair['count']:>9,}  {printable(pair['expected'])} -> {printable(pair['answer'])}")


def _print_by_position(ranges: list[dict[str, Any]]) -> None:
    print(f"\n{'positions':<20}{'tokens':>12}{'loss':>10}{'bits_per_byte':>16}")
    for part in ranges:
        span = f"{part['start']:,}-{part['end'] - 1:,}"
        print(f"{span:<20}{part['tokens']:>12,}{part['loss']:>10.4f}{part['bits_per_byte']:>16.4f}")
