"""`reloom prepare`."""

import argparse

from reloom.api.flags import DATA, config_from
from reloom.cli.flags import add_dir_flag, add_flags, add_json_flag, print_json
from reloom.cli.terminal import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dir_flag(parser)
    add_flags(parser, DATA)
    add_json_flag(parser)


def run(args: argparse.Namespace) -> None:
    from reloom.config.settings import data_options, tokenizer_options
    from reloom.data.prepare import prepare
    from reloom.store.run_folder import RunFolder

    config = config_from(vars(args))
    data, options, folder = data_options(config), tokenizer_options(config), RunFolder(args.dir)
    with folder.claim():
        template = folder.read_template() if folder.has_checkpoints() else None
        tokenizer, train, val = prepare(
            data,
            options,
            folder.cache_dir,
            template.tokenizer if template else None,
            template,
            folder.holds_out_groups(),
            folder.pins(),
        )
        if template is None or template.tokenizer.files() != tokenizer.files():  # Writing upgrades a run's format.
            folder.write_tokenizer(tokenizer)
    say(
        f"Prepared {len(train):,} examples ({train.n_tokens:,} tokens) to train and {len(val):,} ({val.n_tokens:,}) "
        f"to validate, with a vocabulary of {tokenizer.vocab_size:,}, in {folder.path}."
    )
    if args.json:
        sizes = {
            name: {"examples": len(cache), "tokens": cache.n_tokens} for name, cache in (("train", train), ("val", val))
        }
        print_json({"kind": train.kind, "vocab_size": tokenizer.vocab_size, **sizes})
