"""The flags that are gin bindings by another name."""

import argparse
from typing import TYPE_CHECKING, Any

from reloom.cli.console import warn
from reloom.cli.flags import add_input_flags, flag

if TYPE_CHECKING:
    from reloom.config.statements import Config

_KEYS = {
    "data": ("train", "val", "max_length", "format", "columns", "encoding", "skip_bad_lines"),
    "tokenizer": ("vocab_size",),
    "run": ("steps", "batch_size", "seed", "checkpoint_every", "eval_every", "init_from"),
}


def add_data_flags(parser: argparse.ArgumentParser) -> None:
    sources: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "SOURCE"}
    flag(parser, "train", "files, folders, globs, URLs or tfds:NAME (default: the sample)", **sources)
    flag(parser, "val", "validation data (default: a share of -train is held out)", **sources)
    flag(parser, "max_length", "tokens in a row", type=int, metavar="N")
    flag(parser, "vocab_size", "pieces that the tokenizer learns", type=int, metavar="N")
    flag(parser, "tokenizer", "an existing SentencePiece model, as a path or URL", metavar="MODEL")
    flag(parser, "config", "a gin file or a preset (default: ./config.gin)", metavar="FILE_OR_PRESET")
    flag(
        parser,
        "gin",
        "a binding such as 'run.model = @GPT2'; repeatable",
        action="append",
        default=[],
        metavar="BINDING",
    )
    add_input_flags(parser)


def config_from(args: argparse.Namespace) -> "Config":
    from reloom.config.layering import load_config

    given = {name: value for name, value in vars(args).items() if value is not None}
    flags = {f"{owner}.{name}": given[name] for owner, names in _KEYS.items() for name in names if name in given}
    if "tokenizer" in given:
        flags["tokenizer.model"] = given["tokenizer"]
    if "vocab_size" in given and ("tokenizer" in given or "init_from" in given):
        warn("-vocab_size is ignored: the tokenizer of -tokenizer or -init_from keeps its own size.")
    if "steps" in given:
        flags["run.epochs"] = None
    return load_config(args.config, args.gin, flags)
