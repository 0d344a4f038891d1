"""`reloom export`."""

import argparse

from reloom.cli.flags import add_json_flag, add_model_flags, flag, print_json
from reloom.export import FORMATS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    flag(parser, "format", "what to write (default: bundle)", choices=FORMATS, default="bundle")
    flag(parser, "out", "the folder to write (default: export/out/RUN-FORMAT)", metavar="DIR")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    from reloom.export.exporting import export_model

    result = export_model(args.dir, args.format, args.out, args.checkpoint, args.trust_code)
    if args.json:
        print_json(result)
    else:
        difference = result["largest_logit_difference"]
        print(f"Wrote {result['out']}\nReloaded, its logits are within {difference:.1e} of the checkpoint's.")
