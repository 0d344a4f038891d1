"""`reloom import`."""

import argparse

from reloom.cli.flags import add_dir_flag, add_json_flag, flag, print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    source = "a GPT-2, Llama, Qwen2, Qwen3, Gemma 3 or PEFT adapter, by Hub id or folder; or a Trax model.pkl.gz"
    flag(parser, "from", source, dest="source", required=True, metavar="HUB_ID_OR_PATH")
    add_dir_flag(parser, "where to write the bundle")
    flag(parser, "base", "PEFT: the base model (default: the one that the adapter names)", metavar="HUB_ID_OR_DIR")
    flag(parser, "config", "Trax: the gin file (default: config.gin beside the checkpoint)", metavar="FILE")
    flag(parser, "tokenizer", "Trax: the SentencePiece model (default: bpe.model beside it)", metavar="MODEL")
    flag(parser, "gin", "Trax: a binding that the gin file lacks; repeatable", action="append", metavar="BINDING")
    flag(parser, "end_id", "Trax: the id that ended an example (default: the tokenizer's own)", type=int, metavar="ID")
    flag(parser, "separator_id", "Trax: the id between context and response, if any", type=int, metavar="ID")
    flag(parser, "trust_code", "Trax: let the gin file import and call your own code", action="store_true")
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    from reloom.formats.importing import import_model
    from reloom.formats.trax import TraxOptions

    options = TraxOptions(args.config, args.tokenizer, args.gin or (), args.end_id, args.separator_id)
    result = import_model(args.source, args.dir, options, args.trust_code, args.base)
    if args.json:
        print_json(result)
    else:
        print(f"Imported {result['parameters']:,} parameters into the bundle {result['dir']}")
