"""`reloom export`."""

import argparse
import shlex

from reloom.cli.flags import add_json_flag, add_model_flags, flag, print_json
from reloom.formats import DEFAULT_QUANTIZATION, FORMATS, QUANTIZATIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_flags(parser)
    flag(parser, "format", "what to write (default: bundle)", choices=FORMATS, default="bundle")
    flag(parser, "quantize", f"how gguf stores weights (default: {DEFAULT_QUANTIZATION})", choices=QUANTIZATIONS)
    flag(parser, "max_length", "the window of stablehlo and savedmodel, in tokens", type=int, metavar="N")
    flag(parser, "out", "the folder to write (default: export/out/RUN-FORMAT)", metavar="DIR")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    from reloom.formats.exporting import export_model

    result = export_model(
        args.dir, args.format, args.out, args.checkpoint, args.trust_code, args.quantize, args.max_length
    )
    if args.json:
        print_json(result)
        return
    out, difference = result["out"], result["largest_logit_difference"]
    rounding = f" from {result['quantize']}" if "quantize" in result else ""
    print(f"Wrote {out}\nReloaded{rounding}, its logits are within {difference:.1e} of the checkpoint's.")
    if args.format == "gguf":
        from reloom.formats.gguf import MODEL_FILE

        print(f"Run it with: llama-server -m {shlex.quote(f'{out}/{MODEL_FILE}')}")
